"""Shows progress and notices on stderr: a bar on a terminal, one changing line in a notebook, else lines."""

import logging
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from zenith.config.errors import printable
from zenith.config.ranks import RankInfo
from zenith.runs.step_report import StepReport

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_REWRITES = 0.5  # a notebook stores each
_RECENT_STEPS = 20  # speed and time left are averaged over these
_ZENITH = logging.getLogger("zenith")


@contextmanager
def showing(handler: "ConsoleHandler") -> Iterator[None]:
    level = _ZENITH.level
    _ZENITH.addHandler(handler)
    _ZENITH.setLevel(logging.INFO if RankInfo.from_env().rank == 0 else logging.ERROR)
    try:
        yield
    finally:
        handler.close()
        _ZENITH.removeHandler(handler)
        _ZENITH.setLevel(level)


@contextmanager
def progress_if(wanted: bool | None) -> Iterator[None]:
    """Shows a public function's progress. With None, it does so for a person who has not set up logging."""
    if wanted is None:
        has_own_logging = _ZENITH.level or _ZENITH.handlers or _ZENITH.isEnabledFor(logging.INFO)
        wanted = (_is_terminal() or _is_notebook()) and not has_own_logging
    if not wanted or handlers_in_use():
        yield
        return
    # The program's own handlers go on getting the notices, and are not flooded with the steps.
    propagates, root = _ZENITH.propagate, logging.getLogger()
    _ZENITH.propagate = False
    try:
        with showing(ConsoleHandler(notices_to=root if propagates and root.handlers else None)):
            yield
    finally:
        _ZENITH.propagate = propagates


def handlers_in_use() -> list["ConsoleHandler"]:
    return [handler for handler in _ZENITH.handlers if isinstance(handler, ConsoleHandler)]


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _is_notebook() -> bool:
    return "ipykernel" in sys.modules


class ConsoleHandler(logging.Handler):
    def __init__(self, notices_to: logging.Logger | None = None) -> None:
        super().__init__()
        self._notices_to, self._open_line = notices_to, ""
        self._recent: deque[StepReport] = deque(maxlen=_RECENT_STEPS)
        self._printed_at = -float("inf")
        self._bar: Progress | None = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if report := StepReport.carried_by(record):
                self._show_step(report)
                return
            self._end_line()
            if self._notices_to and record.levelno >= logging.WARNING:
                self._notices_to.handle(record)
            else:
                prefix = "notice: " if record.levelno >= logging.WARNING else ""
                print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)
        except OSError:  # a closed terminal or pipe is no reason to lose a run
            pass

    def close(self) -> None:
        self._end_line()
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _show_step(self, report: StepReport) -> None:
        self._recent.append(report)
        seconds = sum(step.seconds for step in self._recent)
        speed = sum(step.tokens for step in self._recent) / seconds
        left = timedelta(seconds=round((report.steps - report.step) * seconds / len(self._recent)))
        position = f"step {report.step}/{report.steps}"
        figures = f"{report.figure}  {speed:,.0f} tokens/s  {left} left"
        pause = _SECONDS_BETWEEN_REWRITES if _is_notebook() else _SECONDS_BETWEEN_LINES
        if _is_terminal() and not _is_notebook():
            self._move_bar(report, position, figures)
        elif report.step == report.steps or time.monotonic() - self._printed_at >= pause:
            self._printed_at = time.monotonic()
            self._print_step(f"{position}  {figures}")

    def _print_step(self, line: str) -> None:
        if _is_notebook():
            self._open_line = line.ljust(len(self._open_line))
            print(f"\r{self._open_line}", end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)

    def _end_line(self) -> None:
        if self._open_line:
            self._open_line = ""
            print(file=sys.stderr, flush=True)

    def _move_bar(self, report: StepReport, position: str, figures: str) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        if self._bar is None:
            columns = "{task.description}", BarColumn(bar_width=None), "{task.fields[figures]}"
            # The bar is drawn once a step, since a refresh thread would take time from training.
            self._bar = Progress(
                *columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=False
            )
            self._bar.add_task(position, total=report.steps, figures=figures)
            self._bar.start()
        task = self._bar.task_ids[0]
        self._bar.update(task, completed=report.step, description=position, figures=figures, refresh=True)
        if report.step == report.steps:
            self.close()
