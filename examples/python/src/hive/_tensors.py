"""Describes the memory of NumPy arrays and torch tensors to hive.h. It imports neither package."""

import ctypes
import math
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _c, _copier
from ._c import Codec, Dtype
from ._devices import DeviceTensor, Queue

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
    "float8_e8m0fnu": Dtype.F8_E8M0,
    "float8_e4m3fnuz": Dtype.F8_E4M3FNUZ,
    "float8_e5m2fnuz": Dtype.F8_E5M2FNUZ,
    "float4_e2m1fn_x2": Dtype.F4,
}
DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def is_from(package: str, kind: str, value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get(package), kind, ()))


def _check_array(label: str, array: Any) -> None:
    if not array.flags.writeable:
        raise ValueError(f"{label} is read-only")
    if not array.flags.c_contiguous or not array.flags.aligned:
        raise ValueError(f"{label} is not contiguous and aligned; its copy() is")


def _check_tensor(label: str, tensor: Any) -> None:
    if not is_from("torch", "Tensor", tensor):
        raise TypeError(f"{label} is a {type(tensor).__name__}, not a NumPy array or torch tensor")
    if tensor.is_meta:
        raise ValueError(f"{label} is on meta, which holds no values: put it on the CPU or a GPU")
    if is_from("torch.distributed.tensor", "DTensor", tensor):
        raise TypeError(f"{label} is a DTensor, of which this process holds only its to_local()")
    if str(tensor.layout) != "torch.strided" or tensor.is_nested:
        raise ValueError(f"{label} is not dense; its to_dense() is")
    if not tensor.is_contiguous() and _may_overlap(tensor):
        raise ValueError(f"{label} has elements that share memory; its contiguous() has none")


def _may_overlap(tensor: Any) -> bool:
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def _is_addressable(tensor: Any) -> bool:
    """Whether its values lie in main memory, in order. A subclass may keep them anywhere."""
    torch = sys.modules["torch"]
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu
    return plain and tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj()


def _needs_hooks(label: str, tensor: Any) -> bool:
    """Refuses what the library can't take at all."""
    if is_from("numpy", "ndarray", tensor):
        _check_array(label, tensor)
        return False
    _check_tensor(label, tensor)
    return not _is_addressable(tensor)


def _named(tensors: Any) -> list[tuple[str | None, Any]]:
    if isinstance(tensors, Mapping):
        return list(tensors.items())
    if hasattr(tensors, "dtype") or not isinstance(tensors, Iterable):
        return [(None, tensors)]
    return [(None, tensor) for tensor in tensors]


def _dtype_name(tensor: object) -> str:
    return str(getattr(tensor, "dtype", "")).removeprefix("torch.")


def dtype_of(dtype: object) -> Dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise TypeError(f"hive.h lacks the dtype {name}")
    return _DTYPES[name]


def _is_whole(tensor: object) -> bool:
    return _dtype_name(tensor).startswith(("int", "uint", "bool"))


def by_name(tensors: Tensors) -> Tensors:
    return dict(sorted(tensors.items())) if isinstance(tensors, Mapping) else tensors


def for_averaging(tensors: Tensors) -> Tensors:
    """A dict goes in the order of its names, and without the counters that a state_dict holds."""
    if not isinstance(tensors, Mapping):
        return tensors
    floats = {name: tensors[name] for name in sorted(tensors) if not _is_whole(tensors[name])}
    return floats or tensors  # if nothing is left, the library says why


def _host_copy(tensor: Any) -> Any:
    if is_from("torch", "Tensor", tensor):
        if str(tensor.layout) == "torch.strided" and _is_addressable(tensor):
            return tensor
        copy = sys.modules["torch"].empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return copy.copy_(tensor.detach().to_dense())
    if is_from("numpy", "ndarray", tensor) and not tensor.flags.carray:
        return tensor.copy()
    return tensor


def on_host(tensors: Tensors) -> Tensors:
    """For calls that only read, and take no device. It copies only the tensors that need it."""
    if isinstance(tensors, Mapping):
        return {name: _host_copy(tensor) for name, tensor in tensors.items()}
    return [_host_copy(tensor) for _, tensor in _named(tensors)]


