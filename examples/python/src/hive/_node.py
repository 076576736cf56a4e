"""Nodes, their ops and their records.

Every node has the library's background thread. Python sleeps on the node's descriptor and never
inside the library, so signals such as Ctrl-C get through at once.
"""

import ctypes
import os
import select
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, Self, TypedDict, TypeVar, Unpack

from . import _c, _copier, _log, _values
from ._bundles import Bundle, Outgoing
from ._c import Codec, Error, Status, lib
from ._handles import Handle as Handle
from ._launch import launch_options
from ._progress import OpProgress, RunProgress, read_run_progress
from ._tensors import Borrowed, Tensors, on_host

# Another thread may clear the descriptor just before this one sleeps on it.
_LONGEST_SLEEP_MS = 20

Result = TypeVar("Result")


class Op(Handle, Generic[Result]):
    """Something under way. Closing it, or dropping it, cancels it."""

    _written: "weakref.ref[Borrowed] | None" = None
    """Tensors whose copies may fail the op."""

    def __init__(
        self, node: "Node", pointer: int, read: Callable[[Handle], Result], borrowed: object = None
    ) -> None:
        super().__init__(node._lock, pointer, lib.hive_op_free, borrowed)
        self._node = node
        self._read = read

    @property
    def done(self) -> bool:
        with self._use() as op:
            return bool(lib.hive_op_status(op) != Status.PENDING)

    @property
    def progress(self) -> OpProgress:
        with self._use() as op:
            found = lib.hive_op_progress(op)
        return OpProgress(found.done_bytes, found.total_bytes)

    def wait(self) -> Result:
        """Returns the result, or raises hive.Error. After Ctrl-C the op goes on."""
        while not self.done:
            self._node._sleep()
        with self._use() as op:
            status = lib.hive_op_status(op)
            if status != Status.OK:
                message = lib.hive_op_message(op).decode(errors="replace")
                borrowed = self._written() if self._written else None
                raise Error(status, message) from borrowed.take_failure() if borrowed else None
            return self._read(self)

    def _finish(self) -> Result:
        with self:
            return self.wait()

    def _finish_open(self) -> Result:
        """For a result that lives in the op."""
        try:
            return self.wait()
        except BaseException:
            self.close()
            raise


@dataclass(frozen=True)
class Record:
    """The plain value of a key, if `subkey` is None and `owned` false."""

    value: Any
    subkey: str | None
    owned: bool
    writer: bytes
    time_left_ms: int


def _read_records(op: Handle) -> list[Record]:
    count = ctypes.c_size_t()
    records = lib.hive_dht_records(op._pointer, 0, count)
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


def read_nothing(_op: Handle) -> None:
    return None


def _c_id(name: str, value: bytes) -> _c.hive_id:
    if not isinstance(value, bytes) or len(value) != ctypes.sizeof(_c.hive_id):
        raise ValueError(f"{name} takes the 32 bytes of a node's `id`, not {value!r}")
    return _c.hive_id.from_buffer_copy(value)


def _allow_list(ids: Iterable[bytes] | None) -> dict[str, Any]:
    """For a hive_config."""
    if ids is None:
        return {}
    found = [_c_id("allowed_ids", each) for each in ids]
    if not found:
        raise ValueError("allowed_ids is empty: to allow everyone, leave it out")
    return {"allowed_ids": (_c.hive_id * len(found))(*found), "allowed_id_count": len(found)}


class NodeOptions(TypedDict, total=False):
    """Fields of hive_config. `pin_memory` pins the host's side of copies to and from CUDA."""

    listen: str | None
    peers: str | None
    secret: str | None
    plaintext: bool
    open_swarm: bool
    client: bool
    announce: str | None
    map_port: bool
    identity_file: str | os.PathLike[str] | None
    join_timeout_ms: int
    allowed_ids: Iterable[bytes] | None
    pin_memory: bool


class CallOptions(TypedDict, total=False):
    """Fields of hive_call_options, and a codec for the tensors."""

    peer: bytes | None
    address: str | None
    timeout_ms: int
    max_reply_bytes: int
    codec: Codec


class DownloadOptions(TypedDict, total=False):
    """Fields of hive_download_options."""

    timeout_ms: int
    max_bytes: int
    patience_ms: int


