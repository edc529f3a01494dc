"""Timing contenders in turn, and the rows of the table."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

#: Thread pools spin for a while after a call. This pause keeps one contender's from slowing the next.
_PAUSE = 0.01
_MIN_ROUNDS = 9


@dataclass(frozen=True)
class Row:
    """`figure` meets its target if it is at least `floor`, and below `ceiling`."""

    case: str
    detail: str
    figure: float
    unit: str
    floor: float | None = None
    ceiling: float | None = None

    @property
    def missed(self) -> bool:
        return self.figure < (self.floor or 0) or (self.ceiling is not None and self.figure >= self.ceiling)

    def __str__(self) -> str:
        target = f">= {self.floor}" if self.floor else f"< {self.ceiling}" if self.ceiling else ""
        figure = f"{self.figure:.2f}" if self.unit in ("x", " s") else f"{self.figure:.0f}"
        verdict = target + " MISSED" * self.missed
        return f"| {self.case:<50} | {self.detail:<36} | {figure + self.unit:>7} | {verdict:<13} |"


def report(machine: str, rows: Iterable[Row]) -> bool:
    """Print a table, and return whether a target was missed."""
    print(f"{machine}\n\n| case | detail | figure | target |\n|---|---|---|---|")
    missed = False
    for row in rows:
        print(row, flush=True)
        missed |= row.missed
    return missed


def _timed(call: Callable[[], object], pause: float) -> float:
    time.sleep(pause)
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def race(
    case: str,
    ours: Callable[[], object],
    peer: Callable[[], object],
    seconds: float,
    floor: float | None,
    flops: float = 0,
    pause: float = _PAUSE,
) -> Row:
    """The figure is the median, over rounds, of the peer's time divided by ours. They take turns to go first."""
    ours(), peer()
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < _MIN_ROUNDS or time.perf_counter() < end:
        order = -1 if len(rounds) % 2 else 1
        rounds.append([_timed(call, pause) for call in (ours, peer)[::order]][::order])
    mine, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    prefix, factor = ("T", 1e12) if flops / theirs > 1e13 else ("G", 1e9)
    detail = f"{flops / mine / factor:.0f} against {flops / theirs / factor:.0f} {prefix}FLOP/s"
    detail = detail if flops else f"{mine * 1e3:.2f} against {theirs * 1e3:.2f} ms"
    return Row(case, detail, statistics.median(b / a for a, b in rounds), "x", floor)
