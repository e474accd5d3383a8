"""The seam between a training method and the rest of a run."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, ClassVar

from zenith.config.defaults import ResolvedRecipe
from zenith.config.recipe import ObjectiveSettings
from zenith.config.sample import RowNeeds, Sample, ValueColumn
from zenith.corpus.loading import Corpus
from zenith.formats.stored import StoredModel
from zenith.inference.heldout import Losses, measure
from zenith.model.batch import MicroBatch
from zenith.model.language_model import Forward, WeightedLoss
from zenith.parallel.engine import Engine
from zenith.planning.job import Job
from zenith.runs.folder import RunFolder
from zenith.runs.objective_score import ObjectiveMetric

logger = logging.getLogger(__name__)

CUTTING_SAMPLES = ("context_parallel_size", "use_ring_attention", "ring_chunk_size")
"""The settings that cut a sample into blocks, which one with branches cannot be."""


@dataclass(frozen=True)
class Step:
    """The samples that one update trains on, and the losses of any micro-batch of them.

    Each loss is the micro-batch's part of the whole step's, so that packing and layout cannot change the sum.
    The names are those in the metrics, where `loss` is the objective's own.
    """

    samples: Sequence[Sample]
    losses: Callable[[Forward, MicroBatch], Mapping[str, WeightedLoss]]  # one of weight 0 is only a metric
    metrics: Mapping[str, float] = field(default_factory=dict)  # those that are known before the step
    sampled_tokens: int = 0  # where it samples: of the prompts and all replies, trained on or not


@dataclass(frozen=True)
class RunContext:
    """What an objective knows of the run that it trains."""

    recipe: ResolvedRecipe
    base: StoredModel  # the starting model, with its adapter, and the result's tokenizer and stop tokens
    corpus: Corpus
    folder: RunFolder  # only rank 0 may write there
    check_stop: Callable[[], None]  # raises if the run is asked to stop; all ranks call it together


class Objective(ABC):
    takes: ClassVar[tuple[str, ...]] = ()  # its settings; those of other objectives are refused
    refuses: ClassVar[tuple[str, ...]] = ()  # the settings of the layouts that it cannot run on
    columns: ClassVar[tuple[ValueColumn, ...]] = ()  # what it reads from each row into `Sample.values`
    metric: ClassVar[ObjectiveMetric | None] = None  # what `measure` gives, unless that is the plain loss

    run: RunContext  # from `start` on

    def __init__(self, settings: ObjectiveSettings) -> None:
        self.settings = settings

    @property
    def needs(self) -> RowNeeds:
        is_guess = self.settings.named_objective == "auto"
        return RowNeeds(self.settings.row_kind, self.columns, is_guess)

    @property
    def has_steady_loss(self) -> bool:
        """Says whether a jump in the loss or the gradient is a fault, for the spike guard to judge."""
        return True

    @property
    def has_fixed_measure(self) -> bool:
        """Says whether an earlier attempt's measurements still hold, which an edit to a reward could undo."""
        return True

    @property
    def rate_factor(self) -> float:
        """Returns its default learning rate as a multiple of sft's."""
        return 1

    def step_size(self, samples: int | None) -> int | None:
        """Returns its default samples in a step for an epoch of so many, or None for sft's."""
        return None

    def defaults(self) -> dict[str, Any]:
        """Returns values for the settings that were left open. The run records them."""
        return {}

    def fingerprints(self) -> dict[str, str]:
        """Returns digests of its own inputs by their settings. A run resumes only on the same."""
        return {}

    def planned(self, job: Job) -> Job:
        """Returns the job with the work and the memory that it adds to those of the data's samples."""
        return replace(job, refuses=self.refuses)

    def check_data(self, corpus: Corpus) -> list[str]:
        """Refuses a row that it cannot use. Returns the columns that it is handed and does not read."""
        return []

    def prepare_model(self, base: StoredModel, corpus: Corpus | None, seed: int) -> StoredModel:
        """Returns the model to train, with any heads of the objective's own. A plan may have no corpus."""
        if base.eq is not None:
            logger.warning(
                "Without --use_eq_adapter the result lacks its base's EQ adapter, which would not fit."
            )
        return replace(base, eq=None)

    def start(self, engine: Engine, run: RunContext) -> None:
        """Begins each attempt at a run, on all ranks, while the engine still holds the starting weights."""
        self.run = run

    @abstractmethod
    def step(self, engine: Engine, samples: Sequence[Sample], number: int = 1) -> Step:
        """Does the work that precedes step `number`, such as sampling. All ranks call it together."""

    def measure(self, engine: Engine, samples: Sequence[Sample]) -> Losses:
        """Returns the held-out measure, which picks the best step and gives the verdict.

        The engine is the one that trains, on all ranks, or that of a stored model on rank 0 alone.
        """
        return measure(engine, samples)

    def describe(self, losses: Losses, when: str) -> str:
        """Returns the progress line of a held-out measurement."""
        line = f"Held-out loss {when}: {losses.mean:.4f}"
        return (
            f"{line}, {self.metric} {fmean(losses.scores):.4f}".replace("_", " ") if losses.scores else line
        )

    def final_scores(self, engine: Engine, corpus: Corpus) -> dict[str, Any]:
        """Returns more fields for summary.json."""
        return {}
