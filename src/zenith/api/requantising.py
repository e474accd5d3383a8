"""Rounding a tuned model again can erase what it learnt, so the file that was written is measured."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from zenith.formats.gguf.writer import GgufPlan
from zenith.formats.loading import load_model
from zenith.formats.source import open_model
from zenith.inference.heldout import measure
from zenith.kernels.plain import Kernels
from zenith.parallel.engine import Engine
from zenith.runs.atomic import whole_file
from zenith.runs.summary import ENOUGH_KEPT, Export
from zenith.spec.exports import Quant
from zenith.spec.sample import Sample

logger = logging.getLogger(__name__)

_UNMEASURED: Quant = "q8_0"  # the smallest that can be trusted without looking
_BY_SIZE: tuple[Quant, ...] = ("q4_0", "q4_k_m", "q5_k_m", "q6_k", "q8_0", "f16")


@dataclass(frozen=True)
class Yardstick:
    """A run's held-out samples, and its losses on them."""

    samples: Sequence[Sample]
    base_loss: float
    trained_loss: float
    kernels: Kernels

    def judge(self, path: Path, quant: Quant | None) -> Export:
        return Export(quant, self.base_loss, self.trained_loss, self._loss(path))

    def _loss(self, path: Path) -> float | None:
        written = open_model(str(path))
        weights = sum(torch.Size(shape).numel() for shape in written.weights.shapes.values())
        if written.quantized or weights * self.kernels.dtype.itemsize < psutil.virtual_memory().available:
            try:
                return measure(Engine(load_model(written, self.kernels)), self.samples).mean
            except torch.OutOfMemoryError:
                pass
        logger.warning("There is too little memory to measure the model that was written.")
        return None


def write_gguf(plan: GgufPlan, path: Path, quant: Quant | None, yardstick: Yardstick | None) -> Export:
    """With no `quant`: in the smallest type that keeps nine tenths of the gain."""
    has_gain = yardstick is not None and yardstick.trained_loss < yardstick.base_loss
    if quant or not has_gain:
        return _write(plan, path, quant or _UNMEASURED, yardstick)
    with whole_file(path) as trial:
        for candidate in _BY_SIZE:
            trial.unlink(missing_ok=True)
            written = _write(plan, trial, candidate, yardstick)
            if written.kept is None:
                return written if candidate == "f16" else _write(plan, trial, _UNMEASURED, None)
            logger.info("In %s the held-out loss is %.4f.", candidate, written.exported_loss)
            if written.kept >= ENOUGH_KEPT:
                break
        return written


def _write(plan: GgufPlan, path: Path, quant: Quant, yardstick: Yardstick | None) -> Export:
    logger.info("Writing the model in %s, %.1f GB.", quant, plan.size(quant) / 1e9)
    plan.write(path, quant)
    return yardstick.judge(path, quant) if yardstick else Export(quant)
