"""summary.json: how a run ended."""

from dataclasses import dataclass
from typing import Literal

from pydantic import ConfigDict, Field

from zenith.config.exports import Quant
from zenith.runs.eq_scores import EqScores
from zenith.runs.forgetting import Forgetting
from zenith.runs.objective_score import ObjectiveScore
from zenith.runs.rollouts import Signal
from zenith.runs.task_score import TaskScore
from zenith.runs.versioned_file import VersionedFile

Verdict = Literal["better", "worse", "inconclusive", "unmeasured"]
PAUSED = "it has come to pause_at"  # the cause of such a stop
ENOUGH_KEPT = 0.9  # of a fine-tune's gain, by an export


@dataclass(frozen=True)
class ReplyPair:
    prompt: str
    before: str
    after: str


@dataclass(frozen=True)
class Export:
    """A model as it was written. The losses are on a run's held-out data, and None without any."""

    quant: Quant | None  # None where each tensor kept the type that it had
    base_loss: float | None = None
    trained_loss: float | None = None
    exported_loss: float | None = None
    kl: float | None = None  # of the written model's predictions from the trained one's, in nats a target

    @property
    def kept(self) -> float | None:
        """The share of the fine-tune's gain that is left, if it had one."""
        if self.base_loss is None or self.trained_loss is None or self.exported_loss is None:
            return None
        gain = self.base_loss - self.trained_loss
        return (self.base_loss - self.exported_loss) / gain if gain > 0 else None


class Summary(VersionedFile):
    """How a run ended. A loss is None where it was not measured, or not finite."""

    model_config = ConfigDict(ser_json_inf_nan="null")

    status: Literal["finished", "stopped", "failed"]
    exit_code: int
    cause: str | None = None  # why it ended before its last step, or wrote no model
    steps: int
    skipped_steps: int
    tokens: int
    max_seq_length: int | None = None
    cut: dict[str, int] = Field(default_factory=dict)  # the chats over that length, by what became of them
    devices: int = 1  # in its last attempt
    tokens_per_second: float | None  # a device
    median_step_seconds: float | None = None
    model_tflops: float | None = None  # TFLOP/s a device, without recomputation
    peak_memory_bytes: int  # on the fullest device
    eval_loss_before: float | None = None
    eval_loss_after: float | None = None
    # The held-out loss of each source of a blend, before and after.
    source_losses: dict[str, tuple[float | None, float | None]] = Field(default_factory=dict)
    test_loss_before: float | None = None
    test_loss: float | None = None
    objective: str = "sft"
    metric: str | None = None  # once finished: "loss" where the replies are not scored
    score_before: float | None = None  # on the held-out rows, or without any on the test rows
    score_after: float | None = None
    held_out_score: TaskScore | None = None
    test_score: TaskScore | None = None
    objective_score: ObjectiveScore | None = None  # sft has none
    reply_length_before: float | None = None  # mean tokens in a greedy reply to a held-out prompt; not in sft
    reply_length_after: float | None = None
    signal: Signal | None = None  # in grpo
    forgetting: Forgetting | None = None
    advice: str | None = None  # what to try next
    eq_held_out: EqScores | None = None
    eq_test: EqScores | None = None
    verdict: Verdict | None = None  # once finished
    result_step: int | None = None  # the step whose weights are the result
    outputs: tuple[str, ...] = ()  # the models written, by their names in the run folder
    gguf: Export | None = None  # model.gguf, where the base was a GGUF
    fits_gguf_base: bool = False  # llama.cpp can apply the adapter to that base, and needs nothing else
    replies: tuple[ReplyPair, ...] = ()

    @property
    def task_scores(self) -> dict[str, TaskScore]:
        """Returns the scores by the words for their rows."""
        scores = {"held-out": self.held_out_score, "test": self.test_score}
        return {rows: score for rows, score in scores.items() if score}

    @property
    def is_paused(self) -> bool:
        return self.status == "stopped" and self.cause == PAUSED

    @property
    def score_fell(self) -> bool:
        return any(x.change and x.change.verdict == "worse" for x in self.task_scores.values())
