"""Tells a rank that pauses, which is worth a long wait, from one that is gone."""

import time

from .._averager import Round
from .._bundles import Bundle
from .._c import Error, Role, Status
from .._node import Node, Op

_PROBE_SECONDS = 1
# Nobody serves it. A live node says so, a stopped one is silent, and a dead one's port is closed.
_METHOD = "is this rank there"


class Watch:
    """Waits for rounds, while enough members of the last one are alive."""

    def __init__(self, node: Node, needed: int) -> None:
        self._node = node
        self._needed = needed
        self._last: Round | None = None

    def wait(self, op: Op[Round]) -> Round:
        probes: dict[bytes, Op[Bundle]] = {}
        due = time.monotonic() + _PROBE_SECONDS
        try:
            while not op.done:
                self._node._sleep()
                if self._last and time.monotonic() >= due and not _is_delivering(op):
                    self._probe(self._last, probes)
                    due = time.monotonic() + _PROBE_SECONDS
        finally:
            for probe in probes.values():
                probe.close()
        self._last = op.wait()
        return self._last

    def _probe(self, last: Round, probes: dict[bytes, Op[Bundle]]) -> None:
        lost = []
        for member in last.members:
            if member.id == self._node.id or member.role != Role.NODE:  # clients can't be dialled
                continue
            probe = probes.get(member.id)
            if probe and (failure := _loss(probe)):
                lost.append(str(failure))
            elif not probe or probe.done:
                probes[member.id] = self._node.start_call(_METHOD, peer=member.id)
        if (
            lost
            and sum(member.role != Role.AUX for member in last.members) - len(lost) < self._needed
        ):
            raise Error(Status.PEER_LOST, f"a rank is gone: {'; '.join(lost)}")


def _is_delivering(op: Op[Round]) -> bool:
    """Then the others may have their result, and have left for good reason."""
    done, total = op.progress
    return 0 < total <= done


def _loss(probe: Op[Bundle]) -> Error | None:
    try:
        if probe.done:
            probe.wait()
    except Error as error:
        if error.status == Status.UNREACHABLE:
            return error
    return None
