"""Keeps Ctrl-C and the like from coming between two things that belong together."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Self

# Those by which a user or a job scheduler asks a program to stop or to save.
_NUMBERS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGALRM,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


class HeldSignals:
    """Inside the block, Python's signal handlers wait for deliver(), or for its end.

    A second Ctrl-C gets through at once, so that code which hangs can still be stopped.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._holding = False
        self.waiting: dict[int, FrameType | None] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _NUMBERS:
                handler = signal.getsignal(number)
                if callable(handler):
                    self._handlers[number] = handler
                    signal.signal(number, self._hold)
        # Only now, since a handler that raises above would leave ours in place for good.
        self._holding = True
        return self

    def __exit__(self, *exception: object) -> None:
        self._holding = False
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._hold:
                signal.signal(number, handler)
        self.deliver()

    def deliver(self) -> None:
        while self.waiting:
            number, frame = self.waiting.popitem()
            self._handlers[number](number, frame)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self._holding and not (number == signal.SIGINT and number in self.waiting):
            self.waiting[number] = frame
        else:
            self.waiting.pop(number, None)
            self._handlers[number](number, frame)
