"""Tensors that the library can't address: on the stand-in, or on HIVE_TEST_DEVICE, such as cuda."""

import gc
import itertools
import math
import os
import signal
import tempfile
import threading
import unittest
import weakref
from contextlib import contextmanager
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import hive
import hive.torch
from hive import Status, _copier, _devices
from support import Case, together

STAND_IN = "HIVE_TEST_DEVICE" not in os.environ
if STAND_IN:
    from stand_in import DEVICE
else:
    DEVICE = torch.zeros(1, device=os.environ["HIVE_TEST_DEVICE"]).device
MODULE = torch.get_device_module(DEVICE)
aten = torch.ops.aten


class Bus:
    """Counts the bytes that cross, on the copier's thread and on those that watch."""

    def __init__(self):
        self.up = []
        self.down = []

    def watch(self):
        return Watcher(self)

    def take(self):
        """The bytes to the host and to the device, since the last call."""
        totals = sum(self.up), sum(self.down)
        self.up.clear()
        self.down.clear()
        return totals


class Watcher(TorchDispatchMode):
    def __init__(self, bus):
        super().__init__()
        self.bus = bus

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        if operation is aten._local_scalar_dense.default and not arguments[0].is_cpu:
            self.bus.up.append(arguments[0].itemsize)
        elif operation in (aten.copy_.default, aten._to_copy.default):
            source = arguments[operation is aten.copy_.default]
            if isinstance(source, torch.Tensor) and source.is_cpu != result.is_cpu:
                (self.bus.up if result.is_cpu else self.bus.down).append(result.nbytes)
        return result


@contextmanager
def around_copies(wrapper):
    """`wrapper(copy, write)` runs in place of each copy that a hook asks for."""
    real = _devices.DeviceTensor.copy

    def copy(*arguments, write):
        wrapper(lambda: real(*arguments, write=write), write)

    with mock.patch.object(_devices.DeviceTensor, "copy", copy):
        yield


@contextmanager
def on_new_stream():
    before = MODULE.current_stream()
    MODULE.synchronize()
    MODULE.set_stream(MODULE.Stream())
    try:
        yield
    finally:
        MODULE.set_stream(before)


def fill_late(tensor, value):
    """Queues work on the current stream that is not done when this returns."""
    if STAND_IN:
        MODULE.current_stream().enqueue(lambda: tensor.hidden.fill_(value))
    else:
        tensor.clone().fill_(value)  # to load a kernel may wait for the whole device
        MODULE._sleep(500_000_000)
        tensor.fill_(value)


def counting(*shape, dtype=torch.float32):
    return (torch.arange(math.prod(shape)) % 101).to(dtype).view(shape)


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def full(value, count=4):
    return torch.full((count,), float(value)).to(DEVICE)


class DeviceCase(Case):
    def count_bytes(self):
        bus = Bus()

        def watched(copy, _write):
            with bus.watch():
                copy()

        self.enterContext(around_copies(watched))
        return bus

    def average(self, averagers, *tensors, **options):
        ops = [a.start(each, **options) for a, each in zip(averagers, tensors, strict=True)]
        return [op.wait() for op in ops]


