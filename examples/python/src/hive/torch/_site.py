"""The ranks that act as one peer. The first leads: it has the trainer, and tells the others."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
import torch.distributed

from .._c import Error

Result = TypeVar("Result")


class Site:
    """With no process group, it is this process alone. All ranks must make the same calls."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group = group
        self._device = device  # which the group's backend can reach, since DDP uses it
        self._rank = 0 if group is None else torch.distributed.get_rank(group)
        if self._rank < 0:
            raise ValueError("this process is not in process_group")
        self._alone = group is None or torch.distributed.get_world_size(group) == 1
        self._leader = 0 if group is None else torch.distributed.get_global_rank(group, 0)
        self.leads = self._rank == 0

    def lead(self, function: Callable[[], Result]) -> Result:
        """The leader calls it, and every rank gets the result or the failure."""
        if self._alone:
            return function()
        if not self.leads:
            told, status, message = self._tell(None)
            if message is not None:
                raise RuntimeError(message) if status is None else Error(status, message)
            return cast(Result, told)
        try:
            result = function()
        except Exception as error:
            status = error.status if isinstance(error, Error) else None
            self._tell((None, status, f"on the first rank: {error}"))
            raise
        self._tell((result, None, None))
        return result

    def _tell(self, message: object) -> Any:
        box = [message]
        torch.distributed.broadcast_object_list(box, self._leader, self._group, self._device)
        return box[0]

    def add_up(self, *counts: int) -> list[int]:
        if self._alone:
            return list(counts)
        sums = torch.tensor(counts, dtype=torch.int64, device=self._device)
        torch.distributed.all_reduce(sums, group=self._group)
        return list(sums.tolist())

    def share(self, tensors: Iterable[torch.Tensor]) -> None:
        """Gives every rank the leader's values. They go as bytes, which any backend can send."""
        for tensor in () if self._alone else tensors:
            staged = tensor.detach().to(self._device).contiguous()
            if staged.numel() > 0:
                data = staged.view(-1).view(torch.uint8)
                torch.distributed.broadcast(data, self._leader, self._group)
            if not self.leads:
                tensor.detach().copy_(staged)

    def own_seed(self, seed: int) -> int:
        """Each rank draws other samples."""
        if self.leads:
            return seed
        digest = hashlib.sha256(f"{seed} {self._rank}".encode()).digest()
        return int.from_bytes(digest[:8], "little")
