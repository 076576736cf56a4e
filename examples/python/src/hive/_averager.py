"""Averaging of tensors, and the other collectives."""

import ctypes
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from . import _c, _values
from ._c import Aggregator, Codec, Operation, Role, lib
from ._handles import Handle
from ._node import Node, Op
from ._tensors import Borrowed, Tensors, by_name, for_averaging


@dataclass(frozen=True)
class Member:
    id: bytes
    weight: float
    gather: Any
    role: Role = Role.NODE
    rank: int = 0


@dataclass(frozen=True)
class Round:
    id: int
    members: list[Member]
    own_index: int
    retries: int
    sent_bytes: int


def _read_member(member: _c.hive_member) -> Member:
    gather = _c.copy_bytes(member.gather)
    value = _values.decode(gather) if gather else None
    return Member(bytes(member.id), member.weight, value, Role(member.role), member.rank)


def _read_round(op: Handle) -> Round:
    found = lib.hive_op_round(op._pointer).contents
    members = [_read_member(member) for member in found.members[: found.member_count]]
    return Round(found.id, members, found.own_index, found.retries, found.sent_bytes)


class AveragerOptions(TypedDict, total=False):
    """Fields of hive_averager_config. A `rank` sets `ranked`."""

    group_size: int
    timeout_ms: int
    min_group_size: int
    window_ms: int
    match_timeout_ms: int
    stall_timeout_ms: int
    role: Role
    bandwidth_mbps: float
    group_bits: str
    error_feedback: bool
    aggregator: Aggregator
    rank: int
    needs_all: bool


class CollectiveOptions(TypedDict, total=False):
    """Fields of hive_round_options. `gather` is a plain value, which every member gets."""

    tag: int
    gather: object
    root: int
    scatter: bool
    non_finite: bool


class Averager(Handle):
    """Meets the peers that use the same name, and averages with them."""

    def __init__(self, node: Node, name: str, **options: Unpack[AveragerOptions]) -> None:
        _c.check_options(options, AveragerOptions)
        ranked = options.get("rank") is not None
        config = _c.fill(_c.hive_averager_config(), name=name, ranked=ranked, **options)
        error = _c.hive_error()
        self._node = node
        self._name = name
        self._options = options
        self._branches: dict[str, Averager] = {}
        with node._use() as pointer:
            averager = lib.hive_averager_open(pointer, config, error)
            if not averager:
                raise _c.failure(error)
            super().__init__(node._lock, averager, lib.hive_averager_close)

    def close(self) -> None:
        for branch in self._branches.values():
            branch.close()
        super().close()

    def average(
        self,
        tensors: Tensors,
        weight: float = 1.0,
        *,
        tag: int = 0,
        codec: Codec = Codec.NONE,
        gather: object = None,
    ) -> Round:
        """Replaces each tensor by the group's weighted mean.

        `tensors` is one tensor, an iterable, or a dict by name, whose integers and booleans stay
        as they are. After an error or Ctrl-C, they all hold the result or are all untouched. Only
        calls with the same `tag` meet. Every member gets the plain value `gather` in its Round.
        """
        return self.start(tensors, weight, tag=tag, codec=codec, gather=gather)._finish()

    def start(
        self,
        tensors: Tensors,
        weight: float = 1.0,
        *,
        tag: int = 0,
        codec: Codec = Codec.NONE,
        gather: object = None,
    ) -> Op[Round]:
        """The same, in the background. Leave the tensors alone until the op is done or closed."""
        borrowed = Borrowed(for_averaging(tensors), codec)

        def start(averager: int, array: object, count: int, options: object) -> Any:
            return lib.hive_average(averager, array, count, ctypes.c_double(weight), options)

        return self._start(start, borrowed, {"tag": tag, "gather": gather})

    def collective(
        self,
        operation: Operation,
        tensors: Tensors = (),
        out: "Tensors | None" = None,
        **options: Unpack[CollectiveOptions],
    ) -> Round:
        """Replaces each tensor by the operation's result, or writes that to its match in `out`.

        A gather needs an `out` with group_size times the elements, and a scatter one with that
        many times fewer. Dicts go in the order of their names.
        """
        return self.start_collective(operation, tensors, out, **options)._finish()

    def start_collective(
        self,
        operation: Operation,
        tensors: Tensors = (),
        out: "Tensors | None" = None,
        **options: Unpack[CollectiveOptions],
    ) -> Op[Round]:
        """The same, in the background. Leave the tensors alone until the op is done or closed."""
        _c.check_options(options, CollectiveOptions)
        if not isinstance(operation, Operation):
            raise TypeError("the operation is such as hive.Operation.SUM")
        borrowed = Borrowed(by_name(tensors), outs=None if out is None else by_name(out))
        return self._start_collective(operation, borrowed, options)

    def _start_collective(
        self, operation: Operation, borrowed: Borrowed, options: CollectiveOptions
    ) -> Op[Round]:
        parts = self._options.get("group_size") or 0
        if parts or not (operation == Operation.GATHER or options.get("scatter")):
            borrowed.check_outs(
                parts if operation == Operation.GATHER else 1,
                parts if options.get("scatter") else 1,
            )
        return self._start(
            lambda averager, *rest: lib.hive_collective(averager, operation, *rest),
            borrowed,
            options,
        )

    def _start(
        self, start: Callable[..., int], borrowed: Borrowed, options: CollectiveOptions
    ) -> Op[Round]:
        """`start` gets the averager, the tensors, their count and the options."""
        gather = options.get("gather")
        value = b"" if gather is None else _values.encode(gather)
        fields = _c.fill(_c.hive_round_options(), **{**options, "gather": _c.view_bytes(value)})
        with self._node._use(), self._use() as averager:
            op = self._node._start(
                lambda _: start(averager, borrowed.array, len(borrowed.array), fields),
                _read_round,
                (borrowed, self),
            )
        op._written = weakref.ref(borrowed)
        return op

    def _branch(self, job: str, options: AveragerOptions) -> "Averager":
        """An averager of the same run with other options, which closes with this one."""
        with self._use():
            if job not in self._branches:
                self._branches[job] = Averager(self._node, f"{self._name}/{job}", **options)
            return self._branches[job]
