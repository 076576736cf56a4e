"""A layer whose experts live on other machines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, TypedDict, Unpack

import torch

from .. import _c
from .._c import Codec, lib
from .._handles import Handle
from .._node import Node, Op
from ._part import view
from ._role import message_of


class MixtureOptions(TypedDict, total=False):
    """Fields of hive_mixture_config."""

    k_min: int
    grace_ms: int
    timeout_ms: int
    codec: Codec


@dataclass(frozen=True)
class MixtureReport:
    """A hive_mixture_report. The tensors have k columns, and are on the CPU."""

    experts: torch.Tensor
    weights: torch.Tensor
    absent: int
    absence: str | None


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", torch.float32).contiguous()


class _Mixture(Handle):
    def __init__(self, node: Node, config: _c.hive_mixture_config) -> None:
        self._node = node
        self._config = config
        self.report: MixtureReport | None = None
        error = _c.hive_error()
        with node._use() as pointer:
            handle = lib.hive_mixture_open(pointer, config, error)
            if not handle:
                raise _c.failure(error)
            super().__init__(node._lock, handle, lib.hive_mixture_close)

    def forward(self, inputs: torch.Tensor, scores: torch.Tensor) -> tuple[Handle, torch.Tensor]:
        """The op is for the backward pass."""
        rows = len(inputs)
        lent = [inputs, scores, inputs.new_empty(rows, self._config.output_width)]
        with self._use() as mixture:
            pointer = lib.hive_mixture_forward(mixture, rows, *(each.data_ptr() for each in lent))
            op = Op(self._node, pointer, _read_report, lent)
        report = op._finish_open()
        shape = (rows, self._config.k)
        experts = view(report.experts, shape, torch.int32).long()
        weights = view(report.weights, shape).clone()
        self.report = MixtureReport(experts, weights, report.absent, message_of(report.absence))
        outputs = lent[-1]
        lent.clear()  # or the graph, which holds the op, would hold itself
        return op, outputs

    def backward(self, forward: Handle, gradients: torch.Tensor) -> list[torch.Tensor]:
        """An overflow, as under a GradScaler, goes to no expert, and to all gradients before it."""
        widths = (self._config.input_width, sum(self._config.grid))
        lent = [gradients, *(gradients.new_full((len(gradients), w), torch.nan) for w in widths)]
        if gradients.isfinite().all():
            with self._use() as mixture, forward._use() as done:
                pointer = lib.hive_mixture_backward(mixture, done, *(t.data_ptr() for t in lent))
                op = Op(self._node, pointer, _read_report, lent)
            op._finish()
        return lent[1:]


def _read_report(op: Handle) -> Any:
    return lib.hive_op_mixture_report(op._pointer).contents


class _Pass(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, mixture: _Mixture, inputs: torch.Tensor, scores: torch.Tensor) -> Any:
        context.mixture = mixture
        context.forms = [(each.device, each.dtype) for each in (inputs, scores)]
        context.op, outputs = mixture.forward(_on_host(inputs), _on_host(scores))
        return outputs.to(inputs.device, inputs.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, gradients: torch.Tensor) -> Any:
        found = context.mixture.backward(context.op, _on_host(gradients))
        return None, *(each.to(*form) for each, form in zip(found, context.forms, strict=True))


class RemoteExperts(torch.nn.Module):  # type: ignore[misc]
    """Its one part of its own is `gate`, which scores each coordinate of each axis in turn."""

    def __init__(
        self,
        node: Node,
        name: str,
        grid: int | Sequence[int],
        *,
        input_width: int,
        output_width: int | None = None,
        k: int = 2,
        **options: Unpack[MixtureOptions],
    ) -> None:
        super().__init__()
        _c.check_options(options, MixtureOptions)
        grid = [grid] if isinstance(grid, int) else grid
        if not 1 <= len(grid) <= _c.MAX_GRID_AXES or not all(0 < each <= 1024 for each in grid):
            raise ValueError(f"a grid has 1 to 4 sizes from 1 to 1024, unlike {grid}")
        if k < 1:
            raise ValueError("k is at least 1")
        config = _c.fill(
            _c.hive_mixture_config(grid=tuple(grid)),
            name=name,
            input_width=input_width,
            output_width=input_width if output_width is None else output_width,
            k=k,
            **options,
        )
        self._mixture = _Mixture(node, config)
        self._widths = (input_width, sum(grid))
        self.gate = torch.nn.Linear(*self._widths)

    @property
    def report(self) -> MixtureReport | None:
        """Of the last forward pass."""
        return self._mixture.report

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Each vector along the last dimension is a row."""
        if inputs.shape[-1:] != self._widths[:1]:
            raise ValueError(
                f"inputs are {tuple(inputs.shape)}, but input_width is {self._widths[0]}"
            )
        rows = inputs.reshape(-1, self._widths[0])
        scores = self.gate(rows)
        if scores.shape != (len(rows), self._widths[1]):
            raise ValueError(f"the gate must give {self._widths[1]} scores for each row")
        outputs = _Pass.apply(self._mixture, rows, scores)
        return outputs.reshape(*inputs.shape[:-1], outputs.shape[1])

    def close(self) -> None:
        self._mixture.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
