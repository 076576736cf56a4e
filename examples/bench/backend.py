"""Times a step of DistributedDataParallel on the backend "hive" and on Gloo, in turns.

The model has 100 MB of parameters and a batch of 8, so that the exchange is most of a step.
"""

import os
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import hive.torch  # noqa: F401

WIDTH = 1000
LAYERS = 25
TURNS = 15
WARM_UPS = 2
MOST_RATIO = 1.2


def time_step(model: nn.Module, optimizer: Any) -> float:
    """From a barrier to the last rank's finish."""
    dist.barrier()
    start = time.monotonic()
    optimizer.zero_grad(set_to_none=False)
    model(torch.randn(8, WIDTH)).square().mean().backward()
    optimizer.step()
    seconds = torch.tensor(time.monotonic() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return 1000 * float(seconds)


def run_rank(rank: int, size: int, port: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=size
    )
    contenders = []
    for group in (dist.group.WORLD, dist.new_group(backend="hive")):
        layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        model = nn.parallel.DistributedDataParallel(layers, process_group=group)
        contenders.append((model, torch.optim.SGD(model.parameters(), 0.01)))
    turns = [[time_step(*each) for each in contenders] for _ in range(WARM_UPS + TURNS)]
    gloo, ours = (statistics.median(each) for each in zip(*turns[WARM_UPS:], strict=True))
    if rank == 0:
        verdict = "met" if ours <= MOST_RATIO * gloo else "MISSED"
        ratio = f"{ours / gloo:.2f} <= {MOST_RATIO} {verdict}"
        print(f"{size} ranks: Gloo {gloo:.0f} ms, hive {ours:.0f} ms, {ratio}")
    dist.destroy_process_group()


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for size in (2, 4):
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        torch.multiprocessing.spawn(run_rank, (size, store.port), size)


if __name__ == "__main__":
    main()
