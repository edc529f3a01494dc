"""Whether a call on the CPU runs on the caller's thread or on the workers.

Waking the workers, and being woken by them, costs from 30 to 300 microseconds, depending on the machine and on what
else runs there. So for calls of about that length, both ways are timed.
"""

import math

#: In seconds. Shorter calls never gain from the workers, and those that take the workers longer always do.
_BRIEF, _LONG = 80e-6, 600e-6
#: What the workers cost beyond the timed call: the Python that follows it runs with cold caches.
_COLD_CACHES = 30e-6
#: A round of timing ends when its best call has stood for so many. Data can take ten calls to settle in the caches.
_ROUND = 4
#: The slower way is tried again once the faster has run for as long as so many of its shortest rounds would take.
_RETRY_AFTER = 40
#: Until there are timings, calls on up to so many elements stay on the caller's thread.
_SMALL = 1 << 14


class Placement:
    """The choice for one module's calls of about one size. Costs are in seconds for each element."""

    def __init__(self, size: int) -> None:
        self.on_caller = size <= _SMALL
        #: The least cost in this round, and the calls for which it has stood.
        self._best = math.inf
        self._calls_since_best = 0
        #: What the other way cost when it was last tried, and the total cost of the calls since then.
        self._other_cost = 0.0
        self._spent = 0.0

    def record(self, seconds: float, size: int) -> None:
        size = max(size, 1)
        cost = (seconds if self.on_caller else seconds + _COLD_CACHES) / size
        self._spent += cost
        if cost < self._best:
            self._best = cost
            self._calls_since_best = 0
        self._calls_since_best += 1
        # One very long call is evidence enough.
        if self._calls_since_best >= _ROUND or seconds >= 4 * _LONG:
            self._end_round(size)

    def _end_round(self, size: int) -> None:
        cost = self._best
        self._best = math.inf
        may_gain = cost * size > _BRIEF if self.on_caller else cost * size < _LONG
        is_due = self._spent > _RETRY_AFTER * _ROUND * self._other_cost
        if may_gain and (self._other_cost < cost or is_due):
            self.on_caller = not self.on_caller
            self._other_cost = cost
            self._spent = 0.0
