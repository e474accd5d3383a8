"""attempts.json: what a supervisor knows that the next one needs, since a requeued job starts afresh."""

from dataclasses import dataclass
from typing import Any, Self

from zenith.runs.document import Document
from zenith.runs.faults import Ending


@dataclass(frozen=True)
class Restart:
    ending: Ending
    time: float
    furthest: int  # the highest step that the run had reached by then


class Ledger(Document):
    job: str | None = None
    job_name: str | None = None  # a cluster may give the same number to another job
    nodes: tuple[str, ...] = ()  # of the latest attempt
    attempt: str | None = None  # one whose ending has not been dealt with
    foreseen: Ending | None = None  # its ending, where a signal gave that away
    restarts: tuple[Restart, ...] = ()

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
