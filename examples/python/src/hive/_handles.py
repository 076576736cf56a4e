"""The lifetime of the library's pointers."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self

from . import _copier, _log
from ._c import Error, Status
from ._tensors import Borrowed


class _Owned(NamedTuple):
    process: int
    lock: "threading.RLock"
    free: Callable[[int], None]
    pointer: int
    borrowed: object
    """Memory that must outlive the pointer."""


# What the garbage collector found on the copier's thread, for which a node may be waiting.
_unfreed: deque[_Owned] = deque()


def _free(owned: _Owned) -> None:
    if _copier.is_current_thread():
        _unfreed.append(owned)
    elif os.getpid() == owned.process:
        with owned.lock:
            owned.free(owned.pointer)
        _after_call(owned.lock)


def _after_call(lock: Any) -> None:
    # A log handler may wait for a thread that waits for this lock.
    if not lock._is_owned():
        _copier.log_failures()
        _log.flush()
        with suppress(IndexError):  # another thread took the last one
            while _unfreed:
                _free(_unfreed.popleft())


class Handle:
    """Owns a pointer of the library, until close(), its collection, or the interpreter's exit.

    `borrowed` lives until then. If it is a dict of Borrowed, the handle's calls copy those tensors,
    so each call follows its caller's streams.
    """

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
        lent = borrowed.values() if isinstance(borrowed, dict) else ()
        self._followed = [each for each in lent if isinstance(each, Borrowed)]
        owned = _Owned(self._process, lock, free, pointer, borrowed)
        self._finalizer = weakref.finalize(self, _free, owned)

    def close(self) -> None:
        self._followed = []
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
        if _copier.is_current_thread():
            raise Error(Status.INVALID, "a finalizer can't use a node while a tensor is copied")
        try:
            with self._lock:
                if not self._finalizer.alive:
                    raise Error(Status.CLOSED, f"the {type(self).__name__.lower()} was closed")
                for borrowed in self._followed:
                    borrowed.follow_streams()
                yield self._pointer
        finally:
            _after_call(self._lock)
