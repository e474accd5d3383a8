"""What `train` checks before it loads a weight: that it can do what is asked, and that the run will fit."""

import logging
import os

from zenith.api.forecast import (
    Forecast,
    foresee,
    inventory_of,
    notice_idle_parallelism,
    shortfall,
    warn_of,
)
from zenith.api.preparation import Preparation
from zenith.kernels.plain import Kernels
from zenith.planning.extent import Extent
from zenith.planning.job import Job
from zenith.planning.machine import this_machine
from zenith.planning.remedies import remedies
from zenith.spec.errors import InputError
from zenith.spec.recipe import Recipe
from zenith.spec.wording import size_text, train_command

logger = logging.getLogger(__name__)

_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size")


def check_runnable(recipe: Recipe) -> None:
    if not recipe.train_data and not recipe.mock_data:
        raise InputError("There is nothing to train on. Pass --train_data FILE, or --mock_data.")
    if split := [name for name in _SIZES if getattr(recipe, name) > 1]:
        raise InputError(
            f"{split[0]} is {getattr(recipe, split[0])}, but this Zenith trains on one device. "
            f"Pass {' '.join(f'--{name} 1' for name in split)}. `zenith plan` takes the sizes as they are."
        )
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("This Zenith trains on one device. Start it as one process, without torchrun.")
    notice_idle_parallelism(recipe, devices=1)
    if recipe.architecture and recipe.adapts:
        logger.warning("An adapter on random weights learns little. It serves to try out memory and speed.")


def forecast_here(prepared: Preparation, kernels: Kernels) -> Forecast:
    model = inventory_of(prepared.recipe, prepared.base, prepared.new_tokens)
    return foresee(
        Job(prepared.recipe, model, Extent.of(prepared.corpus), this_machine(kernels)), prepared.base
    )


def admit(forecast: Forecast, asked: Recipe) -> None:
    """Shows the short plan, or refuses a run that cannot fit."""
    job, fit = forecast.job, forecast.fit
    if not fit.fits:
        raise InputError(f"The run does not fit: {shortfall(forecast)}. {_advice(job, asked)}")
    passes = job.passes(fit.limit)
    logger.info(
        "Plan: %s parameters, %s tokens a step in %s%s, about %s of %s of memory, up to %s of disk.",
        f"{job.model.parameters:,}",
        f"{job.data.step_tokens(job.recipe.global_batch_size):,}",
        "1 pass" if passes == 1 else f"{passes} passes",
        " with gradient checkpointing" * fit.checkpointing,
        size_text(fit.memory.total),
        size_text(job.machine.memory),
        size_text(forecast.checkpoint_bytes + forecast.output_bytes),
    )
    warn_of(forecast)


def _advice(job: Job, asked: Recipe) -> str:
    found = [remedy for remedy in remedies(job) if remedy.devices == 1]
    if not found:
        return "No setting makes it fit. Choose a smaller model, or a larger machine."
    changes = "".join(f"\n  {remedy.describe(devices=1)}" for remedy in found)
    command = train_command(None, asked.asked(), found[0].settings)
    return f"It would with any of these, best first:{changes}\nThe first, as a command:\n  {command}"
