"""A communication hook for DistributedDataParallel."""

import math
from dataclasses import dataclass

import torch
import torch.distributed

from .._averager import Averager, AveragerOptions, Round
from .._c import Aggregator, Codec, Rule
from .._node import Op

# As long as a process group of gloo waits.
_PATIENCE_MS = 30 * 60 * 1000


def _patient_options(given: AveragerOptions) -> AveragerOptions:
    """Where the user has not said otherwise, every rank is needed, however long it pauses."""
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    size = given.get("group_size") or (ranks if ranks > 1 else 0)
    options = given.copy()
    options["needs_all"] = True
    options["min_group_size"] = given.get("min_group_size") or max(size, 2)
    options["stall_timeout_ms"] = given.get("stall_timeout_ms") or _PATIENCE_MS
    if not given.get("timeout_ms"):
        options["match_timeout_ms"] = given.get("match_timeout_ms") or _PATIENCE_MS
    return options


def _take_overflow(values: torch.Tensor) -> torch.Tensor | None:
    """Zeroes what is not finite, which a round refuses. Returns marks for +inf and for -inf."""
    if values.sum(dtype=torch.promote_types(values.dtype, torch.float32)).isfinite():
        return None
    marks = torch.stack([~(values < math.inf), ~(values > -math.inf)])  # NaN is both
    values.nan_to_num_(0, 0, 0)
    return marks.half()


def _restore_overflow(values: torch.Tensor, marks: torch.Tensor) -> None:
    """Leaves what a sum over the ranks would."""
    above, below = marks > 0
    values.masked_fill_(above, math.inf).masked_fill_(below, -math.inf)
    values.masked_fill_(above & below, math.nan)


@dataclass
class _Bucket:
    gradients: torch.Tensor
    values: torch.Tensor
    """The gradients themselves, unless they are sparse."""
    marks: torch.Tensor | None
    tag: int
    op: Op[Round]
    future: torch.futures.Future[torch.Tensor]


class HookState:
    """The state for average_hook. All peers must start it at the same iteration."""

    def __init__(self, averager: Averager, codec: Codec = Codec.NONE) -> None:
        options = _patient_options(averager._options)
        self._parent = averager
        self._averager = averager._branch("gradients", options)
        # Ranks may get to an overflow's round before or after they start the next bucket's.
        exact: AveragerOptions = {"aggregator": Aggregator(Rule.MEAN), "error_feedback": False}
        self._overflows = averager._branch("overflows", options | exact)
        self._codec = codec
        self._tag = 0
        self._buckets: list[_Bucket] = []

    def _start(self, index: int, gradients: torch.Tensor) -> torch.futures.Future[torch.Tensor]:
        values = gradients.to_dense() if gradients.is_sparse else gradients
        marks = _take_overflow(values)
        # Error feedback tells buckets apart by their names.
        op = self._averager.start(
            {f"bucket {index}": values}, tag=self._tag, codec=self._codec, gather=marks is not None
        )
        devices = [values.device] if values.is_cuda else None
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=devices)
        self._buckets.append(_Bucket(gradients, values, marks, self._tag, op, future))
        self._tag += 1
        return future

    def _finish(self) -> None:
        buckets, self._buckets = self._buckets, []
        try:
            for bucket in buckets:
                bucket.future.set_result(self._result(bucket))
        finally:
            for bucket in buckets:
                bucket.op.close()

    def _result(self, bucket: _Bucket) -> torch.Tensor:
        if any(member.gather for member in bucket.op.wait().members):
            self._share_overflow(bucket)
        if bucket.gradients.is_sparse:
            return bucket.values.to_sparse(bucket.gradients.sparse_dim())
        return bucket.values

    def _share_overflow(self, bucket: _Bucket) -> None:
        marks = bucket.marks
        if marks is None:
            marks = bucket.values.new_zeros((2, *bucket.values.shape), dtype=torch.float16)
        self._overflows.average(marks, tag=bucket.tag)
        _restore_overflow(bucket.values, marks)


def average_hook(
    state: HookState, bucket: torch.distributed.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """For register_comm_hook. Each bucket is averaged in place while backward() goes on."""
    future = state._start(bucket.index(), bucket.buffer())
    # DistributedDataParallel needs no result before it has handed over the last bucket. Waiting
    # here, and not in its C++, lets errors and Ctrl-C come out of backward() as they are.
    if bucket.is_last():
        state._finish()
    elif len(state._buckets) == 1 and torch._C._current_graph_task_id() != -1:
        # It may skip the last one. This runs at the end of backward(), before its own wait.
        torch.autograd.Variable._execution_engine.queue_callback(state._finish)
    return future
