"""What the numbers that host code reports stand for. `rudac.ir.signature` says which it sends."""

from collections.abc import Iterable, Sequence

from rudac.errors import RudacError
from rudac.ir.signature import UNNUMBERED
from rudac.runtime import profiling
from rudac.runtime.drivers.interface import Module


def failure_at(module: Module, first: int, with_values: int, values: Sequence[int]) -> RudacError:
    """The error for the lowest site at which a call has failed. The values are those of the site `with_values`."""
    return module.sites[with_values if module.sites[first].value_count else first].error(values)


def record_launches(module: Module, report: Iterable[int]) -> None:
    """Add the launches that a module has timed to the open profiles."""
    numbers = iter(report)
    for kernel, site, nanoseconds in zip(numbers, numbers, numbers, strict=True):
        location = None if site == UNNUMBERED else module.sites[site].location
        if kernel != UNNUMBERED:
            profiling.record(module.kernels[kernel], nanoseconds / 1e9, location)
