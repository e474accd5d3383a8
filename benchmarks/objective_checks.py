"""Each objective beside the features that were made for sft: `launch`, blends, branches and experts."""

from pathlib import Path
from typing import Any

import pytest

import zenith
from corpora import write_jsonl
from preferences import losses_of, pairs
from ranks import train_on
from rewarded import low_tokens_recipe
from tiny import save_tiny
from zenith import Recipe


@pytest.fixture(params=["dpo", "kto", "orpo", "simpo", "distill", "grpo"])
def run(request: pytest.FixtureRequest, tmp_path: Path) -> Recipe:
    """Its rows are in two files. A short context ends the replies of a random model."""
    base = save_tiny(tmp_path / "base", "llama", max_position_embeddings=64)
    rows: list[dict[str, str]] = pairs()
    own: dict[str, Any] = {}
    if request.param == "distill":
        teacher = save_tiny(tmp_path / "teacher", "qwen2", initializer_range=0.2)
        own = {"teacher": teacher, "on_policy": 0.5, "max_completion_length": 6}
    if request.param == "grpo":
        reward = low_tokens_recipe(base, tmp_path).reward
        own = {"reward": reward, "num_generations": 4, "max_completion_length": 6, "beta": 0.1}
    if own:
        rows = [{"prompt": row["prompt"]} for row in rows]
    return Recipe(
        objective=request.param,
        base_model=base,
        train_data=[write_jsonl(tmp_path / f"{at}.jsonl", rows[at::2]) for at in range(2)],
        output_dir=tmp_path / "one",
        global_batch_size=4,
        max_steps=4,
        learning_rate=3e-4,
        eps=1e-5,
        keep="last",
        device="cpu",
        mixed_precision="f32",
        **own,
    )


def close_to(recipe: Recipe) -> Any:
    return pytest.approx(losses_of(recipe), rel=2e-3, abs=1e-5)


def test_a_launched_blend_gives_one_processs_losses(run: Recipe, tmp_path: Path) -> None:
    run = run.but(data_weights=[3, 1], use_lora=True)
    assert len(zenith.train(run).source_losses) == 2
    zenith.launch(two := run.but(output_dir=tmp_path / "two", shard=True), nproc=2)
    assert losses_of(two) == close_to(run)


def test_a_branch_goes_on_as_its_trunk_does(run: Recipe, tmp_path: Path) -> None:
    trunk = zenith.train(run.but(checkpoint_every=2, keep_every=2))
    branch = Recipe(branch_from=f"{run.output_dir}:2", output_dir=tmp_path / "branch")
    summary = zenith.train(branch)
    assert losses_of(branch)[-2:] == losses_of(run)[-2:]
    assert summary.objective_score == trunk.objective_score


def test_expert_parallel_gives_one_processs_losses(run: Recipe, tmp_path: Path) -> None:
    run = run.but(base_model=save_tiny(tmp_path / "experts", "mixtral", max_position_embeddings=64))
    zenith.train(run)
    train_on(2, two := run.but(output_dir=tmp_path / "two", expert_parallel_size=2))
    assert losses_of(two) == close_to(run)
