"""Measures the base before a run and the result after it, and hands over a result that is no worse."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from zenith.config.errors import ExitCode, RunError
from zenith.evaluation.paired import judge
from zenith.formats.source import open_model
from zenith.inference.heldout import Losses
from zenith.parallel.engine import Engine
from zenith.runs.folder import RunFolder
from zenith.runs.logs import MetricsLog
from zenith.runs.record import RunRecord
from zenith.runs.summary import ReplyPair
from zenith.trainer.build import BuiltModel, Trained
from zenith.trainer.export_judge import ExportJudge
from zenith.trainer.loop import Loop
from zenith.trainer.outputs import Outputs, remove_outputs, write_outputs
from zenith.trainer.prepare import Preparation
from zenith.trainer.progress import Measurement
from zenith.trainer.results.advice import Advisor
from zenith.trainer.results.assessing import assessor_for, kernels_for_one_copy
from zenith.trainer.results.assessment import Assessment, Assessor, mapped_engine
from zenith.trainer.results.findings import Findings
from zenith.trainer.results.held_out import keep_losses
from zenith.trainer.verdict import verdict_on

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    prepared: Preparation
    built: BuiltModel
    loop: Loop
    run: RunFolder
    assessor: Assessor
    before: Assessment
    first_weights: dict[str, Tensor]  # kept only while the base has yet to give its replies

    @classmethod
    def begin(cls, prepared: Preparation, built: BuiltModel, loop: Loop, run: RunFolder) -> "Comparison":
        """Assesses the base, unless an earlier attempt has. The engine must still hold the base's weights."""
        corpus, before = prepared.corpus, loop.world.on_rank_0(lambda: Assessment.read(run.baseline))
        count = prepared.recipe.measured_samples(len(corpus.held_out))
        held_out = corpus.held_out[: len(before.losses.sums) if before and before.losses else count]
        assessor = loop.world.on_all_ranks(lambda: assessor_for(prepared, held_out, built.engine))
        if before is None or not assessor.is_current(before, _may_wait(prepared, built.engine)):
            with loop.monitor.heartbeat.during("evaluating"):
                before = _assess_base(prepared, built.engine, assessor)
            loop.world.on_rank_0(lambda: before.write(run.baseline))
        weights = built.engine.weights.tensors | built.engine.weights.running
        first = {name: x.detach().clone() for name, x in weights.items()} if before.replies is None else {}
        return cls(prepared, built, loop, run, assessor, before, first)

    def is_beyond_saving(self) -> bool:
        """Says whether a rollback led to weights that were ruined already, and would only diverge again."""
        start, progress = self.before.losses, self.loop.progress
        is_rolled_back = bool(self.loop.monitor.recovery.done.since(progress.step + 1))
        is_ruined = bool(start and progress.best and judge(start, progress.best.losses) == "worse")
        is_exact = not _is_rounded(self.prepared, self.built.engine)
        return is_rolled_back and is_ruined and is_exact and self.prepared.recipe.keep == "best"

    def conclude(self) -> dict[str, Any]:
        """Writes the result, and returns the fields of the summary that tell of it."""
        before = self._assess_base_fully()
        return replace(self, assessor=self.assessor.given(before), before=before)._compare()

    def _compare(self) -> dict[str, Any]:
        recipe, engine, before = self.prepared.recipe, self.built.engine, self.before
        progress, result = self.loop.progress, self._restore_result()
        step, losses = (result.step, result.losses) if result else (progress.step, None)
        losses = losses if self.prepared.objective.has_fixed_measure else None
        trained = self._weights_of(step)
        outputs, of_files = engine.world.on_rank_0(lambda: self._write_result(trained, losses))
        with self.loop.monitor.heartbeat.during("evaluating"):
            after = of_files or self._assess_result(trained, losses)
            objective_scores = self.prepared.objective.final_scores(engine, self.prepared.corpus)
        if after.losses and engine.world.is_rank_0:
            keep_losses(
                self.run, self.prepared.objective, self.assessor.held_out, Measurement(step, after.losses)
            )
        findings = engine.world.on_rank_0(lambda: Findings.of(self.assessor, before, after))
        measured = (before.losses, after.losses), (before.test_losses, after.test_losses)
        verdict = verdict_on(*measured, findings.changes)
        exit_code, cause = ExitCode.DONE, None
        if progress.step < recipe.max_steps:
            cause = f"stopped early, after {progress.since_best} evaluations without a new best"
        if verdict == "worse" and recipe.keep == "best":
            own = findings.own.metric.replace("_", " ") if findings.own and findings.own.is_worse else "loss"
            what = f"held-out {own}" if verdict_on(*measured) == "worse" else "task score"
            exit_code, cause = ExitCode.GOT_WORSE, f"the {what} got worse, so no model was written"
            outputs = Outputs()
            engine.world.on_rank_0(lambda: remove_outputs(self.run))
        questions = self.assessor.previews.questions()
        replies = [
            ReplyPair(*x) for x in zip(questions, before.replies or (), after.replies or (), strict=True)
        ]
        return dict(
            status="finished",
            exit_code=exit_code,
            cause=cause,
            eval_loss_before=_finite(before.losses),
            eval_loss_after=_finite(after.losses),
            source_losses=_by_source(before.losses, after.losses, self.prepared.corpus.held_out_sources),
            test_loss_before=_finite(before.test_losses),
            test_loss=_finite(after.test_losses),
            reply_length_before=before.reply_length,
            reply_length_after=after.reply_length,
            verdict=verdict,
            result_step=step,
            outputs=outputs.names,
            gguf=outputs.gguf,
            fits_gguf_base=outputs.fits_gguf_base,
            replies=replies,
            advice=None if exit_code else engine.world.on_rank_0(lambda: self._advice(findings, replies)),
            **findings.summary_fields() | objective_scores,
        )

    def _assess_result(self, trained: Trained, losses: Losses | None) -> Assessment:
        engine = self.built.engine
        measured = self.assessor.measure(engine, losses)
        return self.assessor.with_replies(measured, engine, lambda: self.built.stored_with(trained))

    def _advice(self, findings: Findings, replies: Sequence[ReplyPair]) -> str | None:
        advisor = Advisor.of(self.prepared, RunRecord.read(self.run).asked)
        return advisor.advice(
            findings.forgetting, MetricsLog(self.run.metrics).rows_with("eval_loss"), replies
        )

    def _assess_base_fully(self) -> Assessment:
        """Turns the engine's model into the base if that has yet to reply: a copy would cost memory."""
        if self.before.replies is not None:
            return self.before
        engine = self.built.engine
        self._swap_first_weights()
        with self.loop.monitor.heartbeat.during("evaluating"):
            before = self.before.but(general_losses=self.assessor.general_losses(engine))
            before = self.assessor.given(before).with_replies(before, engine, lambda: self.prepared.base)
        self._swap_first_weights()
        before.write(self.run.baseline)
        return before

    @torch.no_grad()
    def _swap_first_weights(self) -> None:
        weights = self.built.engine.weights
        for name, weight in (weights.tensors | weights.running).items():
            held = weight.detach().clone()
            weight.copy_(self.first_weights[name])
            self.first_weights[name] = held

    def _restore_result(self) -> Measurement | None:
        """Puts the weights of the step that is kept into the model, and returns that step's measurement."""
        best, latest = self.loop.progress.best, self.loop.progress.latest
        if self.prepared.recipe.keep == "last" or best is None or best.step == self.loop.progress.step:
            return latest
        if self.loop.checkpoints.load(best.step, self.loop.optimizer):
            return best
        logger.warning(
            "The best checkpoint, of step %d, is missing or damaged. The result is the last.", best.step
        )
        return latest

    def _weights_of(self, step: int) -> Trained:
        """Returns whole weights. No rank of several need hold them all, so they come from the checkpoint."""
        weights = self.built.engine.weights
        if self.loop.world.size == 1:
            return weights.tensors | weights.running
        if (trained := self.loop.checkpoints.open(step)) is None:
            raise RunError(f"The checkpoint of step {step} is damaged. The same command makes it again.")
        return trained

    def _write_result(self, trained: Trained, losses: Losses | None) -> tuple[Outputs, Assessment | None]:
        """Writes a result that is no worse, and assesses it anew where the engine's figures would differ."""
        recipe, assessor, start = self.prepared.recipe, self.assessor, self.before.losses
        model, kernels = self.built.stored_with(trained), kernels_for_one_copy(self.built.engine)
        if is_rounded := _is_rounded(self.prepared, self.built.engine):
            model, losses = assessor.better_rounding(model, kernels)
        outputs, export_judge = Outputs(), None
        if assessor.objective.metric and assessor.held_out:
            export_judge = ExportJudge.by_closeness(model, assessor.held_out, kernels)
        elif start and losses:
            export_judge = ExportJudge(
                model, assessor.objective, assessor.held_out, start.mean, losses.mean, kernels
            )
        if recipe.keep == "last" or verdict_on((start, losses), (None, None)) != "worse":
            outputs = write_outputs(model, self.run, recipe.max_seq_length, export_judge)
        if outputs.rounded:
            return outputs, assessor.assess_stored(open_model(str(outputs.rounded)), kernels)
        return outputs, assessor.assess_stored(model, kernels, losses) if is_rounded else None


