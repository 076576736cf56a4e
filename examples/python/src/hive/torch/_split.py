"""What both sides of split learning do: they take tasks, and each keeps a front up to date."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import _c
from .._c import SplitAction, SplitPass, lib
from .._handles import Handle
from .._node import Node
from .._tensors import dtype_of
from ._part import Part
from ._role import Named, Role, message_of


class SplitMetrics(NamedTuple):
    """The means are NaN if there were no rows."""

    rows: int
    loss: float
    score: float


@dataclass(frozen=True)
class SplitReport:
    """A hive_split_report, with its round, and each pass's metrics over all clients."""

    round: int
    evaluation: bool
    finished: bool
    batches: int
    skipped: int
    clients: int
    """That trained."""
    refusal: str | None
    training: SplitMetrics
    validation: SplitMetrics
    test: SplitMetrics


def _total(parts: list[_c.hive_split_metrics]) -> SplitMetrics:
    rows = sum(each.rows for each in parts)
    if rows == 0:
        return SplitMetrics(0, math.nan, math.nan)
    loss = sum(each.rows * each.loss for each in parts) / rows
    return SplitMetrics(rows, loss, sum(each.rows * each.score for each in parts) / rows)


def _read_report(task: _c.hive_split_task) -> SplitReport:
    report = task.report.contents
    clients = report.clients[: report.client_count]
    return SplitReport(
        task.round,
        report.evaluation,
        report.finished,
        report.batches,
        report.skipped,
        sum(each.passes[SplitPass.TRAINING].rows > 0 for each in clients),
        message_of(report.refusal),
        *(_total([each.passes[kind] for each in clients]) for kind in SplitPass),
    )


def _read_task(op: Handle) -> _c.hive_split_task:
    return _c.hive_split_task.from_buffer_copy(lib.hive_op_split_task(op._pointer).contents)


def pass_of(task: _c.hive_split_task) -> SplitPass:
    return SplitPass(getattr(task, "pass"))


class Rows(NamedTuple):
    """The forms of one row of a batch, at the cut."""

    shape: Sequence[int]
    label_shape: Sequence[int]
    label_dtype: torch.dtype


class Learner(Role):
    report: SplitReport | None = None
    """The last."""

    def __init__(
        self, node: Node, front: Part, back: Part | None, rows: Rows, fields: Mapping[str, Any]
    ) -> None:
        if min((*rows.shape, *rows.label_shape), default=1) < 1:
            raise ValueError("cut_shape and label_shape are one row's, with sizes from 1")
        config = _c.fill(
            _c.hive_split_config(),
            width=math.prod(rows.shape),
            label_width=math.prod(rows.label_shape),
            label_dtype=dtype_of(rows.label_dtype),
            **fields,
        )
        self._front = front
        self._rows = rows
        self._gradients = [torch.zeros_like(each.detach()) for each in front.parameters]
        self._task: _c.hive_split_task | None = None
        self._wishes: set[str] = set()
        lists: dict[str, Named | list[torch.Tensor]] = {"gradients": self._gradients}
        lists |= {"front" if k == "model" else k: v for k, v in front.lists.items()}
        if back:
            lists["back"] = back.lists["model"] | back.lists["buffers"] | back.model.frozen
        models = [half.model for half in (front, back) if half]
        super().__init__(node, "split", config, lists, models)

    def evaluate(self) -> None:
        """Has all run their test before the next batch of training. Any thread may call it."""
        self._wishes.add("evaluate")

    def finish(self) -> None:
        """Ends the run for all, before the next batch of training. Any thread may call it."""
        self._wishes.add("finish")

    @property
    def _has_finished(self) -> bool:
        return self.report is not None and self.report.finished

    def _next(self, **values: Any) -> _c.hive_split_task:
        """Hands in the task that is out, if any."""
        wishes = self._wishes.copy()
        result = _c.fill(_c.hive_split_result(), **values, **dict.fromkeys(wishes, True))

        def start(split: int) -> int:
            self._task = None
            self._wishes -= wishes
            return int(lib.hive_split_next(split, result))

        self._task = self._run(start, _read_task)
        return self._task

    def _give_gradients(self, had_one: Sequence[bool]) -> None:
        """Zeros stand for a gradient that no client has, which an optimizer would skip."""
        for parameter, gradient, had in zip(
            self._front.parameters, self._gradients, had_one, strict=True
        ):
            parameter.grad = gradient if had or gradient.any() else None

    def _update(self, task: _c.hive_split_task) -> None:
        self._give_gradients([False] * len(self._gradients))
        self._front.step(task.round)

    def _do_plain_task(self, task: _c.hive_split_task) -> None:
        """One that needs no batch. A backward pass that the user has left out gives zeros."""
        self._task = None
        if task.action == SplitAction.UPDATE:
            self._update(task)
        elif task.action == SplitAction.BACKWARD:
            for gradient in self._gradients:
                gradient.zero_()
        elif task.action == SplitAction.REPORT:
            self.report = _read_report(task)