class AveragingTest(DeviceCase):
    def test_every_range_of_a_strided_tensor_comes_in_logical_order(self):
        whole = torch.arange(48).view(2, 3, 2, 4)
        for tensor in (channels_last(whole), whole.permute(3, 1, 0, 2), whole[:, 1:, :, ::2]):
            expected = tensor.flatten().tolist()
            for start, stop in itertools.combinations(range(len(expected) + 1), 2):
                views = list(_devices.blocks(tensor, start, stop))
                self.assertLess(len(views), 2 * tensor.ndim)
                found = [value for view in views for value in view.flatten().tolist()]
                self.assertEqual(found, expected[start:stop])

    def test_peers_on_other_devices_and_formats_get_the_same_bits(self):
        averagers = self.averagers(3)
        for dtype, codec in [
            (torch.float32, hive.Codec.NONE),
            (torch.float32, hive.Codec.BITS_8),
            (torch.bfloat16, hive.Codec.NONE),
            (torch.float16, hive.Codec.NONE),
            (torch.float64, hive.Codec.NONE),
        ]:
            values = counting(37, 53, 7, 11, dtype=dtype)
            plain = {"w": values * 0, "scalar": torch.tensor(1.0), "empty": torch.zeros(0, 2)}
            turned = {name: tensor.clone() for name, tensor in plain.items()}
            turned["w"] = channels_last(values)
            moved = {name: tensor.to(DEVICE, copy=True) for name, tensor in turned.items()}
            moved["w"] *= 2
            self.average(averagers, plain, turned, moved, codec=codec)
            assert_close(plain["w"], values, rtol=0.01, atol=1 if codec else 0)
            assert_close(turned, plain, rtol=0, atol=0)
            assert_close({name: each.cpu() for name, each in moved.items()}, plain, rtol=0, atol=0)

    def test_a_round_moves_each_byte_once_each_way(self):
        averagers = self.averagers(2)
        tensor = channels_last(counting(64, 300, 7, 9)).to(DEVICE)
        bus = self.count_bytes()
        self.average(averagers, tensor, torch.zeros(tensor.shape))
        self.assertEqual(bus.take(), (tensor.nbytes, tensor.nbytes))

    def test_a_write_is_not_an_edit(self):
        averagers = self.averagers(2)
        parameter = torch.nn.Parameter(full(1))
        version = parameter._version
        self.average(averagers, parameter, torch.full((4,), 3.0))
        self.assertEqual((parameter.tolist(), parameter._version), ([2] * 4, version))

    def test_a_tensor_of_inference_mode_is_written(self):
        with torch.inference_mode():
            tensor = torch.zeros(2, 3).T
        self.average(self.averagers(2), tensor, 2 * counting(3, 2))
        assert_close(tensor, counting(3, 2))

    def test_what_has_no_values_of_its_own_is_refused(self):
        averager, _ = self.averagers(2)
        self.assertRaisesRegex(ValueError, "share memory", averager.start, full(1).expand(2, 4))
        self.assertRaisesRegex(ValueError, "share memory", averager.start, full(1).unfold(0, 2, 1))
        self.assertRaisesRegex(ValueError, "meta", averager.start, torch.zeros(1, device="meta"))

    def test_a_round_sees_the_callers_stream_and_other_streams_see_its_result(self):
        first, second = self.averagers(2)
        tensor = full(0)
        with on_new_stream():
            fill_late(tensor, 6)
            op = first.start(tensor)
        second.average(torch.zeros(4))
        op.wait()
        self.assertEqual(tensor.tolist(), [3] * 4)

    def test_a_tensor_lives_until_its_op_is_dropped(self):
        first, second = self.averagers(2)
        op = first.start(full(4))
        gc.collect()
        theirs = torch.zeros(4)
        second.average(theirs)
        self.assertEqual(theirs.tolist(), [2] * 4)
        del op
        self.assertEqual(len(_copier._tensors), 0)

    def test_pinned_staging_is_used_and_given_back(self):
        (plain,) = self.swarm(1)
        pinned = []

        def allocate(size, real=_devices.allocate_staging):
            memory = real(size)
            pinned.append(DEVICE.type != "cuda" or memory.is_pinned())
            return memory

        self.enterContext(mock.patch.object(_devices, "allocate_staging", allocate))
        tensor = full(2, 500_000)
        with hive.Node(peers=plain.address, pin_memory=True) as node:
            averagers = [hive.Averager(each, "test", group_size=2) for each in (node, plain)]
            self.average(averagers, tensor, torch.zeros(500_000))
            averagers[0].close()
        self.assertEqual(tensor.cpu().unique().tolist(), [1])
        self.assertEqual((set(pinned), _copier._staging), ({True}, {}))


