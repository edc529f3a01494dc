"""Whether a call on the CPU runs on the caller's thread or on the workers.

Waking the workers, and being woken by them, costs from 30 to 300 microseconds, depending on the machine and on what
else runs there. So for calls of about that length, both ways are timed.
"""

import math

#: In seconds. Shorter calls never gain from the workers, and those that take the workers longer always do.
_BRIEF, _LONG = 80e-6, 600e-6
#: What the workers cost beyond the timed call: the Python that follows it runs with cold caches.
_AFTERMATH = 30e-6
#: A way is judged by its best call, once that has stood for so many. Data can take ten to settle in the caches.
_ROUND = 4
#: The slower way is tried again after so many of its own shortest rounds' time.
_PATIENCE = 40


class Placement:
    """The choice for one module's calls of about one size. Costs are in seconds for each element."""

    def __init__(self, size: int) -> None:
        self.on_caller = size <= 1 << 14
        self._best, self._stood = math.inf, 0
        self._other_cost = self._spent = 0.0

    def record(self, seconds: float, size: int) -> None:
        size = max(size, 1)
        cost = (seconds if self.on_caller else seconds + _AFTERMATH) / size
        self._spent += cost
        self._best, self._stood = (cost, 1) if cost < self._best else (self._best, self._stood + 1)
        if self._stood < _ROUND and seconds < 4 * _LONG:
            return
        cost, self._best = self._best, math.inf
        may_gain = cost * size > _BRIEF if self.on_caller else cost * size < _LONG
        if may_gain and (self._other_cost < cost or self._spent > _PATIENCE * _ROUND * self._other_cost):
            self.on_caller, self._other_cost, self._spent = not self.on_caller, cost, 0.0
