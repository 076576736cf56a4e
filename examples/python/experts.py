"""A mixture of experts on Fashion-MNIST: a trainer holds a first layer and a gate, hosts the rest.

Give each the address that another has printed. Beyond loopback, they need the same HIVE_SECRET.
"""

import argparse
import signal
import sys
from functools import partial
from pathlib import Path

import torch
from torch import nn

import fashion
import hive
import hive.torch
import rounds
from progress import ProgressBar

WIDTH = 128
COLUMNS = 4
MOST_FAILURES = 10  # in a row


def run_host(node: hive.Node, flags: argparse.Namespace) -> None:
    experts = {
        (flags.shard, column): nn.Sequential(
            nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, fashion.CLASSES)
        )
        for column in range(COLUMNS)
    }
    with hive.torch.ExpertHost(
        node,
        flags.name,
        experts,
        input_width=WIDTH,
        output_width=fashion.CLASSES,
        optimizer=partial(torch.optim.Adam, lr=flags.rate / 4),
        checkpoints=flags.checkpoint,
    ) as host:
        host.serve(flags.save_every)


def take_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: rounds.Batch) -> None:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
    optimizer.step()


def train(model: nn.Module, flags: argparse.Namespace) -> None:
    """A batch whose experts were lost is skipped."""
    training, test = (fashion.read_examples(flags.data, each) for each in ("train", "t10k"))
    optimizer = torch.optim.Adam(model.parameters())
    bar = ProgressBar("step", flags.steps, 0)
    failures = 0
    for step in range(1, flags.steps + 1):
        optimizer.param_groups[0]["lr"] = flags.rate * (1 - (step - 1) / flags.steps)
        batch = training.take(torch.randint(len(training.labels), (flags.batch_size,)))
        try:
            take_step(model.train(), optimizer, batch)
            failures = 0
        except hive.Error as error:
            failures += 1
            if error.status != hive.Status.NO_GROUP or failures == MOST_FAILURES:
                raise
        bar.show(step, "")
        if step * fashion.REPORTS % flags.steps < fashion.REPORTS:
            loss, accuracy = fashion.score(model, test)
            fashion.say(f"step {step}   held-out loss {loss:.4f}   accuracy {100 * accuracy:.2f}%")


def run_trainer(node: hive.Node, flags: argparse.Namespace) -> None:
    grid = (flags.group_size, COLUMNS)
    with hive.torch.RemoteExperts(
        node, flags.name, grid, input_width=WIDTH, output_width=fashion.CLASSES
    ) as experts:
        first = nn.Linear(fashion.SIDE**2, WIDTH)
        train(nn.Sequential(nn.Flatten(), first, nn.LayerNorm(WIDTH), nn.ReLU(), experts), flags)


def main(arguments: list[str]) -> None:
    roles = {"host": run_host, "trainer": run_trainer}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("role", choices=roles)
    fashion.add_common_flags(parser)
    parser.set_defaults(batch_size=128, rate=0.004)
    add("--name", default="fashion", help="of the grid (%(default)s)")
    add("--group-size", type=fashion.count, default=3, help="hosts (%(default)s)")
    add("--shard", type=int, default=0, help="a host's row of the grid, from 0 (%(default)s)")
    add("--steps", type=fashion.count, default=1200, help="of the trainer (%(default)s)")
    add("--checkpoint", type=Path, help="a host's folder, from which it resumes")
    add("--save-every", type=fashion.count, default=60, help="seconds (%(default)s)")
    rounds.run(parser, roles, arguments)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it stops as on Ctrl-C
    main(sys.argv[1:])
