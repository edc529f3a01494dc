"""The Hypothesis strategies, and drawing and shrinking with them."""

import contextlib
import random
import tempfile

import hypothesis
from hypothesis import Phase, configuration
from hypothesis import strategies as st

from . import WRITERS

# Hypothesis would otherwise keep its caches in the working directory.
_HOME = tempfile.TemporaryDirectory()
configuration.set_hypothesis_home_dir(_HOME.name)

#: Hypothesis favours small examples. One is taken only if it has this many characters more than the smallest.
GROWTH = 500


@st.composite
def _span(draw, choices, write):
    choices.draw = draw
    return write()


class Choices:
    def __init__(self, draw):
        self.draw = draw

    def below(self, count):
        """Keep `count` under 100. Hypothesis takes larger numbers from loaded modules, so seeds would not repeat."""
        return self.draw(st.integers(0, count - 1)) if count > 1 else 0

    def together(self, write):
        return self.draw(_span(self, write))


@st.composite
def kernels(draw, kind):
    """The source of a kernel of that kind."""
    return WRITERS[kind](Choices(draw)).source()


def _find(kind, seed, condition, *phases):
    settings = hypothesis.settings(database=None, deadline=None, max_examples=9, phases=[Phase.generate, *phases])
    return hypothesis.find(kernels(kind), condition, settings=settings, random=random.Random(f"{kind} {seed}"))


def drawn(kind, seed):
    """Each seed has a search of its own, because the examples of one search are often variations of each other."""
    sizes = []

    def is_large(source):
        sizes.append(len(source))
        return len(source) >= sizes[0] + GROWTH

    return _find(kind, seed, is_large)


class _Spent(BaseException):
    """Ends a search. Hypothesis would take an ordinary exception for one more failure to shrink."""


def shrunk(kind, seed, fails, attempts):
    """The shortest kernel that `fails`, among at most that many that Hypothesis makes of the seed's."""
    first, verdicts = drawn(kind, seed), {}

    def is_failure(source):
        if len(verdicts) > attempts:
            raise _Spent
        # The search repeats the one in `drawn` until it comes to the same kernel.
        if source not in verdicts and (verdicts or source == first):
            verdicts[source] = source == first or fails(source)
        return verdicts.get(source, False)

    with contextlib.suppress(_Spent):
        _find(kind, seed, is_failure, Phase.shrink)
    return min(filter(verdicts.get, verdicts), key=len)
