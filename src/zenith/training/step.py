"""One step: its samples in as many passes as they need, then one update."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from zenith.kernels.dropout import random_keys
from zenith.model.batch import MicroBatch, PassLimit
from zenith.model.language_model import LanguageModel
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
    model: LanguageModel,
    optimizer: Optimizer,
    passes: Iterable[MicroBatch],
    targets: int,
    rate: float,
    accepts: Callable[[float, float], bool] = is_finite,
) -> StepResult:
    loss = accumulate_gradients(model, passes, targets)
    grad_norm = optimizer.clip_gradients()
    applied = accepts(loss, grad_norm)
    if applied:
        optimizer.step(rate)
    optimizer.zero_grad()
    return StepResult(loss, grad_norm, applied, model.conclude_step(applied))


def accumulate_gradients(model: LanguageModel, passes: Iterable[MicroBatch], targets: int) -> float:
    """Every pass is divided by the whole step's targets, so how the step is cut cannot matter."""
    total = torch.zeros((), device=model.kernels.device)
    for batch in passes:
        loss = model.loss(batch) / targets
        loss.backward()
        total += loss.detach()
    return total.item()


@dataclass(frozen=True)
class Packing:
    """Cuts a step's samples into passes."""

    limit: PassLimit
    device: torch.device
    seed: int

    def passes(self, step: int, samples: Sequence[Sample]) -> Iterator[MicroBatch]:
        for indices in self.limit.pack(samples):
            keys = [random_keys((self.seed, step, index), len(samples[index])) for index in indices]
            yield MicroBatch.of([samples[index] for index in indices], self.device, keys)
