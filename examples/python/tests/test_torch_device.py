"""Runs optimizer_cases.py in a process of its own, since its stand-in changes all of torch."""

import subprocess
import sys
from pathlib import Path

from support import TIMEOUT_SECONDS, Case


class OptimizerOnDeviceTest(Case):
    def test_the_cases_pass(self):
        command = [sys.executable, "-B", Path(__file__).with_name("optimizer_cases.py")]
        result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        self.assertEqual(result.returncode, 0, result.stderr)
