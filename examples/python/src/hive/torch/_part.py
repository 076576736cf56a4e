"""A part of a model whose steps the library directs: a half of a split one, or an expert."""

import ctypes
import math
from collections.abc import Callable, Sequence

import torch

from ._inner import parameters_of
from ._model import Model
from ._pinned import OptimizerState
from ._role import lists_of

Schedule = Callable[[int], float]


def view(address: int, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Of the library's memory, which lasts only as long as its op or its task."""
    if math.prod(shape) == 0:
        return torch.empty(shape, dtype=dtype)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class Part:
    """A module and its optimizer, whose state travels and is saved with the weights."""

    def __init__(
        self, module: torch.nn.Module, optimizer: torch.optim.Optimizer, schedule: Schedule | None
    ) -> None:
        self.module = module
        self.optimizer = optimizer
        self.model = Model(module, parameters_of(optimizer), None)
        self.parameters = list(self.model.trained.values())
        self._schedule = schedule
        self._rates = [float(group["lr"]) for group in optimizer.param_groups]
        self._state = OptimizerState([optimizer], self.model.trained)
        self._state.collect()
        # With no state there are only its flags, which a peer in C should not need.
        state = self._state.tensors if len(self._state.tensors) > 1 else {}
        self.lists = lists_of(self.model)
        self.lists["model"] = self.model.trained | {f"hive.{k}": v for k, v in state.items()}

    def begin_step(self, round: int) -> None:
        """The library may have loaded another state since the last."""
        self._state.install()
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * self._schedule(round - 1) if self._schedule else group["lr"]

    def end_step(self) -> None:
        self._state.collect()
        self.optimizer.zero_grad(set_to_none=True)

    def step(self, round: int) -> None:
        self.begin_step(round)
        self.optimizer.step()
        self.end_step()
