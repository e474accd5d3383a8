"""The built-in rewards. Each gives 1 or 0, and marks as `zenith eval` does."""

import json
import os
import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any, ClassVar
from weakref import finalize

from zenith.config.benchmark_settings import BenchmarkSettings
from zenith.config.errors import InputError
from zenith.config.rewards import REGEX
from zenith.config.sample import SourceRow
from zenith.corpus.reading.rows import plain_name
from zenith.corpus.shapes import columns
from zenith.corpus.shapes.conversation import Message
from zenith.evaluation.benchmark import Item
from zenith.evaluation.coding import HumanEval, Mbpp
from zenith.evaluation.extraction import without_reasoning
from zenith.evaluation.math500 import Math500
from zenith.evaluation.task_score.metrics import is_json, metric_named
from zenith.objectives.rewards.reward import Group, Marks, Overdue, Reward, TrainerState, within

_ANSWERS = ("answer", "ground_truth", "expected", "target", *columns.REPLIES, *columns.CLASSES)
_DEFINED = re.compile(r"^def\s+(\w+)", re.MULTILINE)
_CALLED = re.compile(r"(?<![\w.])([A-Za-z_]\w*)\s*\(")
_MOST_PROGRAMS = 8  # at once


def _marks(passes: Iterable[object]) -> Marks:
    return Marks([float(bool(each)) for each in passes])


class Pattern(Reward):
    """The pattern is found somewhere in the reply, its reasoning included. A dot matches a newline too."""

    def __init__(self, name: str, seconds: float) -> None:
        super().__init__(name)
        self._pattern, self._seconds = re.compile(name.removeprefix(REGEX), re.DOTALL), seconds

    def mark(self, groups: Sequence[Group], state: TrainerState) -> list[Marks]:
        return [self._mark(group) for group in groups]

    def _mark(self, group: Group) -> Marks:
        try:
            return within(self._seconds, lambda: _marks(map(self._pattern.search, group.texts)))
        except Overdue:
            fault = f"it took over {self._seconds:g} s"
            raise self.refusal(group.row, fault, "Write it without a repeat inside a repeat") from None


class Checked(Reward):
    """Checks a reply against a column of its row."""

    usual_columns: ClassVar[tuple[str, ...]] = _ANSWERS  # the first that a row has counts
    other_columns: ClassVar[tuple[str, ...]] = ()

    def __init__(self, name: str, response_field: Sequence[str] | None) -> None:
        super().__init__(name)
        self._columns = tuple(map(plain_name, response_field or self.usual_columns))

    def check_row(self, row: SourceRow) -> None:
        """Refuses a row that lacks what the reward needs."""
        self._expected(row)

    def columns_in(self, row: SourceRow) -> list[str]:
        """Returns the columns that it reads, the one with the answer first."""
        filled = {plain_name(name): name for name, cell in row.cells.items() if cell not in (None, "", [])}
        first = [filled[name] for name in self._columns if name in filled][:1]
        return first and [*first, *self.other_columns]

    def _expected(self, row: SourceRow) -> Any:
        if (cell := self._cell(row)) is None:
            fault = f'it has no "{self._columns[0]}" to check the replies against'
            raise self.refusal(row, fault, "Fill that in, or name its column with --response_field")
        return cell

    def _cell(self, row: SourceRow) -> Any:
        """Without such a column, a chat's last reply is the expected one."""
        if names := self.columns_in(row):
            return _last_reply(row.cells[names[0]]) or row.cells[names[0]]
        chats = (cell for name, cell in row.cells.items() if plain_name(name) in columns.CHATS)
        return next(filter(None, map(_last_reply, chats)), None)


def _last_reply(cell: Any) -> Any:
    last = cell[-1] if isinstance(cell, list) and cell and isinstance(cell[-1], dict) else {}
    if str(last.get("role") or last.get("from")).lower() in ("assistant", "gpt", "model"):
        return last.get("content") or last.get("value")
    return None


def _text(cell: Any) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)


