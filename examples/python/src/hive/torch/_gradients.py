"""Takes the gradients of batches, and gives the optimizers those of a step, all on their device."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ._batch import Batch


def _are_finite(gradients: list[torch.Tensor | None]) -> bool:
    """One byte comes from each device."""
    by_device = defaultdict(list)
    for gradient in gradients:
        if gradient is not None and gradient.numel() > 0:
            by_device[gradient.device].append(gradient)
    largest = [torch.stack(torch._foreach_norm(each, math.inf)) for each in by_device.values()]
    return all(bool(each.isfinite().all()) for each in largest)


@contextmanager
def _replaced(
    parameters: list[torch.Tensor], gradients: list[torch.Tensor | None]
) -> Iterator[None]:
    """The user's own come back afterwards, as DistributedDataParallel's buckets need."""
    own = [parameter.grad for parameter in parameters]
    try:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        yield
    finally:
        for parameter, gradient in zip(parameters, own, strict=True):
            parameter.grad = gradient


class MeanGradients:
    """For Mode.GRADIENTS: the mean of this peer's batches, and the swarm's mean that comes back.

    The last tensor of each list has a flag for each parameter, which is above 0 if it had a
    gradient in any batch. An optimizer must leave the others alone.
    """

    def __init__(self, batch: Batch, overlap: bool) -> None:
        self._batch = batch
        self._parameters = parameters = batch.parameters
        self.results = [torch.zeros_like(parameter) for parameter in parameters]
        self.results.append(torch.zeros(len(parameters), dtype=torch.float32, device="cpu"))
        self.means = [self._make_mean(result, overlap) for result in self.results]

    @staticmethod
    def _make_mean(result: torch.Tensor, overlap: bool) -> torch.Tensor:
        """Without overlap, a mean is used up when its result comes, so the two can share memory."""
        dtype = torch.promote_types(result.dtype, torch.float32)
        shared = dtype == result.dtype and not overlap
        return result if shared else torch.zeros_like(result, dtype=dtype)

    def add(self, samples: int, accumulated: int) -> bool:
        """Takes a batch into the means of `accumulated` samples. False if it is not finite."""
        gradients = self._batch.read()
        if not _are_finite(gradients):
            return False
        flags = [gradient is not None for gradient in gradients]
        gradients.append(torch.tensor(flags, dtype=torch.float32, device="cpu"))
        total = accumulated + samples
        # The flags go apart, since a list that mixes devices would take a kernel for each tensor.
        for part in (slice(-1), slice(-1, None)):
            _blend(self.means[part], accumulated / total, gradients[part], samples / total)
        return True

    @contextmanager
    def for_step(self) -> Iterator[None]:
        *results, flags = self.results
        pairs = zip(results, flags.tolist(), strict=True)
        with _replaced(self._parameters, [result if flag > 0 else None for result, flag in pairs]):
            yield


def _blend(
    means: list[torch.Tensor], kept: float, gradients: list[torch.Tensor | None], weight: float
) -> None:
    if kept > 0:
        torch._foreach_mul_(means, kept)
    else:
        torch._foreach_zero_(means)
    pairs = [pair for pair in zip(means, gradients, strict=True) if pair[1] is not None]
    if pairs:
        torch._foreach_add_(*zip(*pairs, strict=True), alpha=weight)


class LocalGradients:
    """For the local modes, whose trainer sees the gradients only if it is to average them."""

    def __init__(self, batch: Batch, averaged: bool) -> None:
        self._batch = batch
        self._parameters = parameters = batch.parameters
        self.results = [torch.zeros_like(parameter) for parameter in parameters if averaged]
        self.means: list[torch.Tensor] = []

    def add(self, samples: int, accumulated: int) -> bool:
        gradients = self._batch.read()
        for parameter, gradient, result in zip(
            self._parameters, gradients, self.results, strict=False
        ):
            if gradient is None:
                result.zero_()
            elif parameter.grad is not result:
                parameter.grad = result.copy_(gradient)
        return _are_finite(gradients)

    @contextmanager
    def for_step(self) -> Iterator[None]:
        with _replaced(self._parameters, self._batch.read()):
            yield
