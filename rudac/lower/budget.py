"""Limits on the code that goes to IREE, whose time and memory grow faster than a function does.

Sizes are in instructions. The weights make the slowest code that was measured at a limit compile in under a minute.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from rudac.errors import CompileError, Location

FUNCTION_SIZE, MODULE_SIZE = 80_000, 240_000
#: What these count for, besides the instructions in them.
BRANCH, LOOP, MASKED_ACCESS, KERNEL = 10, 20, 30, 100
#: A gather, a scatter or an integer division, which LLVM writes out for each lane.
BY_LANE = 100
#: A kernel that equals an earlier one is only written out again, which is so many times as fast as compiling it.
REPEAT_DISCOUNT = 16
#: Much of what distributing a tile kernel computes is folded or shared. Past so many times the limit, it gives up.
APPLIED_FOR_EACH_KEPT = 3


def scaled(limit: int) -> int:
    setting = os.environ.get("RUDAC_CODE_LIMIT") or "1"
    if not setting.isdecimal() or not int(setting):
        raise CompileError(f"RUDAC_CODE_LIMIT must be a positive integer, not {setting!r}")
    return limit * int(setting)


class TooLarge(Exception):
    """Its argument is the limit. `refusing` turns it into an error that says what has passed it."""


@contextmanager
def refusing(what: str, location: Location | None = None) -> Iterator[None]:
    try:
        yield
    except TooLarge as error:
        remedy = "unroll less, loop with range(), or split it; RUDAC_CODE_LIMIT=2 doubles the limit"
        raise CompileError(f"{what} comes to more than {error.args[0]:,} instructions", remedy, location) from None