class SameAnswer(Checked):
    """`exact` and `number`: the reply gives the row's answer, or one of a list of them."""

    def __init__(self, name: str, response_field: Sequence[str] | None) -> None:
        super().__init__(name, response_field)
        self._metric = metric_named(name, [Message("assistant", "[1]")], ())

    def check_row(self, row: SourceRow) -> None:
        self._answers(row)

    def mark(self, groups: Sequence[Group], state: TrainerState) -> list[Marks]:
        return [_marks(map(partial(self._is_right, group.row), group.texts)) for group in groups]

    def _is_right(self, row: SourceRow, reply: str) -> bool:
        return self._answer_in(reply) in self._answers(row)

    def _answer_in(self, text: str) -> str | None:
        return self._metric.answer_in(Message("assistant", without_reasoning(text)))

    def _answers(self, row: SourceRow) -> set[str | None]:
        cell = self._expected(row)
        is_several = isinstance(cell, list) and self.name != "json"
        answers = {self._answer_in(_text(each)) for each in (cell if is_several else [cell])}
        if None in answers:
            fault = f"its answer {_text(cell)[-60:]!r} holds no {self.name}"
            raise self.refusal(row, fault, "Correct the row, or pass another --reward")
        return answers


class SameJson(SameAnswer):
    """The reply holds the row's JSON. Where the row has no answer, the reply is any object or list."""

    def check_row(self, row: SourceRow) -> None:
        if self._cell(row) is not None:
            super().check_row(row)

    def _is_right(self, row: SourceRow, reply: str) -> bool:
        if self._cell(row) is None:
            return is_json(without_reasoning(reply).strip())
        return super()._is_right(row, reply)


class _Graded(Checked):
    """Marks with a benchmark's grader, whose process ends when this is collected."""

    benchmark: ClassVar[Math500 | Mbpp]

    def __init__(self, name: str, response_field: Sequence[str] | None, settings: BenchmarkSettings) -> None:
        super().__init__(name, response_field)
        self._settings = settings

    def open(self) -> None:
        held = ExitStack()
        self._grader = held.enter_context(self.benchmark.grader(self._settings))
        finalize(self, held.close)

    def mark(self, groups: Sequence[Group], state: TrainerState) -> list[Marks]:
        """Equal replies to a prompt are graded once."""
        with ThreadPoolExecutor(min(_MOST_PROGRAMS, os.cpu_count() or 1)) as pool:
            jobs = [{x: pool.submit(self._passes, each.row, x) for x in set(each.texts)} for each in groups]
        return [_marks(job[x].result() for x in each.texts) for each, job in zip(groups, jobs, strict=True)]

    def _passes(self, row: SourceRow, reply: str) -> bool:
        item, answer = self._attempt(row, reply)
        return bool(answer.strip()) and self._grader(item, answer) is None

    @abstractmethod
    def _attempt(self, row: SourceRow, reply: str) -> tuple[Item, str]:
        """Returns the row as a benchmark's item, and the part of the reply that is graded."""


class SameMath(_Graded):
    benchmark = Math500()

    def check(self) -> None:
        if find_spec("math_verify") is None:
            raise InputError("The reward math needs math-verify. Run: pip install math-verify")

    def _attempt(self, row: SourceRow, reply: str) -> tuple[Item, str]:
        """A worked solution's answer is in its last box."""
        expected = _text(self._expected(row)).strip()
        item = Item(row.where, "", "", _last_box(expected) or expected.rpartition("####")[2].strip("$ "))
        return item, self.benchmark.answer_in(reply, item, "chat")


def _last_box(text: str) -> str | None:
    _, opening, rest = text.rpartition("\\boxed{")
    depth = 1
    for at, character in enumerate(rest if opening else ""):
        if not (depth := depth + (character == "{") - (character == "}")):
            return rest[:at]
    return None


class PassesTests(_Graded):
    """The reply's program passes the row's tests in the sandbox. A row is laid out as MBPP or HumanEval."""

    benchmark = Mbpp()
    usual_columns = ("tests", "test", "test_list")
    other_columns = ("entry_point", "test_setup_code")

    def _attempt(self, row: SourceRow, reply: str) -> tuple[Item, str]:
        cell, entry_point = self._expected(row), row.cells.get("entry_point")
        tests = "\n".join(map(_text, cell)) if isinstance(cell, list) else _text(cell)
        if entry_point and "check" in _DEFINED.findall(tests):
            opening = (
                prompt if entry_point in _DEFINED.findall(prompt := str(row.cells.get("prompt"))) else ""
            )
            item = Item(row.where, opening, "", f"{tests}\ncheck({entry_point})", (entry_point,))
            return item, HumanEval().answer_in(reply, item, "chat")
        # Tests that are only defined, as for pytest, would pass any program.
        calls = [f"{name}()" for name in _DEFINED.findall(tests) if name.startswith("test")]
        set_up = str(row.cells.get("test_setup_code") or "")
        item = Item(row.where, "", "", "\n".join([tests, *calls]), tuple(_CALLED.findall(tests)), set_up)
        return item, self.benchmark.answer_in(reply, item, "chat")
