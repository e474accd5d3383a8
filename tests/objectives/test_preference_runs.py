"""Whole runs on preferences. benchmarks/preference_checks.py has more objectives, layouts and families."""

import json
import math
from pathlib import Path

import pytest

import zenith
from corpora import ids_of, write_jsonl
from preferences import assert_resumes_after_a_kill, losses_of, on_pairs, pairs
from running import metrics_of
from tiny import save_tiny
from zenith.cli import data as data_command
from zenith.cli.train import describe_run
from zenith.config.presets import PRESETS
from zenith.inference.heldout import Losses
from zenith.planning.work import Pace
from zenith.runs.summary import ReplyPair
from zenith.trainer.prepare import prepare
from zenith.trainer.results.advice import Advisor
from zenith.trainer.verdict import verdict_on

LN_2 = pytest.approx(math.log(2), abs=1e-7)


@pytest.fixture(autouse=True)
def short_replies(monkeypatch):
    """A random model never stops by itself."""
    monkeypatch.setattr("zenith.trainer.results.previews.LENGTH_TOKENS", 8)


@pytest.mark.parametrize("method", [{}, {"use_qlora": True}], ids=str)
def test_pairs_choose_dpo_which_starts_at_ln_2_and_learns(recipe, tmp_path, method):
    recipe = on_pairs(recipe, tmp_path, mixed_precision="bf16", **method)
    summary = zenith.train(recipe)
    first, *_, last = metrics_of(recipe)
    assert (first["loss"], first["preference_accuracy"], last["eval_preference_accuracy"]) == (LN_2, 0.5, 1)
    assert (summary.objective, summary.metric, summary.verdict) == ("dpo", "preference_accuracy", "better")
    assert (summary.score_before, summary.score_after) == (0.5, 1)
    printed = "\n".join(describe_run(summary, Path(recipe.output_dir), "train"))
    assert "50.0% before, 100.0% after" in printed
    assert "Reply length: 8 tokens before" in printed
    page = zenith.report(recipe.output_dir).read_text()
    assert all(x in page for x in ("Held-out preference accuracy", "from 50.0%", "Reply length", "(dpo)"))


def test_the_reference_has_the_adapter_that_the_run_starts_from(recipe, tmp_path):
    quick = {"epochs": None, "max_steps": 2, "eval_fraction": 0}
    zenith.train(recipe.but(use_lora=True, learning_rate=0.03, **quick))
    later = on_pairs(recipe, tmp_path, base_model=None, adapter=recipe.output_dir, **quick)
    zenith.train(later := later.but(output_dir=tmp_path / "dpo"))
    assert losses_of(later)[0] == LN_2 != losses_of(later)[1]


def test_marks_choose_kto_however_late_the_first_bad_one_comes(recipe, tmp_path, caplog):
    rows = [{"prompt": x["prompt"], "completion": x["chosen"], "label": True} for x in pairs(210)]
    rows += [{"prompt": x["prompt"], "completion": x["rejected"], "label": False} for x in pairs(90)]
    data = write_jsonl(tmp_path / "marks.jsonl", rows)
    summary = zenith.train(recipe.but(train_data=data, epochs=None, max_steps=4, skip_bad_rows=True))
    assert (summary.objective, summary.verdict, summary.score_before) == ("kto", "better", 0.5)
    assert losses_of(recipe)[0] == pytest.approx(0.5)
    assert "--desirable_weight 0.4" in caplog.text


def test_it_resumes_exactly_after_a_kill(recipe, tmp_path):
    assert_resumes_after_a_kill(on_pairs(recipe, tmp_path, objective="dpo", eval_fraction=0))


def test_a_longer_run_with_a_damaged_cache_is_still_set_against_the_starting_model(recipe, tmp_path):
    whole = on_pairs(recipe, tmp_path, lr_schedule="constant", warmup_steps=0, eval_fraction=0)
    halves = whole.but(output_dir=tmp_path / "halves")
    zenith.train(halves.but(max_steps=2))
    (tmp_path / "halves" / "reference.npz").write_bytes(b"PK\x03\x04")
    for each in (whole, halves):
        zenith.train(each)
    assert losses_of(halves) == losses_of(whole)


def test_a_pair_that_is_the_wrong_way_round_is_no_spike(recipe, tmp_path, caplog):
    recipe = on_pairs(recipe, tmp_path, spike_sigma=3, global_batch_size=1, max_steps=20, eval_fraction=0)
    corpus, rows = prepare(recipe).corpus, pairs()
    row = rows[ids_of(corpus.in_file_order()).index(*ids_of(next(corpus.steps(1, 19))))]
    row["chosen"], row["rejected"] = row["rejected"], row["chosen"]
    summary = zenith.train(recipe.but(train_data=write_jsonl(tmp_path / "noisy.jsonl", rows)))
    *_, usual, jump = losses_of(recipe)
    assert (jump > usual + 1, summary.skipped_steps) == (True, 0)
    assert "spike_sigma has no effect" in caplog.text


