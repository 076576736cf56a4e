"""What the tests of the optimizer share: a model, its batches, and loops with and without hive."""

import copy
import os
import tempfile
import threading
from functools import partial

import torch
from torch import nn
from torch.testing import assert_close

import hive
import hive.torch
from support import Case, together

torch.set_num_threads(1)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["HF_HUB_OFFLINE"] = "1"

assert_same = partial(assert_close, rtol=0, atol=0)


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def make_language_model(seed):
    """Its first and last layers are tied."""
    import transformers  # which takes seconds

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, **counts, tie_word_embeddings=True, initializer_range=0.2
    )
    return transformers.LlamaForCausalLM(config)


def make_batch(*seeds):
    batches = [torch.randn(8, 4, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    return torch.cat(batches)


def find_loss(model, inputs):
    return nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))


def backward(model, *seeds):
    model.zero_grad()
    find_loss(model, make_batch(*seeds).to(next(model.parameters()).device)).backward()


def snapshot(owner):
    return copy.deepcopy(owner.state_dict())


def train_alone(model, optimizer, steps, seeds=(0,), scheduler=None):
    for _ in range(steps):
        backward(model, *seeds)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model.state_dict()


def go_on(optimizer, model, seed=0, stop=None):
    while not optimizer.done and optimizer.advice.step != stop:
        backward(model, seed)
        optimizer.step(8)
    return optimizer


def train(node, model, inner, seed=0, stop=None, **options):
    return go_on(hive.torch.Optimizer(node, "test", model, inner, **options), model, seed, stop)


class TrainingCase(Case):
    def wrap(self, model, inner, **options):
        """A peer that is alone in its swarm."""
        (node,) = self.swarm(1)
        return self.enterContext(hive.torch.Optimizer(node, "test", model, inner, **options))

    def make_path(self, name="model.safetensors"):
        return os.path.join(self.enterContext(tempfile.TemporaryDirectory()), name)

    def join_late(self, models, wrap, at=3):
        """The first model trains to step `at`, and waits for the second to join. Both go on until
        `steps`, which `wrap(node, index, **options)` must set. Returns both optimizers."""
        first, second = self.swarm(2)
        second.join()
        early = go_on(self.enterContext(wrap(first, 0)), models[0], stop=at)
        joined = threading.Event()

        def stay():
            while not joined.wait(0.01):
                early.step(0)
            return go_on(early, models[0])

        def join():
            try:
                late = self.enterContext(wrap(second, 1, min_peers=2, timeout_ms=60000))
            finally:
                joined.set()
            self.assertEqual(late.advice.step, at)
            return go_on(late, models[1])

        with self.assertNoLogs("hive", "WARNING"):  # as of drift, which would hide a fault
            return together(stay, join)
