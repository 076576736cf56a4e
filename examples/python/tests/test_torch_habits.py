"""Ordinary habits of PyTorch programs, none of which may give a wrong model in silence."""

import math
from functools import partial

import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR
from torch.testing import assert_close

import hive
import hive.torch
from support import together
from training import (
    TrainingCase,
    assert_same,
    backward,
    find_loss,
    go_on,
    make_batch,
    make_model,
    snapshot,
    train,
    train_alone,
)

MODES = (hive.Mode.GRADIENTS, hive.Mode.LOCAL_STEPS, hive.Mode.DILOCO)


class LoadedWeightsTest(TrainingCase):
    def meet_a_fresh_peer(self, seed, kind, start):
        """Returns the weights that the fresh peer has before the first step of the two."""
        model = make_model(seed)
        fresh = []

        def stranger(node):
            inner = kind(model.parameters())
            inner.register_step_pre_hook(lambda *_: fresh.append(snapshot(model)))
            train(node, model, inner, steps=1, min_peers=2).close()

        nodes = self.swarm(2)[:: 1 if seed % 2 else -1]
        together(partial(start, nodes[0]), partial(stranger, nodes[1]))
        return fresh[0]

    def test_weights_with_an_optimizers_state_win_over_random_ones(self):
        def start(model, inner, node):
            train(node, model, inner, steps=1, min_peers=2).close()

        # Adagrad's state is never empty.
        for seed, kind in enumerate([torch.optim.Adam, torch.optim.Adagrad] * 3):
            model = make_model(100)
            inner = kind(model.parameters())
            train_alone(model, inner, 5)
            loaded = snapshot(model)
            got = self.meet_a_fresh_peer(seed, kind, partial(start, model, inner))
            assert_same(got, loaded)
            self.assertEqual(inner.state[model[0].bias]["step"], 6)

    def test_weights_win_if_an_option_marks_them_or_they_are_loaded_after_wrapping(self):
        loaded = snapshot(make_model(100))
        kind = torch.optim.SGD

        def before(model, node):
            model.load_state_dict(loaded)
            train(node, model, kind(model.parameters()), steps=1, min_peers=2, trained=True).close()

        def after(model, node):
            with train(node, model, kind(model.parameters()), stop=0, steps=1, min_peers=2) as run:
                model.load_state_dict(loaded)
                go_on(run, model)

        for seed, start in enumerate([before] * 4 + [after] * 4):
            assert_same(self.meet_a_fresh_peer(seed, kind, partial(start, make_model(200))), loaded)

    def test_a_load_during_the_run_is_told_of_and_leaves_one_model(self):
        models = [make_model(1), make_model(1)]
        other = snapshot(make_model(2))

        def peer(node, model):
            inner = torch.optim.SGD(model.parameters(), 0.1)
            with train(node, model, inner, stop=2, min_peers=2) as optimizer:
                if model is models[1]:
                    model.load_state_dict(other)
                go_on(optimizer, model, stop=6)

        with self.assertLogs("hive", "WARNING") as logs:
            together(*[partial(peer, *each) for each in zip(self.swarm(2), models, strict=True)])
        self.assertIn("'0.weight' was loaded or edited", "".join(logs.output))
        assert_same(models[0].state_dict(), models[1].state_dict())

    def test_a_frozen_layer_may_be_written_during_the_run_only_with_its_own_values(self):
        model = make_model(1)
        model[0].requires_grad_(False)
        optimizer = go_on(self.wrap(model, torch.optim.SGD(model.parameters())), model, stop=1)
        model[0].load_state_dict(snapshot(model[0]))
        go_on(optimizer, model, stop=2)
        model[0].load_state_dict(snapshot(make_model(2)[0]))
        self.assertRaisesRegex(RuntimeError, "'0.weight' is frozen", optimizer.step, 8)

    def test_weights_may_be_clamped_after_each_step(self):
        def clamp(model, optimizer):
            for _ in range(4):
                backward(model, 0)
                optimizer.step()
                with torch.no_grad():
                    model[0].weight.clamp_(-0.2, 0.2)
            return model.state_dict()

        model = make_model(1)
        inner = torch.optim.Adam(model.parameters(), 0.1)
        expected = clamp(model, inner)
        model = make_model(1)
        optimizer = self.wrap(model, torch.optim.Adam(model.parameters(), 0.1), batch_size=8)
        with self.assertLogs("hive", "WARNING") as logs:
            assert_same(clamp(model, optimizer), expected)
        self.assertEqual((len(logs.output), optimizer.advice.step), (1, 4))


class Adapting(torch.optim.Optimizer):
    """It keeps state in its groups, as Prodigy does, and under a name, as MADGRAD does."""

    def __init__(self, parameters, fused=False):
        super().__init__(parameters, {"lr": 0.1, "betas": (0.9, 0.5), "fused": fused})

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        group["gain"] = group.get("gain", torch.ones(())) * group["betas"][0]
        self.state["count"] = self.state.get("count", 0) + 1
        for parameter in group["params"]:
            parameter -= group["lr"] * group["gain"] / self.state["count"] * parameter.grad


