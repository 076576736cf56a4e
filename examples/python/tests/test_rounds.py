"""The examples of federated and split learning, briefly, and their curves."""

import io
import math
import re
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from support import ROOT, Case, together

sys.path.append(str(ROOT / "examples/python"))
import federated
import split

from progress import Curve, Point


class RoundsTest(Case):
    def setUp(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.csv, self.svg = folder / "curve.csv", folder / "curve.svg"

    def play(self, main, first, *others):
        """Returns the hashes that were printed."""
        common = [f"--peers={self.swarm(1)[0].address}", "--rounds=2", "--batches=25"]
        commands = [f"{first} --csv={self.csv} --svg={self.svg}", *others]
        with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
            together(*(partial(main, [*each.split(), *common]) for each in commands))
        self.assertRegex(output.getvalue(), r"\[#{20}\] round 2 of 2   test loss \d")
        rows = [line.split(",") for line in self.csv.read_text().splitlines()]
        self.assertEqual([row[0] for row in rows], ["round", "1", "2"])
        self.assertGreater(float(rows[-1][2]), 60)
        self.assertEqual(len(self.places()), 2)
        return re.findall(r"sha256 (\w{64})", output.getvalue())

    def places(self):
        return ElementTree.parse(self.svg).find("{*}polyline").get("points").split()

    def test_a_server_and_its_worker(self):
        first, second = self.play(federated.main, "server --group-size=1", "worker")
        self.assertEqual(first, second)

    def test_peers_in_two_stages(self):
        peer = "peer --aggregator=two-stage"
        first, second = self.play(federated.main, peer, f"{peer} --shard=1")
        self.assertEqual(first, second)

    def test_split_learning(self):
        self.play(split.main, "server --parallel", "client", "client --shard=1")

    def test_a_curve_goes_back_with_its_run_and_bears_a_loss_that_is_no_number(self):
        curve = Curve(4, self.csv, self.svg)
        for round, loss in ((1, 1.0), (3, 9.0), (2, math.nan), (3, 0.5)):
            curve.add(Point(round, loss, 50))
        self.assertEqual(self.places(), ["199.0,16.0", "469.0,166.0"])
        self.assertEqual(self.csv.read_text().split()[2:], ["2,nan,50.00", "3,0.5000,50.00"])
