"""One attempt at a run: from wherever its folder stands, to its end or to a stop."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from zenith.api.outputs import Outputs, remove_outputs, write_outputs
from zenith.api.preparation import Preparation
from zenith.api.previews import Previews
from zenith.api.requantising import Yardstick
from zenith.api.trainee import Trainee
from zenith.api.watching import explain
from zenith.inference.feelings import score_feelings
from zenith.inference.heldout import Losses, measure
from zenith.kernels.devices import choose_kernels, peak_memory
from zenith.kernels.plain import Kernels
from zenith.parallel.engine import Engine
from zenith.parallel.world import World
from zenith.runs.document import Document
from zenith.runs.folder import RunFolder
from zenith.runs.summary import Reply, Summary, Verdict
from zenith.spec.defaults import ResolvedRecipe
from zenith.spec.errors import ExitCode, InputError, RunError, first_line
from zenith.spec.recipe import MachineSettings
from zenith.spec.sample import Sample
from zenith.training.checkpoints import Checkpoints
from zenith.training.loop import Cadence, Loop
from zenith.training.optimizer import Optimizer
from zenith.training.progress import Measurement
from zenith.training.recovery import RolledBack
from zenith.training.schedule import Schedule
from zenith.training.stopping import StopRequested, StopSignal
from zenith.training.verdict import judge
from zenith.training.watch import Watch

logger = logging.getLogger(__name__)


class Baseline(Document):
    """The model before its first step."""

    losses: Losses | None
    replies: list[str]


def assemble_loop(recipe: ResolvedRecipe, engine: Engine, watch: Watch) -> Loop:
    return Loop(
        engine,
        Optimizer(engine.weights, recipe, engine.model.kernels.library_dtype),
        Schedule(
            recipe.lr_schedule,
            recipe.learning_rate,
            recipe.warmup_steps,
            recipe.max_steps,
            recipe.min_lr_ratio,
        ),
        recipe.seed,
        Cadence(recipe.eval_every, recipe.checkpoint_every, recipe.early_stopping_patience),
        Checkpoints(watch.run, recipe.keep_checkpoints, recipe.keep_every, engine.world),
        watch,
    )


@dataclass(frozen=True)
class Attempt:
    prepared: Preparation
    trainee: Trainee
    loop: Loop
    run: RunFolder
    flops_per_token: float  # the model's own, without recomputation

    @property
    def world(self) -> World:
        return self.loop.world

    def make(self, stop: StopSignal) -> Summary:
        """However it ends, summary.json says how. Whether a failure is the end is a supervisor's to say."""
        try:
            summary = self._train(stop)
        except StopRequested as request:
            summary = self._summary(status="stopped", exit_code=ExitCode.STOPPED, cause=str(request))
        except RolledBack:
            raise
        except Exception as error:
            explained = explain(error, self.run)
            code = ExitCode.BAD_INPUT if isinstance(explained, InputError) else ExitCode.FAILED
            with suppress(OSError):
                if self.world.leads and not self.loop.watch.heart.is_supervised:
                    self._close(self._summary(status="failed", exit_code=code, cause=first_line(explained)))
            raise
        peak = max(self.world.gather(summary.peak_memory_bytes))
        return self.world.by_leader(
            lambda: self._close(summary.model_copy(update={"peak_memory_bytes": peak}))
        )

    def _train(self, stop: StopSignal) -> Summary:
        recipe, corpus, loop = self.prepared.recipe, self.prepared.corpus, self.loop
        previews = Previews.of(self.prepared)
        known = self.world.by_leader(lambda: Baseline.read(self.run.baseline))
        with loop.watch.heart.during("evaluating"):
            baseline = known or self._measure_baseline(previews)
        held_out = self._held_out(len(baseline.losses.sums) if baseline.losses else 0)
        loop.resume()
        if loop.progress.step and self.world.leads:
            logger.info("Resuming after step %d.", loop.progress.step)
            loop.watch.journal.event("resume", f"after step {loop.progress.step}", loop.progress.step)
        if self._is_beyond_saving(baseline):
            logger.warning("Even before it diverged the model was worse than at the start, so the run ends.")
        else:
            loop.run(corpus.steps(recipe.global_batch_size, loop.progress.step), held_out, stop)
        with loop.watch.heart.during("saving"):
            return self._conclude(baseline, previews)

    def _is_beyond_saving(self, baseline: Baseline) -> bool:
        """It has been rolled back to weights that were ruined already, and would only diverge again."""
        progress, start = self.loop.progress, baseline.losses
        is_rolled_back = bool(self.loop.watch.recovery.done.since(progress.step + 1))
        is_ruined = bool(start and progress.best and judge(start, progress.best.losses) == "worse")
        return is_rolled_back and is_ruined and self.prepared.recipe.keep == "best"

    def _measure_baseline(self, previews: Previews) -> Baseline:
        count = self.prepared.recipe.measured_samples(len(self.prepared.corpus.held_out))
        losses = self._measure(self._held_out(count))
        if losses:
            logger.info("Held-out loss before training: %.4f", losses.mean)
        baseline = Baseline(losses=losses, replies=previews.replies(self.loop.engine))
        self.world.by_leader(lambda: baseline.write(self.run.baseline))
        return baseline

    def _conclude(self, baseline: Baseline, previews: Previews) -> Summary:
        recipe, progress = self.prepared.recipe, self.loop.progress
        result = self._restore_result()
        verdict: Verdict = (
            judge(baseline.losses, result.losses) if baseline.losses and result else "unmeasured"
        )
        exit_code, cause = ExitCode.DONE, None
        if progress.step < recipe.max_steps:
            cause = f"stopped early, after {progress.since_best} evaluations without a new best"
        if verdict == "worse" and recipe.keep == "best":
            exit_code, cause = ExitCode.GOT_WORSE, "the held-out loss got worse, so no model was written"
            self.world.by_leader(lambda: remove_outputs(self.run))
        outputs = self._write_outputs(baseline.losses, result) if exit_code == ExitCode.DONE else Outputs()
        replies = zip(previews.questions(), baseline.replies, previews.replies(self.loop.engine), strict=True)
        return self._summary(
            status="finished",
            exit_code=exit_code,
            cause=cause,
            eval_loss_before=_finite(baseline.losses),
            eval_loss_after=_finite(result.losses if result else None),
            test_loss=_finite(self._measure(self.prepared.corpus.test)),
            eq_held_out=score_feelings(self.loop.engine, self.prepared.corpus.labelled_held_out),
            eq_test=score_feelings(self.loop.engine, self.prepared.corpus.labelled_test),
            verdict=verdict,
            result_step=result.step if result else progress.step,
            outputs=outputs.names,
            gguf=outputs.gguf,
            replies=[Reply(*reply) for reply in replies],
        )

    def _write_outputs(self, before: Losses | None, result: Measurement | None) -> Outputs:
        """No one rank need hold the whole result, so the leader streams it from its checkpoint."""
        yardstick, engine = None, self.loop.engine
        if before and result:
            samples = self._held_out(len(before.sums))
            yardstick = Yardstick(samples, before.mean, result.losses.mean, self._kernels_for_one_copy())
        step = result.step if result else self.loop.progress.step
        own = engine.weights.tensors | engine.weights.running
        trained = own if self.world.size == 1 else self.loop.checkpoints.open(step)
        if trained is None:
            raise RunError(f"The checkpoint of step {step} is damaged. The same command makes it again.")
        length = self.prepared.recipe.max_seq_length
        return self.world.by_leader(
            lambda: write_outputs(self.trainee.stored_with(trained), self.run, length, yardstick)
        )

    def _kernels_for_one_copy(self) -> Kernels:
        """A model that took several devices may not fit on one, but a CPU can map its file."""
        kernels = self.loop.engine.model.kernels
        if kernels.device.type == "xla":  # whose older torch cannot describe the processor
            return choose_kernels(MachineSettings(device="cpu", mixed_precision="f32", compile="off"))
        is_at_hand = kernels.device.type == "cpu" or self.world.size == 1
        return kernels if is_at_hand else choose_kernels(MachineSettings(device="cpu"))

    def _restore_result(self) -> Measurement | None:
        """Leaves the weights of the result in the model."""
        best, latest = self.loop.progress.best, self.loop.progress.latest
        if self.prepared.recipe.keep == "last" or best is None or best.step == self.loop.progress.step:
            return latest
        if self.loop.checkpoints.load(best.step, self.loop.optimizer):
            return best
        logger.warning(
            "The best checkpoint, of step %d, is missing or damaged. The result is the last.", best.step
        )
        return latest

    def _held_out(self, count: int) -> list[Sample]:
        return [self.prepared.corpus.held_out[index] for index in range(count)]

    def _measure(self, samples: Sequence[Sample]) -> Losses | None:
        with self.loop.watch.heart.during("evaluating"):
            return measure(self.loop.engine, samples) if samples else None

    def _summary(self, **ending: Any) -> Summary:
        progress = self.loop.progress
        speed = progress.tokens / progress.seconds / self.world.size if progress.seconds else None
        return Summary(
            steps=progress.step,
            skipped_steps=progress.skipped,
            tokens=progress.tokens,
            tokens_per_second=speed and round(speed, 1),
            median_step_seconds=self.loop.watch.journal.metrics.median_step_seconds(),
            model_tflops=speed and float(f"{speed * self.flops_per_token / 1e12:.3g}"),
            peak_memory_bytes=peak_memory(self.loop.engine.model.kernels.device),
            devices=self.world.size,
            **ending,
        )

    def _close(self, summary: Summary) -> Summary:
        detail = f"at step {summary.steps}: {summary.cause or summary.verdict}"
        self.loop.watch.journal.event(summary.status, detail, summary.steps)
        summary.write(self.run.summary)
        return summary


def _finite(losses: Losses | None) -> float | None:
    return losses.mean if losses and math.isfinite(losses.mean) else None
