"""Timing rudac and a peer in turn, and the rows that benchmarks yield."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

#: Thread pools spin for a while after a call. This pause keeps one contender's from slowing the next.
_PAUSE = 0.01
_MIN_ROUNDS = 9

TABLE_HEADER = "| case | detail | figure | target |\n|---|---|---|---|"


@dataclass(frozen=True)
class Row:
    """`figure`, in `unit`, meets its target if it is at least `floor`, and below `ceiling`.

    A comparison also has what each side measured, `ours` and `peer`, in `measure`. Any other row has a `note`.
    """

    case: str
    figure: float
    unit: str
    floor: float | None = None
    ceiling: float | None = None
    ours: float | None = None
    peer: float | None = None
    measure: str | None = None
    #: The largest error of our result against f64.
    error: float | None = None
    note: str | None = None

    @property
    def missed(self) -> bool:
        is_low = self.floor is not None and self.figure < self.floor
        is_high = self.ceiling is not None and self.figure >= self.ceiling
        return is_low or is_high

    def cells(self) -> tuple[str, str, str, str]:
        """The text under each column of `TABLE_HEADER`."""
        detail = self.note or f"{_number(self.ours)} against {_number(self.peer)} {self.measure}"
        if self.error is not None:
            detail += f", error {self.error:.0e}"
        figure = f"{self.figure:.2f}" if self.unit in ("x", "s") else f"{self.figure:.0f}"
        figure += self.unit if self.unit in ("x", "") else f" {self.unit}"
        target = ""
        if self.floor is not None:
            target = f">= {self.floor}"
        elif self.ceiling is not None:
            target = f"< {self.ceiling}"
        if self.missed:
            target += ", **missed**"
        return self.case, detail, figure, target


def _number(value: float | None) -> str:
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def case_name(name: str, **flags: bool) -> str:
    """The name, followed by those of the flags that are set."""
    return ", ".join([name, *(flag for flag, is_set in flags.items() if is_set)])


def report(machine: str, rows: Iterable[Row]) -> bool:
    """Print a table, a row at a time, and return whether a target was missed."""
    print(f"{machine}\n\n{TABLE_HEADER}")
    missed = False
    for row in rows:
        case, detail, figure, target = row.cells()
        print(f"| {case:<50} | {detail:<36} | {figure:>7} | {target:<18} |", flush=True)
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
    ours()
    peer()
    our_times: list[float] = []
    peer_times: list[float] = []
    turns = [(ours, our_times), (peer, peer_times)]
    end = time.perf_counter() + seconds
    while len(our_times) < _MIN_ROUNDS or time.perf_counter() < end:
        for call, times in turns:
            times.append(_timed(call, pause))
        turns.reverse()

    ratio = statistics.median(theirs / mine for mine, theirs in zip(our_times, peer_times, strict=True))
    our_time, peer_time = statistics.median(our_times), statistics.median(peer_times)
    if not flops:
        return Row(case, ratio, "x", floor, ours=our_time * 1e3, peer=peer_time * 1e3, measure="ms")
    measure, factor = ("TFLOP/s", 1e12) if flops / peer_time > 1e13 else ("GFLOP/s", 1e9)
    our_rate, peer_rate = round(flops / our_time / factor), round(flops / peer_time / factor)
    return Row(case, ratio, "x", floor, ours=our_rate, peer=peer_rate, measure=measure)
