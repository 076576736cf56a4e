"""Federated learning on Fashion-MNIST: a server and its workers, or peers with no server.

Give each the address that another has printed. Beyond loopback, they need the same HIVE_SECRET.
"""

import argparse
import signal
import sys
from collections.abc import Callable

import torch
from torch import nn

import fashion
import hive
import hive.torch
import rounds

OPTIMIZERS = {each.name.lower(): each for each in hive.ServerOptimizer}
RULES = {each.name.lower().replace("_", "-"): each for each in hive.Rule}
CONTRAST = 0.25

Penalty = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def train(
    model: nn.Module, shard: rounds.Shard, rate: float, penalty: Penalty | None = None
) -> int:
    """One round. Returns its samples."""
    optimizer = torch.optim.Adam(model.train().parameters(), rate)
    samples = 0
    for images, labels in shard:
        optimizer.zero_grad()
        outputs = model(images)
        loss = nn.functional.cross_entropy(outputs, labels)
        (loss + penalty(images, outputs) if penalty else loss).backward()
        optimizer.step()
        samples += len(labels)
    return samples


def rate_in(round: int, flags: argparse.Namespace) -> float:
    """It falls to that of the last round, which a fast worker with overlap may pass."""
    return float(flags.rate * (1 - (min(round, flags.rounds) - 1) / flags.rounds))


def run_server(node: hive.Node, flags: argparse.Namespace) -> None:
    model, test = fashion.make_model(), fashion.read_examples(flags.data, "t10k")
    with hive.torch.Server(
        node,
        flags.name,
        model,
        workers=flags.group_size,
        deadline_ms=flags.deadline_ms,
        optimizer=OPTIMIZERS[flags.optimizer],
        sample=flags.sample,
        overlap=flags.overlap,
        checkpoint=flags.checkpoint,
    ) as server:
        recorder = rounds.Recorder(server.save, flags)
        while server.rounds < flags.rounds:
            recorder.record(server.round().round, *fashion.score(model, test))
        recorder.record(server.finish().round, *fashion.score(model, test))
    fashion.evaluate(model, test)


def run_worker(node: hive.Node, flags: argparse.Namespace) -> None:
    model, test = fashion.make_model(), fashion.read_examples(flags.data, "t10k")
    shard = rounds.Shard("train", flags)
    with hive.torch.Worker(node, flags.name, model, checkpoint=flags.checkpoint) as worker:
        recorder = rounds.Recorder(worker.save, flags)
        instruction = worker.next(0)
        while not instruction.finished:
            recorder.record(instruction.round - 1, *fashion.score(model, test))
            instruction = worker.next(train(model, shard, rate_in(instruction.round, flags)))
        recorder.record(instruction.round, *fashion.score(model, test))
    fashion.evaluate(model, test)


def contrast(peer: hive.torch.Federation) -> Penalty:
    """Draws the outputs towards the global model's, and away from this peer's last."""

    def penalty(images: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        away = nn.functional.cosine_similarity(outputs, peer.historical_model(images))
        towards = nn.functional.cosine_similarity(outputs, peer.global_model(images))
        return CONTRAST * (away - towards).mean()

    return penalty


def run_peer(node: hive.Node, flags: argparse.Namespace) -> None:
    model, test = fashion.make_model(), fashion.read_examples(flags.data, "t10k")
    shard = rounds.Shard("train", flags)
    with hive.torch.Federation(
        node,
        flags.name,
        model,
        size=flags.group_size,
        rank=flags.shard,
        deadline_ms=flags.deadline_ms,
        aggregator=hive.Aggregator(RULES[flags.aggregator]),
        checkpoint=flags.checkpoint,
    ) as peer:
        recorder = rounds.Recorder(peer.save, flags)
        penalty = contrast(peer) if flags.aggregator == "two-stage" else None
        report = peer.join()
        while report.round < flags.rounds:
            report = peer.round(train(model, shard, rate_in(report.round + 1, flags), penalty))
            recorder.record(report.round, *fashion.score(model, test))
    fashion.evaluate(model, test)


def main(arguments: list[str]) -> None:
    roles = {"server": run_server, "worker": run_worker, "peer": run_peer}
    parser = rounds.make_parser(__doc__, roles)
    add = parser.add_argument
    add("--optimizer", choices=OPTIMIZERS, default="average", help="the server's (%(default)s)")
    add("--sample", type=fashion.count, default=0, help="workers that the server takes in a round")
    add("--overlap", action="store_true", help="the server's workers train on as they exchange")
    add("--aggregator", choices=RULES, default="mean", help="the peers' (%(default)s)")
    rounds.run(parser, roles, arguments)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it stops as on Ctrl-C
    main(sys.argv[1:])
