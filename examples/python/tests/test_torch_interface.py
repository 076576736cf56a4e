"""The wrapper where a program expects any torch optimizer, against what torch computes alone."""

import copy
import io
import math
from functools import partial

import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.testing import assert_close
from torch.utils.data import DataLoader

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
    train_alone,
)


def warm_up_and_decay(inner):
    parts = [lr_scheduler.LinearLR(inner, total_iters=2), lr_scheduler.CosineAnnealingLR(inner, 6)]
    return lr_scheduler.SequentialLR(inner, parts, [2])


SCHEDULERS = [
    warm_up_and_decay,
    partial(lr_scheduler.MultiStepLR, milestones=[2, 4]),
    partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=8),
    partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 0.7**step),
]


def make_two(model):
    return [
        torch.optim.SGD(model[0].parameters(), 0.1, momentum=0.9),
        torch.optim.Adam(model[2].parameters(), 0.1),
    ]


class Average:
    """An EMA as people write it: it replaces its tensors, which at first are the model's own."""

    def __init__(self, model):
        self.model = model
        self.values = {"count": 0, "means": [each.detach() for each in model.parameters()]}

    def update(self):
        pairs = zip(self.values["means"], self.model.parameters(), strict=True)
        means = [mean.lerp(parameter.detach(), 0.25) for mean, parameter in pairs]
        self.values = {"count": self.values["count"] + 1, "means": means}

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values = values


class InterfaceTest(TrainingCase):
    def test_it_is_a_torch_optimizer_with_the_inner_ones_groups_and_state(self):
        model = make_model(1)
        inner = torch.optim.Adam(model.parameters(), 0.1)
        optimizer = self.wrap(model, inner, batch_size=8)
        self.assertIsInstance(optimizer, torch.optim.Optimizer)
        inner.load_state_dict(inner.state_dict())  # which replaces its groups
        optimizer.param_groups[0]["lr"] = 0.05
        other = make_model(1)
        expected = train_alone(other, torch.optim.Adam(other.parameters(), 0.05), 3)
        assert_same(train_alone(model, optimizer, 3), expected)
        self.assertEqual(optimizer.state[model[0].bias]["step"], 3)
        loss = optimizer.step(lambda: backward(model, 0) or "loss")
        self.assertEqual((loss, optimizer.advice.step), ("loss", 4))

    def test_mistakes_are_named(self):
        model = make_model(1)
        inner = torch.optim.SGD(model.parameters())
        for kind, text, options in [
            (ValueError, "batch_size", {"batch_size": 0}),
            (ValueError, "max_grad_norm", {"max_grad_norm": math.nan}),
            (TypeError, "is a function", {"scheduler": lr_scheduler.StepLR(inner, 1)}),
            (TypeError, "must return a scheduler", {"scheduler": lambda _: 0.5}),
            (ValueError, "not both", {"scheduler": SCHEDULERS[1], "schedule": lambda _: 1}),
            (TypeError, "no state_dict", {"state": [3]}),
            (TypeError, "is not one of", {"batchsize": 8}),
        ]:
            self.assertRaisesRegex(kind, text, self.wrap, model, inner, **options)
        self.assertRaisesRegex(ValueError, "in two", self.wrap, model, [inner, inner])
        optimizer = self.wrap(model, inner)
        self.assertRaisesRegex(TypeError, "batch_size", optimizer.step)
        self.assertRaisesRegex(ValueError, "samples", optimizer.step, -1)
        self.assertRaisesRegex(RuntimeError, "added", optimizer.add_param_group, {"params": []})
        self.assertRaisesRegex(TypeError, "state_dict", copy.deepcopy, optimizer)

    def test_a_state_dict_resumes_several_optimizers_and_their_schedulers(self):
        def start(seed):
            model = make_model(seed)
            return model, self.wrap(model, make_two(model), scheduler=SCHEDULERS[0], batch_size=8)

        expected = make_model(1)
        inners = make_two(expected)
        schedulers = [SCHEDULERS[0](inner) for inner in inners]
        for _ in range(6):
            backward(expected, 0)
            for each in inners + schedulers:
                each.step()
        model, optimizer = start(1)
        file = io.BytesIO()
        torch.save([train_alone(model, optimizer, 3), optimizer.state_dict()], file)
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        model, optimizer = start(2)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        assert_same(train_alone(model, optimizer, 3), expected.state_dict())

    def test_the_mean_of_uneven_batches_is_clipped_and_no_bad_batch_spoils_it(self):
        for dtype, overlap in [(torch.float32, False), (torch.float64, True)]:
            inputs = make_batch(0, 1, 2).to(dtype)
            expected = make_model(1).to(dtype)
            find_loss(expected, inputs).backward()
            self.assertGreater(nn.utils.clip_grad_norm_(expected.parameters(), 0.5), 1)
            torch.optim.SGD(expected.parameters(), 0.1).step()
            model = make_model(1).to(dtype)
            options = {"target_batch_size": 24, "max_grad_norm": 0.5, "overlap": overlap}
            inner = torch.optim.SGD(model.parameters(), 0.1)
            optimizer = self.wrap(model, inner, steps=1, **options)
            for batch in (inputs[:3], inputs[:5] * math.inf, inputs[3:20], inputs[20:]):
                optimizer.zero_grad()
                find_loss(model, batch).backward()
                self.assertEqual(optimizer.step(len(batch)).skipped, len(batch) == 5)
            assert_close(model.state_dict(), expected.state_dict())

    def test_the_mean_of_many_half_precision_batches_keeps_its_precision(self):
        model = nn.Linear(1, 1, bias=False).bfloat16()
        nn.init.zeros_(model.weight)
        optimizer = self.wrap(model, torch.optim.SGD(model.parameters(), 1), target_batch_size=800)
        for index in range(800):
            model.weight.grad = torch.full_like(model.weight, 1 if index < 400 else 2)
            optimizer.step(1)
        self.assertEqual(model.weight.item(), -1.5)

    def test_state_and_gradients_keep_the_parameters_memory_format(self):
        def make():
            torch.manual_seed(1)
            model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
            return model, torch.optim.AdamW(model.parameters(), 0.1, fused=True)

        def run(model, optimizer):
            for step in range(2):
                optimizer.zero_grad()
                model(make_batch(step, 2, 3).view(2, 3, 4, 4)).square().mean().backward()
                optimizer.step()
            return model.state_dict(), optimizer.state_dict()["state"]

        model, inner = make()
        found = run(model, self.wrap(model, inner, batch_size=2))
        assert_same(found, run(*make()), check_stride=True)

    def test_a_scaler_skips_its_overflows_and_the_rest_match(self):
        def run(model, optimizer):
            scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
            for _ in range(12):
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.float16):
                    loss = find_loss(model, make_batch(0))
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            return model.state_dict()

        model = make_model(1)
        expected = run(model, torch.optim.Adam(model.parameters(), 0.1))
        model = make_model(1)
        optimizer = self.wrap(model, torch.optim.Adam(model.parameters(), 0.1), batch_size=8)
        assert_same(run(model, optimizer), expected)
        self.assertIn(optimizer.advice.step, range(1, 12))


