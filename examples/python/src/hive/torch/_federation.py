"""A peer of a federation, which has no server."""

import copy
import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict, Unpack

import torch

from .. import _c
from .._c import Aggregator, Rule, Topology, lib
from .._node import Node
from .._trainer import check_samples
from ._role import Named, Path, Role, lists_of, model_of, reader


class FederationOptions(TypedDict, total=False):
    """Fields of hive_federation_config."""

    deadline_ms: int
    aggregator: Aggregator
    topology: Topology
    degree: int
    checkpoint: Path | None


@dataclass(frozen=True)
class FederationReport:
    """A hive_federation_report."""

    round: int
    source: int
    received: int
    missing: int
    refused: int
    refusal: str | None


_read_report = reader(FederationReport, lib.hive_op_federation_report)


def _copy_of(module: torch.nn.Module, lists: dict[str, Named]) -> tuple[torch.nn.Module, Named]:
    """It shares the frozen tensors. Also returns its others."""
    copies = {id(each): each for each in lists["frozen"].values()}
    copied = copy.deepcopy(module, copies)
    tensors = {name: copies[id(each)] for name, each in (lists["model"] | lists["buffers"]).items()}
    for tensor in tensors.values():
        tensor.requires_grad_(False)
    return copied.eval(), tensors


class Federation(Role):
    global_model: torch.nn.Module
    """Under Rule.TWO_STAGE: a copy of the module, with the last round's plain mean."""
    historical_model: torch.nn.Module
    """Likewise, with the model that this peer gave to the last round."""

    def __init__(
        self,
        node: Node,
        name: str,
        module: torch.nn.Module,
        *,
        size: int,
        rank: int,
        neighbours: Sequence[int] = (),
        **options: Unpack[FederationOptions],
    ) -> None:
        _c.check_options(options, FederationOptions)
        config = _c.fill(_c.hive_federation_config(), name=name, size=size, rank=rank, **options)
        config.neighbours = (ctypes.c_int * len(neighbours))(*neighbours)
        config.neighbour_count = len(neighbours)
        model = model_of(module)
        lists = lists_of(model)
        if config.aggregator.rule == Rule.TWO_STAGE:
            self.global_model, lists["global"] = _copy_of(module, lists)
            self.historical_model, lists["historical"] = _copy_of(module, lists)
        super().__init__(node, "federation", config, lists, [model])

    def join(self) -> FederationReport:
        """Loads the model that all start from, or that of a run which is under way."""
        return self._run(lib.hive_federation_join, _read_report)

    def round(self, samples: int) -> FederationReport:
        """Replaces the model by the aggregate of itself, with that weight, and the neighbours'."""
        check_samples(samples)
        return self._run(lambda peer: lib.hive_federation_round(peer, samples), _read_report)
