"""Two peers, one of them late, against one process: in a plain loop, under Accelerate, under
Trainer, and as sites of two ranks. Each has a process, since those keep global state."""

import itertools
import multiprocessing
import pickle
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.testing import assert_close

import hive
import hive.torch
from support import TIMEOUT_SECONDS
from training import (
    TrainingCase,
    assert_same,
    find_loss,
    make_batch,
    make_language_model,
    make_model,
)

STEPS = 12
JOIN_AT = 4
MAX_NORM = 0.5

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["transformers.trainer", "transformers.models.llama.modeling_llama"])


def make_inner(model):
    return torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)


def make_scheduler(inner):
    return CosineAnnealingLR(inner, STEPS)


@dataclass
class Member:
    """A process's part in the run. It notes which inputs go into which global step."""

    late: bool
    rank: int
    address: str
    folder: str
    invited: object
    joined: object
    options: dict
    group: object = None

    def run(self, loop):
        self.inputs = []
        with ExitStack() as self.stack:
            model = loop(self)
            results = model.state_dict(), self.inputs, self.optimizer.state_dict()["state"]
            return pickle.dumps(results)  # or torch would share the memory of this process

    def wrap(self, model, inner, **options):
        node = None if self.rank else self.stack.enter_context(hive.Node(peers=self.address))
        if self.late:
            self.invited.wait(TIMEOUT_SECONDS)
        options |= {"scheduler": make_scheduler, "max_grad_norm": MAX_NORM, "steps": STEPS}
        options |= {"min_peers": 1 + self.late, "timeout_ms": 60000} | self.options
        try:
            self.optimizer = hive.torch.Optimizer(node, "test", model, inner, **options)
        finally:
            if self.late:
                self.joined.set()
        return self.stack.enter_context(self.optimizer)

    def note(self, inputs):
        self.inputs.append((self.optimizer.advice.step, inputs))
        return inputs

    def wait_for_the_other(self):
        """Between steps."""
        while self.optimizer.advice.step == JOIN_AT and not self.has_company():
            self.optimizer.step(0)

    def has_company(self):
        self.invited.set()
        joined = torch.tensor(int(self.joined.wait(0.01)))
        if self.group:
            torch.distributed.broadcast(joined, 0)
        return bool(joined)

    def draw(self):
        return self.note(make_batch(self.optimizer.advice.seed // 2 + len(self.inputs)))


def plain_loop(member):
    model = make_model(1 + member.late)
    optimizer = member.wrap(model, make_inner(model), batch_size=8)
    while not optimizer.done:
        optimizer.zero_grad()
        find_loss(model, member.draw()).backward()
        optimizer.step()
        member.wait_for_the_other()
    return model


def accelerate_loop(member, wrap_first):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    model = make_model(1 + member.late)
    if wrap_first:
        wrapper = member.wrap(model, make_inner(model), batch_size=24)
        model, optimizer = accelerator.prepare(model, wrapper)
    else:
        model, inner = accelerator.prepare(model, make_inner(model))
        optimizer = member.wrap(model, inner, batch_size=8)
    while not member.optimizer.done:
        with accelerator.accumulate(model):
            accelerator.backward(find_loss(model, member.draw()))
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            member.wait_for_the_other()
    return model


def trainer_loop(member):
    import transformers

    class Trainer(transformers.Trainer):
        def training_step(self, model, inputs, *arguments):
            if not member.optimizer.done:
                member.note(inputs["input_ids"])
            return super().training_step(model, inputs, *arguments)

    class Waiting(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            member.wait_for_the_other()

    model = make_language_model(1 + member.late)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8 * STEPS, 8))]
    optimizer = member.wrap(model, make_inner(model), batch_size=8)
    arguments = transformers.TrainingArguments(
        f"{member.folder}/{member.late}",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        max_grad_norm=0,
        save_steps=5,
        use_cpu=True,
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Waiting)
    trainer.train()
    optimizer.finish()
    return model


def site_loop(member):
    store = f"file://{member.folder}/site{member.late}"
    torch.distributed.init_process_group("gloo", store, rank=member.rank, world_size=2)
    member.stack.callback(torch.distributed.destroy_process_group)
    member.group = torch.distributed.group.WORLD
    model = nn.parallel.DistributedDataParallel(
        make_model(1 + member.late), gradient_as_bucket_view=True
    )
    optimizer = member.wrap(model, make_inner(model), batch_size=8, process_group=member.group)
    while not optimizer.done:
        optimizer.zero_grad(set_to_none=False)
        find_loss(model, member.draw()).backward()
        optimizer.step()
        member.wait_for_the_other()
    assert optimizer.advice.samples in (0, 32), optimizer.advice
    optimizer.finish()
    return model.module


