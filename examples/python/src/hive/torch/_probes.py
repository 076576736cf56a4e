"""Finds the ranks that have left a process group, for those who wait outside its collectives."""

import time

from .._bundles import Bundle
from .._c import Error, Status
from .._node import Node, Op
from .._service import Service

_LOSSES = (Status.UNREACHABLE, Status.TIMEOUT, Status.NOT_FOUND)


class Probes:
    """A probe is too large for its service, so a node refuses it with no help from its program.

    A stopped node is silent, a dead one's port is closed, and one that has left has no service.
    """

    def __init__(self, node: Node, name: str, stall_ms: int) -> None:
        self._node = node
        self._name = name
        self._stall_ms = stall_ms
        self._service = Service(node, name, max_request_bytes=1)
        self._calls: dict[bytes, tuple[float, Op[Bundle]]] = {}

    def find_losses(self, ranks: dict[int, bytes]) -> dict[int, Error]:
        """Call it ten times in a stall timeout, with the node's lock held."""
        losses = {}
        for rank, peer in ranks.items():
            if cause := self._probe(peer):
                losses[rank] = Error(Status.PEER_LOST, f"rank {rank} is gone: {cause}")
        return losses

    def close(self) -> None:
        for _, call in self._calls.values():
            call.close()
        self._service.close()

    def _probe(self, peer: bytes) -> Error | None:
        now = time.monotonic()
        if peer in self._calls and self._calls[peer][1].done:
            began, call = self._calls.pop(peer)
            try:
                call._finish()
            except Error as error:
                is_recent = 1000 * (now - began) < self._stall_ms
                if is_recent and error.status in _LOSSES:
                    return error
        if peer not in self._calls:
            timeout_ms = 6 * self._stall_ms // 10  # and up to four periods pass around it
            call = self._node.start_call(self._name, "there?", peer=peer, timeout_ms=timeout_ms)
            self._calls[peer] = now, call
        return None
