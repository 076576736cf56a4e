"""Shuffles a DataLoader's examples by the seeds of a run."""

from collections.abc import Iterator, Sized

import torch

from ._optimizer import Optimizer


class Sampler(torch.utils.data.Sampler[int]):  # type: ignore[misc]
    """Each pass has every example once, in the order that the advice's seed gives at its start.

    So peers, ranks and passes all differ, even after the same torch.manual_seed, and no example is
    lost with a peer. A pass ends early when the run is done.
    """

    def __init__(self, data: Sized, optimizer: Optimizer) -> None:
        self._data = data
        self._optimizer = optimizer

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self._optimizer.advice.seed)
        for block in torch.randperm(len(self), generator=generator, device="cpu").split(4096):
            for index in block.tolist():
                if self._optimizer.done:
                    return
                yield index
