"""Copies ranges of torch tensors that the library can't address, in their row-major order."""

import ctypes
import functools
import math
import sys
from collections.abc import Iterator
from typing import Any


def blocks(tensor: Any, start: int, stop: int) -> Iterator[Any]:
    """Views that hold the elements from `start` to `stop`, in order: under two for each axis."""
    if start == stop:
        return
    if tensor.is_contiguous() or tensor.ndim == 1:
        yield tensor.view(-1)[start:stop]
        return
    row = math.prod(tensor.shape[1:])
    first, head = divmod(start, row)
    last, tail = divmod(stop, row)
    if first == last:
        yield from blocks(tensor[first], head, tail)
        return
    if head:
        yield from blocks(tensor[first], head, row)
        first += 1
    if first < last:
        yield tensor[first:last]
    if tail:
        yield from blocks(tensor[last], 0, tail)


def _stream_module(device: Any) -> Any:
    """Such as torch.cuda; None for a device that does all its work in order."""
    module = getattr(sys.modules["torch"], device.type, None)
    return module if device.type != "cpu" and hasattr(module, "Stream") else None


@functools.cache
def _copy_stream(device: Any) -> Any:
    """On the caller's own stream, a copy would also wait for all that is queued later."""
    return _stream_module(device).Stream(device)


class Queue:
    """Orders the copies on one device with the work of the library's caller."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._module = _stream_module(device)
        self.follow()

    def follow(self) -> None:
        """On the caller's thread: later copies see what its current stream holds by now."""
        if self._module:
            self._event = self._module.current_stream(self._device).record_event()

    def begin(self) -> None:
        if self._module:
            # For good: to restore the thread's first device would make a context there.
            self._module.set_device(self._device)
            self._module.set_stream(_copy_stream(self._device))
            _copy_stream(self._device).wait_event(self._event)

    def end(self) -> None:
        """After this, work on any stream sees the copy."""
        if self._module:
            _copy_stream(self._device).synchronize()


class DeviceTensor:
    """A tensor that the library reaches through hooks."""

    failure: BaseException | None = None
    """Of the last copy that failed."""

    def __init__(self, label: str, tensor: Any, queue: Queue) -> None:
        self.label = f"{label} on {tensor.device}"
        # It keeps the memory, and has a version counter of its own: our writes are no user's edits.
        self._tensor = tensor.data
        self._queue = queue

    def copy(self, offset: int, address: int, size: int, *, write: bool) -> None:
        """Between `size` bytes at the tensor's `offset`, and those at the host's `address`."""
        if not size:
            return
        torch = sys.modules["torch"]
        memory = (ctypes.c_char * size).from_address(address)
        host = torch.frombuffer(memory, dtype=self._tensor.dtype)
        start = offset // host.itemsize
        self._queue.begin()
        try:
            with torch.inference_mode(self._tensor.is_inference()):
                _copy_blocks(blocks(self._tensor, start, start + len(host)), host, write)
        finally:
            self._queue.end()


def _copy_blocks(views: Iterator[Any], host: Any, write: bool) -> None:
    done = 0
    for view in views:
        piece = host[done : done + view.numel()].view(view.shape)
        done += view.numel()
        if write:
            view.copy_(piece)
        else:
            piece.copy_(view)


def allocate_staging(size: int) -> Any:
    """Pinned where CUDA is in use, so that copies go straight over the bus."""
    torch = sys.modules["torch"]
    pinned = torch.cuda.is_initialized()
    return torch.empty(max(size, 1), dtype=torch.uint8, device="cpu", pin_memory=pinned)
