"""The side of split learning that has the data, and runs the front."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypedDict, TypeVar, Unpack

import torch

from .. import _c
from .._c import Codec, SplitAction, SplitPass
from .._node import Node
from ._part import Part, Schedule, view
from ._role import Path
from ._split import Learner, Rows, SplitReport, pass_of

Batch = TypeVar("Batch")


class SplitClientOptions(TypedDict, total=False):
    """Fields of hive_split_config."""

    codec: Codec
    deadline_ms: int
    checkpoint: Path | None


class _Cut(torch.autograd.Function):  # type: ignore[misc]
    """Stands for the back and the loss, whose value and gradient the server has sent."""

    @staticmethod
    def forward(
        context: Any, activations: torch.Tensor, loss: float, gradient: torch.Tensor
    ) -> Any:
        context.gradient = gradient
        context.dtype = activations.dtype
        return torch.tensor(loss).to(activations.device)

    @staticmethod
    def backward(context: Any, scale: torch.Tensor) -> Any:
        return (context.gradient * scale).to(context.dtype), None, None


class SplitClient(Learner):
    """It hooks into the optimizer, whose step() then takes the run's step, or none."""

    def __init__(
        self,
        node: Node,
        name: str,
        front: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        cut_shape: Sequence[int],
        label_shape: Sequence[int] = (),
        label_dtype: torch.dtype = torch.int64,
        schedule: Schedule | None = None,
        **options: Unpack[SplitClientOptions],
    ) -> None:
        _c.check_options(options, SplitClientOptions)
        rows = Rows(tuple(cut_shape), tuple(label_shape), label_dtype)
        super().__init__(
            node, Part(front, optimizer, schedule), None, rows, {"name": name, **options}
        )
        self._sweeps: dict[SplitPass, tuple[tuple[int, int], Iterator[Any]]] = {}
        self._asked: _c.hive_split_task | None = None
        """The task of the batch that the user has, while that is so."""
        self._is_stepping = False

    def batches(
        self,
        training: Iterable[Batch],
        validation: Iterable[Batch] = (),
        test: Iterable[Batch] = (),
        *,
        on_report: Callable[[SplitReport], object] | None = None,
    ) -> Iterator[Batch]:
        """Yields a batch whenever the server wants one, with the front in the mode for it."""
        sources = (training, validation, test)
        if any(isinstance(source, Iterator) for source in sources):
            raise TypeError(
                "each round goes over the batches again, so give a list or a DataLoader"
            )
        optimizer = self._front.optimizer
        with (
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ):
            while not self._has_finished:
                self._asked = None
                task = self._task or self._next()
                if task.action != SplitAction.FORWARD:
                    self._do_plain_task(task)
                    if task.action == SplitAction.REPORT and self.report and on_report:
                        on_report(self.report)
                    continue
                for batch in self._take_batch(task, sources[pass_of(task)]):
                    self._front.module.train(pass_of(task) == SplitPass.TRAINING)
                    self._asked = task
                    yield batch
                if self._task is task:  # so it has no rows
                    self._task = None

    def loss(self, activations: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Sends the batch, and returns its mean loss. If it is not to be learned from, as in a
        test, the loss's backward() does nothing."""
        if not self._asked or self._task is not self._asked:
            raise RuntimeError("call loss() once for each batch that batches() yields")
        rows = len(activations)
        _check_shape("activations", activations, (rows, *self._rows.shape), "cut_shape")
        _check_shape("labels", labels, (rows, *self._rows.label_shape), "label_shape")
        if labels.dtype != self._rows.label_dtype:
            raise TypeError(f"labels are {labels.dtype}, and label_dtype {self._rows.label_dtype}")
        sent = activations.detach().to("cpu", torch.float32).contiguous()
        labels = labels.detach().cpu().contiguous()
        task = self._next(rows=rows, activations=sent.data_ptr(), labels=labels.data_ptr())
        if task.action != SplitAction.BACKWARD:
            return torch.tensor(task.loss).to(activations.device).requires_grad_()
        gradient = view(task.gradient, sent.shape).to(activations.device, copy=True)
        return _Cut.apply(activations, task.loss, gradient)

    def _take_batch(self, task: _c.hive_split_task, source: Iterable[Batch]) -> list[Batch]:
        """One or none. An evaluation may come in the middle of the training."""
        sweep, kind = (task.round, task.sweep), pass_of(task)
        if task.batch == 0 or kind not in self._sweeps or self._sweeps[kind][0] != sweep:
            self._sweeps[kind] = sweep, iter(source)
        return list(itertools.islice(self._sweeps[kind][1], 1))

    def _before_step(self, *_: object) -> None:
        if not self._asked:
            return
        had_one = [each.grad is not None for each in self._front.parameters]
        self._is_stepping = False
        if self._task and self._task.action == SplitAction.BACKWARD:
            for parameter, gradient in zip(self._front.parameters, self._gradients, strict=True):
                gradient.zero_() if parameter.grad is None else gradient.copy_(parameter.grad)
            self._is_stepping = self._next().action == SplitAction.UPDATE
        if self._task and self._is_stepping:
            self._give_gradients(had_one)
            self._front.begin_step(self._task.round)
        else:
            self._front.optimizer.zero_grad(set_to_none=True)

    def _after_step(self, *_: object) -> None:
        if self._is_stepping:
            self._is_stepping = False
            self._task = None
            self._front.end_step()


def _check_shape(what: str, tensor: torch.Tensor, wanted: tuple[int, ...], option: str) -> None:
    if tuple(tensor.shape) != wanted:
        raise ValueError(f"{what} are {tuple(tensor.shape)}, but by {option} they are {wanted}")
