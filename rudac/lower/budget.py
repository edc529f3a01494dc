"""Limits on the code that goes to IREE, whose time and memory grow faster than a function does.

Sizes are in instructions. The weights make the slowest code that was measured at a limit compile in under a minute.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from rudac.errors import CompileError, Location

#: The limits on one function, and on one target's part of a module.
FUNCTION_SIZE = 80_000
MODULE_SIZE = 240_000

#: What each of these is charged, besides the instructions in it.
BRANCH = 10
LOOP = 20
MASKED_ACCESS = 30
KERNEL = 100
#: The charge for a gather, a scatter or an integer division, which LLVM writes out for each lane.
BY_LANE = 100

#: A kernel that equals an earlier one is written but not compiled, so its size is divided by this.
REPEAT_DISCOUNT = 16
#: Distributing a tile kernel folds or shares many of the ops that it makes. It gives up once it has made so many times
#: the limit.
APPLIED_FOR_EACH_KEPT = 3


def scaled(limit: int) -> int:
    """A limit, times the factor that the user has set."""
    setting = os.environ.get("RUDAC_CODE_LIMIT") or "1"
    if not setting.isdecimal() or int(setting) == 0:
        raise CompileError(f"RUDAC_CODE_LIMIT must be a positive integer, not {setting!r}")
    return limit * int(setting)


class TooLarge(Exception):
    """Some code has passed a limit. `refusing` turns this into an error that says which code."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self.limit = limit


@contextmanager
def refusing(what: str, location: Location | None = None) -> Iterator[None]:
    try:
        yield
    except TooLarge as error:
        remedy = "unroll less, loop with range(), or split it; RUDAC_CODE_LIMIT=2 doubles the limit"
        raise CompileError(f"{what} comes to more than {error.limit:,} instructions", remedy, location) from None
