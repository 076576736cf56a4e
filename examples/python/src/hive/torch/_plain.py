"""Nested Python values to a form that JSON can hold, and back. Unlike pickle, it runs no code."""

import copy
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import torch

from .._tensors import is_from

OWN = ["own"]
"""Stands for what can't travel, such as a function. The receiver keeps what it has there."""


def describe(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, torch.Tensor):
        return ["tensor", str(value.dtype).removeprefix("torch."), value.tolist()]
    if is_from("numpy", "bool_", value):
        return bool(value)
    if isinstance(value, Mapping):
        return ["dict", [[describe(key), describe(item)] for key, item in value.items()]]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [describe(item) for item in value]]
    return OWN


def rebuild(described: Any, own: Any = None) -> Any:
    """`own` is the receiver's value at the same place. Its tensors are written in place."""
    match described:
        case ["own"]:
            return own
        case ["dict", pairs]:
            return _rebuild_dict(pairs, own if isinstance(own, dict) else {})
        case ["list" | "tuple" as kind, items]:
            known = dict(enumerate(own)) if isinstance(own, list | tuple) else {}
            rebuilt = [rebuild(item, known.get(index)) for index, item in enumerate(items)]
            return rebuilt if kind == "list" else tuple(rebuilt)
        case ["tensor", dtype, values]:
            return _rebuild_tensor(torch.tensor(values, dtype=getattr(torch, dtype)), own)
        case int() | float() if isinstance(own, torch.Tensor):
            return own.fill_(described)
    return described


def _rebuild_dict(pairs: list[Any], own: dict[Any, Any]) -> dict[Any, Any]:
    rebuilt = copy.copy(own)  # for its class, which may be a Counter
    rebuilt.clear()
    for described_key, item in pairs:
        key = rebuild(described_key)
        if item != OWN or key in own:
            rebuilt[key] = rebuild(item, own.get(key))
    return rebuilt


def _rebuild_tensor(tensor: torch.Tensor, own: object) -> Any:
    """One peer may keep a rate as a tensor, and another as a number."""
    if isinstance(own, torch.Tensor):
        return own.copy_(tensor) if own.shape == tensor.shape else tensor.to(own.device)
    return tensor.item() if isinstance(own, float) and tensor.numel() == 1 else tensor
