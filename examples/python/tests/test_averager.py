"""Averaging of NumPy arrays, among Python peers and with a C peer."""

import gc
import subprocess
import weakref

import numpy as np

import hive
from hive import Operation, Status
from support import ROOT, TIMEOUT_SECONDS, Case


class AveragerTest(Case):
    def test_the_weighted_mean_is_written_in_place(self):
        first, second = self.averagers(2)
        for dtype in (np.float16, np.float32, np.float64):
            whole = np.zeros((4, 3), dtype)
            mine = {"rows": whole[1:3], "scalar": np.zeros((), dtype), "empty": whole[:0]}
            theirs = {name: np.full_like(array, 8) for name, array in mine.items()}
            op = second.start(theirs, 3, gather={"a": 1})
            result = first.average(mine)
            self.assertEqual(op.wait().id, result.id)
            self.assertEqual(whole.tolist(), [[0] * 3, [6] * 3, [6] * 3, [0] * 3])
            self.assertEqual(theirs["scalar"], 6)
            other = result.members[1 - result.own_index]
            self.assertEqual((other.weight, other.gather), (3, {"a": 1}))

    def test_an_aggregator_takes_the_median(self):
        options = {"group_size": 3, "aggregator": hive.Aggregator(hive.Rule.MEDIAN)}
        averagers = [hive.Averager(node, "test", **options) for node in self.swarm(3)]
        arrays = [np.full(2, value) for value in (1.0, 2.0, 900.0)]
        for op in [each.start(array) for each, array in zip(averagers, arrays, strict=True)]:
            op.wait()
        self.assertEqual(arrays[2].tolist(), [2, 2])
        with self.assertRaisesRegex(TypeError, "hive.Aggregator"):
            hive.Averager(*self.swarm(1), "test", aggregator=hive.Rule.MEDIAN)

    def test_dicts_match_in_any_order_and_keep_their_integers(self):
        first, second = self.averagers(2)
        mine = {"w": np.zeros(2), "count": np.array(1), "b": np.ones(1)}
        theirs = {"b": np.full(1, 3.0), "w": np.full(2, 8.0), "count": np.array(5)}
        op = second.start(theirs)
        first.average(mine)
        op.wait()
        self.assertEqual([array.tolist() for array in mine.values()], [[4, 4], 1, [2]])

    def test_a_codec_sends_less_and_leaves_the_same_bits(self):
        first, second = self.averagers(2)
        mine, theirs = np.random.default_rng(1).random((2, 10_000), np.float32)
        mean = (mine + theirs) / 2
        op = second.start(theirs, codec=hive.Codec.BITS_8)
        self.assertLess(first.average(mine, codec=hive.Codec.BITS_8).sent_bytes, mine.nbytes / 3)
        op.wait()
        self.assertEqual(mine.tobytes(), theirs.tobytes())
        np.testing.assert_allclose(mine, mean, atol=0.01)

    def test_a_c_peer_averages_with_a_python_peer(self):
        (node,) = self.swarm(1)
        values = np.array([1, 2, 3], np.float32)
        with hive.Averager(node, "example", group_size=2) as averager:
            op = averager.start(values)
            command = [ROOT / "build/average", "3", node.address]
            output = subprocess.check_output(command, text=True, timeout=TIMEOUT_SECONDS)
            op.wait()
        self.assertEqual(output.splitlines()[-1], "2 4 6")
        self.assertEqual(values.tolist(), [2, 4, 6])

    def test_what_cannot_be_written_in_place_is_refused(self):
        averager, _ = self.averagers(2)
        for error, text, tensors in [
            (ValueError, "tensor 'a' is not contiguous", {"a": np.zeros((2, 2)).T}),
            (ValueError, "aligned", np.zeros(9, np.uint8)[1:].view(np.float64)),
            (ValueError, "read-only", np.frombuffer(bytes(8))),
            (TypeError, ">f4", np.zeros(2, ">f4")),
            (TypeError, "tensor 0 is a float", [1.0]),
            (hive.Error, "i32", np.zeros(2, np.int32)),
            (hive.Error, "i32", {"only": np.zeros(2, np.int32)}),
            (TypeError, "tensor 'rate' is a float", {"w": np.zeros(2), "rate": 0.1}),
            (hive.Error, "dimensions", np.zeros((1,) * 9)),
        ]:
            self.assertRaisesRegex(error, text, averager.average, tensors)
        with self.assertRaisesRegex(TypeError, "codec is one of hive.Codec.NONE, hive.Codec.BF16"):
            averager.average(np.zeros(2), codec="8bit")

    def test_an_op_keeps_its_tensors_alive_until_it_is_dropped(self):
        averager, _ = self.averagers(2)
        values = np.zeros(3)
        alive = weakref.ref(values)
        op = averager.start(values)
        del values
        gc.collect()
        self.assertIsNotNone(alive())
        del op
        self.assertIsNone(alive())

    def test_closing_the_averager_ends_its_ops(self):
        averager, _ = self.averagers(2)
        op = averager.start(np.zeros(3))
        averager.close()
        with self.assertFails(Status.CLOSED):
            op.wait()

    def test_ctrl_c_cancels_a_round_and_the_next_one_works(self):
        first, second = self.averagers(2)
        values = np.ones(3)
        with self.assertInterrupted():
            first.average(values, tag=1)
        self.assertEqual(values.tolist(), [1, 1, 1])
        op = second.start(np.full(3, 3.0), tag=2)
        first.average(values, tag=2)
        op.wait()
        self.assertEqual(values.tolist(), [2, 2, 2])


