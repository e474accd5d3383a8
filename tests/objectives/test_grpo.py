import json
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import zenith
from ranks import train_on
from rewarded import ROWS, assert_on_policy, assert_same_metrics, low_tokens_recipe, move, started
from running import assert_same_run, checkpoints_of, command_for, metrics_of
from tiny import VOCABULARY, load_theirs, read_lines, save_tiny, tiny_tokenizer
from zenith.config.errors import InputError
from zenith.objectives.rewards.reward import Group, TrainerState
from zenith.objectives.rollouts import Rollout, Sampler
from zenith.parallel.world import World
from zenith.trainer.monitoring.stopping import StopRequested
from zenith.trainer.prepare import prepare
from zenith.trainer.step import accumulate_gradients


def evens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def sometimes(completion_ids, **_):
    return [None if ids[0] % 3 == 0 else float(ids[0] % 5) for ids in completion_ids]


@pytest.fixture
def grpo(tiny_llama, tmp_path):
    return low_tokens_recipe(tiny_llama, tmp_path)


def gradients_of(engine, step):
    losses = accumulate_gradients(engine, step, engine.micro_batches(step.samples))
    return losses, {name: weight.grad for name, weight in engine.weights.tensors.items()}


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({}, 2048),
        ({"num_generations": 2, "temperature": 0.7}, 1),  # a micro-batch a sample
        ({"loss_type": "grpo", "importance_sampling_level": "sequence", "beta": 0.3}, 2048),
        ({"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.3, "temperature": 1.4}, 1),
        ({"scale_rewards": "batch", "reward_weights": [0.5, -2]}, 2048),
    ],
)
def test_the_loss_and_its_gradient_are_trls(grpo, settings, tokens):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    settings = {"num_generations": 4, "max_completion_length": 6} | settings
    count = settings["num_generations"]
    rewards = [sometimes, evens] if "reward_weights" in settings else [sometimes if count > 2 else evens]
    objective, engine, samples = started(grpo.but(reward=rewards, **settings), tokens)
    prompts, theirs = samples[:3], load_theirs(grpo.base_model).train()
    config = GRPOConfig(
        grpo.output_dir, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[],
        per_device_train_batch_size=3 * count, model_init_kwargs={"dtype": "float32"}, **settings,
    )  # fmt: skip
    trainer = GRPOTrainer(theirs, rewards, config, Dataset.from_list(ROWS), processing_class=tiny_tokenizer())
    trainer.current_gradient_accumulation_steps = 1
    move(theirs.named_parameters())
    move(engine.weights.tensors.items())
    rows = [{"prompt": prompt.row.messages} for prompt in prompts for _ in range(count)]
    stop, generate = tiny_tokenizer().eos_token_id, theirs.generate

    def ending_early(**arguments):
        ids = generate(**arguments)
        ids[::2, -3], ids[::3, -2] = stop, stop
        return ids

    theirs.generate = ending_early
    inputs = trainer._generate_and_score_completions(rows)
    expected = trainer.compute_loss(theirs, inputs)
    expected.backward()

    kept = zip(inputs["completion_ids"], inputs["completion_mask"].bool(), strict=True)
    rollouts = [Rollout(ids[mask].tolist(), stop not in ids) for ids, mask in kept]
    assert len({len(x.tokens) for x in rollouts}) == 3
    assert prompts[0].input_ids.tolist() == inputs["prompt_ids"][0][inputs["prompt_mask"][0].bool()].tolist()
    groups = [Group(x.row, rollouts[at * count :][:count], [""] * count) for at, x in enumerate(prompts)]
    step = objective.step_on(prompts, objective._rewards.score(World(), groups, TrainerState(0, 1)))
    losses, gradients = gradients_of(engine, step)
    torch.testing.assert_close(losses["loss"], expected.detach(), atol=1e-5, rtol=1e-4)
    expected_gradients = {name: weight.grad for name, weight in theirs.named_parameters()}
    assert min(x.norm() for x in expected_gradients.values()) > 1e-3
    torch.testing.assert_close(gradients, expected_gradients, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "changes", "method"),
    [
        ("llama", {}, {"use_qlora": True}),
        ("llama", {}, {"mixed_precision": "bf16"}),
        ("gemma2", {"head_dim": 16, "final_logit_softcapping": 1.0}, {"use_lora": True}),
        ("qwen3_moe", {}, {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, {"use_lora": True}),
        ("gpt2", {}, {}),
    ],
)
def test_rollouts_come_from_the_policy_that_trains_also_after_an_update(
    grpo, tmp_path, monkeypatch, family, changes, method
):
    model = save_tiny(tmp_path / family, family, **changes)
    (model / "generation_config.json").write_text('{"do_sample": true, "top_p": 0.5, "top_k": 5}')
    tolerance = 0.3 if "mixed_precision" in method else 1e-3
    assert_on_policy(grpo.but(base_model=model, **method), monkeypatch, tolerance)