class Borrowed:
    """A list of hive_tensor. The memory that it points to lives at least as long.

    The library sees the work that the current streams hold when this is made, or at the last
    follow_streams(). `outs` has an `out` for each tensor.
    """

    def __init__(
        self, tensors: Tensors, codec: Codec = Codec.NONE, outs: "Tensors | None" = None
    ) -> None:
        named = _named(tensors)
        named_outs = [(name, None) for name, _ in named] if outs is None else _named(outs)
        if [name for name, _ in named] != [name for name, _ in named_outs]:
            raise ValueError("`out` must have as many tensors, and the same names")
        self._out_counts: list[tuple[str, int, int]] = []
        self._owners: list[object] = []
        self._hooked: list[DeviceTensor] = []
        self._queues: dict[object, Queue] = {}
        self.array = (_c.hive_tensor * len(named))()
        self.list = _c.hive_tensors(self.array, len(named))
        for index, (name, tensor) in enumerate(named):
            label = f"tensor {index}" if name is None else f"tensor {name!r}"
            described = _c.fill(self.array[index], name=name, codec=codec)
            self._describe(described, label, tensor, named_outs[index][1])

    def forget_shapes(self) -> "Borrowed":
        """So that only the numbers of elements must agree."""
        for described in self.array:
            described.dimensions = 0
        return self

    def check_outs(self, times: int, divided: int) -> None:
        """The library can't see their sizes."""
        for label, count, out_count in self._out_counts:
            if out_count * divided != count * times:
                needed = f"{count * times / divided:.15g}"
                raise ValueError(
                    f"the `out` of {label} has {out_count} elements, and needs {needed}"
                )

    def follow_streams(self) -> None:
        for queue in self._queues.values():
            queue.follow()

    def take_failure(self) -> BaseException | None:
        """What a failed copy of one of the tensors has raised since the last call, if any."""
        found = None
        for tensor in self._hooked:
            found, tensor.failure = found or tensor.failure, None
        return found

    def _describe(self, described: _c.hive_tensor, label: str, tensor: Any, out: Any) -> None:
        # A tensor and its `out` have one device, so if either needs the hooks, both get them.
        needs = [_needs_hooks(label, tensor)] + (
            [] if out is None else [_needs_hooks(f"the `out` of {label}", out)]
        )
        described.data = self._borrow(label, tensor, any(needs))
        if any(needs):
            described.device = ctypes.pointer(_copier.device())
        dtype = _dtype_name(tensor)
        if dtype not in _DTYPES:
            raise TypeError(f"{label} has the dtype {dtype}, which hive.h lacks")
        described.dtype = _DTYPES[dtype]
        described.count = math.prod(tensor.shape)
        described.shape = (ctypes.c_int64 * tensor.ndim)(*tensor.shape)
        if described.dtype == Dtype.F4 and tensor.ndim:  # of which torch counts the pairs
            described.shape[tensor.ndim - 1] *= 2
        described.dimensions = tensor.ndim
        if out is not None:
            if _dtype_name(out) != dtype:
                raise TypeError(f"{label} is {dtype}, but its `out` is {_dtype_name(out)}")
            self._out_counts.append((label, described.count, math.prod(out.shape)))
            described.out = self._borrow(label, out, any(needs))

    def _borrow(self, label: str, tensor: Any, hooked: bool) -> int:
        """Returns what the library takes for its address."""
        is_array = is_from("numpy", "ndarray", tensor)
        if not hooked:
            # The storage, since `tensor.data = other` would let go of it.
            self._owners.append(tensor if is_array else tensor.untyped_storage())
            return int(tensor.ctypes.data if is_array else tensor.data_ptr())
        tensor = sys.modules["torch"].from_numpy(tensor) if is_array else tensor
        if tensor.device not in self._queues:
            self._queues[tensor.device] = Queue(tensor.device)
        self._hooked.append(DeviceTensor(label, tensor, self._queues[tensor.device]))
        return _copier.register(self._hooked[-1])
