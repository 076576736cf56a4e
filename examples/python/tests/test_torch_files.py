"""Files of save() and `checkpoint`: whole, under the model's names, and open to other tools."""

import os
import random
import signal
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

import hive
import hive.torch
from training import (
    TrainingCase,
    assert_same,
    backward,
    go_on,
    make_language_model,
    make_model,
    snapshot,
    train_alone,
)

# Version 0.1 saved it after 3 steps of Adam on make_frozen(1), inside nn.DataParallel.
OLD_FILE = Path(__file__).with_name("version_0_1.safetensors")


def make_frozen(seed):
    model = make_model(seed)
    model[0].requires_grad_(False)
    return model


def read_weights(path):
    tensors = safetensors.torch.load_file(path)
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("hive.")}


class NamesTest(TrainingCase):
    def test_plain_weights_give_the_frozen_layers_too(self):
        path = self.make_path()
        safetensors.torch.save_model(make_frozen(1), path)
        model = make_frozen(2)
        self.wrap(model, torch.optim.Adam(model.parameters()), checkpoint=path)
        assert_same(model.state_dict(), make_frozen(1).state_dict())

    def test_a_file_of_the_first_version_loads(self):
        saved = safetensors.torch.load_file(OLD_FILE)
        model = make_frozen(2)
        inner = torch.optim.Adam(model.parameters())
        optimizer = self.wrap(nn.DataParallel(model), inner, checkpoint=OLD_FILE)
        self.assertEqual((optimizer.advice.step, inner.state[model[2].bias]["step"]), (3, 3))
        assert_same(model[0].weight.data, saved["hive.optimizer_state.7.module.0.weight"])
        assert_same(model[2].weight.data, saved["module.2.weight"])

    def test_wrappers_leave_no_mark_on_the_names(self):
        for wrapper in (nn.DataParallel, partial(torch.compile, backend="eager")):
            model = make_frozen(1)
            model.register_buffer("scale", torch.ones(2))
            path = self.make_path()
            self.wrap(wrapper(model), torch.optim.Adam(model.parameters())).save(path)
            assert_same(read_weights(path), dict(model.state_dict()))

    def test_safetensors_and_transformers_load_tied_and_frozen_weights(self):
        for frozen in ("model.embed_tokens", "model.layers.0.mlp"):
            model = make_language_model(1)
            model.get_submodule(frozen).requires_grad_(False)
            optimizer = self.wrap(model, torch.optim.AdamW(model.parameters(), 0.1))
            tokens = torch.arange(16).view(2, 8)
            model(tokens, labels=tokens).loss.backward()
            optimizer.step(2)
            path, plain = self.make_path(), self.make_path()
            optimizer.save(path)
            safetensors.torch.save_file(read_weights(path), plain)
            other = make_language_model(2)
            safetensors.torch.load_model(other, plain)
            assert_same(other.state_dict(), model.state_dict())
            folder = os.path.dirname(path)
            model.config.save_pretrained(folder)
            other, report = type(model).from_pretrained(folder, output_loading_info=True)
            self.assertFalse(report["missing_keys"])
            assert_same(other.state_dict(), model.state_dict())
            self.assertIs(other.lm_head.weight, other.model.embed_tokens.weight)


class ResumeTest(TrainingCase):
    def resume(self, path, seed, rate, stop, length=8):
        model = make_model(seed)
        inner = torch.optim.AdamW(model.parameters(), rate)
        scheduler = partial(CosineAnnealingLR, T_max=length)
        optimizer = self.wrap(model, inner, checkpoint=path, scheduler=scheduler)
        go_on(optimizer, model, stop=stop).save(path)
        return model.state_dict(), inner.param_groups[0]["lr"]

    def test_a_schedule_goes_on_unless_the_program_has_a_new_one(self):
        model = make_model(1)
        inner = torch.optim.AdamW(model.parameters(), 0.1)
        expected = train_alone(model, inner, 4, scheduler=CosineAnnealingLR(inner, 8))
        path = self.make_path()
        self.resume(path, 1, 0.1, stop=2)
        assert_same(self.resume(path, 2, 0.1, stop=4)[0], expected)
        self.assertAlmostEqual(self.resume(path, 3, 0.01, stop=4)[1], 0.005)
        self.assertAlmostEqual(self.resume(path, 4, 0.01, stop=4, length=12)[1], 0.0075)