class CollectiveTest(Case):
    def ranks(self, size):
        return [
            self.enterContext(hive.Averager(node, "test", group_size=size, rank=size - 1 - index))
            for index, node in enumerate(self.swarm(size))
        ][::-1]

    def run_on(self, averagers, operation, tensors, outs=None, **options):
        pairs = zip(averagers, tensors, outs or [None] * len(tensors), strict=True)
        ops = [
            each.start_collective(operation, tensor, out, **options) for each, tensor, out in pairs
        ]
        return [op.wait() for op in ops]

    def test_each_operation_follows_the_ranks(self):
        averagers = self.ranks(3)
        given = np.arange(18, dtype=np.int16).reshape(3, 6) % 7
        for operation, expected in [
            (Operation.SUM, given.sum(0)),
            (Operation.MIN, given.min(0)),
            (Operation.MAX, given.max(0)),
            (Operation.BROADCAST, given[2]),
        ]:
            tensors = given.copy()
            self.run_on(
                averagers, operation, [{"b": row[:2], "a": row[2:]} for row in tensors], root=2
            )
            self.assertEqual(tensors.tolist(), [expected.tolist()] * 3)
        wholes, parts = np.zeros((3, 3, 6), np.int16), np.zeros((3, 2), np.int16)
        rounds = self.run_on(averagers, Operation.GATHER, given, list(wholes))
        self.assertEqual(wholes.tolist(), [given.tolist()] * 3)
        self.assertEqual([each.members[each.own_index].rank for each in rounds], [0, 1, 2])
        self.run_on(averagers, Operation.SUM, given, list(parts), scatter=True)
        self.assertEqual(parts.ravel().tolist(), given.sum(0).tolist())
        self.run_on(averagers, Operation.BARRIER, [()] * 3)

    def test_an_out_of_another_size_dtype_or_name_is_refused(self):
        call, data = self.ranks(2)[0].collective, np.zeros(4)
        self.assertRaisesRegex(ValueError, "needs 8", call, Operation.GATHER, data, np.zeros(4))
        self.assertRaisesRegex(
            ValueError, "needs 2", call, Operation.SUM, data, np.zeros(1), scatter=True
        )
        self.assertRaisesRegex(ValueError, "needs 4", call, Operation.SUM, data, np.zeros(3))
        self.assertRaisesRegex(TypeError, "float32", call, Operation.SUM, data, np.zeros(4, "f"))
        self.assertRaisesRegex(ValueError, "names", call, Operation.SUM, {"a": data}, {"b": data})
        self.assertRaisesRegex(TypeError, "Operation.SUM", call, "sum", data)
