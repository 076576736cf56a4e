"""The user's optimizers, seen as one."""

from collections.abc import Iterable
from typing import Any

import torch

from .._tensors import is_from


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Those that it trains."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [parameter for parameter in parameters if parameter.requires_grad]


def _is_prepared(optimizer: object) -> bool:
    return is_from("accelerate.optimizer", "AcceleratedOptimizer", optimizer)


class Inner:
    """Accelerate's wrappers are taken off, since they skip a step by this peer's count of batches.

    What they would have done is done for each batch, through `accumulating` and `unscale`.
    """

    def __init__(self, given: torch.optim.Optimizer | Iterable[torch.optim.Optimizer]) -> None:
        listed = list(given) if isinstance(given, Iterable) else [given]
        if not listed or not all(hasattr(each, "param_groups") for each in listed):
            raise TypeError("optimizer is a torch optimizer, or a list of them")
        self._prepared = [each for each in listed if _is_prepared(each)]
        self.optimizers = [each.optimizer if _is_prepared(each) else each for each in listed]
        owned = [parameter for each in self.optimizers for parameter in set(parameters_of(each))]
        if len(owned) != len(set(owned)):
            raise ValueError("a parameter is in two of the optimizers")

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for each in self.optimizers for group in each.param_groups]

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [parameter for each in self.optimizers for parameter in parameters_of(each)]

    @property
    def has_stepped(self) -> bool:
        """Some optimizers, such as Adagrad, have a state from the start, at step 0."""
        states = [state for each in self.optimizers for state in each.state.values()]
        return any(isinstance(state, dict) and state and state.get("step", 1) for state in states)

    @property
    def accumulating(self) -> bool:
        """Whether Accelerate has more batches to add to the gradients."""
        return any(not each.gradient_state.sync_gradients for each in self._prepared)

    def unscale(self) -> None:
        """Does the work of Accelerate's GradScaler. An overflow stays in the gradients."""
        scaled = [each for each in self._prepared if each.scaler is not None]
        for prepared in scaled:
            try:
                prepared.scaler.unscale_(prepared.optimizer)
            except RuntimeError as error:
                if "already been called" not in str(error):  # as it has by clip_grad_norm_
                    raise
        for scaler in {each.scaler for each in scaled}:
            scaler.update()

    def state_dict(self) -> dict[str, Any]:
        """As one optimizer with all of the groups would have it."""
        merged, *others = [each.state_dict() for each in self.optimizers]
        for other in others:
            shift = sum(len(group["params"]) for group in merged["param_groups"])
            shifted = _shift(other["state"], other["param_groups"], shift)
            merged["state"].update(shifted["state"])
            merged["param_groups"] += shifted["param_groups"]
        return dict(merged)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if len(self.optimizers) == 1:
            self.optimizers[0].load_state_dict(saved)
            return
        if len(saved["param_groups"]) != len(self.groups):
            raise ValueError("the state_dict has another number of parameter groups")
        remaining = iter(saved["param_groups"])
        for optimizer in self.optimizers:
            groups = [next(remaining) for _ in optimizer.param_groups]
            indices = {index for group in groups for index in group["params"]}
            state = {
                key: value
                for key, value in saved["state"].items()
                if key in indices or not isinstance(key, int)
            }
            optimizer.load_state_dict(_shift(state, groups, -min(indices, default=0)))


def _shift(state: dict[Any, Any], groups: list[dict[str, Any]], by: int) -> dict[str, Any]:
    """A state_dict whose parameters have other numbers."""
    return {
        "state": {key + by if isinstance(key, int) else key: item for key, item in state.items()},
        "param_groups": [
            group | {"params": [index + by for index in group["params"]]} for group in groups
        ],
    }
