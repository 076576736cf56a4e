"""The lifetime of the library's pointers."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

from . import _log
from ._c import Error, Status


class _Owned(NamedTuple):
    process: int
    lock: "threading.RLock"
    free: Callable[[int], None]
    pointer: int
    borrowed: object
    """Memory that must outlive the pointer."""


def _free(owned: _Owned) -> None:
    if os.getpid() == owned.process:
        with owned.lock:
            owned.free(owned.pointer)
        _after_call(owned.lock)


def _after_call(lock: Any) -> None:
    # A log handler may wait for a thread that waits for this lock.
    if not lock._is_owned():
        _log.flush()


class Handle:
    """Owns a pointer of the library, until close(), its collection, or the interpreter's exit."""

    def __init__(
        self,
        lock: "threading.RLock",
        pointer: int,
        free: Callable[[int], None],
        borrowed: object = None,
    ) -> None:
        self._lock = lock
        self._pointer = pointer
        self._process = os.getpid()
        owned = _Owned(self._process, lock, free, pointer, borrowed)
        self._finalizer = weakref.finalize(self, _free, owned)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError(f"a hive.{type(self).__name__} can't be copied or pickled")

    @contextmanager
    def _use(self) -> Iterator[int]:
        """Keeps other threads from freeing the pointer meanwhile."""
        if os.getpid() != self._process:
            raise Error(Status.CLOSED, "a node doesn't survive fork: open one in this process")
        try:
            with self._lock:
                if not self._finalizer.alive:
                    raise Error(Status.CLOSED, f"the {type(self).__name__.lower()} was closed")
                yield self._pointer
        finally:
            _after_call(self._lock)
