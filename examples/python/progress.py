"""A progress bar, and a curve that is written as CSV or SVG."""

import math
import sys
import time
from pathlib import Path
from typing import NamedTuple

TICKS = 5
LEFT, TOP, WIDTH, HEIGHT = 64, 16, 540, 300  # of the plot, in pixels


class ProgressBar:
    """Redraws one line on a terminal, and elsewhere prints ten."""

    def __init__(self, unit: str, total: int, first: int | None = None) -> None:
        """With no `first`, the pace is timed from the first call of show()."""
        self._unit = unit
        self._total = total
        self._first = first
        self._shown = first or 0
        self._start = time.monotonic()

    def show(self, count: int, text: str) -> None:
        terminal = sys.stderr.isatty()
        lines = self._total if terminal else 10
        if count * lines // self._total <= self._shown * lines // self._total:
            return
        self._shown = count
        bar = "#" * min(20 * count // self._total, 20)
        line = f"[{bar:.<20}] {self._unit} {count} of {self._total}   {text}"
        if self._first is None:
            self._first, self._start = count, time.monotonic()
        else:
            pace = (time.monotonic() - self._start) / (count - self._first)
            line += f"   {pace * max(self._total - count, 0):.0f} s left"
        end = "\r" if terminal and count < self._total else "\n"
        print(line + ("\x1b[K" if terminal else "") + end, end="", file=sys.stderr, flush=True)


class Point(NamedTuple):
    round: int
    loss: float
    accuracy_percent: float


class Curve:
    """Writes its files at once, so that a bad path costs no training, and after each point."""

    def __init__(self, rounds: int, csv: Path | None, svg: Path | None) -> None:
        self._rounds = rounds
        self._files = {csv: self._as_csv, svg: self._as_svg}
        self._points: list[Point] = []
        self._write()

    def add(self, point: Point) -> None:
        """A run that has gone back to an earlier round loses the points after it."""
        self._points = [*(each for each in self._points if each.round < point.round), point]
        self._write()

    def _write(self) -> None:
        for path, lines in self._files.items():
            if path:
                path.write_text("\n".join([*lines(), ""]))

    def _as_csv(self) -> list[str]:
        rows = [f"{p.round},{p.loss:.4f},{p.accuracy_percent:.2f}" for p in self._points]
        return ["round,held_out_loss,accuracy_percent", *rows]

    def _as_svg(self) -> list[str]:
        points = [each for each in self._points if math.isfinite(each.loss)]
        ceiling = math.ceil(2 * max([0.5, *(each.loss for each in points)])) / 2
        across, down = WIDTH / self._rounds, HEIGHT / ceiling
        places = " ".join(
            f"{LEFT + across * p.round:.1f},{TOP + HEIGHT - down * p.loss:.1f}" for p in points
        )
        return [
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 640 364'"
            " font-family='sans-serif' font-size='12' text-anchor='middle'>",
            "<title>Held-out loss by round</title><rect width='100%' height='100%' fill='white'/>",
            *self._axes(ceiling),
            f"<polyline fill='none' stroke='#c60' stroke-width='2' points='{places}'/></svg>",
        ]

    def _axes(self, ceiling: float) -> list[str]:
        bottom = TOP + HEIGHT
        parts = [
            f"<text x='{LEFT + WIDTH // 2}' y='{bottom + 38}'>round</text>",
            f"<text transform='translate(18 {bottom // 2}) rotate(-90)'>held-out loss</text>",
        ]
        for share in (tick / TICKS for tick in range(TICKS + 1)):
            x, y = round(LEFT + WIDTH * share), round(bottom - HEIGHT * share)
            parts.append(f"<path d='M{LEFT} {y}h{WIDTH}' stroke='#ddd'/>")
            parts.append(f"<text x='{LEFT - 20}' y='{y + 4}'>{ceiling * share:.3g}</text>")
            parts.append(f"<text x='{x}' y='{bottom + 18}'>{self._rounds * share:g}</text>")
        return parts
