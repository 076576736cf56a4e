"""send and recv. A send is a call, which its receiver answers once a recv has taken the tensor."""

import time
from collections import Counter
from dataclasses import dataclass
from functools import partial

import torch

from .._bundles import Bundle
from .._c import Error, Status
from .._node import Node, Op
from .._service import Request, Service
from .._tensors import Borrowed
from ._work import Ending, Work, failing, failure_of

_MOST_BYTES = 2**40
_MOST_WAITING = 4096
_PULLS = 4
# Nobody serves it. A live node says so, a stopped one is silent, and a dead one's port is closed.
_PROBE = "is this rank there"


@dataclass(eq=False)
class _Transfer:
    work: Work
    rank: int | None
    tag: int
    tensor: torch.Tensor
    began: float
    op: Op[Bundle] | Op[None] | None = None
    """A send's call, or a recv's answer."""


class Messages:
    """All of its methods need the node's lock."""

    def __init__(self, node: Node, name: str, timeout_ms: int, stall_ms: int) -> None:
        self.ids: list[bytes] = []
        self._node = node
        self._name = name
        self._timeout_ms = timeout_ms
        self._stall_ms = stall_ms
        self._service = Service(
            node, name, queue_length=_MOST_WAITING, max_request_bytes=_MOST_BYTES
        )
        self._pulls = [self._service._start_next() for _ in range(_PULLS)]
        # Calls may pass each other, so those of one rank and tag are numbered.
        self._sent: Counter[tuple[int, int]] = Counter()
        self._taken: Counter[tuple[int, int]] = Counter()
        self._arrived: dict[tuple[int, int, int], Request] = {}
        self._waiting: list[_Transfer] = []
        self._moving: list[_Transfer] = []
        self._probes: dict[int, Op[Bundle]] = {}
        self._lost: dict[int, Error] = {}
        self._probed = 0.0

    def send(self, work: Work, host: torch.Tensor, rank: int, tag: int) -> None:
        value = [tag, self._sent[rank, tag]]
        op = self._node.start_call(
            self._name, value, host, peer=self.ids[rank], timeout_ms=self._timeout_ms
        )
        self._sent[rank, tag] += 1
        self._moving.append(_Transfer(work, rank, tag, host, time.monotonic(), op))

    def receive(self, work: Work, tensor: torch.Tensor, rank: int | None, tag: int) -> list[Ending]:
        """With no rank, from any."""
        self._waiting.append(_Transfer(work, rank, tag, tensor, time.monotonic()))
        return self._match()

    def collect(self) -> list[Ending]:
        self._take_arrivals()
        endings = self._match()
        for transfer in [each for each in self._moving if each.op and each.op.done]:
            self._moving.remove(transfer)
            endings.append((transfer.work, partial(_finish, transfer)))
        if time.monotonic() - self._probed >= self._stall_ms / 10_000:
            endings += self._check_ranks()
        return endings

    def close(self, cause: Error) -> list[Ending]:
        endings = [self._give_up(each, cause) for each in self._waiting + self._moving]
        for probe in self._probes.values():
            probe.close()
        self._arrived.clear()
        self._service.close()
        self._pulls.clear()
        return endings

    def _take_arrivals(self) -> None:
        for index, pull in enumerate(self._pulls):
            if self.ids and pull.done:
                self._pulls[index] = self._service._start_next()
                request = pull.wait()
                match request.value:
                    case [int(tag), int(number)] if request.peer in self.ids:
                        self._arrived[self.ids.index(request.peer), tag, number] = request
                    case _:
                        request.refuse("that is no send of this group")

    def _match(self) -> list[Ending]:
        endings = []
        for transfer in list(self._waiting) if self._arrived else []:
            tag = transfer.tag
            for rank in range(len(self.ids)) if transfer.rank is None else [transfer.rank]:
                if request := self._arrived.pop((rank, tag, self._taken[rank, tag]), None):
                    self._taken[rank, tag] += 1
                    transfer.rank = transfer.work.source = rank
                    endings += self._deliver(request, transfer)
                    break
        return endings

    def _deliver(self, request: Request, transfer: _Transfer) -> list[Ending]:
        """The recv ends once the sender has the answer, since the program may then exit."""
        try:
            request._read(Borrowed(transfer.tensor).forget_shapes())
        except (Error, TypeError, ValueError) as error:
            request.refuse(f"its recv failed: {error}", Status.LAYOUT)
            return [self._give_up(transfer, error)]
        transfer.op = request._start_reply()
        self._waiting.remove(transfer)
        self._moving.append(transfer)
        return []

    def _check_ranks(self) -> list[Ending]:
        before, self._probed = self._probed, time.monotonic()
        transfers = [each for each in self._waiting + self._moving if each.began < before]
        others = {rank for rank, each in enumerate(self.ids) if each != self._node.id}
        wanted = [others if each.rank is None else {each.rank} for each in transfers]
        for rank in set().union(*wanted, self._probes):
            self._probe(rank, again=any(rank in ranks for ranks in wanted))
        endings = []
        for transfer, ranks in zip(transfers, wanted, strict=True):
            if ranks and ranks <= self._lost.keys():
                endings.append(self._give_up(transfer, self._lost[min(ranks)]))
            elif 1000 * (self._probed - transfer.began) > self._timeout_ms:
                endings.append(
                    self._give_up(transfer, Error(Status.TIMEOUT, "the group's timeout has passed"))
                )
        return endings

    def _probe(self, rank: int, again: bool) -> None:
        if (probe := self._probes.get(rank)) and probe.done:
            try:
                self._probes.pop(rank)._finish()
            except Error as error:
                if error.status in (Status.UNREACHABLE, Status.TIMEOUT):
                    self._lost[rank] = Error(Status.PEER_LOST, f"rank {rank} is gone: {error}")
        if again and rank not in self._probes and rank not in self._lost:
            timeout_ms = 6 * self._stall_ms // 10  # and up to four periods pass around it
            self._probes[rank] = self._node.start_call(
                _PROBE, peer=self.ids[rank], timeout_ms=timeout_ms
            )

    def _give_up(self, transfer: _Transfer, cause: Exception) -> Ending:
        (self._moving if transfer.op else self._waiting).remove(transfer)
        if transfer.op:
            transfer.op.close()
        return failing(transfer.work, _failure(transfer, cause))


def _failure(transfer: _Transfer, cause: Exception) -> Exception:
    whom = "any rank" if transfer.rank is None else f"rank {transfer.rank}"
    return failure_of(f"a send or recv with {whom}, tag {transfer.tag},", cause)


def _finish(transfer: _Transfer) -> None:
    assert transfer.op
    try:
        transfer.op._finish()
    except Error as error:
        is_received = transfer.work.source >= 0
        if not is_received:
            raise _failure(transfer, error) from error
