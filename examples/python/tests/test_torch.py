"""The optimizer wrapper and the hook, against what torch computes alone."""

import copy
import tempfile
from functools import partial

import torch
from torch import nn
from torch.testing import assert_close

import hive
import hive.torch
from hive import Status
from support import Case, together
from training import backward, make_model, train, train_alone


class Counting(torch.optim.Optimizer):
    """It has an attribute, a plain number in its state, and a tensor there that it replaces."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.decay = 0.5

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["count"] = state.get("count", 0) + 1
            state["sum"] = self.decay * state.get("sum", 1) + parameter.grad
            parameter -= self.param_groups[0]["lr"] * state["sum"] / state["count"]


# None of these but Adam starts from a state of zeros.
OPTIMIZERS = [
    partial(torch.optim.AdamW, lr=0.1),
    partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
    partial(torch.optim.Adagrad, initial_accumulator_value=2),
    torch.optim.NAdam,
    torch.optim.Rprop,
    Counting,
]


class TensorTest(Case):
    def test_torch_tensors_are_averaged_in_place(self):
        first, second = self.averagers(2)
        for dtype in (torch.float32, torch.bfloat16):
            whole = torch.zeros(3, 2, dtype=dtype)
            op = second.start(nn.Parameter(torch.full((2, 2), 4, dtype=dtype)))
            first.average(whole[1:])
            op.wait()
            self.assertEqual(whole.tolist(), [[0, 0], [2, 2], [2, 2]])
        square = torch.zeros(2, 2)
        self.assertRaisesRegex(ValueError, "contiguous", first.average, square[0].expand(2, 2))
        self.assertRaisesRegex(ValueError, "dense", first.average, square.to_sparse())
        self.assertRaisesRegex(ValueError, "CPU", first.average, square.to("meta"))


class OptimizerTest(Case):
    def test_a_run_with_a_checkpoint_in_it_has_the_bits_of_plain_torch(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        for index, make in enumerate(OPTIMIZERS):
            model = make_model(1)
            expected = train_alone(model, make(model.parameters()), 4)
            path = f"{folder}/{index}.safetensors"
            for seed, stop in ((1, 0), (2, 2), (3, 4)):
                model = make_model(seed)
                inner = make(model.parameters())
                with (
                    hive.Node() as node,
                    train(node, model, inner, stop=stop, checkpoint=path) as optimizer,
                ):
                    optimizer.save(path)
            assert_close(model.state_dict(), expected, rtol=0, atol=0, msg=str(make))

    def test_factors_of_a_gradient_of_their_rank_give_it_back_with_the_metrics(self):
        def step(node, scale, samples):
            torch.manual_seed(1)
            model = nn.Conv2d(8, 40, 3, bias=False)
            before = model.weight.detach().clone()
            inner = torch.optim.SGD(model.parameters(), 1)
            options = {"rank": 1, "min_peers": 2, "steps": 1, "repair_steps": -1}
            with hive.torch.Optimizer(node, "test", model, inner, **options) as optimizer:
                model.weight.grad = scale * gradient
                loss = torch.tensor(float(scale), requires_grad=True)
                self.assertRaisesRegex(hive.Error, "letters", optimizer.step, 1, metrics={"a b": 1})
                advice = optimizer.step(samples, metrics={"loss": loss})
                assert_close(before - model.weight, 4 * gradient, rtol=0, atol=1e-3)
                self.assertEqual(advice.metrics, {"loss": 4})
                self.assertLess(advice.sent_bytes, gradient.nbytes / 20)

        gradient = torch.outer(torch.rand(40), torch.rand(72)).view(40, 8, 3, 3)
        first, second = self.swarm(2)
        together(partial(step, first, 1, 1), partial(step, second, 5, 3))

    def test_two_peers_step_as_one_with_both_batches(self):
        model = make_model(1)
        inner = torch.optim.Adam(model.parameters(), 0.1)
        inner.register_step_post_hook(
            lambda *_: inner.param_groups[0].update(lr=inner.param_groups[0]["lr"] / 2)
        )
        expected = train_alone(model, inner, 4, seeds=(0, 1))
        models = [make_model(1), make_model(1)]

        def peer(node, seed):
            inner = torch.optim.Adam(models[seed].parameters(), 0.1)
            options = {"steps": 4, "min_peers": 2, "schedule": lambda step: 0.5**step}
            with train(node, models[seed], inner, seed, **options) as optimizer:
                return optimizer.advice.samples

        samples = together(*[partial(peer, node, i) for i, node in enumerate(self.swarm(2))])
        self.assertEqual(samples, [16, 16])
        assert_close(models[0].state_dict(), expected)
        assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)

    def test_a_late_peer_gets_the_moments_and_the_frozen_weights(self):
        models = [make_model(1), make_model(2)]
        inners = [torch.optim.Adam(model[2].parameters()) for model in models]
        first, second = self.swarm(2)
        early = self.enterContext(train(first, models[0], inners[0], stop=3))

        def go_on(model, optimizer):
            with optimizer:
                while optimizer.advice.peers < 2:
                    backward(model, 0)
                    optimizer.step(8)
                return optimizer.advice.step

        def join():
            return go_on(models[1], hive.torch.Optimizer(second, "test", models[1], inners[1]))

        steps = together(partial(go_on, models[0], early), join)
        self.assertEqual(steps[0], steps[1])
        self.assertEqual(inners[1].state[models[1][2].bias]["step"], steps[0])
        assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)
        assert_close(inners[0].state_dict()["state"], inners[1].state_dict()["state"])

    def test_the_local_modes_apply_each_batch_once(self):
        model = make_model(1)
        expected = train_alone(model, torch.optim.Adam(model.parameters(), 0.1), 3)
        plain_diloco = {"mode": hive.Mode.DILOCO, "outer_rate": 1, "outer_momentum": -1}
        for options in ({"mode": hive.Mode.LOCAL_STEPS}, plain_diloco):
            models = [make_model(1), make_model(1)]
            inners = [torch.optim.Adam(model.parameters(), 0.1) for model in models]
            peers = zip(self.swarm(2), models, inners, strict=True)
            runs = [partial(train, *peer, steps=3, min_peers=2, **options) for peer in peers]
            for optimizer in together(*runs):
                optimizer.close()
            assert_close(models[0].state_dict(), expected)
            assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)

    def step_beside_a_huge_gradient(self, **options):
        """One SGD step of three peers. Returns whether each was refused, and the first's state."""
        models = [make_model(1) for _ in range(3)]

        def peer(node, model, factor):
            inner = torch.optim.SGD(model.parameters(), 0.1)
            with hive.torch.Optimizer(
                node, "test", model, inner, steps=1, min_peers=3, **options
            ) as optimizer:
                refused = False
                while not optimizer.done:
                    backward(model, 0)
                    for parameter in model.parameters():
                        parameter.grad *= factor
                    refused |= optimizer.step(8).refused
                return refused

        peers = zip(self.swarm(3), models, (1, 1, 1000), strict=True)
        return together(*[partial(peer, *each) for each in peers]), models[0].state_dict()

    def test_a_huge_gradient_is_refused_with_a_warning_or_outvoted(self):
        model = make_model(1)
        expected = train_alone(model, torch.optim.SGD(model.parameters(), 0.1), 1)
        with self.assertLogs("hive", "WARNING") as logs:
            refused, state = self.step_beside_a_huge_gradient()
        self.assertIn("times too large", "".join(logs.output))
        self.assertEqual(refused, [False, False, True])
        assert_close(state, expected)
        median = hive.Aggregator(hive.Rule.MEDIAN)
        refused, state = self.step_beside_a_huge_gradient(guard_ratio=-1, aggregator=median)
        self.assertEqual(refused, [False, False, False])
        assert_close(state, expected)

    def test_a_bad_batch_is_skipped_and_a_moved_model_refused(self):
        model = make_model(1)
        before = copy.deepcopy(model.state_dict())
        with train(
            *self.swarm(1), model, torch.optim.Adam(model.parameters()), stop=0
        ) as optimizer:
            model[0].bias.grad[0] = float("nan")
            self.assertTrue(optimizer.step(8).skipped)
            assert_close(model.state_dict(), before)
            model.double()
            self.assertRaisesRegex(RuntimeError, "moved", optimizer.step, 8)

    def test_a_parameter_that_is_unfrozen_later_is_refused(self):
        model = make_model(1)
        model[0].bias.requires_grad_(False)
        with train(*self.swarm(1), model, torch.optim.SGD(model.parameters()), stop=1) as optimizer:
            model[0].bias.requires_grad_(True)
            self.assertRaisesRegex(RuntimeError, "frozen", optimizer.step, 8)

    def test_a_schedule_scales_the_first_rate_whatever_came_between(self):
        model = make_model(1)
        inner = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            train(*self.swarm(1), model, inner, steps=1, schedule=lambda _: 0.5).close()
            self.assertEqual(inner.param_groups[0]["lr"], 0.05)
        inner = torch.optim.SGD(model.parameters(), 0.1)
        warm_up = torch.optim.lr_scheduler.LambdaLR(inner, lambda step: step / 2)
        with self.assertRaisesRegex(TypeError, "function of the global step"):
            train(*self.swarm(1), model, inner, stop=0, schedule=warm_up)
        train(*self.swarm(1), model, inner, steps=2, schedule=warm_up.lr_lambdas[0]).close()
        self.assertEqual(inner.param_groups[0]["lr"], 0.05)

    def test_zero_grad_can_set_to_none_as_torchs_does(self):
        model = make_model(1)
        with train(*self.swarm(1), model, torch.optim.SGD(model.parameters()), stop=1) as optimizer:
            optimizer.zero_grad(set_to_none=True)
            self.assertIsNone(model[0].bias.grad)

    def test_ctrl_c_ends_the_wait_for_peers(self):
        model = make_model(1)
        inner = torch.optim.Adam(model.parameters())
        (node,) = self.swarm(1)
        with self.assertInterrupted():
            train(node, model, inner, min_peers=2)
        with train(node, model, inner, steps=1) as optimizer:
            self.assertEqual(optimizer.advice.step, 1)


