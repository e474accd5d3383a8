"""summary.json: how a run ended."""

from dataclasses import dataclass
from typing import Literal

from pydantic import ConfigDict

from zenith.runs.document import Document

Verdict = Literal["better", "worse", "inconclusive", "unmeasured"]


@dataclass(frozen=True)
class Reply:
    prompt: str
    before: str
    after: str


class Summary(Document):
    """How a run ended. A loss is None where it was not measured, or not finite."""

    model_config = ConfigDict(ser_json_inf_nan="null")

    status: Literal["finished", "stopped", "failed"]
    exit_code: int
    cause: str | None = None  # why it ended before its last step, or wrote no model
    steps: int
    skipped_steps: int
    tokens: int
    tokens_per_second: float | None
    peak_memory_bytes: int
    eval_loss_before: float | None = None
    eval_loss_after: float | None = None
    test_loss: float | None = None
    verdict: Verdict | None = None  # once finished
    result_step: int | None = None  # the step whose weights are the result
    outputs: tuple[str, ...] = ()  # the models written, by their names in the run folder
    replies: tuple[Reply, ...] = ()
