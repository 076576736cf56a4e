"""The hook, beside DistributedDataParallel's own all-reduce, with a process for each rank."""

import math
import os
import signal
import threading
import time
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import hive
import hive.torch
from ranks import RanksCase
from support import Case

DEVICE = os.environ.get("HIVE_TEST_DEVICE", "cpu")


class Branches(nn.Module):
    """Its first layer is never used, and so lies in the last bucket."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(3))

    def forward(self, inputs):
        return self.layers[2](self.layers[1](inputs))


class Rank:
    def __init__(self, index, size, node):
        self.index = index
        self.size = size
        self.node = node
        self.averagers = []

    def wrap(self, make, hooked=True, codec=hive.Codec.NONE, **options):
        torch.manual_seed(1)
        model = DistributedDataParallel(make().to(DEVICE), bucket_cap_mb=1e-5, **options)
        if hooked:
            name = f"run {len(self.averagers)}"
            self.averagers.append(hive.Averager(self.node, name, group_size=self.size))
            state = hive.torch.HookState(self.averagers[-1], codec)
            model.register_comm_hook(state, hive.torch.average_hook)
        return model

    def gradients(self, model, inputs):
        model.zero_grad()
        model(torch.tensor(inputs, device=DEVICE)).sum().backward()
        return [p.grad if p.grad is None else p.grad.clone() for p in model.parameters()]

    def compare(self, make, batches, *, join=False, **options):
        results = []
        for hooked in (True, False):
            model = self.wrap(make, hooked, **options)
            with model.join() if join else nullcontext():
                results.append([self.gradients(model, batch) for batch in batches])
        assert_close(*results, equal_nan=True)


def linear():
    return nn.Linear(4, 1)


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))


def overflow(rank):
    odd = [[math.inf, math.inf, 1.0, 3e38], [1.0, -math.inf, 2.0, 3e38]][rank.index]
    alone = [[1.0, 2.0, 3.0, 4.0], [math.nan, -math.inf, 1.0, 1.0]][rank.index]
    rank.compare(linear, [odd, [rank.index + 1.0] * 4, alone, [1.0] * 4])
    rank.compare(layers, [[1.0] * 4, [1.0] * 4, alone, [rank.index + 1.0] * 4])
    weight, bias = rank.gradients(rank.wrap(linear, codec=hive.Codec.BITS_8), alone)
    assert weight.isfinite().tolist() == [[False, False, True, True]] and bias.isfinite().all()


def odd_buckets(rank):
    batches = [[rank.index + step + 1.0] * 4 for step in range(4)]
    unused = {"find_unused_parameters": True}
    rank.compare(Branches, batches, **unused)
    rank.compare(Branches, batches, **unused, skip_all_reduce_unused_params=True)
    rank.compare(Branches, batches, static_graph=True)
    rank.compare(layers, batches, gradient_as_bucket_view=True)
    rank.compare(layers, batches[: 4 - 2 * rank.index], join=True)
    rank.compare(lambda: nn.Embedding(5, 2, sparse=True), [[rank.index, 3], [4, 4]])


def pause(rank):
    """Longer than the library's default for a window, and then for a silent member."""
    model = rank.wrap(linear)
    processes = [None] * rank.size
    torch.distributed.all_gather_object(processes, os.getpid())
    for step in range(4):
        if step == 2 and rank.index == 0:
            time.sleep(4)
        if step == 3 and rank.index == 0:
            torch.distributed.barrier()
            os.kill(processes[1], signal.SIGSTOP)
            resume = threading.Timer(12, os.kill, (processes[1], signal.SIGCONT))
            resume.start()
        elif step == 3:
            torch.distributed.barrier()
        weight, _ = rank.gradients(model, [rank.index + 1.0] * 4)
        assert_close(weight, torch.full_like(weight, 2))


def death(rank):
    model = rank.wrap(linear)
    for _ in range(2):
        rank.gradients(model, [1.0] * 4)
    torch.distributed.barrier()
    if rank.index == 1:
        os._exit(0)
    with Case().assertFails(hive.Status.PEER_LOST, "gone"):
        rank.gradients(model, [1.0] * 4)
    os._exit(0)


def with_a_node(scene, address, index, size):
    with hive.Node(peers=address) as node:
        scene(Rank(index, size, node))
        torch.distributed.barrier()


class HookTest(RanksCase):
    def play(self, scene, size=2, **options):
        (node,) = self.swarm(1)
        super().play(partial(with_a_node, scene, node.address), size, "gloo", **options)

    def test_an_overflow_reaches_every_rank_in_its_own_elements(self):
        self.play(overflow)

    def test_buckets_that_are_skipped_sparse_or_from_a_rank_that_has_ended(self):
        self.play(odd_buckets)

    def test_the_others_wait_for_a_rank_that_pauses_or_is_stopped(self):
        self.play(pause, size=3)

    def test_a_dead_rank_is_not_waited_for(self):
        self.play(death)
