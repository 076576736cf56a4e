"""The optimizer on the stand-in device, or on HIVE_TEST_DEVICE, such as cuda."""

import math
import unittest
from functools import partial

import torch
from torch import nn
from torch.optim import swa_utils
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.testing import assert_close

import hive
import hive.torch
import test_experts
import test_federated as federated
import test_split as split
from device_cases import DEVICE, DeviceCase
from support import together
from training import TrainingCase, backward, go_on, make_model, train_alone


def on_host(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


class OptimizerTest(DeviceCase, TrainingCase):
    def test_gradients_cross_once_a_step_and_the_state_never(self):
        bus = self.count_bytes()
        model = nn.Sequential(nn.Linear(4, 4096), nn.Linear(4096, 1)).to(DEVICE)
        size = sum(parameter.nbytes for parameter in model.parameters())
        inner = torch.optim.AdamW(model.parameters())
        optimizer = self.wrap(model, inner, batch_size=8, target_batch_size=32, max_grad_norm=1)
        go_on(optimizer, model, stop=1)  # in which the run learns this peer's pace
        crossed = []
        for _ in range(32):
            backward(model, 0)
            bus.take()
            with bus.watch():
                optimizer.step()
            crossed.append(bus.take())
        self.assertEqual(optimizer.advice.step, 9)
        # A batch that a busy machine delays makes the peer report early, and be read once more.
        *batches, (up, down) = min(crossed[first : first + 4] for first in range(0, 32, 4))
        self.assertEqual(batches, [(1, 0)] * 3)  # whether it was finite
        # The drift check reads the parameters, and the repair a hundredth of them again.
        self.assertIn(up, range(size, 2 * size + size // 90))
        self.assertIn(down, range(size, size + 64))
        self.assertEqual(inner.state[model[0].bias]["exp_avg"].device, DEVICE)

    def test_a_batch_that_is_not_finite_is_skipped(self):
        for mode in (hive.Mode.GRADIENTS, hive.Mode.LOCAL_STEPS):
            model = make_model(1).to(DEVICE)
            optimizer = self.wrap(model, torch.optim.SGD(model.parameters()), mode=mode)
            for value in (math.nan, -math.inf, 3e38):
                backward(model, 0)
                model[0].bias.grad[3:4].fill_(value)
                self.assertEqual(optimizer.step(8).skipped, not math.isfinite(value))

    def test_a_late_peer_on_the_device_or_on_the_host_matches_one_process(self):
        scheduler = partial(CosineAnnealingLR, T_max=6)
        expected = make_model(1)
        inner = torch.optim.AdamW(expected.parameters(), 0.01)
        train_alone(expected, inner, 6, scheduler=scheduler(inner))
        for devices, mode in [
            ((DEVICE, "cpu"), hive.Mode.GRADIENTS),
            (("cpu", DEVICE), hive.Mode.GRADIENTS),
            (("cpu", DEVICE), hive.Mode.LOCAL_STEPS),
        ]:
            models = [make_model(1 + index).to(device) for index, device in enumerate(devices)]
            averages = [swa_utils.AveragedModel(model) for model in models]

            def wrap(node, index, models=models, averages=averages, mode=mode, **options):
                model, average = models[index], averages[index]
                inner = torch.optim.AdamW(model.parameters(), 0.01)
                inner.register_step_post_hook(lambda *_: average.update_parameters(model))
                options |= {"scheduler": scheduler, "state": average, "mode": mode, "steps": 6}
                return hive.torch.Optimizer(node, "r", model, inner, **options)

            self.join_late(models, wrap)
            assert_close(on_host(models[1].state_dict()), expected.state_dict())
            assert_close(*[on_host(average.state_dict()) for average in averages])


class FederatedTest(DeviceCase):
    def test_a_server_on_the_device_and_workers_on_either_side_agree(self):
        nodes = self.swarm(3)
        networks = [federated.make_network(k).to(d) for k, d in enumerate((DEVICE, DEVICE, "cpu"))]
        states = together(
            partial(federated.serve, nodes[0], networks[0], 2, workers=2),
            *(partial(federated.work, nodes[1 + k], networks[1 + k], k) for k in range(2)),
        )
        expected = federated.averaged_by_hand(federated.make_network(0), 2)
        assert_close([on_host(each) for each in states], [expected] * 3)

    def test_a_federation_s_peers_on_either_side_agree(self):
        nodes = self.swarm(2)
        networks = [federated.make_network(0), federated.make_network(1).to(DEVICE)]
        states = together(
            *(partial(federated.federate, nodes[k], networks[k], k, 2) for k in (0, 1))
        )
        expected = federated.averaged_by_hand(federated.make_network(0), 2)
        assert_close([on_host(each) for each in states], [expected] * 2)

    def test_split_halves_on_the_device_equal_the_whole(self):
        def make_halves(seed, device):
            torch.manual_seed(seed)
            front = nn.Sequential(nn.Flatten(), nn.Linear(36, 48), nn.Unflatten(1, split.CUT))
            return front.to(device), nn.Sequential(nn.Flatten(), nn.Linear(48, 5)).to(device)

        nodes, halves = self.swarm(2), make_halves(0, DEVICE)
        batches = split.make_batches(1, 3, 8, DEVICE)
        together(
            partial(split.serve, nodes[0], halves, clients=1),
            partial(split.learn, nodes[1], make_halves(1, DEVICE)[0], batches),
        )
        expected = split.train_whole(make_halves(0, "cpu"), split.make_batches(1, 3, 8))
        assert_close(on_host(nn.Sequential(*halves).state_dict()), expected)


class ExpertsTest(DeviceCase, test_experts.ExpertsCase):
    def test_hosts_and_callers_on_the_device_match_a_local_mixture(self):
        self.check_against_local(DEVICE)


if __name__ == "__main__":
    unittest.main()
