"""The server, its workers and federations, on real modules, and with peers in C."""

import copy
import hashlib
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import hive
import hive.torch
from support import ROOT, TIMEOUT_SECONDS, Case, together
from training import assert_same


def make_network(seed, dtype=torch.float32):
    """It has running statistics, a counter, a frozen layer and a mask."""
    generator = torch.Generator().manual_seed(seed)
    network = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
    for parameter in network.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator) / 2
    network[0].requires_grad_(False)
    network.register_buffer("mask", torch.tensor([float(seed), -torch.inf]))
    return network.to(dtype)


def train(network, seed, batches=2):
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.SGD([p for p in network.parameters() if p.requires_grad], 0.1)
    for _ in range(batches):
        inputs = torch.randn(8, 4, generator=generator).to(network[3].weight)
        optimizer.zero_grad()
        (network(inputs) - inputs[:, :3]).square().mean().backward()
        optimizer.step()


def averaged_by_hand(network, rounds):
    """Peer k trains k + 1 batches, with that weight. Counters are those of the heaviest."""
    for round in range(1, rounds + 1):
        light, heavy = copy.deepcopy(network), copy.deepcopy(network)
        train(light, 10 * round, 1)
        train(heavy, 10 * round + 1, 2)
        state = heavy.state_dict()
        for name, each in light.state_dict().items():
            if each.is_floating_point():
                state[name] = (each.double() + 2 * state[name].double()) / 3
        network.load_state_dict(state)
    return network.state_dict()


def serve(node, network, rounds, **options):
    with hive.torch.Server(node, "run", network, **options) as server:
        while server.rounds < rounds:
            server.round()
        server.finish()
    return network.state_dict()


def work(node, network, index):
    with hive.torch.Worker(node, "run", network) as worker:
        instruction = worker.next(0)
        while not instruction.finished:
            train(network, 10 * instruction.round + index, index + 1)
            instruction = worker.next(index + 1)
    return network.state_dict()


def federate(node, network, rank, rounds):
    with hive.torch.Federation(node, "run", network, size=2, rank=rank) as peer:
        peer.join()
        for round in range(1, rounds + 1):
            train(network, 10 * round + rank, rank + 1)
            assert peer.round(rank + 1).received == 1
    return network.state_dict()


TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-12, torch.bfloat16: 0.05, torch.float16: 0.01}


class ServerTest(Case):
    def test_all_end_with_the_weighted_mean_in_every_dtype(self):
        for dtype, tolerance in TOLERANCES.items():
            with self.subTest(dtype):
                nodes, networks = self.swarm(3), [make_network(seed, dtype) for seed in range(3)]
                served, *worked = together(
                    partial(serve, nodes[0], networks[0], 3, workers=2),
                    *(partial(work, nodes[1 + k], networks[1 + k], k) for k in range(2)),
                )
                assert_same(worked, [served] * 2)
                expected = averaged_by_hand(make_network(0, dtype), 3)
                assert_close(served, expected, rtol=0, atol=tolerance)

    def test_adam_goes_on_after_a_restart_as_if_there_had_been_none(self):
        path = Path(self.enterContext(tempfile.TemporaryDirectory()), "model")
        options = {"workers": 1, "optimizer": hive.ServerOptimizer.ADAM}

        def serve_twice(node, network, other):
            with hive.torch.Server(node, "run", network, **options) as server:
                server.round()
                server.round()
                server.save(path)
            return serve(node, other, 4, checkpoint=path, **options)

        results = []
        for program in (lambda node, network, _: serve(node, network, 4, **options), serve_twice):
            first, second = self.swarm(2)
            server = partial(program, first, make_network(0), make_network(5))
            results.append(together(server, partial(work, second, make_network(1), 1))[0])
        assert_same(*results)
        saved = safetensors.torch.load_file(path)
        make_network(9).load_state_dict({k: v for k, v in saved.items() if "hive." not in k})

    def test_with_overlap_the_last_model_holds_every_round(self):
        def count(node, module):
            with hive.torch.Worker(node, "run", module) as worker:
                rounds = 0
                while not worker.next(min(rounds, 1)).finished:
                    module.weight.data += 1 / 64
                    rounds += 1
            return rounds

        nodes, modules = self.swarm(2), [nn.Linear(1, 1, bias=False) for _ in range(2)]
        modules[0].weight.data.zero_()
        options = {"workers": 1, "overlap": True, "momentum": -1, "compensation": -1}
        served, rounds = together(
            partial(serve, nodes[0], modules[0], 5, guard_ratio=-1, **options),
            partial(count, nodes[1], modules[1]),
        )
        self.assertGreaterEqual(rounds, 5)
        self.assertEqual(served["weight"].item(), rounds / 64)

    def test_mistakes_are_explained(self):
        node, network = self.swarm(1)[0], make_network(0)
        self.assertRaisesRegex(
            TypeError, "quorom", hive.torch.Server, node, "run", network, quorom=1
        )
        with hive.torch.Worker(node, "run", network, timeout_ms=50) as worker:
            self.assertRaisesRegex(ValueError, "samples", worker.next, -1)
            with self.assertFails(hive.Status.UNREACHABLE):
                worker.next(0)
            network.double()
            self.assertRaisesRegex(RuntimeError, "has moved", worker.next, 0)


