"""The backend "hive" of torch.distributed: a process group over one ranked averager."""

import hashlib
import time
from collections import deque
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn, Unpack

import torch
import torch.distributed as dist

from .._averager import Averager, CollectiveOptions, Round
from .._c import Error, Operation, Status
from .._node import Op
from .._tensors import Borrowed, on_host
from ._messages import Messages
from ._rendezvous import innermost, open_node
from ._store import Store
from ._work import Driver, Ending, Work, end_all, failing, failure_of

NAME = "hive"
_STALL_TIMEOUT_MS = 10_000
_OPERATIONS = {
    "SUM": Operation.SUM,
    "AVG": Operation.MEAN,
    "MIN": Operation.MIN,
    "MAX": Operation.MAX,
}

Tensors = list[torch.Tensor]


class _Pending(NamedTuple):
    what: str
    op: Op[Round]
    work: Work
    finish: Callable[[], object]


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f'the backend "{NAME}" has no {name}')

    return refuse


def _operation_of(options: Any) -> Operation:
    name = "SUM" if options is None else getattr(options, "reduceOp", options).op.name
    return _OPERATIONS[name] if name in _OPERATIONS else _refusal(f"ReduceOp.{name}")()


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def _apart(tensor: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """FSDP gathers from a view of the result."""
    return tensor.clone() if torch._C._is_alias_of(tensor, out) else tensor


class Group(dist.ProcessGroup):  # type: ignore[misc]
    """After a collective has failed, so does every call, and no other rank is left waiting."""

    def __init__(self, driver: Driver, run: str, given: Any, stall_ms: int) -> None:
        super().__init__(given.group_rank, given.group_size)
        self.driver = driver
        self.run = run
        self.stall_ms = stall_ms
        self._name = given.group_id
        self._description = ""
        self._pending: deque[_Pending] = deque()
        self._count = 0
        self._failure: Exception | None = None
        members = f"{given.group_id} {given.global_ranks_in_group}"
        name = f"{run}/{hashlib.sha256(members.encode()).hexdigest()[:16]}"
        timeout_ms = min(max(given.timeout // timedelta(milliseconds=1), 1), 2**31 - 1)
        self._averager = Averager(
            driver.node,
            name,
            group_size=given.group_size,
            rank=given.group_rank,
            needs_all=True,
            timeout_ms=timeout_ms,
            stall_timeout_ms=stall_ms,
        )
        self._messages = Messages(driver.node, f"sends/{name}", timeout_ms, stall_ms)
        try:
            met = self._meet(given.global_ranks_in_group)
        except BaseException:
            self.shutdown()
            raise
        self._messages.ids = [member.id for member in met.members if member.rank >= 0]
        driver.add(self)

    def _meet(self, global_ranks: list[int]) -> Round:
        """Until a subgroup has met, only the default group knows whom it waits for."""
        world = dist.group.WORLD if dist.is_initialized() else None
        node = self.driver.node
        with self._averager.start_collective(Operation.BARRIER) as barrier:
            asked = time.monotonic()
            while isinstance(world, Group) and not barrier.done:
                node._sleep()
                if time.monotonic() - asked >= self.stall_ms / 10_000:
                    asked = time.monotonic()
                    world._raise_if_lost(global_ranks)
            return barrier.wait()

    def _raise_if_lost(self, ranks: list[int]) -> None:
        others = {rank: self._messages.ids[rank] for rank in ranks if rank != self.rank()}
        with self.driver.node._use():
            for loss in self._messages.probes.find_losses(others).values():
                raise loss

    # -- What torch asks of any group --

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def shutdown(self) -> None:
        with self.driver.node._lock:
            endings = self._break("a call", Error(Status.CLOSED, "the process group was destroyed"))
        end_all(endings)
        self.driver.remove(self)

    abort = shutdown

    # -- Collectives --

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
        if any(tensor.is_sparse for tensor in tensors):
            _refusal("all_reduce of sparse tensors")()
        return self._start("all_reduce", _operation_of(opts), tensors)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        outs = (
            None if opts.rootRank == self.rank() else [torch.empty_like(each) for each in tensors]
        )
        return self._start("reduce", _operation_of(opts), tensors, outs, tensors)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        return self._start("broadcast", Operation.BROADCAST, tensors, root=opts.rootRank)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        wholes = [each.new_empty((self.size(), *each.shape)) for each in inputs]
        for parts, tensor in zip(outputs, inputs, strict=True):
            if [(each.numel(), each.dtype) for each in parts] != [
                (tensor.numel(), tensor.dtype)
            ] * self.size():
                raise ValueError(
                    f"all_gather needs {self.size()} tensors of its input's size and dtype"
                )

        def split() -> None:
            for parts, whole in zip(outputs, wholes, strict=True):
                for part, values in zip(parts, whole, strict=True):
                    part.copy_(values.view(part.shape))

        results = [part for parts in outputs for part in parts]
        return self._start("all_gather", Operation.GATHER, inputs, wholes, results, split)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        inputs = list(map(_apart, inputs, outputs))
        return self._start("all_gather_into_tensor", Operation.GATHER, inputs, outputs)

    def all_gather_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.all_gather_single_coalesced([output], [tensor])

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        inputs = list(map(_apart, inputs, outputs))
        return self._start(
            "reduce_scatter_tensor", _operation_of(opts), inputs, outputs, scatter=True
        )

    def reduce_scatter_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced(outputs, list(map(torch.stack, inputs)), opts)

    def barrier(self, opts: Any = None) -> Work:
        return self._start("barrier", Operation.BARRIER, [])

    allreduce_coalesced = allreduce
    # Under their names in other versions of torch.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    gather = _refusal("gather; it has all_gather")
    scatter = _refusal("scatter; it has broadcast and send")
    alltoall = _refusal("all_to_all")
    alltoall_base = all_to_all_single = _refusal("all_to_all_single")
    allgather_coalesced = _refusal("all_gather_coalesced")

    # -- Messages --

    def send(self, tensors: Tensors, rank: int, tag: int) -> Work:
        (tensor,) = tensors
        (host,) = on_host(_plain(tensor))
        work = Work(tensors)
        with self.driver.node._use():
            self._check(rank)
            self._messages.send(work, host, rank, tag)
        return work

    def recv(self, tensors: Tensors, rank: int | None, tag: int) -> Work:
        (tensor,) = tensors
        work = Work(tensors)
        with self.driver.node._use():
            self._check(rank)
            endings = self._messages.receive(work, _plain(tensor), rank, tag)
        end_all(endings)
        return work

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    # -- Ops --

    def collect(self) -> list[Ending]:
        endings: list[Ending] = []
        while self._pending and self._pending[0].op.done:
            try:
                self._pending[0].op._finish()
            except Error as error:
                return endings + self._break(self._pending[0].what, error)
            done = self._pending.popleft()
            endings.append((done.work, done.finish))
        return endings if self._failure else endings + self._messages.collect()

    def _check(self, rank: int | None = None) -> None:
        if self._failure:
            raise dist.DistBackendError(f"the process group is unusable, since {self._failure}")
        if rank is not None and (rank == self.rank() or not 0 <= rank < self.size()):
            raise ValueError(f"{rank} is no other rank of this group")

    def _start(
        self,
        what: str,
        operation: Operation,
        tensors: Tensors,
        outs: Tensors | None = None,
        results: Tensors | None = None,
        finish: Callable[[], object] = lambda: None,
        **options: Unpack[CollectiveOptions],
    ) -> Work:
        work = Work(results or outs or tensors)
        wanted = None if outs is None else list(map(_plain, outs))
        borrowed = Borrowed(list(map(_plain, tensors)), outs=wanted).forget_shapes()
        with self.driver.node._use():
            self._check()
            options |= {"tag": self._count + 1, "non_finite": True}
            op = self._averager._start_collective(operation, borrowed, options)
            if op.done:
                _raise_if_invalid(what, op)
            self._count += 1
            self._pending.append(_Pending(what, op, work, finish))
        return work

    def _break(self, what: str, cause: Error) -> list[Ending]:
        if self._failure:
            return []
        self._failure = failure_of(what, cause)
        self._averager.close()
        for pending in self._pending:
            pending.op.close()
        endings = [failing(pending.work, self._failure) for pending in self._pending]
        self._pending.clear()
        return endings + self._messages.close(cause)


def _raise_if_invalid(what: str, op: Op[Round]) -> None:
    """Such a call has sent nothing, so the group goes on."""
    try:
        op.wait()
    except Error as error:
        if error.status == Status.INVALID:
            raise ValueError(f"{what}: {error}") from None


def _open_driver(given: Any, options: dict[str, Any]) -> tuple[Driver, str]:
    """Subgroups share the node of the default group."""
    world = dist.group.WORLD if dist.is_initialized() else None
    store = innermost(given.store)
    if isinstance(world, Group):
        return world.driver, world.run
    if isinstance(store, Store):
        return Driver(store.node, owns_node=False), store.run
    node = open_node(given.store, given.group_rank, given.group_size, **options)
    return Driver(node, owns_node=True), "torch"


def _create(given: Any, pg_options: Mapping[str, Any] | None) -> Group:
    if not isinstance(pg_options, Mapping | None):
        raise TypeError(f'the pg_options of "{NAME}" are a dict: stall_timeout_ms, and a Node\'s')
    options = dict(pg_options or {})
    stall_ms = options.pop("stall_timeout_ms", None)
    world = dist.group.WORLD if dist.is_initialized() else None
    stall_ms = stall_ms or (world.stall_ms if isinstance(world, Group) else _STALL_TIMEOUT_MS)
    try:
        group = Group(*_open_driver(given, options), given, stall_ms)
    except Error as error:
        raise failure_of("meeting the other ranks", error) from error
    group.store = innermost(given.store)  # torch keeps only the C++ part of one alive
    return group


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
