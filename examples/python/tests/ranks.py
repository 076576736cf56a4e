"""Runs a scene in a process for each rank, on either backend."""

import multiprocessing
import os
import signal
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import hive.torch  # noqa: F401
from support import TIMEOUT_SECONDS, Case

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch", "torch._dynamo"])


def run_rank(scene, backend, rank, size, port, folder, options):
    signal.alarm(TIMEOUT_SECONDS)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)  # of the names that most programs still use
    store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=TIMEOUT_SECONDS))
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, **options)
    torch.save(scene(rank, size), f"{folder}/{rank}")
    if dist.is_initialized():
        dist.destroy_process_group()


class RanksCase(Case):
    def play(self, scene, size=2, backend="hive", victim=None, **options):
        """Returns what the scene returns on each rank that gets so far. The victim need not end."""
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        folder = self.enterContext(tempfile.TemporaryDirectory())
        processes = []
        for rank in range(size):
            arguments = (scene, backend, rank, size, store.port, folder, options)
            processes.append(PROCESSES.Process(target=run_rank, args=arguments))
            processes[-1].start()
            self.addCleanup(processes[-1].kill)
        others = [rank for rank in range(size) if rank != victim]
        for rank in others:
            processes[rank].join()
            self.assertEqual(processes[rank].exitcode, 0)
        return [torch.load(file) for file in sorted(Path(folder).iterdir())]
