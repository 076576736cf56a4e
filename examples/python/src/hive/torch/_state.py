"""All that joiners and files get beside the model: tensors, and the trainer's metadata."""

import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._c import Error, Status
from ._inner import Inner
from ._pinned import ObjectState, OptimizerState, Stateful
from ._settings import Settings

Objects = Stateful | Iterable[Stateful] | Mapping[str, Stateful]

_KEY = "torch"
_MAX_PACKED_BYTES = 65000


def _name_objects(objects: Any) -> dict[str, Stateful]:
    if hasattr(objects, "state_dict") or not isinstance(objects, Iterable):
        objects = [objects]
    named = objects.items() if isinstance(objects, Mapping) else enumerate(objects)
    return {f"state.{name}": each for name, each in named}


class State:
    def __init__(
        self,
        inner: Inner,
        parameters: dict[str, torch.Tensor],
        settings: Settings,
        objects: Objects,
    ) -> None:
        self._settings = settings
        self._optimizers = OptimizerState(inner.optimizers, parameters)
        self._objects = [ObjectState(*named) for named in _name_objects(objects).items()]
        self.tensors = dict(self._optimizers.tensors)
        for each in self._objects:
            self.tensors |= each.tensors

    def collect(self) -> dict[str, bytes]:
        """Brings the tensors up to date, and returns the metadata."""
        self._optimizers.collect()
        objects = [each.collect() for each in self._objects]
        # Compressed, since a model may have a group for each of its parameters.
        packed = zlib.compress(json.dumps([self._settings.describe(), objects]).encode(), 1)
        if len(packed) > _MAX_PACKED_BYTES:
            raise Error(
                Status.LIMIT,
                f"param_groups, the schedulers and what is no tensor in `state` take {len(packed)} "
                f"bytes, and the limit is {_MAX_PACKED_BYTES}",
            )
        return {_KEY: packed}

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def install(self, metadata: object, from_file: bool = False) -> None:
        """Hands out what the trainer has loaded. Plain weights and old files have no metadata."""
        self._optimizers.install()
        if isinstance(metadata, dict) and _KEY in metadata:
            settings, objects = json.loads(zlib.decompress(metadata[_KEY]))
            self._settings.install(settings, from_file)
            for each, described in zip(self._objects, objects, strict=False):
                each.install(described)
