"""What the objectives on preferences have in common. Each loss is a function of whole replies' scores."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, ClassVar

import torch
from torch import Tensor

from zenith.config.errors import InputError, did_you_mean
from zenith.config.recipe import ObjectiveSettings
from zenith.config.sample import Sample
from zenith.formats.four_bits import without_rounding
from zenith.formats.loading import load_model
from zenith.inference.heldout import Losses
from zenith.kernels.transfers import to_device
from zenith.model.batch import MicroBatch
from zenith.model.branches import can_share_prompts
from zenith.model.decoder import meta_decoder
from zenith.model.language_model import Forward, WeightedLoss
from zenith.objectives.objective import CUTTING_SAMPLES, Objective, RunContext, Step
from zenith.objectives.reference import Reference, part_lengths, part_sums, score
from zenith.parallel.engine import Engine
from zenith.planning.job import Job

_BETA = 0.1
_NEED_ONE_PASS = "shard", "lora_dropout"

OfScores = Callable[[Tensor, list[int]], Mapping[str, WeightedLoss]]
"""Is given [samples, parts] log-probabilities, and the indices of those samples in their step."""


class Preference(Objective):
    refuses = CUTTING_SAMPLES
    metric = "preference_accuracy"
    has_reference: ClassVar = True
    loss_types: ClassVar[Sequence[str]] = ()  # the default first

    def __init__(self, settings: ObjectiveSettings) -> None:
        super().__init__(settings)
        if settings.beta == 0:
            raise InputError(f"With beta 0, {settings.objective} would learn no preference. Leave it out.")
        for name in settings.loss_type or ():
            if name not in self.loss_types:
                raise InputError(
                    f"loss_type cannot be {name!r}.{did_you_mean(name, self.loss_types)} "
                    f"In {settings.objective} it can be {', '.join(self.loss_types)}."
                )
        self.beta = settings.beta or _BETA
        self._reference, self._stored_reference = Reference(), Reference()

    @property
    def has_steady_loss(self) -> bool:
        """Once most pairs are ranked rightly, one that is not multiplies the loss and the gradient."""
        return False

    @property
    def rate_factor(self) -> float:
        """A higher rate ranks more pairs rightly, and the model starts to dodge questions."""
        return 0.1

    def defaults(self) -> dict[str, Any]:
        return {"beta": self.beta} | ({"loss_type": self.loss_types[:1]} if self.loss_types else {})

    def planned(self, job: Job) -> Job:
        """The reference scores a sample once, however many epochs there are."""
        trained = job.data.trained(job.recipe.max_steps, job.recipe.global_batch_size).samples
        new = min(1, (job.data.samples or trained) / trained)
        return replace(super().planned(job), scoring_passes=self.has_reference * new)

    def start(self, engine: Engine, run: RunContext) -> None:
        super().start(engine, run)
        self._training_engine = engine
        if self.has_reference:
            recipe, corpus = run.recipe, run.corpus
            steps = islice(corpus.steps(recipe.global_batch_size), recipe.max_steps)
            held_out = corpus.held_out[: recipe.measured_samples(len(corpus.held_out))]
            groups = chain([list(held_out), list(corpus.test)], steps)
            scored = (each for samples in groups for each in self.scored(samples))
            self._reference.fill(engine, run, scored, (2 + recipe.max_steps) * len(self.scored([])))

    def scored(self, samples: Sequence[Sample]) -> list[Sequence[Sample]]:
        """Returns the groups of samples whose reference scores a step on these will ask for."""
        return [samples]

    def reference(self, engine: Engine, samples: Sequence[Sample]) -> Tensor:
        """A stored model is set against the model that the user had, of which QLoRA trains a rounded copy."""
        if engine is self._training_engine:
            return self._reference.of(samples)
        if self._stored_reference.lacks(samples):
            base = load_model(without_rounding(self.run.base), engine.model.kernels, in_place=True)
            self._stored_reference.add(Engine(base), samples)
        return self._stored_reference.of(samples)


def step_on_replies(samples: Sequence[Sample], of_scores: OfScores, **metrics: float) -> Step:
    samples = list(samples)  # a micro-batch must hold these very objects
    indices = {sample: index for index, sample in enumerate(samples)}

    def losses(forward: Forward, batch: MicroBatch) -> Mapping[str, WeightedLoss]:
        if not len(batch.targets):  # an idle rank
            return {"loss": WeightedLoss(forward.log_probs().sum())}
        return of_scores(part_sums(forward.log_probs(), batch), [indices[x] for x in batch.samples])

    return Step(samples, losses, metrics)


def wins(margins: Tensor) -> Tensor:
    """A tie counts half, so the reference itself has an accuracy of 50%."""
    return (margins.detach().sign() + 1) / 2


@dataclass(frozen=True)
class PairScores:
    ratios: Tensor  # [pairs, 2], the chosen first: a reply's log-probability, less any reference's
    lengths: Tensor  # [pairs, 2]
    chosen_nll: Tensor  # [pairs], whose mean over the step is the loss for a token of the chosen sides


def lead(values: Tensor) -> Tensor:
    """Returns [pairs]: by how much the chosen reply's value exceeds the rejected one's."""
    return values[:, 0] - values[:, 1]


class PairObjective(Preference):
    @abstractmethod
    def pair_losses(self, pairs: PairScores) -> Tensor: ...

    def margins(self, pairs: PairScores) -> Tensor:
        """Returns [pairs]: the lead of the chosen reply in what the method counts as reward."""
        return self.beta * lead(pairs.ratios)

    def planned(self, job: Job) -> Job:
        """transformers takes a pair in two passes, which neither idle ranks nor dropout can follow."""
        job, shape, load = super().planned(job), job.model.shape, job.data.train
        if shape is None:
            job = replace(job, refuses=(*job.refuses, *_NEED_ONE_PASS))
            if setting := next((x for x in _NEED_ONE_PASS if getattr(job.recipe, x)), None):
                raise InputError(
                    f"{job.recipe.objective} cannot run with {setting} on a model that transformers "
                    "computes. Leave that setting out."
                )
        shares_prompts = shape is not None and can_share_prompts(meta_decoder(shape))
        return replace(job, replies=2, repetition=1 if shares_prompts else 2 - load.targets / load.tokens)

    def step(self, engine: Engine, samples: Sequence[Sample], number: int = 1) -> Step:
        scores_of = self._scoring(engine, samples)

        def losses(log_probs: Tensor, indices: list[int]) -> dict[str, WeightedLoss]:
            pairs = scores_of(log_probs, indices)
            margins = self.margins(pairs).detach()
            return {
                "loss": WeightedLoss(self.pair_losses(pairs).sum() / len(samples)),
                "preference_accuracy": WeightedLoss(wins(margins).sum() / len(samples), 0),
                "reward_margin": WeightedLoss(margins.sum() / len(samples), 0),
            }

        return step_on_replies(samples, losses)

    def measure(self, engine: Engine, samples: Sequence[Sample]) -> Losses:
        pairs = self._scoring(engine, samples)(score(engine, samples), list(range(len(samples))))
        losses, accuracy = self.pair_losses(pairs).tolist(), wins(self.margins(pairs)).tolist()
        return Losses(tuple(losses), (1,) * len(samples), tuple(accuracy))

    def _scoring(
        self, engine: Engine, samples: Sequence[Sample]
    ) -> Callable[[Tensor, list[int]], PairScores]:
        lengths = torch.tensor([part_lengths(sample) for sample in samples], dtype=torch.float32)
        reference = self.reference(engine, samples) if self.has_reference else torch.zeros_like(lengths)
        chosen_length = float(lengths[:, :-1].sum(1).mean())

        def scores_of(log_probs: Tensor, indices: list[int]) -> PairScores:
            at_start, sizes = (to_device(x[indices], log_probs.device) for x in (reference, lengths))
            chosen_nll = -log_probs[:, :-1].sum(1) / chosen_length
            return PairScores((log_probs - at_start)[:, -2:], sizes[:, -2:], chosen_nll)

        return scores_of
