"""Nodes, their ops and their records.

Every node has the library's background thread. Python sleeps on the node's descriptor and never
inside the library, so signals such as Ctrl-C get through at once.
"""

import ctypes
import os
import select
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Self, TypedDict, TypeVar, Unpack

from . import _c, _log, _values
from ._c import Error, Status, lib
from ._launch import launch_options

# Another thread may clear the descriptor just before this one sleeps on it.
_LONGEST_SLEEP_MS = 20

Result = TypeVar("Result")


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
        self._finalizer = weakref.finalize(
            self, _free, self._process, lock, free, pointer, borrowed
        )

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
            _log.flush()


def _free(
    process: int, lock: "threading.RLock", free: Callable[[int], None], pointer: int, _: object
) -> None:
    """The last argument is memory that must outlive the pointer."""
    if os.getpid() == process:
        with lock:
            free(pointer)
        _log.flush()


class Op(Handle, Generic[Result]):
    """Something under way. Closing it, or dropping it, cancels it."""

    def __init__(
        self, node: "Node", pointer: int, read: Callable[[int], Result], borrowed: object = None
    ) -> None:
        super().__init__(node._lock, pointer, lib.hive_op_free, borrowed)
        self._node = node
        self._read = read

    @property
    def done(self) -> bool:
        with self._use() as op:
            return bool(lib.hive_op_status(op) != Status.PENDING)

    def wait(self) -> Result:
        """Returns the result, or raises hive.Error. After Ctrl-C the op goes on."""
        while not self.done:
            self._node._sleep()
        with self._use() as op:
            status = lib.hive_op_status(op)
            if status != Status.OK:
                raise Error(status, lib.hive_op_message(op).decode(errors="replace"))
            return self._read(op)

    def _finish(self) -> Result:
        with self:
            return self.wait()


@dataclass(frozen=True)
class Record:
    """The plain value of a key, if `subkey` is None and `owned` false."""

    value: Any
    subkey: str | None
    owned: bool
    writer: bytes
    time_left_ms: int


def _read_records(op: int) -> list[Record]:
    count = ctypes.c_size_t()
    records = lib.hive_dht_records(op, 0, count)
    return [
        Record(
            _values.decode(_c.copy_bytes(record.value)),
            None if record.subkey is None else record.subkey.decode(errors="surrogateescape"),
            record.owned,
            bytes(record.writer),
            record.time_left_ms,
        )
        for record in records[: count.value]
    ]


def _read_nothing(_op: int) -> None:
    return None


class NodeOptions(TypedDict, total=False):
    """Fields of hive_config."""

    listen: str | None
    peers: str | None
    secret: str | None
    plaintext: bool
    open_swarm: bool
    client: bool
    announce: str | None
    identity_file: str | os.PathLike[str] | None
    join_timeout_ms: int


class Node(Handle):
    """A member of a swarm. Any thread may use it."""

    address: str
    """What others put in `peers`."""
    id: bytes
    """Its public key."""

    def __init__(self, **options: Unpack[NodeOptions]) -> None:
        _c.check_options(options, NodeOptions)
        error = _c.hive_error()
        config = _c.fill(_c.hive_config(), background=True, **_log.config_fields(), **options)
        node = lib.hive_open(config, error)
        if not node:
            raise _c.failure(error)
        super().__init__(threading.RLock(), node, lib.hive_close)
        self.address = lib.hive_address(node).decode()
        self.id = bytes(lib.hive_info(node).id)
        self._descriptor = lib.hive_fd(node)
        _log.flush()

    @classmethod
    def from_environment(cls, **options: Unpack[NodeOptions]) -> Self:
        """Takes what is not given, or is None, from HIVE_PEERS, HIVE_SECRET and torchrun."""
        given = {name: value for name, value in options.items() if value is not None}
        return cls(**launch_options(os.environ, given))

    def join(self) -> None:
        """Waits until the node has joined. Other calls don't need this first."""
        with self._use() as node:
            op = Op(self, lib.hive_join(node), _read_nothing)
        op._finish()

    def put(
        self,
        key: str,
        value: object,
        *,
        subkey: str | None = None,
        owned: bool = False,
        lifetime_ms: int = 0,
    ) -> None:
        """Stores None, a bool, an int, a float, a str, bytes, or a list or dict of such."""
        data = _values.encode(value)
        slot = _c.fill(_c.hive_put_options(), subkey=subkey, owned=owned, lifetime_ms=lifetime_ms)
        with self._use() as node:
            pointer = lib.hive_dht_put(node, _c.c_string("key", key), data, len(data), slot)
            op = Op(self, pointer, _read_nothing)
        op._finish()

    def delete(self, key: str, *, subkey: str | None = None, owned: bool = False) -> None:
        slot = _c.fill(_c.hive_put_options(), subkey=subkey, owned=owned)
        with self._use() as node:
            op = Op(self, lib.hive_dht_delete(node, _c.c_string("key", key), slot), _read_nothing)
        op._finish()

    def get(self, key: str, default: Any = None, *, subkey: str | None = None) -> Any:
        """The key's plain value or that of a shared subkey, or `default` if there is none."""
        for record in self.records(key):
            if record.subkey == subkey and not record.owned:
                return record.value
        return default

    def records(self, key: str) -> list[Record]:
        """Every slot of the key: the plain value, shared subkeys, and then owned ones."""
        keys = ctypes.c_char_p(_c.c_string("key", key))
        with self._use() as node:
            op = Op(self, lib.hive_dht_get_many(node, keys, 1, None), _read_records)
        return op._finish()

    def _sleep(self) -> None:
        """Returns when an op or a trainer may have something new."""
        poller = select.poll()
        poller.register(self._descriptor, select.POLLIN)
        poller.poll(_LONGEST_SLEEP_MS)
        with self._use() as node:
            while lib.hive_next_done(node):
                pass
