"""Calls, downloads, progress, the allow list, aggregators and the log."""

import logging
import queue
import tempfile
from logging.handlers import QueueHandler

import numpy as np
import torch

import hive
from hive import Rule, Status
from support import TIMEOUT_SECONDS, Case, together


class CallTest(Case):
    def test_a_value_and_tensors_go_there_and_back(self):
        server, caller = self.swarm(2)
        service = hive.Service(server, "double")
        sent = {"turned": np.arange(6.0).reshape(2, 3).T, "fixed": np.frombuffer(b"ab", np.uint8)}
        op = caller.start_call("double", {"n": 1}, sent, peer=server.id)
        request = service.next()
        self.assertEqual((request.value, request.peer), ({"n": 1}, caller.id))
        self.assertGreater(request.time_left_ms, 0)
        self.assertEqual(request.numpy()["fixed"].tobytes(), b"ab")
        request.reply("ok", [request.torch()["turned"] * 2, torch.tensor(3, dtype=torch.bfloat16)])
        reply = op.wait()
        self.assertEqual((reply.value, reply.peer), ("ok", server.id))
        self.assertEqual(
            [t.tolist() for t in reply.torch().values()], [[[0, 6], [2, 8], [4, 10]], 3]
        )
        self.assertEqual(op.progress, (100, 100))
        op.close()
        with self.assertFails(Status.CLOSED):
            reply.torch()

    def test_any_peer_that_announces_a_method_answers(self):
        server, caller = self.swarm(2)
        service = hive.Service(server, "echo", announce=True)
        while not caller.records("echo"):
            pass
        reply, _ = together(lambda: caller.call("echo"), lambda: service.next().reply(7))
        self.assertEqual((reply.value, reply.numpy()), (7, {}))

    def test_a_caller_learns_why_it_has_no_reply(self):
        server, caller = self.swarm(2)
        service = hive.Service(server, "busy")
        op = caller.start_call("busy", peer=server.id)
        service.next().refuse("come back later", Status.LIMIT)
        with self.assertFails(Status.LIMIT, "come back later"):
            op.wait()
        op = caller.start_call("busy", peer=server.id)
        service.next()
        with self.assertFails(Status.DENIED):
            op.wait()
        with self.assertFails(Status.NOT_FOUND):
            caller.call("other", peer=server.id)
        with self.assertFails(Status.TIMEOUT):
            service.next(timeout_ms=1)
        self.assertRaisesRegex(ValueError, "32 bytes", caller.call, "busy", peer=server.id.hex())

    def test_ctrl_c_leaves_no_pull_behind_to_swallow_a_request(self):
        server, caller = self.swarm(2)
        service = hive.Service(server, "echo")
        with self.assertInterrupted():
            service.next()
        op = caller.start_call("echo", peer=server.id)
        service.next(timeout_ms=10_000).reply(1)
        self.assertEqual(op.wait().value, 1)


class DownloadTest(Case):
    def test_a_download_gets_the_state_as_it_was_given(self):
        giver, taker = self.swarm(2)
        with self.assertFails(Status.NOT_FOUND):
            taker.download("model")
        donor = hive.Donor(giver, "model")
        donor.set(priority=5)
        weights = np.arange(4.0)
        op = taker.start_download("model")
        donor.wait()
        donor.give({"step": 5}, {"weights": weights})
        weights[:] = 0
        state = op.wait()
        self.assertEqual((state.value, state.peer), ({"step": 5}, giver.id))
        with self.assertFails(Status.LAYOUT, "other"):
            state.read({"weights": weights, "other": np.zeros(1)})
        self.assertFalse(weights.any())
        state.read({"weights": weights})
        self.assertEqual(weights.tolist(), [0, 1, 2, 3])

    def test_an_onlooker_sees_the_progress_of_a_run_and_gets_its_model(self):
        worker, onlooker = self.swarm(2)
        self.assertEqual(onlooker.progress("run").peers, [])
        weights = np.ones(2, np.float32)
        trainer = hive.Trainer(worker, "run", {"w": weights}, np.ones(2, np.float32), steps=3)
        advice = trainer.next()
        while advice.action != hive.Action.DONE:
            weights += advice.action == hive.Action.APPLY
            advice = trainer.next(int(advice.action != hive.Action.APPLY))
        while (progress := onlooker.progress("run")).step < 3:
            trainer.next()
        self.assertEqual([(peer.id, peer.step) for peer in progress.peers], [(worker.id, 3)])
        op = onlooker.start_download("run")
        while not op.done:
            trainer.next()
        self.assertEqual(op.wait().numpy()["w"].tolist(), [4, 4])


class AllowListTest(Case):
    def test_only_listed_peers_get_in(self):
        path = self.enterContext(tempfile.TemporaryDirectory()) + "/friend.pem"
        with hive.Node(identity_file=path) as friend:
            host = self.enterContext(hive.Node(allowed_ids=iter([friend.id])))
        with hive.Node(peers=host.address, identity_file=path) as friend:
            friend.put("key", 1)
            self.assertEqual(host.get("key"), 1)
        with hive.Node(peers=host.address, join_timeout_ms=500) as stranger:
            self.assertRaises(hive.Error, stranger.get, "key")

    def test_a_mistaken_list_does_not_let_everyone_in(self):
        self.assertRaisesRegex(ValueError, "empty", hive.Node, allowed_ids=[])
        self.assertRaisesRegex(ValueError, "32 bytes", hive.Node, allowed_ids=bytes(32))


class AggregateTest(Case):
    def test_each_rule_gives_its_result(self):
        values = [1.0, 2.0, 3.0, 7.0, 900.0]
        models = [{"w": np.full(2, value), "count": np.array(1)} for value in values]
        out = {"w": np.zeros(2), "count": np.array(9)}
        for rule, expected in [(Rule.MEDIAN, 3), (Rule.TRIMMED_MEAN, 4), (Rule.KRUM, 2)]:
            hive.aggregate(models, out, hive.Aggregator(rule, faulty=1))
            np.testing.assert_allclose(out["w"], expected)
        hive.aggregate(models, out, weights=[1, 0, 0, 2, 0])
        np.testing.assert_allclose(out["w"], 5)
        self.assertEqual(out["count"], 9)

    def test_bad_input_is_named_and_writes_nothing(self):
        out = np.zeros(1)
        with self.assertFails(Status.NOT_FINITE):
            hive.aggregate([np.ones(1), np.full(1, np.nan)], out)
        self.assertRaisesRegex(ValueError, "weights", hive.aggregate, [out], out, weights=[1, 2])
        self.assertEqual(out, 0)


class LogTest(Case):
    def test_a_line_arrives_while_the_program_makes_no_call(self):
        records = queue.SimpleQueue()
        logger = logging.getLogger("hive")
        handler = QueueHandler(records)
        logger.addHandler(handler)
        self.addCleanup(logger.removeHandler, handler)
        self.addCleanup(logger.setLevel, logger.level)
        logger.setLevel(logging.INFO)
        with hive.Node() as gone:
            early = self.enterContext(hive.Node(peers=gone.address, secret="for the next"))
        self.enterContext(hive.Node(listen=gone.address, secret="for the next"))
        while early.address not in (record := records.get(timeout=TIMEOUT_SECONDS)).getMessage():
            pass
        self.assertEqual((record.levelno, record.getMessage()[:6]), (logging.INFO, "joined"))
