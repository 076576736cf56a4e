"""The state of optimizers and other objects, in tensors that exist from the start and never move.

The trainer needs that. Each class has `tensors` for it, `collect` to bring them up to date, and
`install` to hand back what the trainer has loaded into them.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch

from . import _plain
from ._inner import parameters_of


def _state_after_step(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Each parameter's state as it is after a step, which a throwaway copy takes."""
    probe = copy.deepcopy(optimizer)
    # That copy leaves out a subclass's attributes. A scheduler's `step` would step the original.
    for name in vars(optimizer).keys() - vars(probe).keys() - {"step"}:
        setattr(probe, name, copy.copy(getattr(optimizer, name)))
    parameters = parameters_of(probe)
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    probe.step()
    return [probe.state.pop(parameter, {}) for parameter in parameters]


class OptimizerState:
    """torch creates the state in the first step, from values that only the optimizer knows.

    So each entry has its place reserved, on the device and in the format that the optimizer would
    choose, and a flag that says if it exists yet. Once it does, the optimizer works on that very
    tensor. The order and the names of the tensors are those of saved files.
    """

    def __init__(
        self, optimizers: list[torch.optim.Optimizer], parameters: dict[str, torch.Tensor]
    ) -> None:
        owners = {parameter: each for each in optimizers for parameter in parameters_of(each)}
        self._owners = list(owners.items())
        self._places: dict[tuple[int, str], torch.Tensor] = {}
        self._numbers: set[tuple[int, str]] = set()
        self.tensors: dict[str, torch.Tensor] = {}
        states = [state for each in optimizers for state in _state_after_step(each)]
        for index, (name, state) in enumerate(zip(parameters, states, strict=True)):
            for key in sorted(key for key in state if state[key] is not None):
                self.tensors[f"{name}.{key}"] = self._reserve((index, key), state.pop(key))
        self._exists = torch.zeros(len(self._places), dtype=torch.bool, device="cpu")
        self.tensors["exists"] = self._exists

    def _reserve(self, entry: tuple[int, str], value: object) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            place = torch.zeros_like(value)
        elif isinstance(value, int | float):
            dtype = torch.float64 if isinstance(value, float) else torch.int64
            place = torch.zeros((), dtype=dtype, device="cpu")
            self._numbers.add(entry)
        else:
            raise TypeError(f"the optimizer's state {entry[1]!r} is not a tensor or a number")
        self._places[entry] = place
        return place

    def collect(self) -> None:
        """Takes in whatever the optimizers have created or replaced."""
        found = set()
        for index, (parameter, optimizer) in enumerate(self._owners):
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if value is not None:
                    state[key] = self._take((index, key), value)
                    found.add((index, key))
        self._exists.copy_(torch.tensor([entry in found for entry in self._places], device="cpu"))

    def _take(self, entry: tuple[int, str], value: Any) -> Any:
        place = self._places.get(entry)
        if place is None:
            raise RuntimeError(f"the optimizer's first step made no state {entry[1]!r}")
        if not isinstance(value, torch.Tensor):
            place.fill_(value)
        elif value is not place:
            place.copy_(value.detach())
        return value if entry in self._numbers else place

    def install(self) -> None:
        for (entry, place), exists in zip(self._places.items(), self._exists.tolist(), strict=True):
            index, key = entry
            parameter, optimizer = self._owners[index]
            if exists:
                optimizer.state[parameter][key] = place.item() if entry in self._numbers else place
            elif optimizer.state.get(parameter, {}).get(key) is not None:
                del optimizer.state[parameter][key]


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def _map_leaves(value: Any, path: str, function: Callable[[str, Any], Any]) -> Any:
    if isinstance(value, Mapping):
        # A copy keeps the class, and the versions that a module's state_dict has as an attribute.
        mapped = copy.copy(value) if isinstance(value, dict) else {}
        for key, item in value.items():
            mapped[key] = _map_leaves(item, f"{path}.{key}", function)
        return mapped
    if isinstance(value, list | tuple):
        items = [_map_leaves(item, f"{path}.{index}", function) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    return function(path, value)


class ObjectState:
    """An object of the option `state`. What is no tensor in it travels as a description."""

    def __init__(self, name: str, owner: Stateful) -> None:
        if not hasattr(owner, "state_dict") or not hasattr(owner, "load_state_dict"):
            raise TypeError(f"{name} is a {type(owner).__name__}, which has no state_dict")
        self._name = name
        self._owner = owner
        self.tensors: dict[str, torch.Tensor] = {}
        _map_leaves(self._read(), name, self._reserve)

    def _read(self) -> Any:
        if isinstance(self._owner, torch.nn.Module):
            return self._owner.state_dict(keep_vars=True)
        return self._owner.state_dict()

    def _reserve(self, path: str, leaf: Any) -> None:
        """A module's tensors are its own. Another object's may be the model's, or mere copies."""
        if isinstance(leaf, torch.Tensor):
            is_module = isinstance(self._owner, torch.nn.Module)
            self.tensors[path] = leaf if is_module else leaf.detach().clone()

    def collect(self) -> Any:
        """Returns the description."""
        return _plain.describe(_map_leaves(self._read(), self._name, self._take))

    def _take(self, path: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            if _plain.describe(leaf) == _plain.OWN and not callable(leaf):
                raise TypeError(f"{path} is a {type(leaf).__name__}, which can't be sent to peers")
            return leaf
        place = self.tensors.get(path)
        if place is None or place.shape != leaf.shape:
            raise RuntimeError(f"{path} is new or has a new shape: make it before wrapping")
        if leaf is not place:
            place.detach().copy_(leaf.detach())
        return object()  # which is described as the receiver's own

    def install(self, described: Any) -> None:
        own = _map_leaves(self._read(), self._name, lambda path, leaf: self.tensors.get(path, leaf))
        self._owner.load_state_dict(_plain.rebuild(described, own))
