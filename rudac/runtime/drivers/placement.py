"""Whether a call on the CPU runs on the caller's thread alone, or with other workers.

What the others cost depends on the machine, on whether they are asleep, and on what else runs there. So for calls of
about that length, both ways are timed.
"""

import math
from typing import NamedTuple


class Costs(NamedTuple):
    """Of one kind of workers, in seconds."""

    #: Shorter calls never gain from them, and those that take them longer than `long` always do.
    brief: float
    long: float
    #: What they cost beyond the timed call: the Python that follows it runs with cold caches.
    cold_caches: float


#: The caller works too, and waits for no helper that is late.
TEAM = Costs(25e-6, 150e-6, 1e-6)
#: The caller wakes them, sleeps, and is woken by them.
IREE_WORKERS = Costs(80e-6, 600e-6, 30e-6)

#: A round of timing ends when its best call has stood for so many. Data can take ten calls to settle in the caches.
_ROUND = 4
#: The slower way is tried again once the faster has run for as long as so many of its shortest rounds would take.
_RETRY_AFTER = 40
#: Until there are timings, calls on up to so many elements stay on the caller's thread.
_SMALL = 1 << 14


class Placement:
    """The choice for one module's calls of about one size. Costs are in seconds for each element."""

    def __init__(self, size: int, costs: Costs) -> None:
        self.brief, self._long, self._cold_caches = costs
        self.on_caller = size <= _SMALL
        #: The least cost in this round, and the calls for which it has stood.
        self._best = math.inf
        self._calls_since_best = 0
        #: What the other way cost when it was last tried, and the total cost of the calls since then.
        self._other_cost = 0.0
        self._spent = 0.0

    def record(self, seconds: float, size: int) -> None:
        if seconds > self._long and not self.on_caller:
            return
        size = max(size, 1)
        cost = (seconds if self.on_caller else seconds + self._cold_caches) / size
        self._spent += cost
        if cost < self._best:
            self._best = cost
            self._calls_since_best = 0
        self._calls_since_best += 1
        # One very long call is evidence enough.
        if self._calls_since_best >= _ROUND or seconds >= 4 * self._long:
            self._end_round(size)

    def _end_round(self, size: int) -> None:
        cost = self._best
        self._best = math.inf
        may_gain = cost * size > self.brief if self.on_caller else cost * size < self._long
        is_due = self._spent > _RETRY_AFTER * _ROUND * self._other_cost
        if may_gain and (self._other_cost < cost or is_due):
            self.on_caller = not self.on_caller
            self._other_cost = cost
            self._spent = 0.0