class FederationTest(Case):
    def test_peers_end_with_the_weighted_mean_in_every_dtype(self):
        for dtype, tolerance in TOLERANCES.items():
            with self.subTest(dtype):
                nodes, networks = self.swarm(2), [make_network(seed, dtype) for seed in range(2)]
                first, second = together(
                    *(partial(federate, nodes[k], networks[k], k, 3) for k in range(2))
                )
                assert_same(first, second)
                expected = averaged_by_hand(make_network(0, dtype), 3)
                assert_close(first, expected, rtol=0, atol=tolerance)

    def test_two_stages_keep_the_plain_mean_and_the_last_own_model(self):
        def run(node, network, rank):
            rule = hive.Aggregator(hive.Rule.TWO_STAGE)
            with hive.torch.Federation(
                node, "run", network, size=2, rank=rank, aggregator=rule
            ) as p:
                p.join()
                train(network, rank)
                own = copy.deepcopy(network.state_dict())
                p.round(1)
                assert_same(p.historical_model.state_dict(), own)
                return own["3.weight"], p.global_model[3].weight

        nodes = self.swarm(2)
        (first, mean), (second, _) = together(
            *(partial(run, nodes[k], make_network(k), k) for k in range(2))
        )
        assert_close(mean, (first + second) / 2)


INPUTS = 6 * 256  # of the examples in C, on text


def make_flat(sizes):
    """A module with vectors of these names, which may hold a dot."""
    module = nn.Module()
    for name, size in sizes.items():
        owner, _, last = name.rpartition(".")
        if owner and not hasattr(module, owner):
            module.add_module(owner, nn.Module())
        module.get_submodule(owner).register_parameter(last, nn.Parameter(torch.zeros(size)))
    return module


class MixedTest(Case):
    def start(self, program, node, *flags):
        command = [ROOT / "build" / program, "--text", ROOT / "LICENSE", "--hidden=1", "--name=run"]
        command += ["--peers", node.address, "--rounds=2", *flags]
        process = self.enterContext(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.addCleanup(process.kill)
        return process

    def assert_ends_with(self, process, module):
        weights = nn.utils.parameters_to_vector(module.parameters()).detach()
        digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()
        self.assertIn(digest, process.communicate(timeout=TIMEOUT_SECONDS)[0])
        self.assertTrue(weights.any())

    def test_a_worker_in_c_trains_for_a_server_in_python(self):
        node, module = self.swarm(1)[0], make_flat({"weights": INPUTS + 1 + 2 * 256})
        worker = self.start("server", node, "--worker", "--group-size=1")
        serve(node, module, 2, workers=1)
        self.assert_ends_with(worker, module)

    def test_a_worker_in_python_trains_for_a_server_in_c(self):
        node, module = self.swarm(1)[0], make_flat({"weights": INPUTS + 1 + 2 * 256})
        server = self.start("server", node, "--group-size=1")
        with hive.torch.Worker(node, "run", module) as worker:
            while not worker.next(1).finished:
                module.weights.data /= 2
        self.assert_ends_with(server, module)

    def test_neighbours_mix(self):
        sizes = {"hidden.weight": INPUTS, "hidden.bias": 1, "out.weight": 256, "out.bias": 256}
        node, module = self.swarm(1)[0], make_flat(sizes)
        neighbour = self.start("neighbours", node, "--group-size=2")
        with hive.torch.Federation(node, "run", module, size=2, rank=1) as peer:
            peer.join()
            self.assertEqual([peer.round(100).received for _ in range(2)], [1, 1])
        self.assert_ends_with(neighbour, module)

    def test_a_split_client_in_c_learns_from_a_server_in_python(self):
        node, back = self.swarm(1)[0], nn.Linear(8, 256)
        front = make_flat({"front weights": 8 * (INPUTS + 1), "front velocities": 8 * (INPUTS + 1)})
        nn.init.normal_(getattr(front, "front weights"), std=0.1)
        client = self.start("split", node, "--group-size=1", "--width=8", "--batches=30")
        pairs = [each for h in (front, back) for each in (h, torch.optim.SGD(h.parameters(), 0.5))]
        options = {"cut_shape": [8], "label_dtype": torch.uint8, "clients": 1, "rounds": 2}
        with hive.torch.SplitServer(node, "run", *pairs, **options) as server:
            first, second = server.reports()
        self.assertLess(second.training.loss, first.training.loss)
        self.assertTrue(getattr(front, "front velocities").any())
        self.assertEqual(client.wait(TIMEOUT_SECONDS), 0)
