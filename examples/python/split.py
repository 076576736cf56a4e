"""Split learning on Fashion-MNIST: clients hold the images and the first layer, a server the rest.

Give each the address that another has printed. Beyond loopback, they need the same HIVE_SECRET.
"""

import argparse
import signal
import sys
from functools import partial
from typing import Any

import torch

import fashion
import hive
import hive.torch
import rounds

FRONT_LAYERS = 3
CUT_SHAPE = (16, 12, 12)


def common_options(flags: argparse.Namespace) -> dict[str, Any]:
    return {
        "cut_shape": CUT_SHAPE,
        "schedule": lambda round: 1 - round / flags.rounds,
        "deadline_ms": flags.deadline_ms,
        "checkpoint": flags.checkpoint,
    }


def record(recorder: rounds.Recorder, report: hive.torch.SplitReport) -> None:
    test = report.test if report.finished else report.validation
    recorder.record(report.round, test.loss, test.score)


def run_server(node: hive.Node, flags: argparse.Namespace) -> None:
    model = fashion.make_model()
    front, back = model[:FRONT_LAYERS], model[FRONT_LAYERS:]
    with hive.torch.SplitServer(
        node,
        flags.name,
        front,
        torch.optim.Adam(front.parameters(), flags.rate),
        back,
        torch.optim.Adam(back.parameters(), flags.rate),
        rounds=flags.rounds,
        clients=flags.group_size,
        parallel=flags.parallel,
        **common_options(flags),
    ) as server:
        recorder = rounds.Recorder(server.save, flags)
        for report in server.reports():
            record(recorder, report)
            if 100 * report.validation.score >= flags.enough:
                server.finish()
    fashion.evaluate(model, fashion.read_examples(flags.data, "t10k"))


def run_client(node: hive.Node, flags: argparse.Namespace) -> None:
    front = fashion.make_model()[:FRONT_LAYERS]
    optimizer = torch.optim.Adam(front.parameters(), flags.rate)
    training, test = rounds.Shard("train", flags), rounds.Shard("t10k", flags)
    with hive.torch.SplitClient(
        node, flags.name, front, optimizer, **common_options(flags)
    ) as client:
        recorder = rounds.Recorder(client.save, flags)
        on_report = partial(record, recorder)
        for images, labels in client.batches(training, test, test, on_report=on_report):
            optimizer.zero_grad()
            client.loss(front(images), labels).backward()
            optimizer.step()


def main(arguments: list[str]) -> None:
    roles = {"server": run_server, "client": run_client}
    parser = rounds.make_parser(__doc__, roles)
    add = parser.add_argument
    add("--parallel", action="store_true", help="the server's clients share each step")
    add("--enough", type=float, default=101, help="the accuracy, in percent, at which it finishes")
    rounds.run(parser, roles, arguments)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it stops as on Ctrl-C
    main(sys.argv[1:])
