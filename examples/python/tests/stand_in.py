"""A torch device for machines that have none. Importing this registers it for the whole process.

Its tensors have no address, can't be mixed with the CPU's, and keep their values in hidden CPU
tensors. As on a GPU, work that is queued on a stream is not done until something waits for it.
"""

import threading
from collections import deque

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule as Backend
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend as register

NAME = "standin"
aten = torch.ops.aten


class Stream:
    def __init__(self, device=None):
        self._work = deque()
        self._lock = threading.RLock()

    def enqueue(self, work):
        self._work.append(work)

    def synchronize(self):
        with self._lock:
            while self._work:
                self._work.popleft()()

    def record_event(self):
        return self.synchronize

    def wait_event(self, event):
        self.enqueue(event)


class Module(Backend, threading.local):
    """What torch.cuda is to a GPU."""

    Stream = Stream
    _stream = Stream()

    def current_stream(self, device=None):
        return self._stream

    def set_stream(self, stream):
        self._stream = stream

    def set_device(self, device):
        pass

    def synchronize(self, device=None):
        self._stream.synchronize()


module = Module()
register(NAME, module)
DEVICE = torch.device(NAME, 0)


class Tensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, hidden):
        tensor = cls._make_wrapper_subclass(
            cls,
            hidden.shape,
            strides=hidden.stride(),
            storage_offset=hidden.storage_offset(),
            dtype=hidden.dtype,
            device=DEVICE,
        )
        tensor.hidden = hidden
        return tensor

    def data_ptr(self):
        raise RuntimeError("a stand-in's tensor has no address")

    def untyped_storage(self):
        raise RuntimeError("a stand-in's tensor has no storage")

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"{NAME} {self.hidden!r}"

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self), hidden=copy.hidden)
        return copy

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return run(operation, arguments, options or {})


def run(operation, arguments, options):
    if not operation.is_view:
        module.current_stream().synchronize()
    tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
    if operation is not aten.copy_.default and any(t.is_cpu and t.ndim for t in tensors):
        raise RuntimeError(f"{operation} got tensors of both the CPU and {NAME}")
    stays = torch.device(options.get("device") or DEVICE).type == NAME
    if "device" in options:
        options = options | {"device": torch.device("cpu")}
    given = {id(hidden_of(tensor)): tensor for tensor in tensors}

    def wrap(value):
        if not isinstance(value, torch.Tensor) or not stays:
            return value
        return given[id(value)] if id(value) in given else Tensor(value)

    result = operation(*tree_map(hidden_of, arguments), **tree_map(hidden_of, options))
    return tree_map(wrap, result)


def hidden_of(value):
    return value.hidden if isinstance(value, Tensor) else value


def kernel(operation):
    return lambda *arguments, **options: run(operation, arguments, options)


_library = torch.library.Library("aten", "IMPL")
for _operation in (aten.empty.memory_format, aten.empty_strided.default):
    _library.impl(_operation, kernel(_operation), "PrivateUse1")
# torch.tensor() copies with __torch_dispatch__ switched off.
_library.impl(
    "_copy_from", lambda a, b, _=False: run(aten.copy_.default, (b, a), {}), "PrivateUse1"
)