def test_no_accuracy_makes_up_for_a_loss_that_rose():
    before = Losses((0.7,) * 20, (1,) * 20, (0.5,) * 20)
    ruined = Losses((0.0,) * 15 + (90.0,) * 5, (1,) * 20, (1.0,) * 15 + (0.0,) * 5)
    sound = Losses((0.4,) * 15 + (1.5,) * 5, ruined.targets, ruined.scores)
    assert [verdict_on((before, x), (None, None)) for x in (ruined, sound)] == ["worse", "better"]


def test_data_shows_the_two_replies_apart(recipe, tmp_path, capsys):
    recipe = on_pairs(recipe, tmp_path)
    [(_, *replies)] = zenith.data(recipe, previews=1).previews
    assert replies == [
        ("Aye, it is 0.<|im_end|>", True),
        ("\n(rejected) ", False),
        ("No idea. Ask 0.<|im_end|>", True),
    ]
    assert zenith.data(recipe.but(objective="kto"), previews=2).previews[1][-1] == ("(bad)", False)
    for objective in ("dpo", "kto"):
        data_command.command(settings=recipe.but(objective=objective), dump=True)
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    pair, good, bad = rows[0], rows[40], rows[41]
    assert (good["label"], good["labels"][:-1]) == (True, pair["labels"])
    assert (bad["label"], bad["labels"][:-1]) == (False, pair["rejected_labels"])


@pytest.mark.parametrize(
    ("before", "after", "is_named"), [("abc", "xxx", True), ("abc", "xxy", False), ("aaa", "xxx", False)]
)
def test_one_reply_to_every_prompt_is_named(recipe, tmp_path, before, after, is_named):
    advisor = Advisor.of(prepare(on_pairs(recipe, tmp_path)), {"max_steps": 4})
    advice = advisor.advice(None, [], list(map(ReplyPair, "123", before, after)))
    assert ("the same reply. Try --max_steps 2, or --learning_rate 0.001" in str(advice)) == is_named


def test_a_plan_counts_the_replies_whose_length_is_measured(recipe, tmp_path, monkeypatch):
    pace = Pace(0, 1e-20, 0, per_reply_token=1)
    monkeypatch.setattr("zenith.trainer.preflight.plan_report.rated_pace", lambda *_: pace)
    simpo, sft = (
        zenith.plan(on_pairs(recipe, tmp_path, device="auto", **settings), hardware="h100")
        for settings in ({"objective": "simpo"}, {"ignore_fields": "rejected"})
    )
    assert simpo.seconds - sft.seconds == pytest.approx(2 * 256, abs=0.1)


def test_a_plan_offers_no_layout_that_would_be_refused():
    odd = {"num_hidden_layers": 3, "num_attention_heads": 3, "num_key_value_heads": 3, "hidden_size": 768}
    shape = PRESETS["gpt-4m"] | odd | {"max_position_embeddings": 2**20}
    huge = zenith.Recipe(architecture=shape, max_seq_length=2**19, global_batch_size=1)
    offers = {
        name: {x for remedy in plan.remedies for x in remedy.settings}
        for name in ("sft", "dpo")
        for plan in [zenith.plan(huge.but(objective=name), hardware="8GB", devices=8)]
    }
    assert "context_parallel_size" in offers["sft"] - offers["dpo"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"context_parallel_size": 2}, "dpo cannot run with context_parallel_size"),
        ({"use_ring_attention": True}, "dpo cannot run with use_ring_attention"),
        ({"loss_type": "sigmod"}, "Did you mean sigmoid"),
        ({"loss_type": "ipo,sft", "loss_weights": [1]}, "one number for each"),
        ({"label_smoothing": 0.1}, "--loss_type robust"),
        ({"simpo_gamma": 1}, "simpo_gamma is for simpo, and this run's objective is dpo"),
        ({"objective": "sft"}, "--ignore_fields rejected"),
        ({"ignore_fields": "rejected", "beta": 0.2}, "objective is sft"),
        ({"beta": 0}, "beta 0"),
        ({"objective": "kto", "global_batch_size": 1}, "--global_batch_size 2 or more"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused(recipe, tmp_path, settings, cause):
    with pytest.raises(zenith.InputError, match=cause):
        zenith.plan(on_pairs(recipe, tmp_path, **settings))


def test_pairs_are_not_sharded_where_transformers_computes(recipe, tmp_path):
    recipe = on_pairs(recipe, tmp_path, base_model=save_tiny(tmp_path / "gpt2", "gpt2"), shard=True)
    with pytest.raises(zenith.InputError, match="dpo cannot run with shard on a model that transformers"):
        zenith.plan(recipe)
