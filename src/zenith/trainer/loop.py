"""The training loop: step, evaluate, log, save. It knows no file format, model family or device."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any

from zenith.config.errors import InputError, TransientError
from zenith.config.sample import Sample
from zenith.corpus.sources.source import SampleSource
from zenith.objectives.objective import Objective
from zenith.parallel.dealing import SizedSamples
from zenith.parallel.engine import Engine
from zenith.parallel.world import World
from zenith.runs.step_report import StepReport
from zenith.runs.summary import PAUSED
from zenith.trainer.checkpoints import Checkpoints
from zenith.trainer.monitoring.monitor import Monitor
from zenith.trainer.monitoring.pace import Throughput
from zenith.trainer.monitoring.stopping import StepCallback, StopRequested, StopSignal
from zenith.trainer.optimizer import Optimizer
from zenith.trainer.progress import Progress
from zenith.trainer.schedule import Schedule
from zenith.trainer.step import StepResult, micro_batches_of, train_step

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 600  # where no interval in steps is set


@dataclass(frozen=True)
class Cadence:
    eval_every: int
    checkpoint_every: int | None
    patience: int | None
    saves_in_background: bool = False
    pauses: frozenset[int] = frozenset()  # steps


@dataclass
class Loop:
    engine: Engine
    objective: Objective
    optimizer: Optimizer
    schedule: Schedule
    seed: int
    cadence: Cadence
    checkpoints: Checkpoints
    monitor: Monitor
    scales_loss: bool = False
    held_out_sources: Sequence[str] = ()  # that of each held-out sample, in a blend
    progress: Progress = field(default_factory=Progress)
    _saved_step: int = 0
    _saved_at: float = field(default_factory=time.monotonic)

    @property
    def world(self) -> World:
        return self.engine.world

    @property
    def out_of_patience(self) -> bool:
        return self.cadence.patience is not None and self.progress.since_best >= self.cadence.patience

    @property
    def is_done(self) -> bool:
        return self.progress.step >= self.schedule.steps or self.out_of_patience

    def resume(self) -> None:
        self.progress = self.checkpoints.resume(
            self.optimizer,
            lambda step, folder: self.monitor.log_event(
                "damaged_checkpoint", f"Passing over {folder}.", step
            ),
        )
        self._saved_step = self.progress.step
        self.world.on_rank_0(lambda: self.monitor.run_logger.metrics.cut_back(self.progress.step))

    def begin_at(self, progress: Progress) -> None:
        """Goes on from another run's checkpoint, which the optimiser holds, and saves it as its own."""
        self.progress, self._saved_step = progress, progress.step
        with self.monitor.heartbeat.during("saving"):
            self.checkpoints.save(self.optimizer, progress)

    def run(
        self,
        source: SampleSource,
        batch_size: int,
        held_out: Sequence[Sample],
        stop: StopSignal,
        on_step: StepCallback,
    ) -> None:
        """Trains to the end. However it is stopped, short of a failure, the last whole step is saved."""
        if self.progress.source_state:
            source.restore(self.progress.source_state)
        steps = source.steps(batch_size, self.progress.step + self.progress.data_lead)
        try:
            while not self.is_done:
                step, samples = self.progress.step + 1, next(steps)
                caused_divergence = self.monitor.recovery.done.skips(step)
                row = self._skip(step) if caused_divergence else self._step(step, samples, stop)
                self.monitor.heartbeat.step_done(step)
                if self.progress.guard.has_diverged:
                    self.monitor.log(row)
                    self.monitor.roll_back(self.progress.guard, self.checkpoints)
                if held_out and self._is_time_to_evaluate():
                    try:
                        row |= self._evaluate(held_out)
                    except InputError:  # the step is saved below, so a resume will not log it
                        self.monitor.log(row)
                        raise
                self.monitor.log(row)
                self._save_if_due(source)
                on_step(row)
                if step in self.cadence.pauses:
                    raise StopRequested(PAUSED)
        except (StopRequested, InputError):
            self._save(source)
            raise
        except TransientError:
            if self.world.size == 1:  # other ranks may not have met it, and would never join the save
                self._save(source)
            raise
        self._save(source)

    def _step(self, step: int, samples: Sequence[Sample], stop: StopSignal) -> dict[str, Any]:
        guard, started = self.progress.guard, time.perf_counter()
        work = self.objective.step(self.engine, SizedSamples.of(samples, self.world), step)
        samples = SizedSamples.of(work.samples, self.world)
        work = replace(work, samples=samples)
        # Told of no targets, the guard refuses only what is not finite.
        targets = int(samples.targets.sum()) if self.objective.has_steady_loss else 0
        accepts = partial(guard.accepts, targets=targets, sigmas=self.monitor.sigmas)

        def attempt(loss_scale: float) -> StepResult:
            batches = micro_batches_of(self.engine, samples, self.seed, step)
            batches, rate = stop.watching(self.monitor.timing(batches), self.world), self.schedule.rate(step)
            return train_step(self.engine, self.optimizer, work, batches, rate, accepts, loss_scale)

        result = self._with_repeats(attempt)
        tokens, seconds = work.sampled_tokens or int(samples.lengths.sum()), time.perf_counter() - started
        guard = guard.after(step, result.loss, result.grad_norm, targets, result.applied)
        self.progress = self.progress.after_step(tokens, seconds, result.applied, guard)
        if not result.applied:
            self.monitor.note_skip(result.loss, result.grad_norm, guard)
        # The speed of sampling goes by the replies' lengths, and says nothing of the machine.
        self.monitor.mind_pace(step, Throughput() if work.sampled_tokens else Throughput(tokens, seconds, 1))
        reward = work.metrics.get("reward")
        StepReport(step, self.schedule.steps, result.loss, tokens, seconds, reward).send(logger)
        return self._row(result.loss, result.grad_norm, round(tokens / seconds, 1)) | {
            **work.metrics,
            **result.details,
        }

    def _with_repeats(self, attempt: Callable[[float], StepResult]) -> StepResult:
        """Repeats a step that runs out of memory or overflows fp16, so that neither costs its samples."""

        def within_memory(loss_scale: float) -> StepResult:
            return self.engine.within_memory(partial(attempt, loss_scale))

        if not self.scales_loss:
            return within_memory(1)
        result, loss_scale = self.progress.loss_scale.take_step(within_memory)
        self.progress = replace(self.progress, loss_scale=loss_scale)
        return replace(result, details={**result.details, "loss_scale": loss_scale.value})

    def _skip(self, step: int) -> dict[str, Any]:
        self.progress = self.progress.after_step(0, 0.0, False, self.progress.guard.at(step))
        return self._row(math.nan, math.nan, math.nan)

    def _row(self, loss: float, grad_norm: float, speed: float) -> dict[str, Any]:
        return {
            "step": self.progress.step,
            "loss": loss,
            "lr": self.schedule.rate(self.progress.step),
            "grad_norm": grad_norm,
            "tokens": self.progress.tokens,
            "tokens_per_second": speed,
        }

    def _is_time_to_evaluate(self) -> bool:
        step = self.progress.step
        return (
            step % self.cadence.eval_every == 0 or step == self.schedule.steps or step in self.cadence.pauses
        )

    def _evaluate(self, held_out: Sequence[Sample]) -> dict[str, float]:
        with self.monitor.heartbeat.during("evaluating"):
            losses = self.objective.measure(self.engine, held_out)
        self.progress = self.progress.after_measuring(losses)
        scores = {str(self.objective.metric): fmean(losses.scores)} if losses.scores else {}
        logger.info("%s", self.objective.describe(losses, f"at step {self.progress.step}"))
        scores |= {f"loss/{name}": loss for name, loss in losses.by_source(self.held_out_sources).items()}
        return {"eval_loss": losses.mean} | {f"eval_{name}": score for name, score in scores.items()}

    def _is_time_to_save(self) -> bool:
        step, best = self.progress.step, self.progress.best
        if self.checkpoints.is_permanent(step) or (best is not None and best.step == step):
            return True
        if self.cadence.checkpoint_every is not None:
            return step % self.cadence.checkpoint_every == 0
        return self._is_time_to_evaluate() or self.world.any(
            time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
        )

    def _save_if_due(self, source: SampleSource) -> None:
        self.checkpoints.writer.check()
        in_background = self.cadence.saves_in_background and not self.is_done
        if self._is_time_to_save():
            self._save(source, in_background)
        elif in_background:
            self.checkpoints.writer.reserve((key, x) for key, x, _ in self.optimizer.to_save())

    def _save(self, source: SampleSource, in_background: bool = False) -> None:
        with self.monitor.heartbeat.during("saving"):
            if self.progress.step == self._saved_step:
                self.checkpoints.writer.finish()
                return
            self.progress = replace(self.progress, source_state=source.state())
            healthy = self.monitor.healthy_checkpoint(self.progress.guard, self.checkpoints)
            self.checkpoints.save(self.optimizer, self.progress, healthy, in_background)
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()