class TroubleTest(DeviceCase):
    def test_an_exception_in_a_copy_is_the_cause_of_the_error(self):
        for status, raised in [
            (Status.SYSTEM, RuntimeError("the read fell off the bus")),
            (Status.PARTIAL_WRITE, KeyboardInterrupt()),
        ]:

            def fail(copy, write, status=status, raised=raised):
                if write == (status == Status.PARTIAL_WRITE):
                    raise raised
                copy()

            first, second = self.averagers(2)
            with (
                around_copies(fail),
                self.assertLogs("hive") as log,
                second.start({"w": torch.zeros(4)}),
            ):
                with self.assertRaises(hive.Error) as caught:
                    first.average({"w": full(2)})
                self.assertEqual(caught.exception.status, status)
                self.assertIs(caught.exception.__cause__, raised)
            self.assertIn(f"tensor 'w' on {DEVICE}", "".join(log.output))

    def test_ctrl_c_among_the_writes_comes_out_after_the_last(self):
        giver, taker = self.swarm(2)
        donor = hive.Donor(giver, "state")
        op = taker.start_download("state")
        donor.wait()
        donor.give(None, [full(1) for _ in range(20)])
        state = op.wait()
        tensors = [full(0) for _ in range(20)]
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGINT, previous)

        def interrupt(copy, _write):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            copy()

        with around_copies(interrupt), self.assertRaises(KeyboardInterrupt):
            state.read(tensors)
        self.assertEqual([tensor.tolist() for tensor in tensors], [[1] * 4] * 20)

    def test_a_handle_that_is_collected_during_a_copy_is_freed_afterwards(self):
        first, second = self.averagers(2)
        values = np.zeros(1)
        alive = weakref.ref(values)
        garbage = [hive.Averager(first._node, "other").start(values)]
        del values
        with around_copies(lambda copy, _write: (garbage.clear(), copy())):
            self.average((first, second), full(2), torch.zeros(4))
        self.assertIsNone(alive())


class TrainerTest(DeviceCase):
    def test_a_file_has_the_logical_order_and_the_work_of_the_callers_stream(self):
        path = self.enterContext(tempfile.TemporaryDirectory()) + "/model.safetensors"
        values = counting(5, 3, 2, 4)
        mine = {"w": channels_last(values).to(DEVICE), "b": full(0)}
        gradients = [torch.zeros_like(tensor) for tensor in mine.values()]
        with hive.Trainer(*self.swarm(1), "run", mine, gradients) as trainer:
            trainer.next()
            with on_new_stream():
                fill_late(mine["b"], 7)
                trainer.save(path)
        saved = safetensors.torch.load_file(path)
        assert_close((saved["w"], saved["b"].tolist()), (values, [7.0] * 4))
        for tensor in mine.values():
            tensor.zero_()
        hive.Trainer(*self.swarm(1), "run", mine, gradients, checkpoint=path).close()
        assert_close(mine["w"].cpu(), values)

    def test_a_copy_that_fails_a_save_is_logged_and_leaves_no_file(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        trainer = self.enterContext(hive.Trainer(*self.swarm(1), "run", {"w": full(1)}, full(0)))
        trainer.next()
        with around_copies(lambda *_: 1 / 0), self.assertLogs("hive") as log:
            self.assertRaises(hive.Error, trainer.save, f"{folder}/model.safetensors")
        self.assertIn("ZeroDivisionError", "".join(log.output))
        self.assertEqual(os.listdir(folder), [])

    def test_a_call_takes_tensors_from_a_device_and_fills_them(self):
        server, caller = self.swarm(2)
        service = hive.Service(server, "echo")
        values = counting(2, 3, 2, 2)
        op = caller.start_call("echo", None, channels_last(values).to(DEVICE), peer=server.id)
        received = channels_last(values * 0).to(DEVICE)
        service.next().read(received)
        assert_close(received.cpu(), values)
        op.close()


class HookTest(DeviceCase):
    def test_buckets_and_an_overflow_cross_between_the_device_and_the_host(self):
        """The process group does nothing, so the ranks hear of each other only through the hook."""
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
        self.addCleanup(torch.distributed.destroy_process_group)

        def rank(averager, device, inputs):
            model = torch.nn.Linear(3, 1).to(device)
            parallel = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
            parallel.register_comm_hook(hive.torch.HookState(averager), hive.torch.average_hook)
            parallel(torch.tensor([inputs]).to(device)).sum().backward()
            return model.weight.grad.tolist()

        first, second = self.averagers(2)
        gradients = together(
            lambda: rank(first, DEVICE, [1.0, math.inf, 1.0]),
            lambda: rank(second, "cpu", [3.0, 3.0, -math.inf]),
        )
        self.assertEqual(gradients, [[[2, math.inf, -math.inf]]] * 2)


def make_model(seed, device="cpu", memory_format=torch.contiguous_format):
    """In f64, since a GPU may compute f32 with fewer bits."""
    torch.manual_seed(seed)
    layers = torch.nn.Conv2d(3, 16, 3), torch.nn.Flatten(), torch.nn.Linear(16 * 4, 2000)
    return torch.nn.Sequential(*layers).double().to(device, memory_format=memory_format)


def backward(model, seed):
    inputs = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(seed)).double()
    model.zero_grad()
    model(inputs.to(model[0].weight.device)).square().mean().backward()


