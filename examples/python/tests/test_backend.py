"""The backend "hive", beside Gloo."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import hive
import hive.torch
from ranks import RanksCase
from support import Case

CASE = Case()
STALL_SECONDS = 2
QUICK = {"pg_options": {"stall_timeout_ms": 1000 * STALL_SECONDS}}


def draw(*shape, dtype=torch.float32):
    """Sums of these are exact."""
    return torch.randint(0, 30, shape).to(dtype)


def reductions(found, rank):
    dtypes = [torch.float32, torch.float64, torch.bfloat16, torch.int8, torch.uint8, torch.int64]
    for dtype in dtypes:
        for name in ("SUM", "MIN", "MAX"):
            for shape in ((), (0,), (3, 5), (70001,)):
                tensor = draw(*shape, dtype=dtype)
                tensor = tensor * 4 if dtype == torch.int8 else tensor  # so that its sum wraps
                dist.all_reduce(tensor, getattr(dist.ReduceOp, name))
                found[f"{name} {dtype} {shape}"] = tensor
    found["complex"] = torch.complex(draw(4), draw(4))
    found["overflow"] = torch.tensor([math.inf, [math.inf, -math.inf, 1][rank], 3e38])
    for name in ("complex", "overflow"):
        dist.all_reduce(found[name])
    found["average"] = 3 * draw(9)
    dist.all_reduce(found["average"], dist.ReduceOp.AVG)
    reduced = draw(2, 3)
    dist.reduce(reduced, 1, dist.ReduceOp.MAX)
    found["reduce"] = reduced if rank == 1 else None


def copies(found, rank, size):
    for root, dtype in enumerate((torch.float32, torch.bool, torch.int32)):
        found[f"broadcast {root}"] = draw(300, 301, dtype=dtype)
        dist.broadcast(found[f"broadcast {root}"], root)
    found["list"] = [torch.empty(2, 2) for _ in range(size)]
    dist.all_gather(found["list"], draw(2, 2))
    found["into"] = torch.empty(size * 40000, dtype=torch.int32)
    dist.all_gather_into_tensor(found["into"], draw(40000, dtype=torch.int32))
    found["in place"] = draw(size, 7)
    dist.all_gather_into_tensor(found["in place"], found["in place"][rank : rank + 1])
    found["scatter"] = torch.empty(2, 5)
    dist.reduce_scatter_tensor(found["scatter"], draw(2 * size, 5))
    found["objects"] = [None] * size
    dist.all_gather_object(found["objects"], {"rank": "é" * rank})
    found["told"] = [f"from {rank}", rank]
    dist.broadcast_object_list(found["told"], 2)


def messages(found, rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    sent = [draw(200000), draw(3), draw(3)]
    found["received"] = received = [torch.empty_like(each) for each in sent]
    works = [dist.isend(each, after, tag=index // 2) for index, each in enumerate(sent)]
    for index in (2, 0, 1):
        dist.recv(received[index], before, tag=index // 2)
    for work in works:
        work.wait()
    found["any"] = draw(4)
    if rank == 0:
        found["source"] = dist.recv(found["any"], tag=7)
    elif rank == 2:
        dist.send(found["any"], 0, tag=7)
    found["batch"] = torch.empty(2)
    calls = [dist.P2POp(dist.isend, draw(2), before), dist.P2POp(dist.irecv, found["batch"], after)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()


def every_call(rank, size):
    torch.manual_seed(rank)
    found = {}
    reductions(found, rank)
    copies(found, rank, size)
    messages(found, rank, size)
    dist.barrier()
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 2], [1])]
    for index, group in enumerate(groups):
        found[f"group {index}"] = draw(5)
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            dist.all_reduce(found[f"group {index}"], group=group)
            dist.broadcast(found[f"group {index}"], group_src=0, group=group)
    works = [dist.all_reduce(draw(100000), async_op=True) for _ in range(5)]
    futures = [work.get_future().then(lambda done: done.value()[0] + 1) for work in works]
    found["futures"] = torch.futures.wait_all(futures)
    assert all(work.wait() and work.is_completed() for work in works)
    return found


def train(model, rank, steps=6):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    torch.manual_seed(rank)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 3, 6, 6)).square().mean().backward()
        optimizer.step()


def make_network(seed):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5)
    return nn.Sequential(*layers)


def engines(rank, size):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    found = []
    for options in ({}, {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4}):
        model = nn.parallel.DistributedDataParallel(make_network(rank), **options)
        train(model, rank)
        found.append(model.state_dict())
    model = make_network(0)
    mesh = init_device_mesh("cpu", (size,))
    for module in (model[0], model[4], model):
        fully_shard(module, mesh=mesh)
    train(model, rank)
    found.append([parameter.full_tensor().detach() for parameter in model.parameters()])
    return found


def refusals(rank, size):
    tensor, parts = torch.ones(2), [torch.ones(2), torch.ones(2)]
    for name, call in {
        "ReduceOp.PRODUCT": partial(dist.all_reduce, tensor, dist.ReduceOp.PRODUCT),
        "gather": partial(dist.gather, tensor, parts if rank == 0 else None),
        "scatter": partial(dist.scatter, tensor, parts if rank == 0 else None, 0),
        "all_to_all": partial(dist.all_to_all, parts, parts),
        "all_to_all_single": partial(dist.all_to_all_single, tensor, tensor),
        "all_reduce of sparse": partial(dist.all_reduce, tensor.to_sparse()),
    }.items():
        CASE.assertRaisesRegex(NotImplementedError, f"has no {name}", call)
    with CASE.assertRaisesRegex(ValueError, "3 elements, and needs 4"):
        dist.all_gather_into_tensor(torch.ones(3), tensor)
    with CASE.assertRaisesRegex(ValueError, "can't be averaged"):
        dist.all_reduce(tensor.int(), dist.ReduceOp.AVG)
    with CASE.assertRaisesRegex(dist.DistBackendError, "should be 3 f32, but is 2"):
        dist.send(tensor, 1) if rank == 0 else dist.recv(torch.ones(3), 0)
    strided = torch.arange(6.0).view(2, 3)
    strided = strided.t().contiguous().t() if rank else strided
    dist.all_reduce(strided)
    assert_close(strided, 2 * torch.arange(6.0).view(2, 3))
    with CASE.assertRaisesRegex(dist.DistBackendError, f"broadcast from rank {rank} here"):
        dist.broadcast(tensor, rank)
    CASE.assertRaisesRegex(dist.DistBackendError, "unusable", dist.barrier)


def loss(number, call, rank, size):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    outcome = model(torch.ones(2)).sum()
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), number)
    began = time.monotonic()
    with CASE.assertRaisesRegex(RuntimeError, "rank 1"):
        outcome.backward() if call == "backward" else getattr(dist, call)(torch.ones(2), 1)
    waited = time.monotonic() - began
    time.sleep(0.5)  # or the other rank may find this one gone first
    return waited


def lateness(rank, size):
    tensor = torch.ones(1)
    time.sleep(2 * STALL_SECONDS * rank)
    dist.all_reduce(tensor)
    time.sleep(2 * STALL_SECONDS * (1 - rank))
    dist.recv(tensor, 0) if rank else dist.send(tensor, 1)
    assert tensor.item() == 2
    group = dist.new_group([0, 1], timedelta(seconds=1))
    if rank == 0:
        CASE.assertRaisesRegex(dist.DistBackendError, "timeout", dist.recv, tensor, 1, group)
        CASE.assertRaisesRegex(dist.DistBackendError, "no group of 2", dist.barrier, group)
    dist.barrier()


def over_the_dht(rank, size):
    with hive.Node() as member:
        seed = [member.address]
        dist.broadcast_object_list(seed, 0)
        dist.destroy_process_group()
        with hive.Node(peers=seed[0]) as node:
            dist.init_process_group(
                "hive", store=hive.torch.Store(node, "run"), rank=rank, world_size=size
            )
            tensor = torch.tensor(rank + 1)
            dist.all_reduce(tensor, group=dist.new_group([0, 1]))
            dist.barrier()
            dist.destroy_process_group()
            assert node.get("nothing") is None, "the node is still its owner's"
    return tensor.item()


def on_a_device(rank, size):
    import stand_in

    tensor = torch.full((2, 3), rank + 1.0).to(stand_in.DEVICE)
    whole, part = torch.empty(4, 3).to(stand_in.DEVICE), torch.empty(3).to(stand_in.DEVICE)
    group = dist.group.WORLD
    group.all_gather_single(whole, tensor).wait()
    group.reduce_scatter_single(part, tensor).wait()
    group.allreduce([tensor]).wait()
    (group.recv if rank else group.send)([whole[3 * rank]], 1 - rank, 0).wait()
    return [whole[:, 0].tolist(), part.tolist(), tensor[1].tolist()]


def waits_in_a_callback(rank, size):
    def reduce_again(future):
        dist.all_reduce(future.value()[0])
        return future.value()[0].item()

    return dist.all_reduce(torch.ones(1), async_op=True).get_future().then(reduce_again).wait()


def loss_before_a_subgroup(rank, size):
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    with unittest.TestCase().assertRaisesRegex(dist.DistBackendError, "rank 1"):
        dist.barrier(dist.new_group([0, 1]))
    return time.monotonic() - start


SCRIPT = """
import torch, torch.distributed as dist, hive.torch
for _ in range(2):
    dist.init_process_group("hive")
    total = torch.ones(1)
    dist.all_reduce(total)
    print(f"total {total.item()}\\n", end="")
    dist.destroy_process_group()
