"""Times training with hive.torch.Optimizer beside the plain optimizer, on any device.

The peer is alone, so this is the cost of the wrapper and of the copies, and none of a network.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
from gpt import (
    BYTES,
    HEAD_WIDTH,
    Transformer,
    add_size_flags,
    batch_loss,
    count,
    default_device,
    device,
)
from torch import nn

import hive
import hive.torch

WARM_UP_STEPS = 3


def make_model(flags: argparse.Namespace) -> nn.Module:
    torch.manual_seed(0)
    return Transformer(flags.heads * HEAD_WIDTH, flags.layers, flags.context).to(flags.device)


def median_ms(step: Callable[[], None], flags: argparse.Namespace) -> float:
    times = []
    for _ in range(WARM_UP_STEPS + flags.steps):
        start = time.perf_counter()
        step()
        torch.get_device_module(flags.device).synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[WARM_UP_STEPS:])


def time_plain(text: torch.Tensor, flags: argparse.Namespace) -> float:
    model = make_model(flags)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        for seed in range(flags.batches):
            (batch_loss(model, text, seed, flags) / flags.batches).backward()
        optimizer.step()

    return median_ms(step, flags)


def time_wrapped(text: torch.Tensor, flags: argparse.Namespace, pin_memory: bool) -> float:
    model = make_model(flags)
    inner = torch.optim.AdamW(model.parameters())
    target = flags.batches * flags.batch_size
    with (
        hive.Node(pin_memory=pin_memory) as node,
        hive.torch.Optimizer(node, "overhead", model, inner, target_batch_size=target) as optimizer,
    ):

        def step() -> None:
            before = optimizer.advice.step
            while optimizer.advice.step == before:
                optimizer.zero_grad()
                batch_loss(model, text, optimizer.advice.seed, flags).backward()
                optimizer.step(flags.batch_size)

        return median_ms(step, flags)


def parse_flags(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", type=device, default=default_device(), help="of torch (%(default)s)")
    add("--bf16", action="store_true", help="compute under autocast")
    add("--steps", type=count, default=15, help="that are timed (%(default)s)")
    add("--batches", type=count, default=4, help="in a step (%(default)s)")
    add_size_flags(parser)
    return parser.parse_args(arguments)


def main(arguments: list[str]) -> None:
    flags = parse_flags(arguments)
    text = torch.randint(BYTES, (100 * flags.context,), dtype=torch.uint8)
    size = sum(parameter.numel() for parameter in make_model(flags).parameters())
    print(f"{size:,} parameters on {flags.device}, {flags.batches} batches a step, medians")
    plain = time_plain(text, flags)
    print(f"plain       {plain:8.1f} ms a step")
    for pinned in (False, True) if flags.device.type == "cuda" else (False,):
        wrapped = time_wrapped(text, flags, pinned)
        name = "pin_memory" if pinned else "hive"
        print(f"{name:11} {wrapped:8.1f} ms a step, {wrapped - plain:+.1f} ms")


if __name__ == "__main__":
    main(sys.argv[1:])
