"""A contest among several peers, on a clock that only the contenders advance."""

from collections import Counter
from types import SimpleNamespace

import pytest

from benchmarks import timing
from benchmarks.timing import Outcome, Row, contest


class Clock:
    def __init__(self):
        self.now, self.calls = 0.0, Counter()

    def contender(self, name, seconds):
        def call():
            self.now += seconds
            self.calls[name] += 1

        return call


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now, sleep=lambda seconds: None))
    return clock


@pytest.mark.parametrize("repeats", [1, 4])
def test_the_outcome_is_against_the_fastest_peer(clock, repeats):
    peers = {name: clock.contender(name, seconds) for name, seconds in {"close": 4, "best": 3, "slow": 6}.items()}
    assert contest(clock.contender("ours", 2), peers, seconds=0, repeats=repeats) == Outcome(2, 3, 1.5, "best")


def test_slow_peers_are_dropped_after_the_trials(clock):
    times = {"hopeless": 40, "slow": 16, "close": 14, "best": 10}
    contest(clock.contender("ours", 5), {name: clock.contender(name, time) for name, time in times.items()}, seconds=0)
    rounds = clock.calls["ours"]
    assert clock.calls == {"ours": rounds, "hopeless": 1, "slow": 2, "close": 2 + rounds, "best": 2 + rounds}


def test_the_detail_names_the_peer_and_the_share():
    row = Row("a case", 1.5, "x", ours=90, peer=60, measure="GFLOP/s", peer_name="ggml", share=0.75, limit="FMA")
    assert row.cells()[1] == "90 against 60 GFLOP/s (ggml), 75% of the FMA limit"
