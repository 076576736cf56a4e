"""What the tests share. Every node here stays on loopback."""

import os
import signal
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import hive

ROOT = Path(__file__).resolve().parents[3]
TIMEOUT_SECONDS = 300

for name in ("HIVE_PEERS", "HIVE_SECRET", "HIVE_PORT", "MASTER_ADDR", "WORLD_SIZE"):
    os.environ.pop(name, None)
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def together(*functions):
    """Runs each in a thread, and returns their results."""
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(function) for function in functions]]


class Case(unittest.TestCase):
    def swarm(self, size):
        first = self.enterContext(hive.Node())
        return [first] + [
            self.enterContext(hive.Node(peers=first.address)) for _ in range(size - 1)
        ]

    def averagers(self, size):
        options = {"group_size": size, "min_group_size": size}
        return [self.enterContext(hive.Averager(n, "test", **options)) for n in self.swarm(size)]

    @contextmanager
    def assertFails(self, status, text=""):
        with self.assertRaisesRegex(hive.Error, text) as caught:
            yield
        self.assertEqual(caught.exception.status, status)

    @contextmanager
    def assertInterrupted(self):
        """Presses Ctrl-C during the block, which must be a long wait."""
        # A shell has its background jobs ignore SIGINT.
        self.addCleanup(
            signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler)
        )
        timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
        with self.assertRaises(KeyboardInterrupt) as caught:
            try:
                timer.start()
                yield
            finally:
                timer.cancel()
        self.assertIsNone(caught.exception.__context__)
