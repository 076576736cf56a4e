"""How far an op, or a whole run, has come."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ._c import hive_advice, hive_run_progress, lib
from ._handles import Handle


class OpProgress(NamedTuple):
    """A hive_op_bytes. The total is 0 while it is unknown."""

    done_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class PeerProgress:
    """A hive_peer_progress."""

    id: bytes
    step: int
    samples: int
    samples_per_second: float
    client: bool
    age_ms: int


@dataclass(frozen=True)
class RunProgress:
    """A hive_run_progress. `next_step_ms` is None if there is no estimate."""

    step: int
    samples: int
    target_batch_size: int
    samples_per_second: float
    next_step_ms: float | None
    peers: list[PeerProgress]
    metrics: dict[str, float] = field(default_factory=dict)


def read_metrics(holder: hive_advice | hive_run_progress) -> dict[str, float]:
    return {each.name.decode(): each.value for each in holder.metrics[: holder.metric_count]}


def read_run_progress(op: Handle) -> RunProgress:
    run = lib.hive_op_run_progress(op._pointer).contents
    peers = [
        PeerProgress(
            bytes(peer.id),
            peer.step,
            peer.samples,
            peer.samples_per_second,
            peer.client,
            peer.age_ms,
        )
        for peer in run.peers[: run.peer_count]
    ]
    estimate = run.next_step_ms if run.next_step_ms >= 0 else None
    return RunProgress(
        run.step,
        run.samples,
        run.target_batch_size,
        run.samples_per_second,
        estimate,
        peers,
        read_metrics(run),
    )
