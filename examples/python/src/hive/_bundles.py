"""What a call, a reply and a shared state each carry: one plain value, and tensors."""

import ctypes
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _c, _values
from ._c import Codec, Status, lib
from ._tensors import DTYPE_NAMES, Borrowed, Tensors

if TYPE_CHECKING:
    from ._handles import Handle


class Outgoing:
    """A hive_bundle, which borrows the tensors."""

    def __init__(self, value: object, tensors: Tensors, codec: Codec = Codec.NONE) -> None:
        self.borrowed = Borrowed(tensors, codec)
        self._metadata = b"" if value is None else _values.encode(value)
        array = self.borrowed.array
        self.bundle = _c.hive_bundle(_c.view_bytes(self._metadata), array, len(array))


class Bundle:
    """What a peer has sent. The tensors stay in the op that received them, until it is closed."""

    value: Any
    """The plain value that came with the tensors, or None."""
    peer: bytes
    """The sender's id."""

    def __init__(self, op: "Handle") -> None:
        self._op = op
        with op._use() as pointer:
            self._bundle = lib.hive_op_bundle(pointer).contents
            self.peer = bytes(lib.hive_op_peer(pointer).contents)
            metadata = _c.copy_bytes(self._bundle.metadata)
        self.value = _values.decode(metadata) if metadata else None

    def read(self, tensors: Tensors) -> None:
        """Fills a dict's tensors by name, and others by position. If one differs, it fills none."""
        self._read(Borrowed(tensors))

    def _read(self, borrowed: Borrowed) -> None:
        error = _c.hive_error()
        with self._op._use():
            status = lib.hive_bundle_read(self._bundle, borrowed.array, len(borrowed.array), error)
        if status != Status.OK:
            raise _c.failure(error) from borrowed.take_failure()

    def numpy(self) -> dict[str | int, Any]:
        """Copies of the tensors, by name. One that has none is under its position."""
        numpy = importlib.import_module("numpy")
        return self._copy(lambda shape, dtype: numpy.empty(shape, dtype))

    def torch(self) -> dict[str | int, Any]:
        """The same as torch tensors, on the CPU."""
        torch = importlib.import_module("torch")
        return self._copy(
            lambda shape, dtype: torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        )

    def _copy(self, make: Callable[[list[int], str], Any]) -> dict[str | int, Any]:
        copies: dict[str | int, Any] = {}
        with self._op._use():
            for index in range(self._bundle.tensor_count):
                tensor = self._bundle.tensors[index]
                name = tensor.name.decode(errors="surrogateescape")
                if tensor.dtype not in DTYPE_NAMES:
                    raise TypeError(f"tensor {name!r} has 6-bit floats, which Python lacks")
                copy = make(_shape_of(tensor), DTYPE_NAMES[tensor.dtype])
                ctypes.memmove(Borrowed(copy).array[0].data, tensor.data, copy.nbytes)
                copies[name if name and name not in copies else index] = copy
        return copies


def _shape_of(tensor: _c.hive_tensor) -> list[int]:
    """As in a checkpoint, one element with no shape is a scalar."""
    if tensor.dimensions:
        *outer, last = tensor.shape[: tensor.dimensions]
        if tensor.dtype != _c.Dtype.F4:
            return [*outer, last]
        return [tensor.count] if last % 2 else [*outer, last // 2]  # torch counts the pairs
    return [] if tensor.count == 1 else [tensor.count]
