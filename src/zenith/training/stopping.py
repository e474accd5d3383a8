"""Turns Ctrl-C and SIGTERM into a request to save and stop."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

Item = TypeVar("Item")


class StopRequested(Exception):
    """Raised where the weights are those of a whole step. Its text is the cause."""


class StopSignal:
    def __init__(self) -> None:
        self.cause: str | None = None

    def check(self) -> None:
        if self.cause is not None:
            raise StopRequested(self.cause)

    def watching(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            self.check()
            yield item

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Python lets only the main thread handle signals; in another, they stay the caller's."""
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _receive(self, number: int, _: FrameType | None) -> None:
        if self.cause is not None and number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.cause = f"received {signal.Signals(number).name}"
