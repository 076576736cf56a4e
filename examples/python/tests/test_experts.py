"""Remote experts, beside the same mixture in one process."""

import copy
import gc
import itertools
import tempfile
import threading
import weakref
from contextlib import contextmanager
from functools import partial

import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import hive
import hive.torch
from support import Case
from training import assert_same

GRID = (2, 3)
CELLS = list(itertools.product(*map(range, GRID)))
WIDTHS = {"input_width": 4, "output_width": 5}
ADAM = partial(torch.optim.Adam, lr=0.01)


def make_experts(seed, cells=CELLS, device="cpu"):
    torch.manual_seed(seed)
    make = lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 5))  # noqa: E731
    return {cell: make().to(device) for cell in cells}


def mix_locally(gate, experts, inputs, k):
    rows, columns = gate(inputs).split(GRID, -1)
    scores, chosen = (rows[..., None] + columns[..., None, :]).flatten(-2).topk(k)
    outputs = torch.stack([experts[cell](inputs) for cell in CELLS], -2)
    weights = torch.zeros(*inputs.shape[:-1], len(CELLS)).scatter(-1, chosen, scores.softmax(-1))
    return (weights[..., None] * outputs).sum(-2)


def states(experts):
    return {cell: each.state_dict() for cell, each in experts.items()}


@contextmanager
def serving(node, experts, **options):
    with hive.torch.ExpertHost(node, "grid", experts, **WIDTHS | options) as host:
        thread = threading.Thread(target=host.serve)
        thread.start()
        try:
            yield
        finally:
            host.stop()
            thread.join()


class ExpertsCase(Case):
    def check_against_local(self, device):
        nodes = self.swarm(3)
        remote, local = make_experts(0, device=device), make_experts(0)
        for node, cells in zip(nodes[1:], (CELLS[:2], CELLS[2:]), strict=True):
            hosted = {cell: remote[cell] for cell in cells}
            self.enterContext(serving(node, hosted, optimizer=partial(torch.optim.SGD, lr=1)))
        with hive.torch.RemoteExperts(nodes[0], "grid", GRID, **WIDTHS, k=6, k_min=6) as layer:
            layer(torch.zeros(4))  # which waits for all
        layer = hive.torch.RemoteExperts(nodes[0], "grid", GRID, **WIDTHS, k=3, grace_ms=60000)
        gate = copy.deepcopy(layer.gate)
        inputs, slopes = torch.randn(2, 20, 4, requires_grad=True), torch.randn(2, 20, 5)
        moved = inputs.detach().to(device).requires_grad_()
        found, expected = layer.to(device)(moved), mix_locally(gate, local, inputs, 3)
        found.backward(slopes.to(device))
        expected.backward(slopes)
        close = partial(assert_close, rtol=0, atol=1e-5)
        close([found.cpu(), moved.grad.cpu()], [expected, inputs.grad])
        close([p.grad.cpu() for p in layer.parameters()], [p.grad for p in gate.parameters()])
        for cell in CELLS:
            stepped = [each.cpu() for each in remote[cell].parameters()]
            close(stepped, [each - each.grad for each in local[cell].parameters()])
        close(layer.report.weights.sum(1), torch.ones(40))


class ExpertsTest(ExpertsCase):
    def layer(self, node, **options):
        return self.enterContext(hive.torch.RemoteExperts(node, "grid", [1], **WIDTHS, **options))

    def test_outputs_and_all_gradients_match_a_local_mixture(self):
        self.check_against_local("cpu")

    def test_an_expert_goes_on_whole_from_a_clean_stop_and_from_a_live_host(self):
        folder = self.enterContext(tempfile.TemporaryDirectory()) + "/new"
        nodes, inputs = self.swarm(4), torch.randn(6, 4)
        layer, local = self.layer(nodes[0]), make_experts(0, [0])
        optimizer = ADAM(local[0].parameters())

        def train():
            for model in (layer, local[0]):
                model(inputs).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        with serving(nodes[1], make_experts(0, [0]), optimizer=ADAM, checkpoints=folder):
            train()
        with serving(nodes[2], make_experts(1, [0]), optimizer=ADAM, checkpoints=folder):
            train()
            last = make_experts(2, [0])
            called = threading.Event()
            last[0].register_forward_hook(lambda *_: called.set())
            with serving(nodes[3], last, optimizer=ADAM):
                while not called.is_set():
                    layer(inputs)
                train()
        assert_close(states(last), states(local))

    def test_with_no_optimizer_an_expert_stays_and_an_overflow_reaches_none(self):
        nodes = self.swarm(2)
        layer = self.layer(nodes[0])
        for optimizer, scale in ((None, 1), (ADAM, torch.inf)):
            experts, inputs = make_experts(0, [0]), torch.ones(4, requires_grad=True)
            with serving(nodes[1], experts, optimizer=optimizer):
                (scale * layer(inputs).sum()).backward()
            self.assertEqual(inputs.grad.isfinite().all(), scale == 1)
            assert_same(states(experts), states(make_experts(0, [0])))

    def test_plain_weights_start_an_expert_that_has_an_optimizer(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        given, experts = make_experts(0, [0]), make_experts(1, [0])
        safetensors.torch.save_file(given[0].state_dict(), f"{folder}/grid.0.safetensors")
        with serving(self.swarm(1)[0], experts, optimizer=ADAM, checkpoints=folder):
            assert_same(states(experts), states(given))

    def test_a_pass_is_freed_with_its_graph(self):
        nodes = self.swarm(2)
        layer = self.layer(nodes[0])
        gc.disable()
        self.addCleanup(gc.enable)
        with serving(nodes[1], make_experts(0, [0])):
            outputs = layer(torch.ones(3, 4))
            op = weakref.ref(outputs.grad_fn.next_functions[0][0].op)
            self.assertEqual(layer(torch.ones(0, 4)).shape, (0, 5))
        del outputs
        self.assertIsNone(op())

    def test_mistakes_are_explained(self):
        nodes = self.swarm(2)
        layer = self.layer(nodes[0], timeout_ms=2000)
        self.assertRaisesRegex(ValueError, "input_width is 4", layer, torch.ones(3))
        with self.assertFails(hive.Status.NOT_FINITE, "inputs"):
            layer(torch.full([4], torch.nan))
        with self.assertRaisesRegex(ValueError, "as many coordinates"):
            hive.torch.ExpertHost(nodes[1], "grid", make_experts(0, [0, (0, 1)]), **WIDTHS)
        with (
            self.assertLogs("hive") as log,
            serving(nodes[1], {0: nn.Linear(4, 1)}),
            self.assertFails(hive.Status.NO_GROUP, "expert grid.0"),
        ):
            layer(torch.ones(4))
        self.assertIn("it gives (1, 1), and not (1, 5)", "".join(log.output))
