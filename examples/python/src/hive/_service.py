"""The side of a call that answers."""

from typing import TypedDict, Unpack

from . import _c
from ._bundles import Bundle, Outgoing
from ._c import Codec, Status, lib
from ._handles import Handle
from ._node import Node, Op, read_nothing
from ._tensors import Tensors, on_host


class Request(Bundle):
    """A call that waits for its answer. Dropping it unanswered refuses it."""

    def __init__(self, node: Node, op: Handle) -> None:
        super().__init__(op)
        self._node = node

    @property
    def time_left_ms(self) -> int:
        """How much longer the caller will wait; 0 once it has gone or has its answer."""
        with self._op._use() as request:
            return int(lib.hive_request_time_left_ms(request))

    def reply(
        self, value: object = None, tensors: Tensors = (), *, codec: Codec = Codec.NONE
    ) -> None:
        """Returns when the caller has the reply."""
        self._start_reply(value, tensors, codec)._finish()

    def _start_reply(
        self, value: object = None, tensors: Tensors = (), codec: Codec = Codec.NONE
    ) -> Op[None]:
        reply = Outgoing(value, on_host(tensors), codec)
        with self._op._use() as request:
            return self._node._start(
                lambda _: lib.hive_reply(request, reply.bundle), read_nothing, reply
            )

    def refuse(self, message: str, status: Status = Status.DENIED) -> None:
        """The caller gets a hive.Error with these."""
        with self._op._use() as request:
            lib.hive_refuse(request, Status(status), _c.c_string("message", message))


class ServiceOptions(TypedDict, total=False):
    """Fields of hive_service_config."""

    announce: bool
    queue_length: int
    max_request_bytes: int


class Service(Handle):
    """Takes the calls of one method. Unless it has `announce`, callers must name this node."""

    def __init__(self, node: Node, method: str, **options: Unpack[ServiceOptions]) -> None:
        _c.check_options(options, ServiceOptions)
        config = _c.fill(_c.hive_service_config(), method=method, **options)
        error = _c.hive_error()
        self._node = node
        with node._use() as pointer:
            service = lib.hive_service_open(pointer, config, error)
            if not service:
                raise _c.failure(error)
            super().__init__(node._lock, service, lib.hive_service_close)

    def next(self, timeout_ms: int = 0) -> Request:
        """Waits for a request; with a timeout of 0, until the service closes."""
        if not 0 <= timeout_ms < 2**31:
            raise ValueError(f"timeout_ms can't be {timeout_ms!r}")
        return self._start_next(timeout_ms)._finish_open()

    def _start_next(self, timeout_ms: int = 0) -> Op[Request]:
        node = self._node
        with self._use() as service:
            return node._start(
                lambda _: lib.hive_service_next(service, timeout_ms), lambda op: Request(node, op)
            )
