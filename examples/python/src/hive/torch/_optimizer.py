"""An optimizer that takes its steps together with the other peers of a run."""

import copy
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self, Unpack

import torch

from .._c import Action
from .._node import Node
from .._trainer import Advice, Trainer, TrainerOptions


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [parameter for parameter in parameters if parameter.requires_grad]


def _state_after_step(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Each parameter's state as it is after a step, which a throwaway copy takes."""
    probe = copy.deepcopy(optimizer)
    # That copy leaves out a subclass's attributes. A scheduler's `step` would step the original.
    for name in vars(optimizer).keys() - vars(probe).keys() - {"step"}:
        setattr(probe, name, copy.copy(getattr(optimizer, name)))
    parameters = _parameters_of(probe)
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    probe.step()
    return [probe.state[parameter] for parameter in parameters]


class _PinnedState:
    """An optimizer's state, in tensors that exist from the start and never move.

    The trainer needs that, but torch creates the state in the first step, from values that only
    the optimizer knows. So each entry has its place reserved, and a flag that says if it exists
    yet. Once it does, the optimizer works on that very tensor.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, parameters: dict[str, torch.Tensor]):
        self._optimizer = optimizer
        self._parameters = list(parameters.values())
        self._places: dict[tuple[int, str], torch.Tensor] = {}
        self._numbers: set[tuple[int, str]] = set()
        self.tensors: dict[str, torch.Tensor] = {}
        for index, (name, state) in enumerate(
            zip(parameters, _state_after_step(optimizer), strict=True)
        ):
            for key in sorted(key for key in state if state[key] is not None):
                self.tensors[f"{name}.{key}"] = self._reserve((index, key), state[key])
        self._exists = torch.zeros(len(self._places), dtype=torch.bool)
        self.tensors["exists"] = self._exists

    def _reserve(self, entry: tuple[int, str], value: object) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            place = torch.zeros(value.shape, dtype=value.dtype)
        elif isinstance(value, int | float):
            dtype = torch.float64 if isinstance(value, float) else torch.int64
            place = torch.zeros((), dtype=dtype)
            self._numbers.add(entry)
        else:
            raise TypeError(f"the optimizer's state {entry[1]!r} is not a tensor or a number")
        self._places[entry] = place
        return place

    def collect(self) -> None:
        """Takes in whatever the optimizer has created or replaced."""
        found = {
            (index, key): value
            for index, parameter in enumerate(self._parameters)
            for key, value in self._optimizer.state.get(parameter, {}).items()
            if value is not None
        }
        for entry, value in found.items():
            place = self._places.get(entry)
            if place is None:
                raise RuntimeError(f"the optimizer's first step made no state {entry[1]!r}")
            if value is not place:
                place.copy_(torch.as_tensor(value, dtype=place.dtype).detach())
        self._exists.copy_(torch.tensor([entry in found for entry in self._places]))

    def install(self) -> None:
        """Gives the optimizer what the tensors hold, which the trainer may have loaded."""
        for (entry, place), exists in zip(self._places.items(), self._exists.tolist(), strict=True):
            index, key = entry
            state = self._optimizer.state[self._parameters[index]]
            if exists:
                state[key] = place.item() if entry in self._numbers else place
            elif state.get(key) is not None:
                del state[key]


class Optimizer:
    """Makes a torch optimizer take its steps together with the other peers of a run.

    It returns once this peer has the run's model and may compute. `schedule` maps the global step
    to a factor for the learning rates, so that a peer which joins late has the right ones.
    """

    advice: Advice
    """The trainer's last answer, with the global `step` and a `seed` for the next batch."""

    def __init__(
        self,
        node: Node,
        run: str,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        schedule: Callable[[int], float] | None = None,
        **options: Unpack[TrainerOptions],
    ) -> None:
        if schedule is not None and not callable(schedule):
            raise TypeError("schedule is a function of the global step, and no torch scheduler")
        self._model = model
        self._optimizer = optimizer
        self._schedule = schedule
        parameters, frozen, buffers = _sort_tensors(model, optimizer)
        self._gradients = {
            parameter: torch.zeros(parameter.shape, dtype=parameter.dtype)
            for parameter in parameters.values()
        }
        self._state = _PinnedState(optimizer, parameters)
        self._state.collect()
        self._trainer = Trainer(
            node,
            run,
            parameters,
            self._gradients.values(),
            optimizer_state=self._state.tensors | frozen,
            buffers=buffers,
            **options,
        )
        self._addresses = self._find_addresses()
        try:
            self._advance(0)
        except BaseException:
            self.close()
            raise
        self.zero_grad()

    @property
    def done(self) -> bool:
        """Whether the run has reached `steps`."""
        return self.advice.action == Action.DONE

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Unlike torch's own, it keeps the gradients by default, which spares step() a copy."""
        for parameter, gradient in self._gradients.items():
            parameter.grad = None if set_to_none else gradient.zero_()

    def step(self, samples: int) -> Advice:
        """Reports the mean gradient of a batch, and runs the optimizer if a step is due."""
        self._check_model()
        for parameter, gradient in self._gradients.items():
            if parameter.grad is None:
                gradient.zero_()
            elif parameter.grad is not gradient:
                gradient.copy_(parameter.grad.detach().to_dense())
            parameter.grad = gradient
        self._state.collect()
        self._advance(samples)
        return self.advice

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file, which the option `checkpoint` resumes from."""
        self._trainer.save(path)

    def close(self) -> None:
        """Leaves the run, and the others go on at once."""
        self._trainer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _find_addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in _tensors_of(self._model).values()]

    def _check_model(self) -> None:
        if self._find_addresses() != self._addresses:
            raise RuntimeError("a tensor of the model has moved: change them only in place")
        if set(_parameters_of(self._optimizer)) != self._gradients.keys():
            raise RuntimeError("a parameter was frozen, unfrozen or added: that needs a new run")

    def _ask(self, samples: int) -> Advice:
        try:
            return self._trainer.next(samples)
        finally:
            self._state.install()

    def _advance(self, samples: int) -> None:
        advice = self._ask(samples)
        skipped = advice.skipped
        refused = advice.refused
        while advice.action == Action.APPLY:
            self._apply(advice.step)
            advice = self._ask(0)
            refused = refused or advice.refused
        self.advice = replace(advice, skipped=skipped, refused=refused)

    def _apply(self, step: int) -> None:
        if self._schedule:
            factor = self._schedule(step)
            for group in self._optimizer.param_groups:
                # Where torch's own schedulers keep the rate that they scale.
                group["lr"] = group.setdefault("initial_lr", float(group["lr"])) * factor
        self._optimizer.step()
        self._state.collect()


def _tensors_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Those of its state_dict, with tied ones once."""
    saved = model.state_dict(keep_vars=True)
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
    return dict(model.named_parameters()) | buffers


def _sort_tensors(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The parameters that are trained, in the optimizer's order; the other ones; the buffers."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    trained = {}
    for parameter in _parameters_of(optimizer):
        if parameter not in names:
            raise ValueError("the optimizer has a parameter that is not the model's")
        trained[names[parameter]] = parameter
    frozen = {name: parameter for parameter, name in names.items() if name not in trained}
    buffers = {name: tensor for name, tensor in _tensors_of(model).items() if tensor not in names}
    return trained, frozen, buffers
