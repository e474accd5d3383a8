"""The loop: step, measure, log, save. It knows no file format, model family or device."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from zenith.inference.heldout import measure
from zenith.parallel.engine import Engine
from zenith.parallel.world import World
from zenith.runs.logs import EventLog, MetricsLog
from zenith.runs.step_report import StepReport
from zenith.spec.errors import InputError, RunError
from zenith.spec.sample import Sample
from zenith.training.checkpoints import Checkpoints
from zenith.training.optimizer import Optimizer
from zenith.training.progress import Progress
from zenith.training.schedule import Schedule
from zenith.training.step import passes_of, train_step
from zenith.training.stopping import StopRequested, StopSignal

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 600  # where no interval in steps is set
_MOST_SKIPPED_IN_A_ROW = 25


@dataclass(frozen=True)
class Cadence:
    eval_every: int
    checkpoint_every: int | None
    patience: int | None


@dataclass
class Loop:
    engine: Engine
    optimizer: Optimizer
    schedule: Schedule
    seed: int
    cadence: Cadence
    checkpoints: Checkpoints
    metrics: MetricsLog
    events: EventLog
    progress: Progress = field(default_factory=Progress)
    _saved_step: int = 0
    _saved_at: float = field(default_factory=time.monotonic)

    @property
    def world(self) -> World:
        return self.engine.world

    @property
    def out_of_patience(self) -> bool:
        return self.cadence.patience is not None and self.progress.since_best >= self.cadence.patience

    def resume(self) -> None:
        self.world.by_leader(self.events.mend)
        self.progress = self.checkpoints.resume(
            self.optimizer, lambda folder: self._report("damaged_checkpoint", f"Passing over {folder}.")
        )
        self._saved_step = self.progress.step
        self.world.by_leader(lambda: self.metrics.cut_back(self.progress.step))

    def run(self, steps: Iterator[list[Sample]], held_out: Sequence[Sample], stop: StopSignal) -> None:
        """Trains to the end. However it is stopped, short of a failure, the last whole step is saved."""
        try:
            while self.progress.step < self.schedule.steps and not self.out_of_patience:
                row = self._step(next(steps), stop)
                if held_out and self._is_time_to_measure():
                    row["eval_loss"] = self._measure(held_out)
                self.world.by_leader(partial(self.metrics.append, row))
                if self._is_time_to_save():
                    self._save()
        except (StopRequested, InputError):
            self._save()
            raise
        self._save()

    def _step(self, samples: list[Sample], stop: StopSignal) -> dict[str, Any]:
        step, started = self.progress.step + 1, time.perf_counter()
        rate, targets = self.schedule.rate(step), sum(sample.target_count for sample in samples)
        passes = stop.watching(passes_of(self.engine, samples, self.seed, step))
        result = train_step(self.engine, self.optimizer, passes, targets, rate)
        tokens, seconds = sum(map(len, samples)), time.perf_counter() - started
        self.progress = self.progress.after_step(tokens, seconds, result.applied)
        if not result.applied:
            self._note_skip(
                f"Skipped step {step}: loss {result.loss:.4g}, gradient norm {result.grad_norm:.4g}."
            )
        StepReport(step, self.schedule.steps, result.loss, tokens, seconds).send(logger)
        return {
            "step": step,
            "loss": result.loss,
            "lr": rate,
            "grad_norm": result.grad_norm,
            "tokens": self.progress.tokens,
            "tokens_per_second": round(tokens / seconds, 1),
            **result.details,
        }

    def _note_skip(self, detail: str) -> None:
        self._report("skipped_step", detail)
        if self.progress.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise RunError(
                f"{self.progress.skipped_in_a_row} steps in a row were not finite: the model has diverged. "
                "Start again with a lower --learning_rate, or with --mixed_precision f32."
            )

    def _is_time_to_measure(self) -> bool:
        return self.progress.step % self.cadence.eval_every == 0 or self.progress.step == self.schedule.steps

    def _measure(self, held_out: Sequence[Sample]) -> float:
        losses = measure(self.engine, held_out)
        self.progress = self.progress.after_measuring(losses)
        logger.info("Held-out loss at step %d: %.4f", self.progress.step, losses.mean)
        return losses.mean

    def _is_time_to_save(self) -> bool:
        step, best = self.progress.step, self.progress.best
        if self.checkpoints.is_permanent(step) or (best is not None and best.step == step):
            return True
        if self.cadence.checkpoint_every is not None:
            return step % self.cadence.checkpoint_every == 0
        return self._is_time_to_measure() or self.world.share(
            time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
        )

    def _save(self) -> None:
        if self.progress.step != self._saved_step:
            self.world.by_leader(self.metrics.sync)
            self.checkpoints.save(self.optimizer, self.progress)
            self._saved_step, self._saved_at = self.progress.step, time.monotonic()

    def _report(self, kind: str, detail: str) -> None:
        logger.warning("%s", detail)
        if self.world.leads:
            self.events.record(kind, detail)
