"""Times a host that several callers keep busy, beside the same batches computed with no calls.

The expert is one layer of 1,024 by 4,096. Each caller is a process, and sends 256 rows at a time.
"""

import multiprocessing
import statistics
import threading
import time
from multiprocessing.synchronize import Event

import torch
from torch import nn

import hive
import hive.torch

INPUTS, OUTPUTS = 1024, 4096
CALLERS = 4
ROWS = 256
TURNS = 5
TURN_SECONDS = 2
LEAST_SHARE = 0.8

Batch = tuple[int, bool]
"""Its rows, and whether it goes backward."""


def call(address: str, trains: bool, going: Event) -> None:
    torch.set_num_threads(1)
    inputs, gradients = torch.randn(ROWS, INPUTS), torch.randn(ROWS, OUTPUTS) / ROWS
    with hive.Node(peers=address) as node:
        layer = hive.torch.RemoteExperts(
            node, "bench", [1], input_width=INPUTS, output_width=OUTPUTS, k=1
        )
        while going.wait():
            outputs = layer(inputs)
            if trains:
                outputs.backward(gradients)


def compute_locally(batches: list[Batch]) -> float:
    """Returns the seconds."""
    layer = nn.Linear(INPUTS, OUTPUTS)
    optimizer = torch.optim.SGD(layer.parameters())
    inputs, gradients = (torch.randn(CALLERS * ROWS, width) for width in (INPUTS, OUTPUTS))
    start = time.monotonic()
    for rows, is_backward in batches:
        with torch.set_grad_enabled(is_backward):
            outputs = layer(inputs[:rows].detach().requires_grad_(is_backward))
        if is_backward:
            optimizer.zero_grad()
            outputs.backward(gradients[:rows])
            optimizer.step()
    return time.monotonic() - start


def take_turn(log: list[tuple[float, Batch]], going: Event) -> tuple[float, float, float]:
    """Returns the rows a second as served and as computed locally, and the rows of a batch."""
    log.clear()
    going.set()
    time.sleep(TURN_SECONDS)
    times, batches = zip(*log[1:], strict=True)
    going.clear()
    time.sleep(1)
    rows = sum(each[0] for each in batches[:-1])  # each is logged as it begins
    local_seconds = compute_locally(list(batches[:-1]))
    return rows / (times[-1] - times[0]), rows / local_seconds, rows / (len(batches) - 1)


def measure(trains: bool) -> None:
    layer = nn.Linear(INPUTS, OUTPUTS)
    log: list[tuple[float, Batch]] = []
    layer.register_forward_pre_hook(
        lambda _, given: log.append((time.monotonic(), (len(given[0]), torch.is_grad_enabled())))
    )
    context = multiprocessing.get_context("spawn")
    going = context.Event()
    with (
        hive.Node() as node,
        hive.torch.ExpertHost(
            node,
            "bench",
            {0: layer},
            input_width=INPUTS,
            output_width=OUTPUTS,
            optimizer=torch.optim.SGD,
        ) as host,
    ):
        server = threading.Thread(target=host.serve)
        server.start()
        arguments = (node.address, trains, going)
        callers = [
            context.Process(target=call, args=arguments, daemon=True) for _ in range(CALLERS)
        ]
        for caller in callers:
            caller.start()
        going.set()
        while len(log) < 40:
            time.sleep(0.1)
        turns = [take_turn(log, going) for _ in range(TURNS)]
        for caller in callers:
            caller.kill()
        host.stop()
        server.join()
    served, local, rows = (statistics.median(each) for each in zip(*turns, strict=True))
    share = statistics.median(each[0] / each[1] for each in turns)
    print(
        f"{'forward and backward' if trains else 'forward'}: batches of {rows:.0f} rows,"
        f" {served:.0f} rows a second served and {local:.0f} local,"
        f" {share:.2f} >= {LEAST_SHARE} {'met' if share >= LEAST_SHARE else 'MISSED'}"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    measure(trains=False)
    measure(trains=True)
