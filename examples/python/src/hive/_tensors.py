"""Describes the memory of NumPy arrays and torch tensors to hive.h. It imports neither package."""

import ctypes
import math
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _c
from ._c import Codec, Dtype

if TYPE_CHECKING:
    import numpy.typing
    import torch

Tensor: TypeAlias = "numpy.typing.NDArray[Any] | torch.Tensor"
Tensors: TypeAlias = "Tensor | Iterable[Tensor] | Mapping[str, Tensor]"

# NumPy and torch have the same names for these. NumPy's ">f4" and the like are left out.
_DTYPES = {
    "float32": Dtype.F32,
    "float16": Dtype.F16,
    "bfloat16": Dtype.BF16,
    "float64": Dtype.F64,
    "int8": Dtype.I8,
    "uint8": Dtype.U8,
    "int16": Dtype.I16,
    "uint16": Dtype.U16,
    "int32": Dtype.I32,
    "uint32": Dtype.U32,
    "int64": Dtype.I64,
    "uint64": Dtype.U64,
    "bool": Dtype.BOOL,
    "float8_e4m3fn": Dtype.F8_E4M3,
    "float8_e5m2": Dtype.F8_E5M2,
    "complex64": Dtype.C64,
}
DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def is_from(package: str, kind: str, value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get(package), kind, ()))


def _borrow(label: str, tensor: Any) -> tuple[int, object]:
    """Returns the address of the elements, and an object that keeps them there."""
    if is_from("numpy", "ndarray", tensor):
        if not tensor.flags.writeable:
            raise ValueError(f"{label} is read-only")
        if not tensor.flags.c_contiguous or not tensor.flags.aligned:
            raise ValueError(f"{label} is not contiguous and aligned; its copy() is")
        return tensor.ctypes.data, tensor
    if not is_from("torch", "Tensor", tensor):
        raise TypeError(f"{label} is a {type(tensor).__name__}, not a NumPy array or torch tensor")
    if tensor.device.type != "cpu":
        raise ValueError(f"{label} is on {tensor.device}, and must be on the CPU")
    if str(tensor.layout) != "torch.strided" or not tensor.is_contiguous() or tensor.is_neg():
        raise ValueError(f"{label} is not dense and contiguous; its to_dense().contiguous() is")
    # The storage, since `tensor.data = other` would let go of it.
    return tensor.data_ptr(), tensor.untyped_storage()


def _named(tensors: Any) -> list[tuple[str | None, Any]]:
    if isinstance(tensors, Mapping):
        return list(tensors.items())
    if hasattr(tensors, "dtype") or not isinstance(tensors, Iterable):
        return [(None, tensors)]
    return [(None, tensor) for tensor in tensors]


def _dtype_name(tensor: object) -> str:
    return str(getattr(tensor, "dtype", "")).removeprefix("torch.")


def _is_whole(tensor: object) -> bool:
    return _dtype_name(tensor).startswith(("int", "uint", "bool"))


def for_averaging(tensors: Tensors) -> Tensors:
    """A dict goes in the order of its names, and without the counters that a state_dict holds."""
    if not isinstance(tensors, Mapping):
        return tensors
    floats = {name: tensors[name] for name in sorted(tensors) if not _is_whole(tensors[name])}
    return floats or tensors  # if nothing is left, the library says why


def _host_copy(tensor: Any) -> Any:
    if is_from("torch", "Tensor", tensor):
        return tensor.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous()
    if is_from("numpy", "ndarray", tensor) and not tensor.flags.carray:
        return tensor.copy()
    return tensor


def on_host(tensors: Tensors) -> Tensors:
    """For calls that only read, and take no device. It copies only the tensors that need it."""
    if isinstance(tensors, Mapping):
        return {name: _host_copy(tensor) for name, tensor in tensors.items()}
    return [_host_copy(tensor) for _, tensor in _named(tensors)]


class Borrowed:
    """A list of hive_tensor. The memory that it points to lives at least as long."""

    def __init__(self, tensors: Tensors, codec: Codec = Codec.NONE) -> None:
        named = _named(tensors)
        self._owners: list[object] = []
        self.array = (_c.hive_tensor * len(named))()
        self.list = _c.hive_tensors(self.array, len(named))
        for index, (name, tensor) in enumerate(named):
            label = f"tensor {index}" if name is None else f"tensor {name!r}"
            self._describe(_c.fill(self.array[index], name=name, codec=codec), label, tensor)

    def _describe(self, described: _c.hive_tensor, label: str, tensor: Any) -> None:
        described.data, owner = _borrow(label, tensor)
        self._owners.append(owner)
        dtype = _dtype_name(tensor)
        if dtype not in _DTYPES:
            raise TypeError(f"{label} has the dtype {dtype}, which hive.h lacks")
        described.dtype = _DTYPES[dtype]
        described.count = math.prod(tensor.shape)
        described.shape = (ctypes.c_int64 * tensor.ndim)(*tensor.shape)
        described.dimensions = tensor.ndim