def wrap(node, model, **options):
    inner = torch.optim.AdamW(model.parameters(), 0.01)
    return hive.torch.Optimizer(node, "run", model, inner, batch_size=1, **options)


def train(optimizer, model, stop=math.inf):
    """Each peer takes the step's own batch, so that the mean is the same however many there are."""
    while not optimizer.done and optimizer.advice.step < stop:
        backward(model, optimizer.advice.step)
        optimizer.step()


def state_of(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


class OptimizerTest(DeviceCase):
    def test_gradients_cross_once_a_step_and_not_once_a_batch(self):
        bus = self.count_bytes()
        model, other = make_model(1, DEVICE, torch.channels_last), make_model(1)
        size = sum(parameter.nbytes for parameter in model.parameters())
        options = {"target_batch_size": 8, "min_peers": 2, "steps": 10}
        first, second = self.swarm(2)

        def watch():
            with wrap(first, model, **options) as optimizer, bus.watch():
                train(optimizer, model, stop=1)  # past any load of the other's state
                bus.take()
                crossed = []
                for step in range(2, 10):  # short of the last step, which averages the model
                    train(optimizer, model, stop=step)
                    crossed.append(bus.take())
                train(optimizer, model)
            return crossed

        def follow():
            with wrap(second, other, **options) as optimizer:
                optimizer.finish()

        # A batch that a busy machine delays makes the peer report early, and be read once more.
        up, down = (total / size for total in min(together(watch, follow)[0]))
        self.assertAlmostEqual(down, 1, delta=0.02)  # the batches go down too
        # The check for drift may read the parameters, once a step too.
        self.assertTrue(1 <= up < 2.05, f"{up} models go to the host in a step")

    def test_a_late_peer_on_another_device_and_format_matches_one_process(self):
        expected = make_model(1)
        inner = torch.optim.AdamW(expected.parameters(), 0.01)
        for step in range(6):
            backward(expected, step)
            inner.step()
        moved = DEVICE, torch.channels_last
        for early, late in [(moved, ()), ((), moved)]:
            models = make_model(1, *early), make_model(2, *late)
            self.train_with_a_latecomer(*models, steps=6)
            for model in models:
                assert_close(state_of(model), state_of(expected), rtol=0, atol=1e-5)

    def test_the_local_modes_end_with_one_model(self):
        for mode in (hive.Mode.LOCAL_STEPS, hive.Mode.DILOCO):
            models = make_model(1, DEVICE, torch.channels_last), make_model(2)
            self.train_with_a_latecomer(*models, steps=5, mode=mode, local_steps=2, overlap=True)
            assert_close(state_of(models[0]), state_of(models[1]), rtol=0, atol=0)

    def train_with_a_latecomer(self, early, late, **options):
        first, second = self.swarm(2)
        joined = threading.Event()

        def lead(optimizer):
            while not joined.is_set():
                optimizer.step(0)
            train(optimizer, early)

        def join():
            try:
                optimizer = wrap(second, late, **options)
            finally:
                joined.set()
            with optimizer:
                train(optimizer, late)

        with wrap(first, early, **options) as optimizer:
            train(optimizer, early, stop=2)
            together(lambda: lead(optimizer), join)


if __name__ == "__main__":
    unittest.main()
