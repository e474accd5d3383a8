"""Distillation on more families, layouts and real models than tests/ has time for."""

import csv
import json
from itertools import cycle
from pathlib import Path
from typing import Any

import pytest

import zenith
from outside import hub_model
from ranks import train_on
from running import metrics_of
from tiny import CHATML, EXAMPLE_CHATS, read_json, save_tiny

METHODS = {"use_qlora": True}, {"use_lora": True}, {}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_moe": {"head_dim": 8},
    "gemma3_text": {"head_dim": 8, "sliding_window": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "zaya": {},
    "gpt2": {},
    "cohere": {"logit_scale": 0.7},
}


@pytest.fixture
def distill(recipe: zenith.Recipe, tmp_path: Path) -> zenith.Recipe:
    teacher = save_tiny(tmp_path / "teacher", "qwen2", hidden_size=96, initializer_range=0.2)
    return recipe.but(teacher=str(teacher), on_policy=0.5, max_completion_length=6)


def losses_of(recipe: zenith.Recipe) -> list[float]:
    return [row["loss"] for row in metrics_of(recipe)]


@pytest.mark.parametrize(("family", "method"), list(zip(FAMILIES, cycle(METHODS))), ids=str)
def test_a_family_learns_from_its_own_kind(
    distill: zenith.Recipe, tmp_path: Path, family: str, method: dict[str, bool]
) -> None:
    student, teacher = (
        save_tiny(tmp_path / str(spread), family, initializer_range=spread, **FAMILIES[family])
        for spread in (0.1, 0.2)
    )
    assert zenith.train(distill.but(base_model=student, teacher=teacher, **method)).verdict == "better"


@pytest.mark.parametrize("has_own_tokens", [False, True])
@pytest.mark.parametrize(
    "layout", [{}, {"shard": True}, {"shard": True, "use_lora": True}, {"pipeline_parallel_size": 2}], ids=str
)
def test_two_ranks_give_one_processs_losses(
    distill: zenith.Recipe, tmp_path: Path, layout: dict[str, Any], has_own_tokens: bool
) -> None:
    one = distill.but(global_batch_size=3, mixed_precision="f32", epochs=None, max_steps=4)
    one = one.but(use_lora=layout.get("use_lora", False))
    if has_own_tokens:
        teacher = save_tiny(tmp_path / "stranger", "llama", chat=False, initializer_range=0.2)
        (teacher / "chat_template.jinja").write_text(CHATML.replace("<|im_end|>", "<|endoftext|>"))
        one = one.but(teacher=teacher, on_policy=None)
    elif "use_lora" not in layout:  # which keeps the data's replies
        rows = [{"prompt": row["instruction"]} for row in read_json(EXAMPLE_CHATS)]
        one = one.but(train_data=rows)
    two = one.but(output_dir=tmp_path / "two", **layout)
    alone, together = zenith.train(one), train_on(2, two)
    assert losses_of(two) == pytest.approx(losses_of(one), rel=1e-4)
    assert together.eval_loss_after == pytest.approx(alone.eval_loss_after, rel=1e-4)


def test_the_defaults_bring_smollm2_closer_to_its_larger_kin(
    smollm_instruct: Path, shared_data: Path, tmp_path: Path
) -> None:
    with (shared_data / "TruthfulQA.csv").open(encoding="utf-8") as file:
        rows = [{"prompt": x["Question"], "response": x["Best Answer"]} for x in csv.DictReader(file)][::7]
    (data := tmp_path / "chats.json").write_text(json.dumps(rows))
    teacher = hub_model("HuggingFaceTB/SmolLM2-360M-Instruct")
    recipe = zenith.Recipe(
        base_model=smollm_instruct,
        teacher=teacher,
        train_data=data,
        use_lora=True,
        output_dir=tmp_path / "run",
    )
    summary = zenith.train(recipe)
    assert (summary.verdict, summary.skipped_steps) == ("better", 0)


def test_a_stream_of_prompts_is_answered_step_by_step(distill: zenith.Recipe, tmp_path: Path) -> None:
    rows = (json.dumps({"prompt": row["instruction"]}) for row in read_json(EXAMPLE_CHATS))
    (data := tmp_path / "prompts.jsonl").write_text("\n".join(rows))
    run = distill.but(train_data=data, streaming=True, on_policy=None, epochs=None, max_steps=2)
    assert zenith.train(run.but(global_batch_size=4, eval_fraction=0)).steps == 2
    assert len(list(Path(run.output_dir, "teacher-replies").iterdir())) == 2


def test_a_real_gguf_teaches_by_its_predictions(
    recipe: zenith.Recipe, smollm_instruct: Path, tmp_path: Path, caplog: pytest.LogCaptureFixture
) -> None:
    zenith.export(smollm_instruct, to="gguf", output=(teacher := tmp_path / "teacher.gguf"), quant="q8_0")
    zenith.data(recipe.but(base_model=smollm_instruct, teacher=teacher, on_policy=0.5))
    assert "The teacher" not in caplog.text