class GroupsTest(TrainingCase):
    def test_a_late_peer_gets_the_groups_but_keeps_its_way_of_computing(self):
        models = [make_model(1), make_model(2)]
        inners = [Adapting(models[0].parameters()), Adapting(models[1].parameters(), fused=True)]
        for inner in inners:
            scheduler = ExponentialLR(inner, 0.8)
            inner.register_step_post_hook(lambda *_, scheduler=scheduler: scheduler.step())

        def wrap(node, index, **options):
            return hive.torch.Optimizer(node, "r", models[index], inners[index], steps=6, **options)

        self.join_late(models, wrap)
        model = make_model(1)
        inner = Adapting(model.parameters())
        expected = train_alone(model, inner, 6, scheduler=ExponentialLR(inner, 0.8))
        assert_close(models[1].state_dict(), expected)
        group = inners[1].param_groups[0]
        self.assertEqual((group["betas"], group["fused"]), ((0.9, 0.5), True))

    def test_a_scheduler_that_counts_batches_is_warned_of(self):
        model = make_model(1)
        optimizer = self.wrap(model, torch.optim.SGD(model.parameters()), target_batch_size=24)
        scheduler = ExponentialLR(optimizer, 0.9)
        with self.assertLogs("hive", "WARNING") as logs:
            for _ in range(3):
                backward(model, 0)
                optimizer.step(8)
                scheduler.step()
        self.assertIn("scheduler=", logs.output[0])


class Heads(nn.Module):
    """The first head is for all, the second for some, and the third for none."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(make_model(seed) for seed in range(3))

    def find_loss(self, heads):
        return sum(find_loss(self.heads[head], make_batch(0)) for head in heads)


class MissingGradientsTest(TrainingCase):
    def test_only_a_parameter_with_no_gradient_on_any_peer_is_left_alone(self):
        make = partial(torch.optim.AdamW, lr=0.1, weight_decay=0.5)
        expected = Heads()
        inner = make(expected.parameters())
        for step in range(4):
            inner.zero_grad()
            ((expected.find_loss([0]) + expected.find_loss(range(1 + step % 2))) / 2).backward()
            inner.step()
        models = [Heads(), Heads()]

        def peer(node, index):
            model = models[index]
            inner = make(model.parameters())
            with hive.torch.Optimizer(node, "r", model, inner, steps=4, min_peers=2) as optimizer:
                while not optimizer.done:
                    optimizer.zero_grad()
                    model.find_loss(range(1 + index * optimizer.advice.step % 2)).backward()
                    optimizer.step(8)

        together(*[partial(peer, node, index) for index, node in enumerate(self.swarm(2))])
        for model in models:
            assert_close(model.state_dict(), expected.state_dict())
            assert_same(model.heads[2].state_dict(), Heads().heads[2].state_dict())

    def test_that_holds_in_every_mode_and_under_a_codec(self):
        for options in [{"mode": mode} for mode in MODES] + [{"codec": hive.Codec.BITS_8}]:
            model = Heads()
            inner = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.5)
            optimizer = self.wrap(model, inner, steps=3, **options)
            while not optimizer.done:
                optimizer.zero_grad(set_to_none=False)
                model.find_loss([0]).backward()
                optimizer.step(8)
            assert_same(model.heads[2].state_dict(), Heads().heads[2].state_dict())
            self.assertEqual(len(inner.state), 4)

    def test_a_gradient_of_zero_is_a_gradient(self):
        model = Heads()
        inner = torch.optim.AdamW(model.parameters())
        optimizer = self.wrap(model, inner)
        (0 * model.find_loss([0])).backward()
        optimizer.step(8)
        self.assertEqual(inner.state[model.heads[0][0].bias]["step"], 1)

    def test_the_zeros_of_zero_grad_count_once_they_are_written_and_not_if_they_are_clipped(self):
        model = Heads()
        inner = torch.optim.AdamW(model.parameters())
        optimizer = self.wrap(model, inner)
        optimizer.zero_grad(set_to_none=True)
        optimizer.zero_grad()
        model.heads[1][0].bias.grad += 1
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(8)
        self.assertEqual(set(inner.state), {model.heads[1][0].bias})


class BuffersTest(TrainingCase):
    def test_constant_buffers_keep_their_bits_and_may_be_infinite(self):
        constants = {
            "index": torch.arange(64.0) / 7,
            "mask": torch.full((4, 4), -math.inf).triu(1),
        }

        def peer(node, model, samples, **options):
            inner = torch.optim.SGD(model.parameters(), 0.01)
            with hive.torch.Optimizer(node, "r", model, inner, **options) as optimizer:
                while not optimizer.done:
                    backward(model, 0)
                    self.assertFalse(optimizer.step(samples + optimizer.advice.step).skipped)

        for mode in MODES:
            models = [make_model(seed) for seed in range(3)]
            for model in models:
                for name, values in constants.items():
                    model.register_buffer(name, values.clone())
            peers = zip(self.swarm(3), models, (7, 11, 29), strict=True)
            together(*[partial(peer, *each, steps=10, min_peers=3, mode=mode) for each in peers])
            for model in models:
                assert_same(dict(model.named_buffers()), constants)
