"""Whether a call on the CPU runs on the caller's thread or on the workers.

Waking the workers, and being woken by them, costs from 30 to 300 microseconds, depending on the machine and on what
else runs there. So for calls of about that length, both ways are timed.
"""

#: In seconds. Shorter calls never gain from the workers, and those that take the workers longer always do.
_BRIEF, _LONG = 80e-6, 600e-6
#: A way is judged by the best of so many calls, since the first finds its data in other cores' caches.
_ROUND = 4
#: The slower way is tried again after so many of its own rounds' time.
_PATIENCE = 40


class Placement:
    """The choice for one module's calls of about one size. Costs are in seconds for each element."""

    def __init__(self, size: int) -> None:
        self.on_caller = size <= 1 << 14
        self._round: list[float] = []
        self._other_cost = self._spent = 0.0

    def record(self, seconds: float, size: int) -> None:
        size = max(size, 1)
        self._round.append(seconds / size)
        if len(self._round) < _ROUND and seconds < 4 * _LONG:
            return
        costs, self._round = self._round, []
        cost, self._spent = min(costs), self._spent + sum(costs)
        may_gain = cost * size > _BRIEF if self.on_caller else cost * size < _LONG
        if may_gain and (self._other_cost < cost or self._spent > _PATIENCE * _ROUND * self._other_cost):
            self.on_caller, self._other_cost, self._spent = not self.on_caller, cost, 0.0
