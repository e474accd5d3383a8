"""One sitting of a benchmark: what is asked, and of whom."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from zenith.evaluation.benchmark import Benchmark, Format, Item, Judge


class Slot(NamedTuple):
    """The place of one reply."""

    item: int
    sample: int


@dataclass(frozen=True)
class Exam:
    benchmark: Benchmark
    items: Sequence[Item]
    samples: int  # replies to each
    judge: Judge

    @property
    def slots(self) -> list[Slot]:
        return [Slot(item, sample) for item in range(len(self.items)) for sample in range(self.samples)]


@dataclass(frozen=True)
class Reply:
    slot: Slot
    text: str
    cut_off: bool = False  # by max_new_tokens or the model's context


class Candidate(Protocol):
    """A model, or a file of replies, that is ready for one exam."""

    @property
    def form(self) -> Format: ...

    @property
    def shot_count(self) -> int | None: ...

    def identity(self) -> dict[str, Any]:
        """All that decides its replies, but for the items."""

    def replies(self, slots: Sequence[Slot]) -> Iterator[Reply]:
        """In any order."""


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=vars).encode()).hexdigest()[:16]
