"""The optimizers' param_groups, and the schedules that change them with the global step."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch

from . import _plain
from ._inner import Inner

# How a peer computes is its own affair, since peers have different devices.
_LOCAL_KEYS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
_RATE_KEYS = {"lr", "initial_lr"}


class Settings:
    def __init__(
        self,
        inner: Inner,
        schedule: Callable[[int], float] | None,
        scheduler: Callable[[Any], Any] | None,
    ) -> None:
        if schedule is not None and not callable(schedule):
            raise TypeError("schedule is a function of the global step, and no torch scheduler")
        if scheduler is not None and not callable(scheduler):
            raise TypeError("scheduler is a function that makes one for the optimizer it is given")
        if schedule and scheduler:
            raise ValueError("give schedule or scheduler, and not both")
        self._inner = inner
        self._schedule = schedule
        self.schedulers = [scheduler(each) for each in inner.optimizers] if scheduler else []
        self._check_schedulers()
        for group in inner.groups if schedule else []:
            # Where torch's own schedulers keep the rate that they scale.
            group.setdefault("initial_lr", float(group["lr"]))
        self._step = 0  # the global step that the schedulers are at
        self._first = self._describe_now()
        self._seen: tuple[int, list[float]] | None = None
        self._warned = False

    def _check_schedulers(self) -> None:
        for scheduler, optimizer in zip(self.schedulers, self._inner.optimizers, strict=False):
            driven = getattr(scheduler, "optimizer", optimizer)
            if not hasattr(scheduler, "step") or driven is not optimizer:
                raise TypeError("scheduler must return a scheduler of the optimizer it is given")

    # -- Following the global step --

    def follow(self, step: int) -> None:
        """Steps the schedulers up to `step`. ReduceLROnPlateau needs a metric, from the user."""
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau
        stepped = [each for each in self.schedulers if not isinstance(each, plateau)]
        if stepped and step > self._step:
            with warnings.catch_warnings():
                # A late peer's own optimizer has not stepped yet.
                warnings.filterwarnings("ignore", r".*`(optimizer|lr_scheduler)\.step\(\)`")
                for _ in range(step - self._step):
                    for scheduler in stepped:
                        scheduler.step()
        self._step = step

    def prepare(self, step: int) -> None:
        """Sets the rates for an update of the model that holds `step` global steps."""
        self.follow(step)
        if self._schedule:
            factor = self._schedule(step)
            for group in self._inner.groups:
                _set_rate(group, group.setdefault("initial_lr", float(group["lr"])) * factor)

    def guard_rates(self, step: int) -> None:
        """Before a batch. A loop's own scheduler, as Trainer has, counts this peer's batches."""
        for scheduler, optimizer in zip(self.schedulers, self._inner.optimizers, strict=False):
            rates = getattr(scheduler, "_last_lr", [])
            for group, rate in zip(optimizer.param_groups, rates, strict=False):
                _set_rate(group, rate)
        if self.schedulers or self._schedule or self._warned:
            return
        rates = [each["lr"] for each in self._inner.groups if isinstance(each.get("lr"), float)]
        if self._seen and self._seen[0] == step and self._seen[1] != rates:
            self._warned = True
            logging.getLogger("hive").warning(
                "the learning rate changed between two batches of global step %d, so peers will "
                "differ in it: give the scheduler to hive.torch.Optimizer, as scheduler=",
                step,
            )
        self._seen = step, rates

    def forget_rates(self) -> None:
        """They have been changed within a step, as they may be."""
        self._seen = None

    # -- For joiners and files --

    def _describe_now(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "groups": [_describe_keys(group, _LOCAL_KEYS) for group in self._inner.groups],
            # Some optimizers keep a count in `state`, under a name.
            "named": [_describe_keys(each.state, set()) for each in self._inner.optimizers],
            "schedulers": [_plain.describe(each.state_dict()) for each in self.schedulers],
        }

    def describe(self) -> dict[str, Any]:
        return self._describe_now() | {"first": self._first}

    def install(self, described: dict[str, Any], from_file: bool) -> None:
        """A file gives way where this program began otherwise than the one that saved it.

        So a run can be resumed with another rate. Its schedulers then catch up from their start.
        """
        groups = self._inner.groups
        if len(described["groups"]) != len(groups) and not from_file:
            raise RuntimeError("the run's optimizer has another number of parameter groups")
        theirs = described["first"] if from_file else self._first
        if len(theirs["groups"]) != len(groups):
            return
        rescheduled = theirs["schedulers"] != self._first["schedulers"]
        for index, group in enumerate(groups):
            kept = _differences(self._first["groups"][index], theirs["groups"][index])
            if rescheduled or "lr" in kept:
                kept |= _RATE_KEYS
            _install_keys(group, described["groups"][index], kept | _LOCAL_KEYS)
        for optimizer, named in zip(self._inner.optimizers, described["named"], strict=False):
            _install_keys(optimizer.state, named, set())
        if not rescheduled and len(described["schedulers"]) == len(self.schedulers):
            for scheduler, state in zip(self.schedulers, described["schedulers"], strict=True):
                own = scheduler.state_dict()
                if state != _plain.describe(own):
                    scheduler.load_state_dict(_plain.rebuild(state, own))
            self._step = described["step"]


def _set_rate(group: dict[str, Any], rate: Any) -> None:
    if isinstance(group["lr"], torch.Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def _describe_keys(values: dict[Any, Any], left_out: set[str]) -> dict[str, Any]:
    keys = [key for key in values if isinstance(key, str) and key not in left_out]
    return {key: _plain.describe(values[key]) for key in keys}


def _install_keys(values: dict[Any, Any], described: dict[str, Any], kept: set[str]) -> None:
    for key, item in described.items():
        is_new = key not in values or item != _plain.describe(values[key])
        if is_new and key not in kept and item != _plain.OWN:
            values[key] = _plain.rebuild(item, values.get(key))


def _differences(ours: dict[str, Any], theirs: dict[str, Any]) -> set[str]:
    return {key for key in ours if key in theirs and ours[key] != theirs[key]}