class Node(Handle):
    """A member of a swarm. Any thread may use it."""

    address: str
    """What others put in `peers`."""
    id: bytes
    """Its public key."""

    def __init__(self, **options: Unpack[NodeOptions]) -> None:
        _c.check_options(options, NodeOptions)
        error = _c.hive_error()
        fields = _allow_list(options.pop("allowed_ids", None)) | _log.config_fields()
        if options.pop("pin_memory", False):
            fields["staging"] = _copier.staging()
        config = _c.fill(_c.hive_config(), background=True, **fields, **options)
        node = lib.hive_open(config, error)
        if not node:
            raise _c.failure(error)
        unclaimed: list[object] = []
        super().__init__(threading.RLock(), node, lib.hive_close, unclaimed)
        self.address = lib.hive_address(node).decode()
        self.id = bytes(lib.hive_info(node).id)
        # Ctrl-C may come between an op's start and its Op. What it borrows then stays here.
        self._unclaimed = unclaimed
        self._descriptor = lib.hive_fd(node)
        _log.flush()

    @classmethod
    def from_environment(cls, **options: Unpack[NodeOptions]) -> Self:
        """Takes what is not given, or is None, from HIVE_PEERS, HIVE_SECRET and torchrun."""
        given = {name: value for name, value in options.items() if value is not None}
        return cls(**launch_options(os.environ, given))

    def join(self) -> None:
        """Waits until the node has joined. Other calls don't need this first."""
        self._start(lib.hive_join, read_nothing)._finish()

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
            op = Op(self, pointer, read_nothing)
        op._finish()

    def delete(self, key: str, *, subkey: str | None = None, owned: bool = False) -> None:
        slot = _c.fill(_c.hive_put_options(), subkey=subkey, owned=owned)
        with self._use() as node:
            op = Op(self, lib.hive_dht_delete(node, _c.c_string("key", key), slot), read_nothing)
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

    def call(
        self,
        method: str,
        value: object = None,
        tensors: Tensors = (),
        **options: Unpack[CallOptions],
    ) -> Bundle:
        """Asks a Service of `peer`, or of any peer that announces it, and returns the reply."""
        return self.start_call(method, value, tensors, **options)._finish_open()

    def start_call(
        self,
        method: str,
        value: object = None,
        tensors: Tensors = (),
        **options: Unpack[CallOptions],
    ) -> Op[Bundle]:
        """The same, in the background. Leave the tensors alone until the op is done or closed."""
        _c.check_options(options, CallOptions)
        name = _c.c_string("method", method)
        request = Outgoing(value, on_host(tensors), options.pop("codec", Codec.NONE))
        peer = options.pop("peer", None)
        pointer = None if peer is None else ctypes.pointer(_c_id("peer", peer))
        fields = _c.fill(_c.hive_call_options(), **{**options, "peer": pointer})
        return self._start(
            lambda node: lib.hive_call(node, name, request.bundle, fields), Bundle, request
        )

    def download(self, name: str, **options: Unpack[DownloadOptions]) -> Bundle:
        """Fetches the state that a Donor shares under this name, or the model of this run."""
        return self.start_download(name, **options)._finish_open()

    def start_download(self, name: str, **options: Unpack[DownloadOptions]) -> Op[Bundle]:
        """The same, in the background."""
        _c.check_options(options, DownloadOptions)
        c_name = _c.c_string("name", name)
        fields = _c.fill(_c.hive_download_options(), **options)
        return self._start(lambda node: lib.hive_download(node, c_name, fields), Bundle)

    def progress(self, run: str) -> RunProgress:
        """How far the run's trainers are. This node need not be one of them."""
        name = _c.c_string("run", run)
        return self._start(lambda node: lib.hive_progress(node, name), read_run_progress)._finish()

    def _start(
        self,
        start: Callable[[int], int],
        read: Callable[[Handle], Result],
        borrowed: object = None,
    ) -> Op[Result]:
        """`start` gets the node's pointer, and returns the op's."""
        with self._use() as node:
            self._unclaimed.append(borrowed)
            op = Op(self, start(node), read, borrowed)
            self._unclaimed.pop()
        return op

    def _sleep(self) -> None:
        """Returns when an op or a trainer may have something new."""
        poller = select.poll()
        poller.register(self._descriptor, select.POLLIN)
        poller.poll(_LONGEST_SLEEP_MS)
        with self._use() as node:
            while lib.hive_next_done(node):
                pass
