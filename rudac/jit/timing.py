"""`rd.benchmark`."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

from rudac.errors import ArgumentError
from rudac.runtime import devices
from rudac.runtime.interop import torch_tensors

_LEAST_CALLS = 3


@dataclass(frozen=True)
class Timing:
    """Seconds for one call, over so many `calls`. As a float, it is the median."""

    median: float
    best: float
    worst: float
    calls: int

    def __float__(self) -> float:
        return self.median

    def __str__(self) -> str:
        if self.median >= 1:
            unit, factor = "s", 1.0
        elif self.median >= 1e-3:
            unit, factor = "ms", 1e3
        else:
            unit, factor = "us", 1e6
        median, best, worst = (f"{seconds * factor:.1f}" for seconds in (self.median, self.best, self.worst))
        return f"{median} {unit} (from {best} to {worst}, in {self.calls} calls)"


def _synchronize() -> None:
    """On CUDA, neither our launches nor torch's wait until they are done."""
    torch_tensors.synchronize()
    devices.synchronize()


def benchmark(
    function: Callable[[], object], seconds: float = 0.5, *, setup: Callable[[], object] | None = None
) -> Timing:
    """Time calls of a function for about `seconds`. A first call, which may compile, does not count.

    `setup` runs before each call, and is not timed.
    """
    if not callable(function):
        raise ArgumentError(f"rd.benchmark times a function, not {function!r}", "write rd.benchmark(lambda: f(x))")
    if not (isinstance(seconds, int | float) and 0 <= seconds < float("inf")):
        raise ArgumentError(f"'seconds' must be a finite number that is not negative, not {seconds!r}")

    def timed() -> float:
        if setup:
            setup()
        _synchronize()
        start = perf_counter()
        function()
        _synchronize()
        return perf_counter() - start

    timed()
    times: list[float] = []
    end = perf_counter() + seconds
    while len(times) < _LEAST_CALLS or perf_counter() < end:
        times.append(timed())
    return Timing(statistics.median(times), min(times), max(times), len(times))
