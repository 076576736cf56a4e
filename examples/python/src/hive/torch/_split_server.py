"""The side of split learning that runs the back."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Unpack

import torch

from .. import _c
from .._c import SplitAction, SplitPass
from .._node import Node
from ._part import Part, Schedule, view
from ._split import Learner, Rows, SplitReport, pass_of
from ._split_client import SplitClientOptions

Measure = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""From the back's outputs and the labels to one or more numbers for each row."""


class SplitServerOptions(SplitClientOptions, total=False):
    rounds: int
    clients: int
    parallel: bool
    sweeps: int
    threshold: float
    threshold_decay: float


def _cross_entropy(outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """A client's label that is out of range would raise, and on a GPU end the process."""
    if not labels.is_floating_point():
        labels = labels.long()
        known = (labels >= 0) & (labels < outputs.shape[1])
        if not (known | (labels == -100)).all():
            logging.getLogger("hive").warning("labels that the back has no class for are ignored")
        labels = torch.where(known, labels, -100)
    return torch.nn.functional.cross_entropy(outputs, labels, reduction="none")


def _is_right(outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return outputs.argmax(1) == (labels.argmax(1) if labels.is_floating_point() else labels)


def _by_row(values: torch.Tensor, rows: int) -> torch.Tensor:
    if values.ndim == 0 or len(values) != rows:
        raise ValueError('a loss or a score has values for each row, as with reduction="none"')
    return (values if values.is_floating_point() else values.float()).reshape(rows, -1).mean(1)


class SplitServer(Learner):
    """It has the front too, which it hands from client to client, and updates in parallel steps."""

    def __init__(
        self,
        node: Node,
        name: str,
        front: torch.nn.Module,
        front_optimizer: torch.optim.Optimizer,
        back: torch.nn.Module,
        back_optimizer: torch.optim.Optimizer,
        *,
        cut_shape: Sequence[int],
        label_shape: Sequence[int] = (),
        label_dtype: torch.dtype = torch.int64,
        schedule: Schedule | None = None,
        loss: Measure | None = None,
        score: Measure | None = None,
        **options: Unpack[SplitServerOptions],
    ) -> None:
        _c.check_options(options, SplitServerOptions)
        self._back = Part(back, back_optimizer, schedule)
        self._loss = loss or _cross_entropy
        self._score = score or (None if loss else _is_right)
        rows = Rows(tuple(cut_shape), tuple(label_shape), label_dtype)
        fields = {"name": name, "server": True, **options}
        super().__init__(node, Part(front, front_optimizer, schedule), self._back, rows, fields)

    def reports(self) -> Iterator[SplitReport]:
        """Serves until the run has finished, and yields after each round and evaluation."""
        while not self._has_finished:
            task = self._task or self._next()
            if task.action == SplitAction.SERVE:
                self._serve(task)
            self._do_plain_task(task)
            if task.action == SplitAction.REPORT and self.report:
                yield self.report

    def _serve(self, task: _c.hive_split_task) -> None:
        shape = (task.rows, *self._rows.shape)
        like = self._back.parameters[0]
        trains = pass_of(task) == SplitPass.TRAINING
        activations = view(task.activations, shape).to(like.device, like.dtype, copy=True)
        labels = view(task.labels, (task.rows, *self._rows.label_shape), self._rows.label_dtype)
        labels = labels.to(like.device, copy=True)
        self._back.module.train(trains)
        with torch.set_grad_enabled(trains):
            # The back may begin with a layer that works in place.
            outputs = self._back.module(activations.requires_grad_(trains).clone())
            losses = _by_row(self._loss(outputs, labels), task.rows)
        view(task.losses, losses.shape).copy_(losses.detach())
        if self._score:
            scores = _by_row(self._score(outputs.detach(), labels), task.rows)
            view(task.scores, scores.shape).copy_(scores)
        # The library refuses a loss that is not finite, and the back must not learn from it either.
        if trains and losses.isfinite().all():
            self._back.optimizer.zero_grad(set_to_none=True)
            losses.mean().backward()
            view(task.gradient, shape).copy_(activations.grad)
            self._back.step(task.round)
