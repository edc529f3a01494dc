"""The choice between the caller's thread and the workers, on made-up times."""

import pytest

from rudac.runtime.drivers.placement import IREE_WORKERS, Placement


def time_taken(placement, size, caller, workers, calls=2000):
    total = 0
    for _ in range(calls):
        total += (seconds := caller if placement.on_caller else workers)
        placement.record(seconds, size)
    return total / calls


@pytest.mark.parametrize("size", [0, 100, 1 << 20])
@pytest.mark.parametrize("times", [(5e-6, 1e-4), (1.3e-4, 2.7e-4), (3e-4, 2e-4), (2e-2, 4e-4), (1, 0.1)], ids=str)
def test_trying_the_slower_way_costs_little(size, times):
    assert time_taken(Placement(size, IREE_WORKERS), size, *times) < 1.05 * min(times)


def test_the_choice_follows_a_change():
    placement = Placement(1000, IREE_WORKERS)
    time_taken(placement, 1000, 2e-4, 5e-4)
    assert time_taken(placement, 1000, 2e-4, 1e-4) < 1.25e-4


def test_a_way_is_judged_once_its_data_has_settled():
    """The caller's first calls after a change are slower than the workers' best."""
    placement, times, since = Placement(1 << 20, IREE_WORKERS), [], 0
    for _ in range(2000):
        since = since + 1 if placement.on_caller else 0
        times.append(1e-4 + 3e-4 * 0.8**since if since else 1.8e-4)
        placement.record(times[-1], 1 << 20)
    assert sum(times) / len(times) < 1.3e-4
