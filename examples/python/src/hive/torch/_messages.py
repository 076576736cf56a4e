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
from ._probes import Probes
from ._work import Ending, Work, failing, failure_of

_MOST_BYTES = 2**40
_MOST_WAITING = 4096
_PULLS = 4


@dataclass(eq=False)
class _Transfer:
    work: Work
    rank: int | None
    tag: int
    tensor: Borrowed | None
    """A recv's. It follows the stream of the thread that made it."""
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
        self._failed_sends: set[tuple[int | None, int]] = set()
        self.probes = Probes(node, f"probes/{name}", stall_ms)
        self._lost: dict[int, Error] = {}
        self._probed = 0.0

    def send(self, work: Work, host: torch.Tensor, rank: int, tag: int) -> None:
        if (rank, tag) in self._failed_sends:
            cause = Error(Status.PEER_LOST, "an earlier one has failed, so their order is lost")
            raise failure_of(f"a send to rank {rank} with tag {tag}", cause)
        value = [tag, self._sent[rank, tag]]
        op = self._node.start_call(
            self._name, value, host, peer=self.ids[rank], timeout_ms=self._timeout_ms
        )
        self._sent[rank, tag] += 1
        self._moving.append(_Transfer(work, rank, tag, None, time.monotonic(), op))

    def receive(self, work: Work, tensor: torch.Tensor, rank: int | None, tag: int) -> list[Ending]:
        """With no rank, from any."""
        borrowed = Borrowed(tensor).forget_shapes()
        self._waiting.append(_Transfer(work, rank, tag, borrowed, time.monotonic()))
        return self._match()

    def collect(self) -> list[Ending]:
        self._take_arrivals()
        endings = self._match()
        for transfer in [each for each in self._moving if each.op and each.op.done]:
            self._moving.remove(transfer)
            endings.append((transfer.work, partial(self._finish, transfer)))
        if time.monotonic() - self._probed >= self._stall_ms / 10_000:
            endings += self._check_ranks()
        return endings

    def close(self, cause: Error) -> list[Ending]:
        endings = [self._give_up(each, cause) for each in self._waiting + self._moving]
        self.probes.close()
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
        assert transfer.tensor
        try:
            request._read(transfer.tensor)
        except Error as error:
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
        asked = {rank: self.ids[rank] for ranks in wanted for rank in ranks}
        self._lost = lost = {rank: self._lost[rank] for rank in asked.keys() & self._lost.keys()}
        lost |= self.probes.find_losses(asked)
        endings = []
        for transfer, ranks in zip(transfers, wanted, strict=True):
            if ranks and ranks <= lost.keys():
                endings.append(self._give_up(transfer, lost[min(ranks)]))
            elif 1000 * (self._probed - transfer.began) > self._timeout_ms:
                endings.append(
                    self._give_up(transfer, Error(Status.TIMEOUT, "the group's timeout has passed"))
                )
        if endings:
            lost.clear()  # a rank that was only paused may be of use to a later call
        return endings

    def _finish(self, transfer: _Transfer) -> None:
        assert transfer.op
        try:
            transfer.op._finish()
        except Error as error:
            if error.status != Status.LAYOUT:  # which its recv has refused, and so counted
                self._note_failure(transfer)
            if transfer.work.source < 0:
                raise _failure(transfer, error) from error

    def _note_failure(self, transfer: _Transfer) -> None:
        if transfer.op and transfer.work.source < 0:
            self._failed_sends.add((transfer.rank, transfer.tag))

    def _give_up(self, transfer: _Transfer, cause: Exception) -> Ending:
        (self._moving if transfer.op else self._waiting).remove(transfer)
        self._note_failure(transfer)
        if transfer.op:
            transfer.op.close()
        return failing(transfer.work, _failure(transfer, cause))


def _failure(transfer: _Transfer, cause: Exception) -> Exception:
    whom = "any rank" if transfer.rank is None else f"rank {transfer.rank}"
    return failure_of(f"a send or recv with {whom}, tag {transfer.tag},", cause)