class SchedulerTest(TrainingCase):
    def test_a_late_peer_goes_on_with_any_scheduler_in_any_mode(self):
        modes = [hive.Mode.GRADIENTS] * len(SCHEDULERS) + [hive.Mode.LOCAL_STEPS]
        for make, mode in zip(SCHEDULERS + SCHEDULERS[:1], modes, strict=True):
            model = make_model(1)
            inner = torch.optim.AdamW(model.parameters(), 0.1)
            scheduler = make(inner)
            expected = train_alone(model, inner, 6, scheduler=scheduler)
            models = [make_model(1), make_model(2)]

            def wrap(node, index, models=models, make=make, mode=mode, **options):
                inner = torch.optim.AdamW(models[index].parameters(), 0.1)
                options |= {"scheduler": make, "mode": mode, "steps": 6}
                return hive.torch.Optimizer(node, "r", models[index], inner, **options)

            _, late = self.join_late(models, wrap)
            assert_close(models[1].state_dict(), expected)
            self.assertEqual(late.schedulers[0].get_last_lr(), scheduler.get_last_lr())

    def test_it_counts_global_steps_and_overrules_the_loops_own(self):
        for options in ({"target_batch_size": 24}, {"mode": hive.Mode.DILOCO, "local_steps": 3}):
            model = make_model(1)
            inner = torch.optim.SGD(model.parameters(), 0.5**4)
            rates = set()
            inner.register_step_pre_hook(
                lambda inner, *_, rates=rates: rates.add(inner.param_groups[0]["lr"])
            )
            make = partial(lr_scheduler.ExponentialLR, gamma=0.5)
            optimizer = self.wrap(model, inner, scheduler=make, batch_size=8, **options)
            train_alone(model, optimizer, 9, scheduler=lr_scheduler.ExponentialLR(optimizer, 0.9))
            self.assertEqual(rates, {0.5**4, 0.5**5, 0.5**6})

    def test_a_scheduler_that_needs_a_metric_is_stepped_by_the_user(self):
        model = make_model(1)
        make = partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0)
        optimizer = self.wrap(model, torch.optim.SGD(model.parameters(), 0.1), scheduler=make)
        for stop in (1, 2, 3):
            go_on(optimizer, model, stop=stop).schedulers[0].step(1.0)
        self.assertEqual(go_on(optimizer, model, stop=4).param_groups[0]["lr"], 0.025)


