"""The parameter server, and its workers."""

from dataclasses import dataclass
from typing import TypedDict, Unpack

import torch

from .. import _c
from .._c import Aggregator, Codec, ServerOptimizer, lib
from .._node import Node
from .._trainer import check_samples
from ._role import Path, Role, lists_of, model_of, reader


class ServerOptions(TypedDict, total=False):
    """Fields of hive_server_config."""

    quorum: int
    deadline_ms: int
    workers: int
    epochs: float
    extra_work: bool
    codec: Codec
    max_uploads: int
    overlap: bool
    max_age: int
    max_lead: int
    compensation: float
    optimizer: ServerOptimizer
    rate: float
    momentum: float
    plain_momentum: bool
    variance_momentum: float
    epsilon: float
    sample: int
    seed: int
    aggregator: Aggregator
    guard_ratio: float
    checkpoint: Path | None


class WorkerOptions(TypedDict, total=False):
    """Fields of hive_worker_config."""

    codec: Codec
    timeout_ms: int
    checkpoint: Path | None


@dataclass(frozen=True)
class ServerReport:
    """A hive_server_report."""

    round: int
    workers: int
    samples: int
    missing: int
    dropped: int
    refused: int
    refusal: str | None
    training_ms: float
    communication_ms: float
    idle_ms: float
    loaded: bool


@dataclass(frozen=True)
class Instruction:
    """A hive_instruction."""

    round: int
    epochs: float
    finished: bool
    dropped: bool
    refused: bool


class Server(Role):
    """Holds the run's model, which is yours to evaluate or change between rounds."""

    def __init__(
        self, node: Node, name: str, module: torch.nn.Module, **options: Unpack[ServerOptions]
    ) -> None:
        _c.check_options(options, ServerOptions)
        config = _c.fill(_c.hive_server_config(), name=name, **options)
        model = model_of(module)
        super().__init__(node, "server", config, lists_of(model), [model])

    @property
    def rounds(self) -> int:
        """That the model holds, with those from before a restart."""
        with self._use() as server:
            return int(lib.hive_server_rounds(server))

    def round(self) -> ServerReport:
        return self._run(lib.hive_server_round, reader(ServerReport, lib.hive_op_server_report))

    def finish(self) -> ServerReport:
        """Gives all workers the last model. With overlap, it first takes in their last work."""
        return self._run(lib.hive_server_finish, reader(ServerReport, lib.hive_op_server_report))


class Worker(Role):
    def __init__(
        self, node: Node, name: str, module: torch.nn.Module, **options: Unpack[WorkerOptions]
    ) -> None:
        _c.check_options(options, WorkerOptions)
        config = _c.fill(_c.hive_worker_config(), name=name, **options)
        model = model_of(module)
        super().__init__(node, "worker", config, lists_of(model), [model])

    def next(self, samples: int) -> Instruction:
        """Hands in your training, with the weight `samples`, and loads the model to train next."""
        check_samples(samples)
        read = reader(Instruction, lib.hive_op_instruction)
        return self._run(lambda worker: lib.hive_worker_next(worker, samples), read)