dist.init_process_group("hive")  # and it exits with this one open
"""


class BackendTest(RanksCase):
    def test_every_call_gives_what_gloo_gives(self):
        found, expected = (self.play(every_call, 3, backend) for backend in ("hive", "gloo"))
        for ours, theirs in zip(found, expected, strict=True):
            for name in ("objects", "told"):
                self.assertEqual(ours.pop(name), theirs.pop(name))
            assert_close(ours, theirs, rtol=1e-6, atol=0, equal_nan=True)

    def test_ddp_and_fsdp_train_as_on_gloo(self):
        found, expected = (self.play(engines, 3, backend) for backend in ("hive", "gloo"))
        assert_close(found, expected, rtol=0, atol=1e-5)
        self.assertGreater((found[0][2][0] - make_network(0)[0].weight).abs().max(), 0.01)

    def test_what_it_cant_do_is_refused_by_name(self):
        self.play(refusals)

    def test_a_rank_that_is_gone_or_silent_raises_on_all_the_others(self):
        for number in (signal.SIGKILL, signal.SIGSTOP):
            for call in ("backward", "send", "recv"):
                with self.subTest((number, call)):
                    waits = self.play(partial(loss, number, call), 3, victim=1, **QUICK)
                    self.assertLess(max(waits), 5 * STALL_SECONDS)  # and not the group's timeout

    def test_a_rank_that_is_gone_raises_in_a_new_group(self):
        self.assertLess(self.play(loss_before_a_subgroup, victim=1, **QUICK)[0], 5 * STALL_SECONDS)

    def test_a_future_s_callback_may_wait_for_a_collective(self):
        self.assertEqual(self.play(waits_in_a_callback), [4, 4])

    def test_a_late_rank_is_waited_for_up_to_the_timeout(self):
        self.play(lateness, **QUICK)

    def test_ranks_meet_through_a_store_over_the_dht(self):
        self.assertEqual(self.play(over_the_dht), [3, 3])

    def test_tensors_may_lie_on_a_device(self):
        first, second = self.play(on_a_device)
        self.assertEqual(first, [[1, 1, 2, 2], [3, 3, 3], [3, 3, 3]])
        self.assertEqual(second, [[1, 1, 2, 1], [3, 3, 3], [3, 3, 3]])

    def test_it_runs_under_torchrun_with_no_other_change(self):
        with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
            print(SCRIPT, file=script, flush=True)
            command = [sys.executable, "-B", "-m", "torch.distributed.run", "--nproc-per-node=2"]
            command += ["--standalone", "--local-addr=127.0.0.1", script.name]
            result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        self.assertEqual((result.returncode, result.stdout), (0, "total 2.0\n" * 4), result.stderr)


class StoreTest(Case):
    def test_keys_and_counters_are_shared_within_a_run(self):
        nodes = self.swarm(2)
        stores = [hive.torch.Store(node, "run") for node in nodes]
        first, second = (dist.PrefixStore("prefix", store) for store in stores)
        first.set("key", b"\0\xff")
        self.assertEqual(second.get("key"), b"\0\xff")
        self.assertEqual([first.add("n", 2), second.add("n", 3), first.add("n", 1)], [2, 5, 6])
        self.assertFalse(hive.torch.Store(nodes[0], "other").check(["prefix/key"]))
        self.assertTrue(second.delete_key("key"))
        with self.assertRaisesRegex(dist.DistStoreError, "nobody has set"):
            first.wait(["key"], timedelta(seconds=0.1))
        self.assertRaisesRegex(NotImplementedError, "compare_set", first.compare_set, "a", "", "b")
