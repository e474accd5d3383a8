"""Preference data that a tiny model can learn, and an objective that is ready for a step on it."""

import signal
from pathlib import Path

import pytest
import torch

import zenith
from corpora import write_jsonl
from ranks import on_ranks, train_on, train_with_event
from running import assert_same_run, events_of, final_weights, metrics_of
from tiny import cpu_kernels
from zenith.formats.loading import load_base
from zenith.model.batch import MicroBatchLimit
from zenith.objectives.objective import RunContext
from zenith.parallel.engine import Engine
from zenith.runs.folder import RunFolder
from zenith.trainer.prepare import prepare
from zenith.trainer.step import accumulate_gradients


def pairs(count=40):
    return [
        {
            "prompt": f"What is {n} and {n * 37 % 101}{' again' * (n % 3)}?",
            "chosen": f"Aye, it is {n + n * 37 % 101}.",
            "rejected": f"No idea{', sorry' * (n % 4)}. Ask {n}.",
        }
        for n in range(count)
    ]


def on_pairs(recipe, tmp_path, **settings):
    data = write_jsonl(tmp_path / "pairs.jsonl", pairs())
    quick = {"epochs": None, "max_steps": 4, "mixed_precision": "f32"}
    return recipe.but(train_data=data, **quick | settings)


def started(recipe, tokens=4096):
    """Returns the objective, an engine on which all weights train, and the first step's samples."""
    prepared = prepare(recipe.but(max_steps=1, eval_fraction=0))
    engine = Engine(load_base(prepared.base, cpu_kernels(), trainable=True), MicroBatchLimit(tokens))
    folder = RunFolder(Path(recipe.output_dir))
    folder.path.mkdir(exist_ok=True)
    prepared.objective.start(
        engine, RunContext(prepared.recipe, prepared.base, prepared.corpus, folder, list)
    )
    return prepared.objective, engine, next(prepared.corpus.steps(prepared.recipe.global_batch_size))


def loss_and_gradients(objective, engine, samples):
    step = objective.step(engine, samples)
    losses = accumulate_gradients(engine, step, engine.micro_batches(step.samples))
    return losses["loss"], {name: weight.grad for name, weight in engine.weights.tensors.items()}


@torch.no_grad()
def move(weights):
    """Changes named weights as training would, by amounts that follow from their names."""
    for name, weight in weights.items():
        generator = torch.Generator().manual_seed(sum(name.encode()))
        weight += 0.02 * torch.randn(weight.shape, generator=generator)


def losses_of(recipe):
    return [row["loss"] for row in metrics_of(recipe)]


def assert_resumes_after_a_kill(recipe):
    """Bit for bit, and with no reply scored twice. The kill may catch the newest checkpoint half written."""
    whole = recipe.but(checkpoint_every=2, max_steps=6, keep="last")
    killed = whole.but(output_dir=f"{recipe.output_dir}-killed")
    train_on(1, whole)
    with pytest.raises(EOFError):
        on_ranks(1, train_with_event, killed, 0, 5, signal.SIGKILL)
    scored = [file.stat().st_mtime_ns for file in Path(killed.output_dir).glob("reference.npz")]
    assert len(scored) == (recipe.objective in ("dpo", "kto"))
    train_on(1, killed)
    assert events_of(killed, "resume") in (["after step 2"], ["after step 4"])
    assert_same_run(whole, killed)
    assert [file.stat().st_mtime_ns for file in Path(killed.output_dir).glob("reference.npz")] == scored


def assert_two_ranks_train_as_one(recipe, **layout):
    """A step of three leaves one rank a micro-batch short."""
    alone = recipe.but(eps=1e-5, keep="last", global_batch_size=3, batch_size=1)
    split = alone.but(output_dir=f"{recipe.output_dir}-split", **layout)
    assert zenith.train(alone).eval_loss_after == pytest.approx(train_on(2, split).eval_loss_after, abs=1e-4)
    assert losses_of(alone) == pytest.approx(losses_of(split), abs=1e-4)
    torch.testing.assert_close(final_weights(alone), final_weights(split), atol=2e-4, rtol=0)