def _assess_base(prepared: Preparation, engine: Engine, assessor: Assessor) -> Assessment:
    def as_stored() -> Assessment:
        kernels = kernels_for_one_copy(engine)
        base, losses = assessor.better_rounding(prepared.base, kernels)
        mapped = mapped_engine(base, kernels)
        measured = assessor.measure(mapped, losses)
        return assessor.given(measured).with_replies(measured, mapped, lambda: base)

    if _is_rounded(prepared, engine):
        before = engine.world.on_rank_0(as_stored)
    elif _may_wait(prepared, engine):
        before = replace(assessor, general=None).measure(engine)
    else:
        before = assessor.measure(engine)
        before = assessor.given(before).with_replies(before, engine, lambda: prepared.base)
    if before.losses:
        logger.info("%s", prepared.objective.describe(before.losses, "before training"))
    return before


def _may_wait(prepared: Preparation, engine: Engine) -> bool:
    """Says whether the base's replies and general loss, which take a CPU seconds, can wait for the end."""
    is_on_one_cpu = engine.model.kernels.device.type == "cpu" and engine.world.size == 1
    return prepared.recipe.adapts and is_on_one_cpu and not _is_rounded(prepared, engine)


def _is_rounded(prepared: Preparation, engine: Engine) -> bool:
    """Says whether the engine computes with 4-bit copies or in FP8, and so unlike the user's model."""
    return prepared.base.quantized == "on_load" or engine.model.kernels.fp8


def _by_source(
    before: Losses | None, after: Losses | None, sources: Sequence[str]
) -> dict[str, tuple[float, float]]:
    first, last = (losses.by_source(sources) if losses else {} for losses in (before, after))
    return {source: (first[source], last[source]) for source in first if source in last}


def _finite(losses: Losses | None) -> float | None:
    return losses.mean if losses and math.isfinite(losses.mean) else None
