"""Trains a small convolutional network on Fashion-MNIST, with workers that may come and go.

Start workers by hand, each with the address that another has printed, or start them with torchrun.
Beyond loopback, they need the same HIVE_SECRET.
"""

import argparse
import gzip
import hashlib
import math
import os
import signal
import struct
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

import hive
import hive.torch

RUN = "fashion"
SIDE = 28
CLASSES = 10
REPORTS = 10
MAX_FILE_BYTES = 1 << 28


@dataclass
class Examples:
    images: torch.Tensor
    labels: torch.Tensor

    def take(self, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.images[indices].unsqueeze(1) / 255, self.labels[indices].long()


def read_idx(path: Path, shape: tuple[int, ...]) -> torch.Tensor:
    """Reads a gzipped IDX file of bytes, whose items have the given shape."""
    try:
        with gzip.open(path) as file:
            data = bytearray(file.read(MAX_FILE_BYTES + 1))
    except (OSError, EOFError, zlib.error) as error:
        sys.exit(f"can't read {path}: {error}\nInstall dataset-fashion-mnist, or give --data.")
    start = 8 + 4 * len(shape)
    count, rest = divmod(len(data) - start, math.prod(shape))
    if count < 1 or rest or len(data) > MAX_FILE_BYTES:
        sys.exit(f"{path} is cut short, or is over {MAX_FILE_BYTES} bytes")
    if struct.unpack_from(f">{2 + len(shape)}I", data) != (0x801 + len(shape), count, *shape):
        sys.exit(f"{path} is not an IDX file of the shape {(count, *shape)}")
    return torch.frombuffer(data, dtype=torch.uint8, offset=start).view(count, *shape)


def read_examples(folder: Path, split: str) -> Examples:
    images = read_idx(folder / f"{split}-images-idx3-ubyte.gz", (SIDE, SIDE))
    labels = read_idx(folder / f"{split}-labels-idx1-ubyte.gz", ())
    if len(images) != len(labels) or labels.max() >= CLASSES:
        sys.exit(f"each {split} image in {folder} needs one label below {CLASSES}")
    return Examples(images, labels)


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, bias=False),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 5 * 5, CLASSES),
    )


def backward(model: nn.Module, examples: Examples, size: int, seed: int) -> float:
    """Draws from all the examples, so that none is lost with a worker."""
    generator = torch.Generator().manual_seed(seed)
    images, labels = examples.take(
        torch.randint(len(examples.labels), (size,), generator=generator)
    )
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    return float(loss.detach())


def say(text: str) -> None:
    """In one write, since torchrun's workers share a terminal."""
    print(text + "\n", end="", flush=True)


def report(before: int, step: int, steps: int, peers: int, loss: float) -> None:
    if step * REPORTS // steps > before * REPORTS // steps:
        say(f"step {step} of {steps}   peers {peers}   loss {loss:.4f}")


def train(node: hive.Node, model: nn.Module, examples: Examples, flags: argparse.Namespace) -> None:
    with hive.torch.Optimizer(
        node,
        RUN,
        model,
        torch.optim.Adam(model.parameters(), flags.rate),
        schedule=lambda step: 1 - step / flags.steps,
        target_batch_size=flags.target_batch_size,
        steps=flags.steps,
        min_peers=flags.min_peers,
        checkpoint=flags.checkpoint,
    ) as optimizer:
        while not optimizer.done:
            before = optimizer.advice
            optimizer.zero_grad()
            loss = backward(model, examples, flags.batch_size, before.seed)
            after = optimizer.step(flags.batch_size)
            report(before.step, after.step, flags.steps, after.peers, loss)
        if flags.checkpoint:
            optimizer.save(flags.checkpoint)


def train_with_ddp(
    node: hive.Node, model: nn.Module, examples: Examples, flags: argparse.Namespace
) -> None:
    """Gloo sends the first weights and the buffers, and hive.h averages the gradients."""
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    size = torch.distributed.get_world_size()
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    with hive.Averager(node, RUN, group_size=size, min_group_size=size) as averager:
        parallel.register_comm_hook(hive.torch.HookState(averager), hive.torch.average_hook)
        for step in range(flags.steps):
            optimizer.param_groups[0]["lr"] = flags.rate * (1 - step / flags.steps)
            optimizer.zero_grad()
            loss = backward(parallel, examples, flags.batch_size, step * size + rank)
            optimizer.step()
            report(step, step + 1, flags.steps, size, loss)
    torch.distributed.destroy_process_group()


def score(model: nn.Module, examples: Examples) -> tuple[float, float]:
    """The loss, and the share of right guesses."""
    model.eval()
    with torch.no_grad():
        parts = torch.arange(len(examples.labels)).split(250)
        outputs = torch.cat([model(examples.take(indices)[0]) for indices in parts])
    loss = nn.functional.cross_entropy(outputs, examples.labels.long())
    return float(loss), float((outputs.argmax(1) == examples.labels).double().mean())


def evaluate(model: nn.Module, examples: Examples) -> None:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    digest = hashlib.sha256(bytes(weights.view(torch.uint8).tolist())).hexdigest()
    say(f"accuracy {100 * score(model, examples)[1]:.2f}%\nsha256 {digest}")


def count(text: str) -> int:
    if not 1 <= int(text) <= 10**6:
        raise argparse.ArgumentTypeError("it goes from 1 to 1000000")
    return int(text)


def rate(text: str) -> float:
    if not 0 < float(text) <= 10:
        raise argparse.ArgumentTypeError("it is above 0, and at most 10")
    return float(text)


def add_common_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    data = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
    add("--peers", help="HOST:PORT of any other peers, with commas; or HIVE_PEERS")
    add("--listen", help="HOST:PORT; the default is a free port")
    add("--data", type=Path, default=data, help="the folder of the .gz files (%(default)s)")
    add("--batch-size", type=count, default=64, help="examples in a batch (%(default)s)")
    add("--rate", type=rate, default=0.01, help="the first learning rate (%(default)s)")
    add("--threads", type=count, default=1, help="for torch (%(default)s)")


def parse_flags(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    workers = os.environ.get("WORLD_SIZE", "1")
    add_common_flags(parser)
    add("--steps", type=count, default=500, help="of the whole run (%(default)s)")
    add("--target-batch-size", type=count, default=192, help="examples in a step (%(default)s)")
    add("--min-peers", type=count, default=workers, help="workers that a step needs (%(default)s)")
    add("--checkpoint", type=Path, help="resumed if it exists, and written at the end")
    add("--ddp", action="store_true", help="use DistributedDataParallel, under torchrun")
    flags = parser.parse_args(arguments)
    if flags.ddp and flags.checkpoint:
        parser.error("--ddp has no --checkpoint")
    return flags


def main(arguments: list[str]) -> None:
    flags = parse_flags(arguments)
    torch.set_num_threads(flags.threads)
    training = read_examples(flags.data, "train")
    test = read_examples(flags.data, "t10k")
    model = make_model()
    try:
        with hive.Node.from_environment(peers=flags.peers, listen=flags.listen) as node:
            say(f"listening on {node.address}")
            node.join()
            (train_with_ddp if flags.ddp else train)(node, model, training, flags)
    except (hive.Error, ValueError) as error:
        sys.exit(f"fashion.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    evaluate(model, test)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it stops as on Ctrl-C
    main(sys.argv[1:])