class InterruptTest(TrainingCase):
    def setUp(self):
        self.handle(signal.SIGINT, signal.default_int_handler)
        self.path = self.make_path()
        self.model = make_model(1)
        self.inner = torch.optim.Adam(self.model.parameters(), 0.01)

    def handle(self, number, handler):
        self.addCleanup(signal.signal, number, signal.signal(number, handler))

    def start(self, model, inner):
        scheduler = partial(CosineAnnealingLR, T_max=1000)
        node = self.enterContext(hive.Node())
        options = {"scheduler": scheduler, "checkpoint": self.path}
        return node, hive.torch.Optimizer(node, "test", model, inner, **options)

    def read(self):
        """The file's step and weights, once its optimizer and scheduler are seen to agree."""
        model = make_model(2)
        inner = torch.optim.Adam(model.parameters(), 0.01)
        node, optimizer = self.start(model, inner)
        with node, optimizer:
            step = optimizer.advice.step
            steps = {int(inner.state[each].get("step", 0)) for each in model.parameters()}
            self.assertEqual(steps | {optimizer.schedulers[0].last_epoch}, {step})
            return step, model.state_dict()

    def test_200_interrupts_at_random_moments_give_whole_files(self):
        model = make_model(1)
        inner = torch.optim.Adam(model.parameters(), 0.01)
        scheduler = CosineAnnealingLR(inner, 1000)
        optimizer = self.enterContext(self.start(self.model, self.inner)[1])
        moments = random.Random(1)
        for _ in range(200):
            self.train_until_interrupted(optimizer, moments.uniform(0.001, 0.01))
            optimizer.save(self.path)
            step, weights = self.read()
            train_alone(model, inner, step - scheduler.last_epoch, scheduler=scheduler)
            assert_same(weights, model.state_dict())
        self.assertGreater(step, 20)

    def train_until_interrupted(self, optimizer, delay):
        started = threading.Event()
        pressed = []

        def wait_and_press():
            started.wait()
            time.sleep(delay)
            os.kill(os.getpid(), signal.SIGINT)

        def interrupt(*_):
            pressed.append(True)  # since Python drops an exception that comes inside a finalizer
            raise KeyboardInterrupt

        signal.signal(signal.SIGINT, interrupt)
        thread = threading.Thread(target=wait_and_press)
        thread.start()
        with suppress(KeyboardInterrupt):
            started.set()
            while not pressed:
                backward(self.model, 0)
                optimizer.step(8)
        thread.join()

    def test_a_handler_that_saves_waits_for_the_end_of_the_step(self):
        optimizer = self.enterContext(self.start(self.model, self.inner)[1])
        self.handle(signal.SIGTERM, lambda *_: optimizer.save(self.path))
        self.inner.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
        go_on(optimizer, self.model, stop=2)
        assert_same(self.read(), (2, snapshot(self.model)))

    def test_the_advice_has_the_step_of_the_model_after_ctrl_c_in_finish(self):
        first, second = self.swarm(2)
        other = make_model(1)
        stopped = threading.Event()

        def keep_training():
            inner = torch.optim.SGD(other.parameters(), 0.1)
            with hive.torch.Optimizer(second, "test", other, inner, min_peers=2) as optimizer:
                go_on(optimizer, other, stop=6)
                stopped.wait()

        steps = []

        def count(*_):
            steps.append(None)
            if len(steps) == 6:
                signal.raise_signal(signal.SIGINT)

        thread = threading.Thread(target=keep_training)
        thread.start()
        self.addCleanup(thread.join)
        self.addCleanup(stopped.set)
        inner = torch.optim.SGD(self.model.parameters(), 0.1)
        with hive.torch.Optimizer(first, "test", self.model, inner, min_peers=2) as optimizer:
            inner.register_step_post_hook(count)
            self.assertRaises(KeyboardInterrupt, optimizer.finish)
            self.assertEqual(optimizer.advice.step, 6)

    def test_a_step_that_is_cut_short_is_never_saved(self):
        def run_out_of_memory(*_):
            raise MemoryError

        def press_twice(*_):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

        for hook, kind in [(run_out_of_memory, MemoryError), (press_twice, KeyboardInterrupt)]:
            optimizer = self.enterContext(self.start(self.model, self.inner)[1])
            go_on(optimizer, self.model, stop=2).save(self.path)
            with self.inner.register_step_pre_hook(hook), self.assertRaises(kind):
                go_on(optimizer, self.model)
            self.assertRaisesRegex(RuntimeError, "cut short", optimizer.save, self.path)
            self.assertRaisesRegex(RuntimeError, "cut short", optimizer.step, 8)
            self.assertEqual(self.read()[0], 2)
            self.assertIs(signal.getsignal(signal.SIGINT), signal.default_int_handler)