class StateTest(TrainingCase):
    def make(self, seed):
        model = make_model(seed)
        inners = make_two(model)
        averages = [swa_utils.AveragedModel(model), Average(model)]
        inners[1].register_step_post_hook(lambda *_: averages[0].update_parameters(model))
        inners[1].register_step_post_hook(lambda *_: averages[1].update())
        return model, inners, averages

    def test_a_late_peer_and_a_file_get_several_optimizers_and_averages(self):
        path = self.make_path()
        (model, inners, averages), *peers, resumed = map(self.make, (1, 1, 2, 3))
        for _ in range(6):
            backward(model, 0)
            for inner in inners:
                inner.step()

        def wrap(node, index, **options):
            model, inners, averages = peers[index]
            return hive.torch.Optimizer(
                node, "test", model, inners, state=averages, steps=6, **options
            )

        self.join_late([each[0] for each in peers], wrap)[1].save(path)
        self.wrap(*resumed[:2], state=resumed[2], checkpoint=path)
        for other, _, theirs in (peers[1], resumed):
            assert_close(other.state_dict(), model.state_dict())
            assert_close(snapshot(theirs[0]), snapshot(averages[0]))
            self.assertEqual(theirs[1].values["count"], 6)
            assert_close(theirs[1].values, peers[0][2][1].values)

    def test_what_cant_be_sent_is_refused_by_name(self):
        model, inners, (_, average) = self.make(1)
        optimizer = self.wrap(model, inners, state={"mean": average})
        average.values["later"] = torch.ones(2)
        self.assertRaisesRegex(RuntimeError, "state.mean.later is new", optimizer.step, 0)
        average.values["later"] = {1, 2}
        self.assertRaisesRegex(TypeError, "state.mean.later is a set", optimizer.step, 0)


class EpochsTest(TrainingCase):
    def test_peers_with_epochs_of_other_lengths_finish_with_one_model(self):
        def peer(node, model, batches, **options):
            inner = torch.optim.Adam(model.parameters(), 0.05)
            with hive.torch.Optimizer(node, "r", model, inner, batch_size=8, **options) as run:
                train_alone(model, run, batches, seeds=[batches])
                run.finish()
                self.assertTrue(run.done)
                return run.advice.step

        for options in ({}, {"overlap": True}, {"mode": hive.Mode.DILOCO}):
            models = [make_model(1), make_model(2)]
            peers = zip(self.swarm(2), models, (3, 9), strict=True)
            steps = together(*[partial(peer, *each, min_peers=2, **options) for each in peers])
            self.assertEqual(steps[0], steps[1])
            self.assertGreater(steps[0], 3)
            assert_same(models[0].state_dict(), models[1].state_dict())

    def test_the_sampler_differs_by_peer_and_pass_and_stops_with_the_run(self):
        passes = []
        for _ in range(2):
            model = make_model(1)
            optimizer = self.wrap(model, torch.optim.SGD(model.parameters()), steps=10)
            loader = DataLoader(range(32), 8, sampler=hive.torch.Sampler(range(32), optimizer))
            self.assertEqual(len(loader), 4)
            while not optimizer.done:
                passes.append([])
                for batch in loader:
                    passes[-1] += batch.tolist()
                    backward(model, 0)
                    optimizer.step(8)
        self.assertEqual([len(set(each)) for each in passes], [32, 32, 16] * 2)
        self.assertEqual(len({tuple(each) for each in passes}), 6)
