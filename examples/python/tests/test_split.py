"""Split learning, beside the same training of the whole model."""

import copy
from functools import partial

import torch
from torch import nn
from torch.testing import assert_close

import hive
import hive.torch
from support import Case, together
from training import assert_same

CUT = (3, 4, 4)


def make_halves(seed, normal=nn.BatchNorm2d):
    torch.manual_seed(seed)
    front = nn.Sequential(nn.Conv2d(1, 3, 3, bias=False), normal(3))
    back = nn.Sequential(nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(48, 5))
    return front, back


def make_optimizer(half):
    return torch.optim.Adam(half.parameters(), 0.01)


def make_batches(seed, count, rows, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, rows, 1, 6, 6, generator=generator)
    labels = torch.randint(5, (count, rows), generator=generator)
    return list(zip(inputs.to(device), labels.to(device), strict=True))


def train_whole(halves, batches):
    whole = nn.Sequential(*halves)
    optimizer = make_optimizer(whole)
    for inputs, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(whole(inputs), labels).backward()
        optimizer.step()
    return whole.state_dict()


def serve(node, halves, react=lambda server, report: None, **options):
    front, back = halves
    pairs = (front, make_optimizer(front), back, make_optimizer(back))
    reports = []
    with hive.torch.SplitServer(node, "run", *pairs, cut_shape=CUT, **options) as server:
        for report in server.reports():
            reports.append(report)
            react(server, report)
    return reports


def learn(node, front, *sources, react=lambda client, count: None):
    optimizer = make_optimizer(front)
    reports = []
    with hive.torch.SplitClient(node, "run", front, optimizer, cut_shape=CUT) as client:
        batches = client.batches(*sources, on_report=reports.append)
        for count, (inputs, labels) in enumerate(batches):
            optimizer.zero_grad()
            client.loss(front(inputs), labels).backward()
            optimizer.step()
            react(client, count)
    return reports


class SplitTest(Case):
    def test_one_client_equals_unsplit_training_whatever_is_evaluated(self):
        def ask(client, count):
            if count == 1:
                client.evaluate()

        training, test = make_batches(1, 5, 8), make_batches(2, 2, 7)
        expected = train_whole(make_halves(0), training * 6)
        for parallel in (False, True):
            with self.subTest(parallel=parallel):
                nodes, halves, front = self.swarm(2), make_halves(0), make_halves(1)[0]
                options = {"rounds": 3, "sweeps": 2, "clients": 1, "parallel": parallel}
                served, learned = together(
                    partial(serve, nodes[0], halves, **options),
                    partial(learn, nodes[1], front, training, test, test, react=ask),
                )
                whole = nn.Sequential(*halves).eval()
                assert_close(whole.state_dict(), expected, rtol=0, atol=1e-5)
                assert_same(front.state_dict(), halves[0].state_dict())
                self.assertEqual([each.evaluation for each in served], [True, False, False, False])
                self.assertEqual(served[-1].test, learned[-1].test)
                inputs, labels = (torch.cat(each) for each in zip(*test, strict=True))
                loss = nn.functional.cross_entropy(whole(inputs), labels).item()
                self.assertAlmostEqual(served[-1].test.loss, loss, 5)

    def test_unequal_clients_in_parallel_equal_training_on_the_joined_batches(self):
        make = partial(make_halves, normal=partial(nn.GroupNorm, 1))
        long, short = make_batches(1, 4, 8), make_batches(2, 2, 3)
        nodes, halves = self.swarm(3), make(0)
        together(
            partial(serve, nodes[0], halves, rounds=2, clients=2, parallel=True),
            partial(learn, nodes[1], make(1)[0], long),
            partial(learn, nodes[2], make(2)[0], short),
        )
        joined = [
            tuple(map(torch.cat, zip(*p, strict=True))) for p in zip(long, short, strict=False)
        ]
        expected = train_whole(make(0), (joined + long[2:]) * 2)
        assert_close(nn.Sequential(*halves).state_dict(), expected, rtol=0, atol=1e-5)

    def test_the_optimizer_s_state_goes_from_turn_to_turn(self):
        batches = make_batches(1, 3, 8)
        nodes, halves = self.swarm(3), make_halves(0)
        together(
            partial(serve, nodes[0], halves, rounds=2, clients=2),
            *(partial(learn, nodes[k], make_halves(k)[0], batches) for k in (1, 2)),
        )
        expected = train_whole(make_halves(0), batches * 4)
        assert_close(nn.Sequential(*halves).state_dict(), expected, rtol=0, atol=1e-5)

    def test_an_early_finish_reaches_every_role(self):
        def finish(server, report):
            if report.round == 2:
                server.finish()

        nodes, batches = self.swarm(3), make_batches(1, 2, 8)
        results = together(
            partial(serve, nodes[0], make_halves(0), finish, rounds=1000, clients=2),
            *(partial(learn, nodes[k], make_halves(k)[0], batches, (), batches) for k in (1, 2)),
        )
        self.assertEqual(
            {(r[-1].round, r[-1].finished, r[-1].test.rows) for r in results}, {(2, True, 32)}
        )

    def test_a_batch_below_the_threshold_leaves_the_front_s_weights_alone(self):
        nodes, halves = self.swarm(2), make_halves(0)
        before = copy.deepcopy(halves[0][0].weight)
        served, _ = together(
            partial(serve, nodes[0], halves, clients=1, threshold=100),
            partial(learn, nodes[1], make_halves(1)[0], make_batches(1, 3, 8)),
        )
        self.assertEqual(served[-1].skipped, 3)
        assert_same(halves[0][0].weight, before)

    def test_mistakes_are_explained(self):
        def err(node):
            front = make_halves(1)[0]
            with hive.torch.SplitClient(
                node, "run", front, make_optimizer(front), cut_shape=CUT
            ) as c:
                batches = make_batches(1, 1, 8)
                self.assertRaisesRegex(TypeError, "DataLoader", list, c.batches(iter(batches)))
                for inputs, labels in c.batches(batches):
                    self.assertRaisesRegex(ValueError, "cut_shape", c.loss, inputs, labels)
                    self.assertRaisesRegex(TypeError, "int32", c.loss, front(inputs), labels.int())
                    c.loss(front(inputs), labels + 5)
                    self.assertRaisesRegex(RuntimeError, "once", c.loss, front(inputs), labels)

        nodes = self.swarm(2)
        with self.assertLogs("hive", "WARNING") as log:
            together(partial(serve, nodes[0], make_halves(0), clients=1), partial(err, nodes[1]))
        self.assertIn("no class", log.output[0])
