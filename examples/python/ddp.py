"""Trains a small model with DistributedDataParallel, on ranks that may all be behind NAT.

The ranks need no master: only the address of any member in HIVE_PEERS, and the same HIVE_SECRET.
If none can be dialled, that member runs `hive node --assist ddp`.
"""

import argparse
import hashlib
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn

import hive
import hive.torch

RUN = "ddp"
INPUTS = 64


def train(steps: int) -> None:
    layers = nn.Linear(INPUTS, 1024), nn.BatchNorm1d(1024), nn.ReLU(), nn.Linear(1024, 1)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, steps + 1):
        inputs = torch.randn(32, INPUTS)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (1, steps):
            print(f"step {step} loss {loss.item():.2f}", flush=True)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    print(f"sha256 {hashlib.sha256(bytes(weights.view(torch.uint8).tolist())).hexdigest()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rank", type=int, help="of this process, from 0")
    parser.add_argument("ranks", type=int, help="how many there are")
    parser.add_argument("--steps", type=int, default=300, help="of the run (%(default)s)")
    flags = parser.parse_args()
    if not 0 <= flags.rank < flags.ranks:
        parser.error("the rank is from 0 to one less than the number of ranks")
    torch.set_num_threads(1)
    try:
        with hive.Node.from_environment() as node:
            print(f"listening on {node.address}", flush=True)
            store = hive.torch.Store(node, RUN)
            dist.init_process_group("hive", store=store, rank=flags.rank, world_size=flags.ranks)
            train(flags.steps)
            dist.destroy_process_group()
    except (hive.Error, RuntimeError) as error:
        sys.exit(f"ddp.py: {error}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it stops as on Ctrl-C
    main()
