"""One step: its samples in as many passes as they need, then one update."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zenith.kernels.dropout import random_keys
from zenith.model.batch import MicroBatch
from zenith.parallel.engine import Engine
from zenith.spec.sample import Sample
from zenith.training.optimizer import Optimizer


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    applied: bool
    details: Mapping[str, Any]  # the model's own metrics


def is_finite(loss: float, grad_norm: float) -> bool:
    return math.isfinite(loss) and math.isfinite(grad_norm)


def train_step(
    engine: Engine,
    optimizer: Optimizer,
    passes: Iterable[MicroBatch],
    targets: int,
    rate: float,
    accepts: Callable[[float, float], bool] = is_finite,
) -> StepResult:
    loss = accumulate_gradients(engine, passes, targets)
    grad_norm = optimizer.clip_gradients()
    applied = accepts(loss, grad_norm)
    if applied:
        optimizer.step(rate)
    optimizer.zero_grad()
    return StepResult(loss, grad_norm, applied, engine.model.conclude_step(applied))


def accumulate_gradients(engine: Engine, passes: Iterable[MicroBatch], targets: int) -> float:
    """Every pass is divided by the whole step's targets, so how the step is cut cannot matter."""
    total = torch.zeros((), device=engine.model.kernels.device)

    def objective(batch: MicroBatch) -> Tensor:
        loss = engine.model.loss(batch) / targets
        total.add_(loss.detach())
        return loss

    engine.backpropagate(passes, objective)
    return engine.add_up(total).item()


def passes_of(engine: Engine, samples: Sequence[Sample], seed: int, step: int) -> Iterator[MicroBatch]:
    keys = [random_keys((seed, step, index), len(sample)) for index, sample in enumerate(samples)]
    return engine.passes(samples, keys)
