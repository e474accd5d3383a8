"""Many samples in two flat arrays, which can lie in memory or in a mapped file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from zenith.spec.sample import NO_EMOTION, NO_TARGET, Sample

ENTRY = np.dtype(
    [
        ("start", "<i8"),
        ("length", "<i4"),
        ("targets", "<i4"),
        ("difficulty", "<f8"),
        ("key", "<u8"),  # equal for duplicates
        ("first_example", "<i8"),  # a chat is one example; a window of text spans passages
        ("last_example", "<i8"),
        ("emotion", "<i8"),  # these two as `Sample` has them
        ("frustration", "<f4"),
    ]
)
NO_KEY = 0  # of a passage too short to count as anyone's duplicate


@dataclass(frozen=True, eq=False)
class Samples(Sequence[Sample]):
    tokens: NDArray[np.int32]  # an id where it is a target, its complement ~id where it is not
    entries: NDArray[Any]  # an ENTRY a sample
    example_keys: NDArray[np.uint64]

    @classmethod
    def join(cls, parts: Sequence["Samples"]) -> "Samples":
        """Of the consecutive parts that one encoder gave."""
        return cls(
            np.concatenate([np.empty(0, np.int32), *(part.tokens for part in parts)]),
            np.concatenate([np.empty(0, ENTRY), *(part.entries for part in parts)]),
            np.concatenate([np.empty(0, np.uint64), *(part.example_keys for part in parts)]),
        )

    def __len__(self) -> int:
        return len(self.entries)

    @overload
    def __getitem__(self, at: int) -> Sample: ...
    @overload
    def __getitem__(self, at: slice) -> "Samples": ...
    def __getitem__(self, at: int | slice) -> "Sample | Samples":
        if isinstance(at, slice):
            return self.take(at)
        entry = self.entries[at]
        start, length = int(entry["start"]), int(entry["length"])
        stored = np.asarray(self.tokens[start : start + length])
        is_target = stored >= 0
        ids, labels = np.where(is_target, stored, ~stored), np.where(is_target, stored, np.int32(NO_TARGET))
        return Sample(ids, labels, int(entry["emotion"]), float(entry["frustration"]))

    def take(self, which: NDArray[Any] | slice) -> "Samples":
        return replace(self, entries=self.entries[which])

    def with_targets(self) -> "Samples":
        return self.take(self.entries["targets"] > 0)

    def with_labels(self) -> "Samples":
        return self.take((self.entries["emotion"] != NO_EMOTION) | ~np.isnan(self.entries["frustration"]))

    def spanning(self, examples: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Which samples hold part of an example that the mask marks."""
        before = np.concatenate([[0], np.cumsum(examples)])
        return np.asarray(before[self.entries["last_example"] + 1] > before[self.entries["first_example"]])

    def own_example_keys(self) -> NDArray[np.uint64]:
        """The keys of the examples that these samples hold part of."""
        edges = np.zeros(len(self.example_keys) + 1, np.int64)
        np.add.at(edges, self.entries["first_example"], 1)
        np.add.at(edges, self.entries["last_example"] + 1, -1)
        keys = self.example_keys[np.cumsum(edges[:-1]) > 0]
        return np.asarray(keys[keys != NO_KEY])

    @property
    def token_count(self) -> int:
        return int(self.entries["length"].sum(dtype=np.int64))

    @property
    def target_count(self) -> int:
        return int(self.entries["targets"].sum(dtype=np.int64))