def fail_to_open(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/site", rank=rank, world_size=2)
    model = make_model(1)
    options = {"process_group": torch.distributed.group.WORLD, "min_peers": 2, "timeout_ms": 200}
    with hive.Node() as node:
        try:
            hive.torch.Optimizer(node, "test", model, make_inner(model), **options)
        except hive.Error as error:
            return error.status


def scaled_loop(wrap):
    """Accelerate makes a scaler only on a GPU, so it is given one. Returns weights and scale."""
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
    model = make_model(1)
    with hive.Node() as node:
        wrapped = partial(hive.torch.Optimizer, node, "test", model, batch_size=8)
        inner = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = accelerator.prepare(wrapped(inner) if wrap == "first" else inner)
        optimizer = wrapped(optimizer) if wrap == "last" else optimizer
        for seed in range(20):
            with accelerator.accumulate(model):
                with torch.autocast("cpu", torch.float16):
                    loss = find_loss(model, make_batch(seed))
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
    return pickle.dumps((model.state_dict(), accelerator.scaler.get_scale()))


def replay(model, noted, loss):
    """What one process makes of the same inputs."""
    inner = make_inner(model)
    scheduler = make_scheduler(inner)
    for step in range(STEPS):
        inner.zero_grad()
        loss(model, torch.cat([inputs for at, inputs in noted if at == step])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        inner.step()
        scheduler.step()
    return model.state_dict()


class OneProcessTest(TrainingCase):
    def run_members(self, loop, ranks, **options):
        (node,) = self.swarm(1)
        folder = self.enterContext(tempfile.TemporaryDirectory())
        manager = self.enterContext(CONTEXT.Manager())
        shared = (node.address, folder, manager.Event(), manager.Event(), options)
        places = itertools.product((False, True), range(ranks))
        with ProcessPoolExecutor(2 * ranks, CONTEXT, max_tasks_per_child=1) as pool:
            futures = [pool.submit(Member(*place, *shared).run, loop) for place in places]
            return [pickle.loads(future.result()) for future in futures]

    def check(self, loop, ranks=1, make=make_model, loss=find_loss, **options):
        results = self.run_members(loop, ranks, **options)
        noted = [each for _, inputs, _ in results for each in inputs]
        self.assertEqual({at for at, _ in results[-1][1]}, set(range(JOIN_AT, STEPS)))
        self.assertEqual(len({inputs.numpy().tobytes() for _, inputs in noted}), len(noted))
        expected = replay(make(1), noted, loss)
        for weights, _, state in results:
            assert_close(weights, expected, rtol=0, atol=1e-5)
            assert_same(state, results[0][2])

    def test_adamw_with_a_cosine_schedule(self):
        self.check(plain_loop)

    def test_accelerate_prepares_the_wrapper(self):
        self.check(partial(accelerate_loop, wrap_first=True))

    def test_accelerate_has_prepared_the_inner_optimizer(self):
        self.check(partial(accelerate_loop, wrap_first=False))

    def test_accelerates_scaler_works_in_either_order(self):
        with ProcessPoolExecutor(1, CONTEXT, max_tasks_per_child=1) as pool:
            alone, *wrapped = map(pickle.loads, pool.map(scaled_loop, [None, "first", "last"]))
        self.assertTrue(2**8 < alone[1] < 2**18)
        assert_same(wrapped, [alone, alone])

    def test_trainer(self):
        self.check(
            trainer_loop,
            make=make_language_model,
            loss=lambda model, tokens: model(tokens, labels=tokens).loss,
        )

    def test_two_sites_of_two_ranks(self):
        self.check(site_loop, ranks=2, repair_steps=3)

    def test_the_ranks_of_a_site_keep_one_model_in_a_local_mode(self):
        results = self.run_members(site_loop, 2, mode=hive.Mode.DILOCO)
        for weights, _, _ in results:
            assert_same(weights, results[0][0])
        assert_same(results[2][2], results[3][2])

    def test_a_failure_of_the_first_rank_reaches_the_other(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        with ProcessPoolExecutor(2, CONTEXT) as pool:
            statuses = list(pool.map(fail_to_open, (0, 1), [folder] * 2))
        self.assertEqual(statuses, [hive.Status.NO_GROUP] * 2)
