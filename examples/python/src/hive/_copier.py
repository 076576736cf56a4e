"""The thread that does the work of the library's device hooks, which are in library.c.

Hooks are called from inside a node. A ctypes callback would run signal handlers and finalizers
there, and drop their exceptions. On this thread no signal handler runs, so Ctrl-C comes out of the
library's call once the writes are whole. It takes no lock, and never calls a node.
"""

import ctypes
import importlib
import os
import struct
import threading
import traceback
import weakref
from collections import deque
from enum import IntEnum
from typing import Any

from . import _c, _devices
from ._c import lib
from ._devices import DeviceTensor
from ._log import logger

_REQUEST = struct.Struct("6P")


class _Kind(IntEnum):
    READ = 0
    WRITE = 1
    ALLOCATE = 2
    RELEASE = 3


_tensors: weakref.WeakValueDictionary[int, DeviceTensor] = weakref.WeakValueDictionary()
_staging: dict[int, Any] = {}
_failures: deque[tuple[str, BaseException]] = deque()
_pipes: dict[int, int] = {}  # by process, since a thread doesn't survive fork


class _Copier(threading.Thread):
    def __init__(self, pipe: int) -> None:
        super().__init__(name="hive copier", daemon=True)
        self._pipe = pipe

    def run(self) -> None:
        while request := os.read(self._pipe, _REQUEST.size):
            slot, *arguments = _REQUEST.unpack(request)
            lib.hive_python_answer(ctypes.c_void_p(slot), ctypes.c_void_p(_answer(*arguments)))


def _answer(kind: int, key: int, offset: int, host: int, size: int) -> int:
    """0 is failure."""
    tensor = _tensors.get(key)
    try:
        if kind == _Kind.ALLOCATE:
            return _allocate(size)
        if kind == _Kind.RELEASE:
            del _staging[host]
        else:
            _tensors[key].copy(offset, host, size, write=kind == _Kind.WRITE)
    except BaseException as failure:
        traceback.clear_frames(failure.__traceback__)  # they view memory that will be freed
        what = tensor.label if tensor else "staging memory"
        _failures.append((f"can't {_Kind(kind).name.lower()} {what}", failure))
        if tensor:
            tensor.failure = failure
        return 0
    return 1


def _allocate(size: int) -> int:
    memory = _devices.allocate_staging(size)
    address: int = memory.data_ptr()
    _staging[address] = memory
    return address


def _pipe() -> int:
    """Starts the thread, if need be."""
    process = os.getpid()
    if process not in _pipes:
        reader, writer = os.pipe()
        _Copier(reader).start()
        if _pipes.setdefault(process, writer) != writer:
            os.close(writer)  # another thread was first, and this ends the spare copier
    return _pipes[process]


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def device() -> _c.hive_device:
    return _c.hive_device(_address(lib.hive_python_read), _address(lib.hive_python_write), _pipe())


def staging() -> _c.hive_allocator:
    importlib.import_module("torch")  # now, and not while the node waits
    allocate, release = _address(lib.hive_python_allocate), _address(lib.hive_python_release)
    return _c.hive_allocator(allocate, release, _pipe())


def register(tensor: DeviceTensor) -> int:
    """The `data` by which hooks find the tensor, while it lives."""
    _tensors[id(tensor)] = tensor
    return id(tensor)


def is_current_thread() -> bool:
    return isinstance(threading.current_thread(), _Copier)


def log_failures() -> None:
    """The library may get over a failure, so each is logged, whatever its call then says."""
    while _failures:
        try:
            what, failure = _failures.popleft()
        except IndexError:  # another thread took it
            return
        logger.warning("%s: %r", what, failure, exc_info=failure)
