"""The contract between the runtime and a module's native host code, which does on the CPU what its entry points do.

Saved artifacts depend on all of it. So a change needs a new `NATIVE_ENTRY`, and older files then run without it.
"""

import ctypes
from enum import IntEnum

from rudac.ir.type_rules import MAX_SHOWN_VALUES

#: This function of a module takes a buffer that holds a `HostState`, and fills in its first three fields.
NATIVE_ENTRY = "__native_host"
#: Its reflection attribute of this name lists the C functions that the code calls, with spaces between them.
IMPORTS = "imports"
#: The number of lists in which the temporaries are planned.
PLAN_LISTS = 4

_Word = ctypes.c_int64


class HostState(ctypes.Structure):
    """What one loaded module and the runtime tell each other."""

    _fields_ = (
        # Both functions take this state and the arguments, and return an `Outcome`. The arguments are the address of
        # each one's words: a scalar's value, or a tensor's address and then its `Layout.packed`. `run` also takes an
        # address and a 0 for each result.
        ("run", _Word),
        ("find_sizes", _Word),
        # The address of the module's own table of its kernels and constants.
        ("table", _Word),
        # The address of the imports' addresses.
        ("imports", _Word),
        # The address of a seat in a team of threads. It opens with that of `fork(seat, body, frame, scratch, cubes)`.
        ("seat", _Word),
        # The address at which `find_sizes` leaves the sizes of all results in a row.
        ("sizes", _Word),
        # Unless it is negative, this file gets three words for each launch, as `LAUNCHES_MODULE` does.
        ("profile_file", _Word),
        # The address of the plan's lists, and the words that each of them has.
        ("lists", _Word),
        ("list_words", _Word),
        ("arena", _Word),
        ("arena_bytes", _Word),
        ("needed_bytes", _Word),
        # These three are the module's own.
        ("next_record", _Word),
        ("fault_record", _Word),
        ("outcome", _Word),
        # What `FAILURE_MODULE` would be told.
        ("failure", _Word * (2 + MAX_SHOWN_VALUES)),
    )


class Outcome(IntEnum):
    """After either of the last two, nothing has been written, and the call can be made again with more room."""

    DONE = 0
    FAILED = 1
    NEEDS_LONGER_LISTS = 2
    NEEDS_LARGER_ARENA = 3
