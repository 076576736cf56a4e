"""Nodes, records, and starting from the environment."""

import copy
import multiprocessing
import os
import socket
import threading
import warnings

import numpy as np

import hive
from hive import Status, _c
from hive._launch import launch_options
from support import TIMEOUT_SECONDS, Case


class NodeTest(Case):
    def test_values_come_back_as_they_were(self):
        writer, reader = self.swarm(2)
        values = [
            None,
            True,
            False,
            0,
            -(2**63),
            2**64 - 1,
            0.1,
            float("inf"),
            "",
            "é\0😀",
            b"\0\xff",
        ]
        values += [
            {"a": [1, {}], 2: None, (1, (2,)): []},
            hive.Ext(7, b"x"),
            hive.Ext(-1, bytes(4)),
        ]
        for value in [*values, values, bytes(65533)]:
            writer.put("key", value)
            self.assertEqual(repr(reader.get("key", "absent")), repr(value))

    def test_numpy_scalars_come_back_as_plain_ones(self):
        (node,) = self.swarm(1)
        node.put("key", [np.bool_(True), np.int8(-2), np.float32(0.5)])
        self.assertEqual(repr(node.get("key")), "[True, -2, 0.5]")

    def test_slots_are_separate(self):
        writer, reader = self.swarm(2)
        self.assertEqual(reader.records("key"), [])
        writer.put("key", "owned", owned=True, lifetime_ms=3_600_000)
        self.assertEqual(reader.get("key", "absent"), "absent")
        writer.put("key", "plain")
        writer.put("key", "shared", subkey="a")
        self.assertEqual(reader.get("key", subkey="a"), "shared")
        writer.delete("key", subkey="a")
        plain, owned = reader.records("key")
        self.assertEqual((plain.value, owned.value, owned.writer), ("plain", "owned", writer.id))
        self.assertGreater(owned.time_left_ms, 600_000)

    def test_bad_values_are_refused(self):
        (node,) = self.swarm(1)
        deepest = None
        for _ in range(128):
            deepest = [deepest]
        node.put("key", deepest)
        vast = 0
        for _ in range(100):
            vast = [vast, vast]
        for value in ([deepest], vast, bytes(65534)):
            with self.assertFails(Status.LIMIT):
                node.put("key", value)
        self.assertRaisesRegex(TypeError, "set", node.put, "key", {1})
        self.assertRaisesRegex(ValueError, "integer", node.put, "key", 2**64)
        self.assertRaisesRegex(ValueError, "zero byte", node.put, "key\0other", 1)
        self.assertRaisesRegex(ValueError, "lifetime_ms", node.put, "key", 1, lifetime_ms=2**64)
        self.assertEqual(node.get("key"), deepest)

    def test_bad_options_are_named(self):
        self.assertRaisesRegex(TypeError, "'peer' is not one of listen, peers", hive.Node, peer="a")
        self.assertRaisesRegex(TypeError, "peers must be a str", hive.Node, peers=4000)
        self.assertRaisesRegex(ValueError, "plaintext", hive.Node, plaintext="no")
        self.assertRaisesRegex(ValueError, "map_port can't", hive.Node, map_port="no")
        with self.assertFails(Status.INVALID, "99999"):
            hive.Node(listen="127.0.0.1:99999")

    def test_a_closed_node_refuses_calls_and_ends_waits(self):
        node = self.lost_node()
        threading.Timer(0.1, node.close).start()
        with self.assertFails(Status.CLOSED):
            node.join()
        with self.assertFails(Status.CLOSED):
            node.get("key")

    def test_a_copy_or_a_child_process_cannot_use_a_node(self):
        (node,) = self.swarm(1)
        self.assertRaises(TypeError, copy.copy, node)

        def in_child():
            with self.assertFails(Status.CLOSED, "fork"):
                node.get("key")
            node.close()

        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child.start()
        child.join(TIMEOUT_SECONDS)
        self.assertEqual(child.exitcode, 0)
        node.put("key", 1)

    def test_ctrl_c_ends_a_wait(self):
        node = self.lost_node()
        with self.assertInterrupted():
            node.get("key")

    def lost_node(self):
        silent = self.enterContext(socket.socket(type=socket.SOCK_DGRAM))
        silent.bind(("127.0.0.1", 0))
        peers = f"127.0.0.1:{silent.getsockname()[1]}"
        return self.enterContext(hive.Node(peers=peers, join_timeout_ms=3_600_000))


class LaunchTest(Case):
    """These only compute options, and open nothing."""

    def options(self, **changes):
        return launch_options({"MASTER_ADDR": "first", "MASTER_PORT": "4000"} | changes, {})

    def test_rank_0_listens_and_the_others_dial(self):
        for host, listen, peers in [
            ("first", "0.0.0.0:4001", "first:4001"),
            ("192.0.2.1", "0.0.0.0:4001", "192.0.2.1:4001"),
            ("[2001:db8::1]", "0.0.0.0:4001", "[2001:db8::1]:4001"),
            ("127.0.0.2", "127.0.0.2:4001", "127.0.0.2:4001"),
            ("::1", "[::1]:4001", "[::1]:4001"),
            ("localhost", "localhost:4001", "localhost:4001"),
        ]:
            self.assertEqual(self.options(RANK="0", MASTER_ADDR=host)["listen"], listen)
            self.assertEqual(self.options(RANK="1", MASTER_ADDR=host)["peers"], peers)
        self.assertEqual(self.options(RANK="1", HIVE_PORT=" 77\r\n")["peers"], "first:77")
        self.assertEqual(self.options(RANK="1", HIVE_PEERS="b:1")["peers"], "first:4001,b:1")

    def test_one_machine_with_no_secret_stays_on_loopback(self):
        alone = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        self.assertEqual(self.options(**alone)["listen"], "127.0.0.1:4001")
        for blank in ("", " \t\r\n", "\ufeff", "\ufeff\r\n"):
            self.assertEqual(self.options(**alone, HIVE_SECRET=blank)["listen"], "127.0.0.1:4001")
        for secret in ("s", "\f", "\xa0", "\ufeff\ufeff"):
            self.assertEqual(self.options(**alone, HIVE_SECRET=secret)["listen"], "0.0.0.0:4001")

    def test_the_secret_reaches_the_library_byte_for_byte(self):
        for data in (b"\xef\xbb\xbfone\r\ntwo\r", b"\x1f\xc2\xa0one\x0c", b"\xff\xe9\x85"):
            secret = launch_options({"HIVE_SECRET": os.fsdecode(data)}, {})["secret"]
            self.assertEqual(_c.fill(_c.hive_config(), secret=secret).secret, data)

    def test_a_bad_variable_is_named(self):
        self.assertRaisesRegex(ValueError, "RANK", self.options)
        self.assertRaisesRegex(ValueError, "HIVE_PORT", self.options, RANK="0", HIVE_PORT="x")
        self.assertRaisesRegex(ValueError, "MASTER_PORT", self.options, MASTER_PORT="65535")
