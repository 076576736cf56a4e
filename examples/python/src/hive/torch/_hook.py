"""A communication hook for DistributedDataParallel."""

import torch
import torch.distributed

from .._averager import Averager, Round
from .._c import Codec
from .._node import Op


class HookState:
    """The state for average_hook. All peers must start it at the same iteration."""

    def __init__(self, averager: Averager, codec: Codec = Codec.NONE) -> None:
        self._averager = averager
        self._codec = codec
        self._tag = 0
        self._buckets: list[tuple[Op[Round], torch.futures.Future[torch.Tensor], torch.Tensor]] = []

    def _start(self, index: int, gradients: torch.Tensor) -> torch.futures.Future[torch.Tensor]:
        # Error feedback tells buckets apart by their names.
        op = self._averager.start({f"bucket {index}": gradients}, tag=self._tag, codec=self._codec)
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        self._tag += 1
        self._buckets.append((op, future, gradients))
        return future

    def _finish(self) -> None:
        buckets, self._buckets = self._buckets, []
        try:
            for op, future, gradients in buckets:
                op.wait()
                future.set_result(gradients)
        finally:
            for op, _, _ in buckets:
                op.close()


def average_hook(
    state: HookState, bucket: torch.distributed.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """For register_comm_hook. Each bucket is averaged in place while backward() goes on."""
    future = state._start(bucket.index(), bucket.buffer())
    # DistributedDataParallel needs no result before it has handed over the last bucket. Waiting
    # here, and not in its C++, lets errors and Ctrl-C come out of backward() as they are.
    if bucket.is_last():
        state._finish()
    return future