def test_a_rollout_depends_only_on_seed_step_and_place_and_a_prompt_is_read_once(grpo, monkeypatch):
    objective, engine, samples = started(grpo)
    sampler = Sampler(objective.run.base.config, (), 6, 1.0, seed=0)
    read, forward = [], engine.model.cached_forward
    monkeypatch.setattr(engine.model, "cached_forward", lambda x, y: read.extend(y) or forward(x, y))
    first = sampler.roll_out(engine, samples[:3], 4, step=5)
    assert sum(map(len, read)) <= sum(map(len, samples[:3])) + 3 * 4 * 6
    assert sampler.roll_out(engine, [samples[0], samples[7]], 2, step=5)[0] == first[0][:2]
    assert sampler.roll_out(engine, samples[:1], 4, step=6)[0] != first[0]
    assert len({tuple(x.tokens) for group in first for x in group}) == 12


def test_each_of_a_models_stop_tokens_ends_a_rollout(grpo, tmp_path):
    model = save_tiny(tmp_path / "model", "llama")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(9, VOCABULARY, 2)]}))
    objective, engine, samples = started(grpo.but(base_model=model, max_completion_length=40))
    metrics = objective.step(engine, samples[:4]).metrics
    assert metrics["cut_off_share"] == 0
    assert metrics["completion_length"] < 4


def test_a_run_raises_its_reward_and_reports_it(grpo, caplog):
    caplog.set_level("INFO", "zenith")
    summary = zenith.train(grpo.but(max_steps=20, use_lora=True, learning_rate=2e-2, beta=0.01))
    assert (summary.objective, summary.metric, summary.verdict) == ("grpo", "reward", "better")
    assert summary.score_after > summary.score_before + 2 * summary.objective_score.standard_error
    assert (summary.skipped_steps, summary.signal.why_none) == (0, None)
    rows, run = metrics_of(grpo), Path(grpo.output_dir)
    assert rows[0]["kl"] == 0 < rows[-1]["kl"]
    assert f"Step 20 of 20: reward {rows[-1]['reward']:.4f}" in caplog.messages
    assert f"Held-out reward before training: {summary.score_before:.4f}" in caplog.messages
    assert "loss" not in " ".join(caplog.messages)
    assert summary.signal.without_signal == sum(4 * row["frac_reward_zero_std"] for row in rows)

    *steps, last = read_lines(run / "rollouts.jsonl")
    last["replies"][0] = "<script>alert(1)</script>"
    (run / "rollouts.jsonl").write_text("".join(json.dumps(x) + "\n" for x in (*steps, last)))
    page = zenith.report(run).read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert "<script>alert" not in page


def test_a_run_without_signal_says_why(grpo, caplog):
    summary = zenith.train(grpo.but(reward="regex:kraken", max_steps=5))
    assert summary.verdict == "inconclusive"
    assert summary.signal.groups == summary.signal.without_signal == 18
    assert "every reply had the reward 0, and nearly all were cut off" in summary.signal.why_none
    assert "No group of 18 had a signal" in caplog.text


def test_a_fault_in_a_reward_saves_the_run_which_goes_on_once_it_is_mended(grpo, tmp_path):
    file = tmp_path / "rewards.py"
    sound = file.read_text()
    file.write_text(
        "def low(completion_ids, trainer_state, **_):\n"
        "    return [7 / (2 - trainer_state.global_step)] * len(completion_ids)\n"
    )
    with pytest.raises(InputError, match=r"reward low failed on .* \d+: ZeroDivisionError.* line 2 of"):
        zenith.train(grpo)
    assert checkpoints_of(grpo)[-1] == 2
    file.write_text(sound)
    summary = zenith.train(grpo)
    assert summary.steps == 3
    assert 0 < summary.score_before < 1, "the base is measured again, by the mended reward"


