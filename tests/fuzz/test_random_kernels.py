"""A few seeds of each kind of random kernel. `python -m tests.fuzz.random_kernels` runs many more."""

import os
from functools import cache

import pytest

from tests.fuzz.random_kernels.comparison import Comparison, lanes_for
from tests.support import ROOT
from tests.support.devices import GPUS, present


@cache
def comparison(kind, seed):
    """Hypothesis has native code, so a bundle cannot carry it. It carries what was drawn when it was built."""
    bundle, path = os.environ.get("RUDAC_BUNDLE"), ROOT / "artifacts" / f"{kind}_{seed}.txt"
    if bundle == "run":
        return Comparison(kind, path.read_text())
    from tests.fuzz.random_kernels.search import drawn

    source = drawn(kind, seed)
    if bundle:
        path.write_text(source)
    return Comparison(kind, source)


def check(kind, seed, name):
    device = present(name)
    print(comparison(kind, seed).source)
    comparison(kind, seed).check(device, lanes_for(kind, seed))


@pytest.mark.long
@pytest.mark.parametrize("name", dict.fromkeys(["cpu", "vulkan", *GPUS]))
@pytest.mark.parametrize("seed", [0, 2, 3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 4))])
@pytest.mark.parametrize("kind", ["unit", "tile", "plain"])
def test_random_kernels_agree_with_their_oracle(kind, seed, name):
    check(kind, seed, name)


@pytest.mark.parametrize("name", ["cuda:sm_80", "vulkan:plane8", *GPUS])
@pytest.mark.parametrize("seed", range(5, 12))
def test_random_tile_kernels_agree_on_a_gpu(seed, name):
    check("tile", seed, name)


@pytest.mark.parametrize("seed", range(5, 9))
def test_random_tile_kernels_agree_at_each_vector_width(seed):
    check("tile", seed, "cpu")


@pytest.mark.parametrize("seed", range(25))
def test_the_tracer_agrees_with_cpython(seed):
    check("plain", seed, "interpret")


@pytest.mark.parametrize(
    ("seed", "name"),
    [*((seed, "interpret") for seed in range(12)), (0, "cpu"), pytest.param(1, "vulkan", marks=pytest.mark.slow)],
)
def test_the_rules_for_numbers_agree_with_cpython(seed, name):
    check("numbers", seed, name)


@pytest.mark.long
@pytest.mark.parametrize(("seed", "name"), [*((seed, "interpret") for seed in range(6)), (0, "cpu")])
def test_programs_agree_with_numpy(seed, name):
    check("program", seed, name)


@pytest.mark.long
@pytest.mark.parametrize("seed", [2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 25))])
def test_programs_agree_with_numpy_when_stock_iree_builds_their_linalg(seed):
    comparison("program", seed).check_linalg(seed)


def test_a_failure_shrinks_to_its_cause():
    from tests.fuzz.random_kernels.search import drawn, shrunk

    first = drawn("tile", 0)
    word = max(("for ", "while ", "rd.elementwise", " @ "), key=first.count)
    smallest = shrunk("tile", 0, lambda source: word in source, 100)
    assert word in smallest and len(smallest.partition("def run")[0]) < len(first.partition("def run")[0]) / 2
