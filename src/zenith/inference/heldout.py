"""The loss on held-out samples, kept sample by sample so that two models compare in pairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from zenith.kernels.devices import tokens_per_pass
from zenith.model.batch import MicroBatch, PassLimit
from zenith.model.language_model import LanguageModel
from zenith.spec.sample import Sample


@dataclass(frozen=True)
class Losses:
    sums: tuple[float, ...]  # over each sample's targets
    targets: tuple[int, ...]

    @property
    def mean(self) -> float:
        """Per target. Infinite, never NaN, for a broken model, so that it compares as the worst."""
        mean = sum(self.sums) / sum(self.targets)
        return mean if math.isfinite(mean) else math.inf


def measure(model: LanguageModel, samples: Sequence[Sample], limit: PassLimit | None = None) -> Losses:
    limit = limit or PassLimit(tokens_per_pass(model.kernels.device))
    sums = [0.0] * len(samples)
    for indices in limit.pack(samples):
        chosen = [samples[index] for index in indices]
        losses = model.target_losses(MicroBatch.of(chosen, model.kernels.device)).cpu().double()
        for index, part in zip(indices, losses.split([x.target_count for x in chosen]), strict=True):
            sums[index] = part.sum().item()
    return Losses(tuple(sums), tuple(sample.target_count for sample in samples))