def test_it_resumes_bit_for_bit_after_a_kill(grpo, tmp_path):
    whole = grpo.but(max_steps=6, beta=0.1, checkpoint_every=2)
    killed, marker = whole.but(output_dir=tmp_path / "killed"), tmp_path / "kill"
    zenith.train(whole)
    with (tmp_path / "rewards.py").open("a") as file:
        file.write(
            "import os\nplain = low\ndef low(trainer_state, **rest):\n"
            f"    if trainer_state.global_step == 3 and os.path.exists({str(marker)!r}):\n"
            "        os.kill(os.getpid(), 9)\n"
            "    return plain(**rest)\n"
        )
    marker.touch()
    assert subprocess.run(command_for(killed), capture_output=True, check=False).returncode == -9
    marker.unlink()
    zenith.train(killed)
    assert_same_run(whole, killed)
    logs = [read_lines(Path(each.output_dir) / "rollouts.jsonl") for each in (whole, killed)]
    assert [(x["step"], x["replies"]) for x in logs[0]] == [(x["step"], x["replies"]) for x in logs[1]]


def test_two_ranks_give_one_processs_losses(grpo, tmp_path):
    alone = grpo.but(max_steps=2, beta=0.1, global_batch_size=3, temperature=0.8)
    zenith.train(alone)
    train_on(2, together := alone.but(output_dir=tmp_path / "together"))
    assert_same_metrics(alone, together)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"context_parallel_size": 2}, "grpo cannot run with context_parallel_size"),
        ({"loss_type": "bnpo"}, "It can be one of dapo, grpo, dr_grpo"),
        ({"reward_weights": [1, 2]}, "Give each reward one weight"),
        ({"reward": None, "objective": "grpo"}, "grpo needs a reward"),
        ({"reward": "missing.py:score"}, "there is no file"),
        ({"reward": "python:gone#1"}, "a function in another Python process"),
        ({"reward": "number"}, 'number failed on .*: it has no "answer"'),
    ],
)
def test_what_cannot_run_is_refused_before_any_weights_load(grpo, settings, message):
    with pytest.raises(InputError, match=message):
        prepare(grpo.but(**settings))


def test_only_training_imports_a_rewards_file(grpo, tmp_path):
    zenith.train(grpo.but(max_steps=1))
    (tmp_path / "rewards.py").write_text("raise SystemExit('imported')")
    zenith.data(grpo)
    zenith.report(grpo.output_dir)
    zenith.export(grpo.output_dir, to="gguf", output=tmp_path / "model.gguf", quant="q8_0")
    short, long = (zenith.plan(grpo.but(max_completion_length=x), hardware="h100") for x in (6, 200))
    assert long.tokens_per_step - short.tokens_per_step == 4 * 4 * 194
    assert long.memory_bytes > short.memory_bytes
    assert long.seconds > short.seconds
    with pytest.raises(InputError, match="cannot be run: SystemExit: imported"):
        zenith.train(grpo.but(output_dir=tmp_path / "other"))


def test_data_names_the_columns_that_nothing_reads_and_refuses_a_row_without_its_answer(grpo):
    rows = [{"question": f"What is {n} + 1?", "answer": n + 1, "level": "easy"} for n in range(9)]
    recipe = grpo.but(train_data=rows, eval_data=(), reward="number")
    assert zenith.data(recipe).unused_columns == ("level",)
    assert zenith.data(recipe.but(reward="regex:x")).unused_columns == ("answer", "level")
    assert zenith.data(recipe.but(reward=evens)).unused_columns == ()
    with pytest.raises(InputError, match=r"number failed on .* 9: its answer 'many' holds no number"):
        zenith.data(recipe.but(train_data=[*rows, rows[0] | {"question": "And more?", "answer": "many"}]))


def test_a_stop_does_not_wait_for_the_rollouts(grpo):
    objective, engine, samples = started(grpo)
    objective.run = replace(objective.run, check_stop=Mock(side_effect=[None, StopRequested]))
    with pytest.raises(StopRequested):
        objective.step(engine, samples[:1])


def test_launch_refuses_a_function_that_its_ranks_could_not_find(grpo):
    with pytest.raises(InputError, match=r"--reward FILE\.py:evens"):
        zenith.launch(grpo.but(reward=evens), slurm=True, dry_run=True)
