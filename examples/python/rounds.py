"""What federated.py and split.py share: their flags, their data, and what follows each round."""

import argparse
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

import fashion
import hive
from progress import Curve, Point, ProgressBar

Batch = tuple[torch.Tensor, torch.Tensor]
Role = Callable[[hive.Node, argparse.Namespace], None]


def make_parser(description: str, roles: Mapping[str, Role]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    count = fashion.count
    add("role", choices=roles)
    fashion.add_common_flags(parser)
    add("--name", default="fashion", help="of the run (%(default)s)")
    add("--group-size", type=count, default=2, help="how many hold data (%(default)s)")
    add("--shard", type=int, default=0, help="this one's part of it, from 0 (%(default)s)")
    add("--rounds", type=count, default=5, help="of the whole run (%(default)s)")
    add("--batches", type=count, default=10**6, help="in a round; the default is the whole shard")
    add("--deadline-ms", type=count, default=60000, help="for a peer that is late (%(default)s)")
    add("--checkpoint", type=Path, help="resumed if it exists, and written after each round")
    add("--csv", type=Path, help="gets the test's loss and accuracy by round")
    add("--svg", type=Path, help="gets that loss as a curve")
    return parser


class Shard:
    """One peer's examples. Each pass goes over them in another order."""

    def __init__(self, split: str, flags: argparse.Namespace) -> None:
        self._examples = fashion.read_examples(flags.data, split)
        self._indices = torch.arange(flags.shard, len(self._examples.labels), flags.group_size)
        self._batch_size = flags.batch_size if split == "train" else 250
        self._batches = flags.batches

    def __iter__(self) -> Iterator[Batch]:
        shuffled = self._indices[torch.randperm(len(self._indices))]
        return map(self._examples.take, shuffled.split(self._batch_size)[: self._batches])


class Recorder:
    """Saves the model, and shows its test. It is saved first, so that a bar shows what is safe."""

    def __init__(self, save: Callable[[Path], None], flags: argparse.Namespace) -> None:
        self._save = save
        self._checkpoint = flags.checkpoint
        self._bar = ProgressBar("round", flags.rounds)
        self._curve = Curve(flags.rounds, flags.csv, flags.svg)

    def record(self, round: int, loss: float, accuracy: float) -> None:
        if self._checkpoint:
            self._save(self._checkpoint)
        self._curve.add(Point(round, loss, 100 * accuracy))
        self._bar.show(round, f"test loss {loss:.4f}   accuracy {100 * accuracy:.2f}%")


def run(parser: argparse.ArgumentParser, roles: Mapping[str, Role], arguments: list[str]) -> None:
    flags = parser.parse_args(arguments)
    if not 0 <= flags.shard < flags.group_size:
        parser.error("--shard goes from 0 to one less than --group-size")
    torch.set_num_threads(flags.threads)
    try:
        with hive.Node.from_environment(peers=flags.peers, listen=flags.listen) as node:
            fashion.say(f"listening on {node.address}")
            node.join()
            roles[flags.role](node, flags)
    except (hive.Error, ValueError, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
