"""GRPO (Shao et al. 2024): samples a group of replies to each prompt, and moves toward the better ones.

A rollout trains only the weights that sampled it, as in TRL by default. The ratio of the policies is then 1
and is never clipped, and only its gradient counts.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor

from zenith.config.errors import InputError
from zenith.config.grpo_settings import GrpoSettings
from zenith.config.recipe import Recipe
from zenith.config.rewards import short_name
from zenith.config.sample import Sample
from zenith.corpus.loading import Corpus
from zenith.formats.stored import StoredModel, stop_ids
from zenith.inference.heldout import Losses
from zenith.kernels.transfers import to_device
from zenith.model.batch import MicroBatch
from zenith.model.branches import can_share_prompts
from zenith.model.decoder import meta_decoder
from zenith.model.language_model import Forward, WeightedLoss
from zenith.objectives.first_weights import FirstWeights
from zenith.objectives.objective import CUTTING_SAMPLES, Objective, RunContext, Step
from zenith.objectives.rewards.reward import Group, TrainerState, row_of
from zenith.objectives.rewards.weighted import Rewards, ScoredGroup
from zenith.objectives.rollouts import Sampler
from zenith.parallel.engine import Engine
from zenith.planning.job import Job, Sampling
from zenith.runs.rollouts import RolloutLog, StepRollouts

logger = logging.getLogger(__name__)

LOSS_TYPES = ("dapo", "grpo", "dr_grpo")
_DEFAULTS: dict[str, Any] = {
    "loss_type": ("dapo",),
    "beta": 0.0,
    "num_generations": 8,
    "max_completion_length": 512,
    "temperature": 1.0,
    "scale_rewards": "group",
}
_PROMPTS_A_STEP = 4
_MEASURED_REPLIES = 256  # few held-out prompts get several replies each, up to so many in all
_ROOM_FOR_REPLIES = 512  # tokens behind one copy of a prompt, at least
_STEPS_BEFORE_A_WARNING = 5
_LONGEST_PROMPT_SHOWN = 2000  # characters


@dataclass(frozen=True)
class _Branch:
    """A rollout, as the loss sees it."""

    sample: Sample
    advantage: float
    weight: float  # of each of its tokens in the step's loss


class Grpo(Objective):
    takes = (*GrpoSettings.model_fields, "beta", "loss_type", "max_completion_length", "temperature")
    refuses = CUTTING_SAMPLES
    metric = "reward"

    def __init__(self, settings: Recipe) -> None:
        super().__init__(settings)
        chosen = _DEFAULTS | settings.asked()
        self._loss_type, self._scale = " ".join(chosen["loss_type"]), chosen["scale_rewards"]
        self._beta, self._temperature = chosen["beta"], chosen["temperature"]
        self._count, self._length = chosen["num_generations"], chosen["max_completion_length"]
        if self._loss_type not in LOSS_TYPES:
            known = ", ".join(LOSS_TYPES)
            raise InputError(f"loss_type cannot be {self._loss_type!r} in grpo. It can be one of {known}.")
        self._rewards = Rewards.of(settings, settings.response_field)

    @property
    def has_steady_loss(self) -> bool:
        return False  # it is near 0, and its gradient goes by how many groups have a signal

    @property
    def has_fixed_measure(self) -> bool:
        return not self._rewards.runs_users_code

    @property
    def rate_factor(self) -> float:
        return 0.2

    def step_size(self, samples: int | None) -> int:
        return _PROMPTS_A_STEP

    def defaults(self) -> dict[str, Any]:
        return _DEFAULTS

    def fingerprints(self) -> dict[str, str]:
        """A function's code is left out, so that a run goes on once a fault in it is mended."""
        return {"reward": " ".join(map(short_name, self.settings.reward or ()))}

    def planned(self, job: Job) -> Job:
        shares_prompts = job.model.shape is not None and can_share_prompts(meta_decoder(job.model.shape))
        room = self._room_for_replies(job.longest) if shares_prompts else self._length
        return replace(
            super().planned(job),
            sampling=Sampling(self._count, self._length, room),
            keeps_first_weights=self._beta > 0,
            scoring_passes=int(self._beta > 0),
        )

    def check_data(self, corpus: Corpus) -> list[str]:
        return self._rewards.check_data(corpus)

    def prepare_model(self, base: StoredModel, corpus: Corpus | None, seed: int) -> StoredModel:
        for reward in self._rewards.parts:
            reward.check()
        if corpus and (unread := self.check_data(corpus)):
            logger.warning("Neither the prompt nor a reward reads %s.", ", ".join(unread))
        return super().prepare_model(base, corpus, seed)

    def start(self, engine: Engine, run: RunContext) -> None:
        super().start(engine, run)
        engine.world.on_all_ranks(self._rewards.open)
        stops = {*run.corpus.stop_ids, *stop_ids(run.base)}
        self._sampler = Sampler(run.base.config, stops, self._length, self._temperature, run.recipe.seed)
        self._log = RolloutLog(run.folder.rollouts)
        self._first_weights = FirstWeights(engine) if self._beta else None
        self._shares_prompts = can_share_prompts(engine.model)

    def step(self, engine: Engine, samples: Sequence[Sample], number: int = 1) -> Step:
        scored = self._scored(engine, samples, self._count, number, number - 1)
        engine.world.on_all_ranks(lambda: self._record(scored, number) if engine.world.is_rank_0 else None)
        return self.step_on(samples, scored)

    def step_on(self, prompts: Sequence[Sample], scored: Sequence[ScoredGroup]) -> Step:
        """Returns the step that learns from these replies."""
        trees = [tree for group in self._branches(prompts, scored) for tree in self._trees(group)]
        samples = [Sample.branching([branch.sample for branch in tree]) for tree in trees]
        columns = [_by_token(tree) for tree in trees]
        if self._first_weights:
            reference = self._first_weights.log_probs(samples, self._temperature)
            columns = [torch.column_stack(each) for each in zip(columns, reference, strict=True)]
        by_sample = dict(zip(samples, columns, strict=True))

        def losses(forward: Forward, batch: MicroBatch) -> dict[str, WeightedLoss]:
            log_probs = forward.log_probs(self._temperature)
            known = torch.cat([columns[0][:0], *(by_sample[x] for x in batch.samples if x.target_count)])
            advantages, weights, *reference = to_device(known, log_probs.device).unbind(1)
            ratios = (log_probs - log_probs.detach()).exp()
            loss = -(weights * advantages * ratios).sum()
            if not reference:
                return {"loss": WeightedLoss(loss)}
            gaps = reference[0] - log_probs
            kl = (weights * ratios * (gaps.expm1() - gaps)).sum()
            return {"loss": WeightedLoss(loss + self._beta * kl), "kl": WeightedLoss(kl.detach(), 0)}

        replies = sum(len(rollout.tokens) for each in scored for rollout in each.group.rollouts)
        return Step(samples, losses, self._metrics(scored), sum(map(len, prompts)) + replies)

    def measure(self, engine: Engine, samples: Sequence[Sample]) -> Losses:
        """Each measurement has the same seeds and the same trainer_state, so that only the weights differ."""
        count = max(1, min(self._count, _MEASURED_REPLIES // len(samples)))
        scored = self._scored(engine, samples, count, 0, self.run.recipe.max_steps)
        means = tuple(fmean(each.known or [0]) for each in scored)
        return Losses(tuple(-mean for mean in means), (1,) * len(means), means)

    def describe(self, losses: Losses, when: str) -> str:
        return f"Held-out reward {when}: {fmean(losses.scores):.4f}"

    def final_scores(self, engine: Engine, corpus: Corpus) -> dict[str, Any]:
        return {"signal": engine.world.on_rank_0(self._log.signal)}

    def _scored(
        self, engine: Engine, prompts: Sequence[Sample], count: int, step: int, steps_done: int
    ) -> list[ScoredGroup]:
        """Step 0 is a measurement, which a stop waits for."""
        rollouts = self._sampler.roll_out(engine, prompts, count, step, self.run.check_stop if step else None)
        decode = self.run.base.tokenizer.decode
        groups = [
            Group(row_of(prompt), group, [str(decode(x.reply, skip_special_tokens=True)) for x in group])
            for prompt, group in zip(prompts, rollouts, strict=True)
        ]
        return self._rewards.score(engine.world, groups, TrainerState(steps_done, self.run.recipe.max_steps))

    def _branches(self, prompts: Sequence[Sample], scored: Sequence[ScoredGroup]) -> list[list[_Branch]]:
        """Leaves out the rollouts that add nothing to the gradient. They still count in every divisor."""
        lengths = [len(rollout.tokens) for each in scored for rollout in each.group.rollouts]
        divisors = {"dapo": sum(lengths), "dr_grpo": len(lengths) * self._length}
        groups = [
            [
                _Branch(x.after(prompt), a, 1 / divisors.get(self._loss_type, len(lengths) * len(x.tokens)))
                for x, a in zip(each.group.rollouts, advantages, strict=True)
            ]
            for prompt, each, advantages in zip(prompts, scored, self._advantages(scored), strict=True)
        ]
        useful = [[branch for branch in group if branch.advantage or self._beta] for group in groups]
        return list(filter(None, useful)) or [groups[0][:1]]  # the optimiser's momentum goes on, as in TRL

    def _advantages(self, scored: Sequence[ScoredGroup]) -> Iterator[list[float]]:
        of_step = _spread([total for each in scored for total in each.known])
        for each in scored:
            scale = {"group": _spread(each.known) + 1e-4, "batch": of_step + 1e-4, "none": 1}[self._scale]
            mean = fmean(each.known) if each.has_signal else None
            yield [0 if mean is None or x is None else (x - mean) / scale for x in each.totals]

    def _trees(self, group: Sequence[_Branch]) -> Iterator[list[_Branch]]:
        """Divides a group so that a sample, which holds its prompt once, has a length that can be planned."""
        room = self._room_for_replies(group[0].sample.prompt_length) if self._shares_prompts else 0
        tree: list[_Branch] = []
        for branch in group:
            if tree and sum(each.sample.target_count for each in (*tree, branch)) > room:
                yield tree
                tree = []
            tree.append(branch)
        yield tree

    def _room_for_replies(self, prompt_length: int) -> int:
        return int(max(self._length, prompt_length, _ROOM_FOR_REPLIES))

    def _metrics(self, scored: Sequence[ScoredGroup]) -> dict[str, float]:
        rollouts = [rollout for each in scored for rollout in each.group.rollouts]
        return {
            "reward": fmean([total for each in scored for total in each.known] or [torch.nan]),
            "reward_std": fmean(_spread(each.known) for each in scored),
            "frac_reward_zero_std": fmean(not each.has_signal for each in scored),
            "completion_length": fmean(len(rollout.tokens) for rollout in rollouts),
            "cut_off_share": fmean(rollout.is_cut_off for rollout in rollouts),
        } | self._rewards.metrics(scored)

    def _record(self, scored: Sequence[ScoredGroup], number: int) -> None:
        shown, metrics = next((x for x in scored if x.has_signal), scored[0]), self._metrics(scored)
        entry = StepRollouts(
            step=number,
            groups=len(scored),
            without_signal=sum(not each.has_signal for each in scored),
            with_equal_replies=sum(len(set(each.group.texts)) == 1 for each in scored),
            cut_off=metrics["cut_off_share"],
            reward=metrics["reward"],
            row=shown.group.row.where,
            prompt=shown.group.row.messages[-1]["content"][-_LONGEST_PROMPT_SHOWN:],
            replies=list(shown.group.texts),
            rewards=shown.totals,
            notes={name: texts for marks in shown.marks for name, texts in marks.notes.items()},
        )
        self._log.append(entry)
        if number == _STEPS_BEFORE_A_WARNING and (signal := self._log.signal()).why_none:
            logger.warning("%s", signal.describe())


def _spread(values: Sequence[float]) -> float:
    return stdev(values) if len(values) > 1 else 0


def _by_token(tree: Sequence[_Branch]) -> Tensor:
    """Returns [targets, 2]: each target's advantage and weight."""
    of_branches = torch.tensor([(branch.advantage, branch.weight) for branch in tree], dtype=torch.float32)
    return of_branches.repeat_interleave(torch.tensor([branch.sample.target_count for branch in tree]), 0)
