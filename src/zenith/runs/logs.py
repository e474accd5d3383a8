"""metrics.jsonl and events.jsonl: a JSON object a line."""

import json
import math
import os
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class MetricsLog:
    path: Path

    def append(self, row: Mapping[str, Any]) -> None:
        _append(self.path, {name: None if _is_not_finite(value) else value for name, value in row.items()})

    def sync(self) -> None:
        """Called before a checkpoint, so that no checkpoint is ahead of the log after a power cut."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def median_step_seconds(self) -> float | None:
        rows = ((row["tokens"], row["tokens_per_second"]) for _, row in _whole_lines(self.path))
        steps = pairwise([(0, 0), *rows])
        seconds = [(tokens - before) / speed for (before, _), (tokens, speed) in steps if speed]
        return round(statistics.median(seconds), 4) if seconds else None

    def cut_back(self, step: int) -> None:
        """Forgets the steps after `step`, which are about to be taken again."""
        kept = 0
        for size, row in _whole_lines(self.path):
            if row["step"] > step:
                break
            kept += size
        _truncate(self.path, kept)


@dataclass(frozen=True)
class EventLog:
    path: Path

    def record(self, kind: str, detail: str) -> None:
        _append(
            self.path,
            {"time": datetime.now(UTC).isoformat(timespec="seconds"), "kind": kind, "detail": detail},
        )

    def mend(self) -> None:
        """Drops a line that a kill or a full disk cut short."""
        _truncate(self.path, sum(size for size, _ in _whole_lines(self.path)))


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _append(path: Path, row: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


def _truncate(path: Path, size: int) -> None:
    with path.open("ab") as file:
        file.truncate(size)


def _whole_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each line's size in bytes and its content, up to the first that is not whole."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                return
            if line.endswith(b"\n"):
                yield len(line), row
