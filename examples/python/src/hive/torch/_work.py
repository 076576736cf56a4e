"""The thread that ends the ops of a node's process groups, and what callers wait on."""

import atexit
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from .._c import Error, Status
from .._node import Node

_MOST_WAITING_CALLBACKS = 256
_CALLBACK_SECONDS = 0.02


class Work(dist.Work):  # type: ignore[misc]
    """Its future holds `tensors`."""

    def __init__(self, tensors: list[torch.Tensor], source: int = -1) -> None:
        super().__init__()
        self.source = source
        self._tensors = tensors
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        self._promise = torch.futures.Future(devices=list(devices))
        # torch's C++ would take an exception that is set for a value, but not one that is raised.
        self._future = self._promise.then(lambda promise: promise.wait())
        self._ended = threading.Event()
        self._failure: Exception | None = None

    def end(self, failure: Exception | None) -> None:
        self._failure = failure
        self._ended.set()

    def settle_future(self) -> None:
        """Runs its callbacks."""
        if self._failure:
            self._promise.set_exception(self._failure)
        else:
            self._promise.set_result(self._tensors)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """After a timeout or Ctrl-C, the op goes on."""
        if not self._ended.wait(timeout.total_seconds() if timeout else None):
            raise dist.DistBackendError(f"hive: the op has not ended within {timeout}")
        if self._failure:
            raise self._failure
        self._promise.wait()  # which orders a GPU's streams
        return True

    def get_future(self) -> Any:
        return self._future

    def is_completed(self) -> bool:
        return self._ended.is_set()

    def is_success(self) -> bool:
        return self._failure is None

    def exception(self) -> Exception | None:
        return self._failure

    def result(self) -> list[torch.Tensor]:
        return self._tensors

    def _source_rank(self) -> int:
        return self.source


def failure_of(what: str, cause: Exception) -> Exception:
    failure: Exception = dist.DistBackendError(f"hive: {what} failed: {cause}")
    failure.__cause__ = cause
    return failure


Ending = tuple[Work, Callable[[], object]]
"""A work, and what remains to be done for it, which may raise its failure."""


class Client(Protocol):
    def collect(self) -> list[Ending]:
        """Looks at its ops, with the node's lock held."""

    def shutdown(self) -> None: ...


class _Futures:
    """Settles them in order, but past a callback that lasts, which may be waiting for the next."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_MOST_WAITING_CALLBACKS, "hive callbacks")
        self._last = threading.Event()
        self._last.set()

    def settle(self, work: Work) -> None:
        before, self._last = self._last, threading.Event()
        try:
            self._threads.submit(self._settle, work, before, self._last)
        except RuntimeError:  # the interpreter is ending, and starts no thread
            self._settle(work, before, self._last)

    @staticmethod
    def _settle(work: Work, before: threading.Event, done: threading.Event) -> None:
        before.wait(_CALLBACK_SECONDS)
        work.settle_future()
        done.set()


class Driver:
    """Start an op and note it under `node._use()`, or its end may wake nobody."""

    def __init__(self, node: Node, owns_node: bool) -> None:
        self.node = node
        self._owns_node = owns_node
        self._clients: list[Client] = []
        self._thread: threading.Thread | None = None
        atexit.register(self._shutdown)

    def add(self, client: Client) -> None:
        self._clients = [*self._clients, client]
        if not self._thread:
            self._thread = threading.Thread(target=self._run, name="hive backend", daemon=True)
            self._thread.start()

    def remove(self, client: Client) -> None:
        """The last one takes the thread and the node with it."""
        self._clients = [each for each in self._clients if each is not client]
        if self._clients:
            return
        atexit.unregister(self._shutdown)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
        if self._owns_node:
            self.node.close()

    def _shutdown(self) -> None:
        """A thread that is inside torch when the interpreter ends would abort the process."""
        for client in self._clients:
            client.shutdown()

    def _run(self) -> None:
        futures = _Futures()
        while self._clients:
            try:
                self.node._sleep()
                with self.node._use():
                    endings = [each for client in self._clients for each in client.collect()]
            except Error as error:
                if error.status != Status.CLOSED:
                    raise
                self._shutdown()
                return
            end_all(endings, futures.settle)
            del endings  # they hold tensors


def end_all(endings: list[Ending], settle: Callable[[Work], None] = Work.settle_future) -> None:
    """It may run the callbacks of futures, so no lock is held."""
    for work, finish in endings:
        try:
            with torch.inference_mode():  # in which any tensor may be written
                finish()
        except Exception as failure:
            work.end(failure)
        else:
            work.end(None)
        settle(work)


def failing(work: Work, failure: Exception) -> Ending:
    def fail() -> None:
        raise failure

    return work, fail
