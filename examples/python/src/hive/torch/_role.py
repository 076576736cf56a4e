"""What the server, the worker, a federation's peer and the split learners have in common."""

import ctypes
import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from .. import _c
from .._c import Status, lib
from .._handles import Handle
from .._node import Node, Op
from .._tensors import Borrowed, Tensors
from ._model import Model

Result = TypeVar("Result")
Path = str | os.PathLike[str]
Named = dict[str, torch.Tensor]


def model_of(module: torch.nn.Module) -> Model:
    return Model(module, [each for each in module.parameters() if each.requires_grad], None)


def lists_of(model: Model) -> dict[str, Named]:
    """A buffer with infinities is a mask, which nothing trains, and which can't be averaged."""
    masks = {name: each for name, each in model.buffers.items() if _is_mask(each)}
    buffers = {name: each for name, each in model.buffers.items() if name not in masks}
    return {"model": model.trained, "buffers": buffers, "frozen": model.frozen | masks}


def _is_mask(buffer: torch.Tensor) -> bool:
    return bool(buffer.is_floating_point() and buffer.float().isinf().any())


def message_of(error: _c.hive_error) -> str | None:
    return None if error.status == Status.OK else str(_c.failure(error))


def reader(kind: type[Result], getter: Callable[[int], Any]) -> Callable[[Handle], Result]:
    """Reads an op's struct into the dataclass that has fields of the same names."""

    def read(op: Handle) -> Result:
        struct = getter(op._pointer).contents
        values = (getattr(struct, each.name) for each in dataclasses.fields(kind))  # type: ignore[arg-type]
        return kind(*(message_of(v) if isinstance(v, _c.hive_error) else v for v in values))

    return read


class Role(Handle):
    """`kind` is the word in the names of its C functions, and `lists` are by their fields."""

    def __init__(
        self,
        node: Node,
        kind: str,
        config: ctypes.Structure,
        lists: Mapping[str, Tensors],
        models: list[Model],
    ) -> None:
        borrowed = {field: Borrowed(tensors) for field, tensors in lists.items()}
        _c.fill(config, **{field: each.list for field, each in borrowed.items()})
        self._node = node
        self._models = models
        self._save = getattr(lib, f"hive_{kind}_save")
        error = _c.hive_error()
        with node._use() as pointer:
            handle = getattr(lib, f"hive_{kind}_open")(pointer, config, error)
            if not handle:
                raise _c.failure(error)
            super().__init__(node._lock, handle, getattr(lib, f"hive_{kind}_close"), borrowed)

    def save(self, path: Path) -> None:
        """Writes a safetensors file, which the option `checkpoint` resumes from."""
        self._check_places()
        error = _c.hive_error()
        with self._use() as handle:
            if self._save(handle, _c.c_string("path", path), error) != Status.OK:
                raise _c.failure(error)

    def _check_places(self) -> None:
        for model in self._models:
            model.check_places()

    def _run(self, start: Callable[[int], int], read: Callable[[Handle], Result]) -> Result:
        """Ctrl-C cancels the op, which leaves the model whole."""
        self._check_places()
        with self._use() as handle:
            op = Op(self._node, start(handle), read)
        return op._finish()
