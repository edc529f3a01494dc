"""Timing rudac and its peers in turn, and the rows that benchmarks yield."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

#: Thread pools spin for a while after a call. This pause keeps one contender's from slowing the next.
_PAUSE = 0.01
_MIN_ROUNDS = 9
#: A round with several peers takes longer, so fewer have to do.
_MIN_CONTEST_ROUNDS = 5
#: After each trial round, the peers that are so many times slower than the best are dropped.
_TRIAL_MARGINS = 3, 1.5
#: Short calls are noisy, and cheap, so a trial round is repeated for this many seconds.
_TRIAL_SECONDS = 0.2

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
    #: The fastest of the peers, which is the one that `figure` and `peer` are of.
    peer_name: str | None = None
    #: Our speed as a share of the machine's `limit`, which is "FMA" or "memory".
    share: float | None = None
    limit: str | None = None

    @property
    def missed(self) -> bool:
        is_low = self.floor is not None and self.figure < self.floor
        is_high = self.ceiling is not None and self.figure >= self.ceiling
        return is_low or is_high

    def cells(self) -> tuple[str, str, str, str]:
        """The text under each column of `TABLE_HEADER`."""
        detail = self.note or f"{_number(self.ours)} against {_number(self.peer)} {self.measure}"
        if self.peer_name is not None:
            detail += f" ({self.peer_name})"
        if self.share is not None:
            detail += f", {self.share:.0%} of the {self.limit} limit"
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


class Outcome(NamedTuple):
    """The median seconds of a call, and the median over rounds of the peer's time divided by ours."""

    our_time: float
    peer_time: float
    ratio: float
    peer_name: str | None = None

    @classmethod
    def of_times(cls, ours: Sequence[float], theirs: Sequence[float], peer_name: str | None = None) -> "Outcome":
        ratio = statistics.median(their_time / our_time for our_time, their_time in zip(ours, theirs, strict=True))
        return cls(statistics.median(ours), statistics.median(theirs), ratio, peer_name)

    @classmethod
    def against_fastest(cls, ours: Sequence[float], peers: Iterable[tuple[str, Sequence[float]]]) -> "Outcome":
        outcomes = [cls.of_times(ours, theirs, name) for name, theirs in peers]
        return min(outcomes, key=lambda outcome: outcome.ratio)

    def row(self, case: str, floor: float | None, flops: float = 0) -> Row:
        """The detail is rates if there are `flops`, or else times."""
        if flops:
            measure, factor = ("TFLOP/s", 1e12) if flops / self.peer_time > 1e13 else ("GFLOP/s", 1e9)
            ours, peer = round(flops / self.our_time / factor), round(flops / self.peer_time / factor)
        else:
            measure, ours, peer = "ms", self.our_time * 1e3, self.peer_time * 1e3
        return Row(case, self.ratio, "x", floor, ours=ours, peer=peer, measure=measure, peer_name=self.peer_name)


def _take_turns(
    calls: Sequence[Callable[[], object]], seconds: float, min_rounds: int, pause: float, repeats: int = 1
) -> list[list[float]]:
    """Each call's time in each round. The order is reversed after a round."""
    times: list[list[float]] = [[] for _ in calls]
    turns = list(zip(calls, times, strict=True))
    end = time.perf_counter() + seconds
    while len(times[0]) < min_rounds or time.perf_counter() < end:
        for call, call_times in turns:
            time.sleep(pause)
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            call_times.append((time.perf_counter() - start) / repeats)
        turns.reverse()
    return times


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
    return Outcome.of_times(*_take_turns([ours, peer], seconds, _MIN_ROUNDS, pause)).row(case, floor, flops)


def _shortlist(peers: Mapping[str, Callable[[], object]], pause: float, repeats: int) -> list[str]:
    """The peers that may be the fastest, by their best times in a few trials."""
    names, best = list(peers), dict.fromkeys(peers, math.inf)
    for margin in _TRIAL_MARGINS:
        if len(names) > 1:
            times = _take_turns([peers[name] for name in names], _TRIAL_SECONDS, 1, pause, repeats)
            best = {name: min(best[name], *trials) for name, trials in zip(names, times, strict=True)}
            names = [name for name in names if best[name] <= margin * min(best.values())]
    return names


def contest(
    ours: Callable[[], object],
    peers: Mapping[str, Callable[[], object]],
    seconds: float,
    repeats: int = 1,
    pause: float = _PAUSE,
) -> Outcome:
    """The outcome against the peer that gives the lowest ratio. A turn is `repeats` calls in a row.

    Every contender must have been called once already, as checking its result does.
    """
    names = _shortlist(peers, pause, repeats)
    calls = [ours, *(peers[name] for name in names)]
    our_times, *peer_times = _take_turns(calls, seconds, _MIN_CONTEST_ROUNDS, pause, repeats)
    return Outcome.against_fastest(our_times, zip(names, peer_times, strict=True))
