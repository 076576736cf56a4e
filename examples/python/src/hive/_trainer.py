"""The trainer, for any framework whose tensors NumPy or torch can view."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import SupportsFloat, TypedDict, Unpack

from . import _c, _values
from ._c import Action, Aggregator, Codec, Mode, Status, lib
from ._node import Handle, Node
from ._progress import read_metrics
from ._tensors import Borrowed, Tensors

Metrics = Mapping[str, SupportsFloat]


@dataclass(frozen=True)
class Advice:
    """A hive_advice."""

    action: Action
    step: int
    seed: int
    skipped: bool
    peers: int
    samples: int
    sent_bytes: int
    refused: bool
    accumulated: int = 0
    metrics: dict[str, float] = field(default_factory=dict, hash=False)


class TrainerOptions(TypedDict, total=False):
    """Fields of hive_trainer_config."""

    mode: Mode
    target_batch_size: int
    repair_steps: int
    local_steps: int
    average_gradients: bool
    overlap: bool
    outer_rate: float
    outer_momentum: float
    codec: Codec
    error_feedback: bool
    steps: int
    min_peers: int
    timeout_ms: int
    stall_timeout_ms: int
    seed: int
    checkpoint: str | os.PathLike[str] | None
    aggregator: Aggregator
    guard_ratio: float
    trained: bool
    rank: int


class Trainer(Handle):
    """Tells a loop what to do next. The tensors must stay where they are: change them in place."""

    def __init__(
        self,
        node: Node,
        run: str,
        parameters: Tensors,
        gradients: Tensors = (),
        *,
        optimizer_state: Tensors = (),
        buffers: Tensors = (),
        frozen: Tensors = (),
        gradient_means: Tensors = (),
        **options: Unpack[TrainerOptions],
    ) -> None:
        _c.check_options(options, TrainerOptions)
        borrowed = {
            "parameters": Borrowed(parameters),
            "gradients": Borrowed(gradients),
            "optimizer_state": Borrowed(optimizer_state),
            "buffers": Borrowed(buffers),
            "frozen": Borrowed(frozen),
            "gradient_means": Borrowed(gradient_means),
        }
        lists = {name: tensors.list for name, tensors in borrowed.items()}
        config = _c.fill(_c.hive_trainer_config(), run=run, nonblocking=True, **lists, **options)
        error = _c.hive_error()
        self._node = node
        with node._use() as pointer:
            trainer = lib.hive_trainer_open(pointer, config, error)
            if not trainer:
                raise _c.failure(error)
            super().__init__(node._lock, trainer, lib.hive_trainer_close, borrowed)

    def next(self, samples: int = 0, metrics: Metrics | None = None) -> Advice:
        """Call it first, after each batch with its size, and after each Action.APPLY.

        A batch's `metrics`, such as its loss, come back in an advice as the swarm's means.
        """
        self._set_metrics(metrics or {})
        while (advice := self._poll(samples)) is None:
            self._node._sleep()
        return advice

    def skip(self) -> None:
        """The batch that the next call reports counts as not finite."""
        with self._use() as trainer:
            lib.hive_trainer_skip(trainer)

    def finish(self) -> None:
        """This peer has no more batches. Go on calling next(), until Action.DONE."""
        with self._use() as trainer:
            lib.hive_trainer_finish(trainer)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file, which the option `checkpoint` resumes from."""
        error = _c.hive_error()
        with self._use() as trainer:
            if lib.hive_trainer_save(trainer, _c.c_string("path", path), error) != Status.OK:
                raise _c.failure(error)

    def _poll(self, samples: int) -> Advice | None:
        """None if there is no answer yet."""
        check_samples(samples)
        found = _c.hive_advice()
        error = _c.hive_error()
        with self._use() as trainer:
            status = lib.hive_trainer_next(trainer, samples, found, error)
        if status == Status.PENDING:
            return None
        if status != Status.OK:
            raise _c.failure(error)
        return Advice(
            Action(found.action),
            found.step,
            found.seed,
            found.skipped,
            found.peers,
            found.samples,
            found.sent_bytes,
            found.refused,
            found.accumulated,
            read_metrics(found),
        )

    def _set_metrics(self, metrics: Metrics) -> None:
        error = _c.hive_error()
        for name, value in metrics.items():
            text, number = _c.c_string("a metric's name", name), float(value)
            with self._use() as trainer:
                if lib.hive_trainer_set_metric(trainer, text, number, error) != Status.OK:
                    raise _c.failure(error)

    def _get_metadata(self) -> object:
        with self._use() as trainer:
            data = _c.copy_bytes(lib.hive_trainer_metadata(trainer))
        return _values.decode(data) if data else None

    def _set_metadata(self, value: object) -> None:
        data = _values.encode(value)
        error = _c.hive_error()
        with self._use() as trainer:
            if lib.hive_trainer_set_metadata(trainer, data, len(data), error) != Status.OK:
                raise _c.failure(error)


def check_samples(samples: int) -> None:
    if not 0 <= samples <= 2**48:
        raise ValueError(f"samples goes from 0 to 2**48, not {samples}")