class HookTest(Case):
    def parallel(self, averager):
        """Its process group holds only itself, so it hears of others only through the hook."""
        if not torch.distributed.is_initialized():
            store = torch.distributed.HashStore()
            torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
            self.addCleanup(torch.distributed.destroy_process_group)
        model = nn.parallel.DistributedDataParallel(make_model(1), bucket_cap_mb=1e-5)
        state = hive.torch.HookState(averager)
        model.register_comm_hook(state, hive.torch.average_hook)
        return model, state

    def test_several_buckets_get_the_mean_gradient(self):
        model = make_model(1)
        expected = train_alone(model, torch.optim.SGD(model.parameters(), 0.1), 3, seeds=(0, 1))
        models, states = zip(*[self.parallel(each) for each in self.averagers(2)], strict=True)
        together(
            *[
                partial(train_alone, model, torch.optim.SGD(model.parameters(), 0.1), 3, [seed])
                for seed, model in enumerate(models)
            ]
        )
        self.assertGreater(states[0]._tag, 3)
        assert_close(models[0].module.state_dict(), expected)
        assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)

    def test_a_failure_and_ctrl_c_come_out_of_backward(self):
        (node,) = self.swarm(1)
        model, _ = self.parallel(hive.Averager(node, "hasty", match_timeout_ms=50))
        with self.assertFails(Status.NO_GROUP):
            backward(model, 0)
        model, _ = self.parallel(hive.Averager(node, "patient"))
        with self.assertInterrupted():
            backward(model, 0)
