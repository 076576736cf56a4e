"""A model's tensors by their names and uses, and what happens to them between steps."""

import json
import os
from contextlib import suppress
from typing import Any

import torch

# What DistributedDataParallel, DataParallel and torch.compile put into names.
_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
_COMPILED = "_orig_mod."
_MAX_HEADER_BYTES = 100_000_000


def _names_in(path: str | os.PathLike[str] | None) -> set[str]:
    """Of a safetensors file. If it is missing or damaged, the trainer knows what to do."""
    with suppress(OSError, TypeError, ValueError, RecursionError), open(path or "", "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return set(json.loads(file.read(min(size, _MAX_HEADER_BYTES))))
    return set()


def _wrapper_prefix(model: torch.nn.Module) -> str:
    model = getattr(model, "_orig_mod", model)
    return "module." + _wrapper_prefix(model.module) if isinstance(model, _WRAPPERS) else ""


def _place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    try:
        address = tensor.data_ptr()
    except RuntimeError:  # some devices have none
        address = None
    return address, tensor.device, tensor.dtype


def _fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """It stays on the device, and is seldom looked at."""
    values = (tensor.detach().abs() if tensor.is_complex() else tensor.detach()).float()
    return torch.stack([values.sum(), values.square().sum()]).nan_to_num()


class Model:
    """The tensors of a state_dict, with tied ones once, named as in the model with no wrapper."""

    def __init__(
        self,
        module: torch.nn.Module,
        trained: list[torch.Tensor],
        checkpoint: str | os.PathLike[str] | None,
    ) -> None:
        self._module = module
        # By identity, since a compiled module's state_dict may have other names than its buffers.
        saved = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
        self._buffer_paths = {path for path, each in module.named_buffers() if id(each) in saved}
        names = self._name_tensors(trained, _names_in(checkpoint))
        parameters = dict.fromkeys(module.parameters())
        if any(parameter not in parameters for parameter in trained):
            raise ValueError("the optimizer has a parameter that is not the model's")
        self.trained = {names[parameter]: parameter for parameter in trained}
        self.frozen = {names[each]: each for each in parameters if names[each] not in self.trained}
        self.buffers = {name: tensor for tensor, name in names.items() if tensor not in parameters}
        self._places = self._find_places()
        self._versions: dict[str, int] = {}
        self._fingerprints: dict[str, torch.Tensor] = {}

    def _find_tensors(self) -> dict[str, torch.Tensor]:
        buffers = dict(self._module.named_buffers())
        kept = {path: buffer for path, buffer in buffers.items() if path in self._buffer_paths}
        return dict(self._module.named_parameters()) | kept

    def _name_tensors(
        self, trained: list[torch.Tensor], in_file: set[str]
    ) -> dict[torch.Tensor, str]:
        paths = {tensor: path for path, tensor in self._find_tensors().items()}
        # Version 0.1 saved the wrappers' names.
        if all(paths.get(parameter) in in_file for parameter in trained):
            return paths
        prefix = _wrapper_prefix(self._module)
        return {
            tensor: path.replace(_COMPILED, "").removeprefix(prefix)
            for tensor, path in paths.items()
        }

    def _find_places(self) -> list[tuple[Any, ...]]:
        return [_place_of(tensor) for tensor in self._find_tensors().values()]

    def check_places(self) -> None:
        if self._find_places() != self._places:
            raise RuntimeError("a tensor of the model has moved: change them only in place")

    def note_versions(self) -> None:
        """What has happened to the parameters so far is no edit."""
        for name, parameter in (self.trained | self.frozen).items():
            if parameter._version != self._versions.get(name):
                self._versions[name] = parameter._version
                self._fingerprints.pop(name, None)
                if name in self.frozen:  # the others change too often for that
                    self._fingerprints[name] = _fingerprint(parameter)

    def note_values(self) -> None:
        """Call it after a load, which in main memory goes past the version counters."""
        parameters = self.trained | self.frozen
        self._versions = {name: parameter._version for name, parameter in parameters.items()}
        self._fingerprints = {name: _fingerprint(each) for name, each in parameters.items()}

    def find_edits(self) -> list[str]:
        """The parameters that were written since they were noted, and may hold other values."""
        return [
            name
            for name, parameter in (self.trained | self.frozen).items()
            if parameter._version != self._versions[name] and not self._is_same(name, parameter)
        ]

    def _is_same(self, name: str, parameter: torch.Tensor) -> bool:
        """DistributedDataParallel, for one, starts by writing the values that are there."""
        known = self._fingerprints.get(name)
        return known is not None and bool(torch.equal(known, _fingerprint(parameter)))
