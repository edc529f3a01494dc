"""Sharing a launch's cubes out among workers.

The cubes go in rounds, each of which has one chunk for every queue. Chunks shrink, so that workers finish together. A
worker empties its own queue, and then takes from the others. So from one launch to the next, the same cubes mostly run
on the core that has their data in its cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rudac.ir.dtypes import BOOL, I64
from rudac.lower.mlir.atomics import through_pointer
from rudac.lower.mlir.code import Register, select
from rudac.lower.mlir.pointers import as_pointer, load_word, store_word
from rudac.targets.cpus import CACHE_LINE

#: A worker takes about one part in so many of what is left of its share.
CHUNKS_PER_SHARE = 8


class Schedule(NamedTuple):
    """What a worker is told, as four words in memory."""

    #: The address of the first queue's count of the cubes that have been taken. Each has a cache line.
    counters: Register
    queues: Register
    #: The worker's own queue.
    home: Register
    #: A chunk is one part in so many of what is left in a queue.
    parts: Register

    @classmethod
    def load(cls, address: Register) -> "Schedule":
        return cls(*(load_word(address + at * I64.itemsize) for at in range(len(cls._fields))))

    def store(self, address: Register) -> Register:
        for at, word in enumerate(self):
            store_word(address + at * I64.itemsize, word)
        return address


@contextmanager
def take_cubes(schedule: Schedule, total: Register) -> Iterator[Register]:
    """What is emitted inside runs for each cube that this worker takes. Gives the cube's number."""
    code, queues = total.code, schedule.queues
    length = (total - 1) // queues + 1
    state = [code.constant(True, BOOL), schedule.home]
    with code.while_loop(state):
        _, queue = state
        counter = as_pointer(schedule.counters + queue * CACHE_LINE)
        taken = code.value(f"llvm.load {counter} atomic monotonic <alignment = 8> : !llvm.ptr -> i64", I64)
        has_more = taken < length
        count = (length - taken - 1) // schedule.parts + 1
        (is_mine,) = code.if_else(
            has_more, lambda: [through_pointer(counter, "cas", taken, taken + count).equals(taken)], lambda: [has_more]
        )
        first = taken * queues + queue * count
        last = select(count < total - first, first + count, total)
        with code.for_loop(first, select(is_mine, last, first)) as cube:
            yield cube
        following = select(queue + 1 < queues, queue + 1, 0)
        state[:] = has_more | following.differs(schedule.home), select(has_more, queue, following)
