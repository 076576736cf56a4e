"""The example, in processes of its own, on the real data."""

import gzip
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from support import ROOT, TIMEOUT_SECONDS, Case

EXAMPLE = ROOT / "examples/python/fashion.py"
sys.path.append(str(EXAMPLE.parent))
FLAGS = ["--steps", "40", "--batch-size", "32", "--target-batch-size", "64"]

# Workers are forked from a server that has imported torch once.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "torch._dynamo"])


def free_port_and_next():
    """A port for torch's store, with the one after it free for UDP and TCP."""
    while True:
        with (
            socket.socket() as store,
            socket.socket() as tcp,
            socket.socket(type=socket.SOCK_DGRAM) as udp,
        ):
            store.bind(("127.0.0.1", 0))
            port = store.getsockname()[1]
            try:
                tcp.bind(("127.0.0.1", port + 1))
                udp.bind(("127.0.0.1", port + 1))
            except (OSError, OverflowError):
                continue
            return port


def run_worker(pipe, flags, environment):
    import fashion

    os.dup2(pipe.fileno(), 1)
    os.environ.update(environment)
    signal.alarm(TIMEOUT_SECONDS)
    fashion.main(flags)


class FashionTest(Case):
    def start(self, *flags, **environment):
        reader, writer = PROCESSES.Pipe(duplex=False)
        with reader, writer:
            worker = PROCESSES.Process(
                target=run_worker, args=(writer, [*FLAGS, *flags], environment)
            )
            worker.start()
            self.addCleanup(worker.kill)
            return worker, self.enterContext(open(os.dup(reader.fileno())))

    def finish(self, *workers):
        outputs = [output.read() for _, output in workers]
        for worker, _ in workers:
            worker.join()
            self.assertEqual(worker.exitcode, 0, outputs)
        self.assert_two_equal_and_trained("".join(outputs))

    def assert_two_equal_and_trained(self, output):
        first, second = re.findall(r"sha256 ([0-9a-f]{64})", output)
        self.assertEqual(first, second)
        self.assertGreater(float(re.search(r"accuracy ([\d.]+)%", output)[1]), 65)

    def test_the_run_survives_the_kill_of_its_first_worker(self):
        killed, output = self.start("--min-peers", "2")
        survivor = self.start("--min-peers", "2", "--peers", output.readline().split()[-1])
        address = survivor[1].readline().split()[-1]
        self.assertRegex(output.readline(), "step 4 of 40   peers 2")
        killed.kill()
        killed.join()
        self.assertEqual(killed.exitcode, -signal.SIGKILL)
        self.finish(survivor, self.start("--min-peers", "2", HIVE_PEERS=address))

    def test_distributed_data_parallel(self):
        port = str(free_port_and_next())
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
        self.finish(*[self.start("--ddp", RANK=r, GLOO_SOCKET_IFNAME="lo", **shared) for r in "01"])

    def test_torchrun(self):
        port = free_port_and_next()
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", EXAMPLE, *FLAGS]
        result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn(f"listening on 127.0.0.1:{port + 1}", result.stdout)
        self.assert_two_equal_and_trained(result.stdout)

    def test_bad_data_is_explained(self):
        import fashion

        path = Path(self.enterContext(tempfile.TemporaryDirectory()), "labels.gz")
        self.assertRaisesRegex(SystemExit, "--data", fashion.read_idx, path, ())
        for data, text in [
            (b"text", "can't read"),
            (gzip.compress(b""), "cut short"),
            (gzip.compress(bytes([0, 0, 8, 1, 0, 0, 0, 2, 7])), "not an IDX file"),
        ]:
            path.write_bytes(data)
            self.assertRaisesRegex(SystemExit, text, fashion.read_idx, path, ())
