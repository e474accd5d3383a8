"""Each objective on preferences through a kill and on two ranks, and DPO on every family and from a GGUF.

`make test-long` runs it, and tests/ a part.
"""

import math
from pathlib import Path
from typing import Any

import pytest

import zenith
from every_family import CONFIGS
from families import save_checkpoint
from preferences import (
    assert_resumes_after_a_kill,
    assert_two_ranks_train_as_one,
    loss_and_gradients,
    losses_of,
    on_pairs,
    started,
)
from tiny import save_tiny
from zenith import Recipe
from zenith.objectives.reference import score

LN_2 = pytest.approx(math.log(2), abs=1e-6)


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A short context ends the replies of a random model, which several ranks generate slowly."""
    return save_tiny(tmp_path_factory.mktemp("short-llama"), "llama", max_position_embeddings=64)


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "dpo", "use_lora": True, "lora_dropout": 0.1},
        {"objective": "dpo", "streaming": True},
        {"objective": "kto"},
        {"objective": "orpo", "use_qlora": True},
        {"objective": "simpo"},
    ],
    ids=str,
)
def test_it_resumes_exactly_after_a_kill(recipe: Recipe, tmp_path: Path, settings: dict[str, Any]) -> None:
    assert_resumes_after_a_kill(on_pairs(recipe, tmp_path, **settings))


@pytest.mark.parametrize("objective", ["dpo", "kto", "orpo", "simpo"])
@pytest.mark.parametrize(
    "layout", [{}, {"shard": True}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}], ids=str
)
def test_two_ranks_train_as_one(
    recipe: Recipe, tmp_path: Path, objective: str, layout: dict[str, Any]
) -> None:
    assert_two_ranks_train_as_one(on_pairs(recipe, tmp_path, objective=objective, max_steps=3), **layout)


def test_qlora_trains_sharded(recipe: Recipe, tmp_path: Path) -> None:
    assert_two_ranks_train_as_one(on_pairs(recipe, tmp_path, use_qlora=True, max_steps=3), shard=True)


@pytest.mark.parametrize(("objective", "shard"), [("dpo", False), ("kto", True)])
def test_two_ranks_of_a_model_that_transformers_computes(
    recipe: Recipe, tmp_path: Path, objective: str, shard: bool
) -> None:
    base = save_tiny(tmp_path / "gpt2", "gpt2", max_position_embeddings=64)
    recipe = on_pairs(recipe, tmp_path, objective=objective, base_model=base, max_steps=2)
    assert_two_ranks_train_as_one(recipe, shard=shard)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_family_scores_a_pair_as_two_chats(recipe: Recipe, tmp_path: Path, name: str) -> None:
    base = save_checkpoint(tmp_path / "base", CONFIGS[name])
    objective, engine, pairs = started(on_pairs(recipe, tmp_path, base_model=base))
    apart = score(engine, [chat for pair in pairs for chat in pair.branches()])
    assert score(engine, pairs).flatten().tolist() == pytest.approx(apart.flatten().tolist(), rel=1e-4)
    loss, gradients = loss_and_gradients(objective, engine, pairs)
    assert float(loss) == LN_2
    assert 0 < sum(float(x.norm()) for x in gradients.values() if x is not None) < math.inf


def test_a_gguf_trains_and_is_exported(recipe: Recipe, tmp_path: Path) -> None:
    zenith.export(recipe.base_model, to="gguf", output=tmp_path / "base.gguf", quant="q8_0")
    recipe = on_pairs(recipe, tmp_path, base_model=tmp_path / "base.gguf", use_qlora=True)
    summary = zenith.train(recipe.but(mixed_precision="bf16"))
    assert (losses_of(recipe)[0], summary.score_before, summary.verdict) == (LN_2, 0.5, "better")
    assert "model.gguf" in summary.outputs
    assert zenith.export(recipe.output_dir, to="gguf", output=tmp_path / "a.gguf", quant="f16").kl < 1e-3


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_test_data_decides_where_nothing_is_held_out(recipe: Recipe, tmp_path: Path, objective: str) -> None:
    recipe = on_pairs(recipe, tmp_path, objective=objective, eval_fraction=0, use_lora=True)
    *rows, a, b, c, d = Path(recipe.train_data[0]).read_text().splitlines(keepends=True)
    Path(recipe.train_data[0]).write_text("".join(rows))
    (tmp_path / "test.jsonl").write_text(a + b + c + d)
    summary = zenith.train(recipe.but(test_data=tmp_path / "test.jsonl"))
    assert (summary.score_before, summary.score_after, summary.verdict) == (0.5, 1, "better")
