"""Finding out whether rudac or torch is faster on this machine."""

from collections.abc import Callable, Hashable
from time import perf_counter

from rudac.runtime.interop.torch_tensors import synchronize

#: Our call alone takes about so long, so what torch does sooner is not even compiled.
_TOO_BRIEF = 25e-6
#: A call that takes longer has little noise, and is repeated less.
_LONG = 0.05
_MORE_ROUNDS = 4
#: The race ends early once rudac is so many times faster.
_CLEAR_LEAD = 1.5

#: A verdict stands for the whole process, so that a call that is repeated gives the same bits.
_verdicts: dict[Hashable, bool] = {}


def _seconds(call: Callable[[], object]) -> float:
    synchronize()
    start = perf_counter()
    call()
    synchronize()
    return perf_counter() - start


def _race(ours: Callable[[], object], theirs: Callable[[], object]) -> bool:
    """By the best time of each, which leaves out most noise."""
    their_best = _seconds(theirs)
    if their_best < _LONG:
        their_best = min(their_best, _seconds(theirs))
    if their_best < _TOO_BRIEF:
        return False
    ours()  # It may compile.
    our_best = _seconds(ours)
    for _ in range(_MORE_ROUNDS if their_best < _LONG else 1):
        if their_best > _CLEAR_LEAD * our_best:
            break
        their_best, our_best = min(their_best, _seconds(theirs)), min(our_best, _seconds(ours))
    return our_best < their_best


def rudac_wins(kind: Hashable, ours: Callable[[], object], theirs: Callable[[], object]) -> bool:
    """Both calls compute the same, and change nothing. Calls of one `kind` are raced once."""
    if kind not in _verdicts:
        _verdicts.setdefault(kind, _race(ours, theirs))
    return _verdicts[kind]
