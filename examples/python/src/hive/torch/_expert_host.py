"""Serves modules as the experts of a grid."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypedDict, TypeVar, Unpack

import torch

from .. import _c
from .._c import Error, Status, lib
from .._handles import Handle
from .._node import Node, Op
from .._tensors import Borrowed
from ._part import Part, view
from ._role import Named, Path, lists_of, model_of
from ._signals import HeldSignals

Cell = TypeVar("Cell", bound=int | Sequence[int])
MakeOptimizer = Callable[[Iterator[torch.nn.Parameter]], torch.optim.Optimizer]


class ExpertHostOptions(TypedDict, total=False):
    """Fields of hive_expert_host_config."""

    batch_rows: int
    queue_bytes: int


class _Expert:
    def __init__(self, module: torch.nn.Module, optimizer: MakeOptimizer | None) -> None:
        self.module = module
        self._part = Part(module, optimizer(module.parameters()), None) if optimizer else None
        self.model = self._part.model if self._part else model_of(module)
        lists = self._part.lists if self._part else lists_of(self.model)
        self.state: Named = lists["frozen"] | lists["buffers"] | lists["model"]
        self._like = next(module.parameters(), torch.empty(0))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            return self.module(inputs.to(self._like.device, self._like.dtype))

    def backward(self, inputs: torch.Tensor, gradients: torch.Tensor) -> torch.Tensor:
        """It takes no step by a gradient that is not finite."""
        inputs = inputs.to(self._like.device, self._like.dtype, copy=True).requires_grad_()
        parameters = self._part.parameters if self._part else []
        self.module.zero_grad(set_to_none=True)
        # A device's one thread for autograd may be waiting for this very batch, as its caller.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            outputs = self.module(inputs.clone())  # which it may change in place
            outputs.backward(
                gradients.to(outputs.device, outputs.dtype), inputs=[inputs, *parameters]
            )
        sums = [each.grad.sum(dtype=torch.float32) for each in parameters if each.grad is not None]
        if self._part and sums and torch.stack(sums).isfinite().all():
            self._part.step(0)
        return inputs.grad


def _read_batch(op: Handle) -> _c.hive_expert_batch:
    return _c.hive_expert_batch.from_buffer_copy(lib.hive_op_expert_batch(op._pointer).contents)


def _describe(cell: Sequence[int], state: Borrowed, checkpoint: str | None) -> _c.hive_expert:
    if not 1 <= len(cell) <= _c.MAX_GRID_AXES or not all(0 <= each < 1024 for each in cell):
        raise ValueError(f"a cell has 1 to 4 coordinates from 0 to 1023, unlike {cell}")
    return _c.fill(_c.hive_expert(cell=tuple(cell)), state=state.list, checkpoint=checkpoint)


class ExpertHost(Handle):
    """With no `optimizer`, the experts stay as they are. `checkpoints` is a folder."""

    def __init__(
        self,
        node: Node,
        name: str,
        experts: Mapping[Cell, torch.nn.Module],
        *,
        input_width: int,
        output_width: int | None = None,
        optimizer: MakeOptimizer | None = None,
        checkpoints: Path | None = None,
        **options: Unpack[ExpertHostOptions],
    ) -> None:
        _c.check_options(options, ExpertHostOptions)
        cells = [[cell] if isinstance(cell, int) else cell for cell in experts]
        if len({len(cell) for cell in cells}) != 1:
            raise ValueError("a host needs some experts, whose cells have as many coordinates")
        self._node = node
        self._widths = input_width, input_width if output_width is None else output_width
        self._experts = [_Expert(module, optimizer) for module in experts.values()]
        self._is_stopping = threading.Event()
        if checkpoints:
            os.makedirs(checkpoints, exist_ok=True)
        states = dict(enumerate(Borrowed(each.state) for each in self._experts))
        self._names = [".".join([name.strip(), *map(str, cell)]) for cell in cells]
        paths = [
            os.path.join(checkpoints, f"{n}.safetensors") if checkpoints else None
            for n in self._names
        ]
        described = list(map(_describe, cells, states.values(), paths))
        config = _c.fill(
            _c.hive_expert_host_config(experts=(_c.hive_expert * len(cells))(*described)),
            name=name,
            axes=len(cells[0]),
            expert_count=len(cells),
            input_width=self._widths[0],
            output_width=self._widths[1],
            **options,
        )
        error = _c.hive_error()
        with node._use() as pointer:
            handle = lib.hive_expert_host_open(pointer, config, error)
            if not handle:
                raise _c.failure(error)
            super().__init__(node._lock, handle, lib.hive_expert_host_close, states)

    def serve(self, save_every_seconds: float = 60) -> None:
        """Until stop() or an exception, such as Ctrl-C. It saves at that end too."""
        try:
            while not self._is_stopping.is_set():
                self._serve_until(time.monotonic() + save_every_seconds)
                try:
                    self.save()
                except Error as error:
                    logging.getLogger("hive").warning("%s", error)
        finally:
            self._is_stopping.clear()
            self.save()

    def stop(self) -> None:
        """Has serve() return. Any thread or signal handler may call it."""
        self._is_stopping.set()

    def save(self) -> None:
        """Writes the file of each expert that has changed. Don't call it during serve()."""
        error = _c.hive_error()
        with HeldSignals(), self._use() as host:
            if lib.hive_expert_host_save(host, error) != Status.OK:
                raise _c.failure(error)

    def _serve_until(self, end: float) -> None:
        def is_over() -> bool:
            return self._is_stopping.is_set() or time.monotonic() >= end

        while True:
            with self._use() as host:
                op = Op(self._node, lib.hive_expert_host_next(host), _read_batch)
                if is_over():  # it has only answered the last batch
                    lib.hive_op_cancel(op._pointer)
            with op:
                while not op.done and not is_over():
                    self._node._sleep()
                with op._use() as pointer:
                    lib.hive_op_cancel(pointer)
                    if lib.hive_op_status(pointer) == Status.CANCELLED:
                        return
                with HeldSignals():
                    self._compute(op.wait())

    def _compute(self, batch: _c.hive_expert_batch) -> None:
        """A batch that fails is absent for its callers, and the host goes on."""
        expert = self._experts[batch.expert]
        expert.model.check_places()
        input_shape, output_shape = ((batch.rows, width) for width in self._widths)
        inputs = view(batch.inputs, input_shape)
        results = view(batch.results, input_shape if batch.gradients else output_shape)
        try:
            if batch.gradients:
                found = expert.backward(inputs, view(batch.gradients, output_shape))
            else:
                found = expert.forward(inputs)
            if found.shape != results.shape:
                raise ValueError(f"it gives {tuple(found.shape)}, and not {tuple(results.shape)}")
            results.copy_(found)
        except Exception:
            logging.getLogger("hive").exception(
                "expert %s has failed a batch", self._names[batch.expert]
            )
