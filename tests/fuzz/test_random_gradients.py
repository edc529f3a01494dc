"""A few seeds of `python -m tests.fuzz.random_gradients`."""

import pytest

pytest.importorskip("torch")

from tests.fuzz.random_gradients.comparison import compare

pytestmark = pytest.mark.filterwarnings("ignore:.*(empty slice|egrees of freedom)")


@pytest.mark.parametrize("seed", range(16))
def test_gradients_equal_autograd_in_the_interpreter(seed):
    assert compare(seed, ["interpret"])


@pytest.mark.parametrize("seed", [pytest.param(3, marks=pytest.mark.long), pytest.param(7, marks=pytest.mark.slow)])
def test_gradients_equal_autograd_on_the_cpu(seed):
    assert compare(seed, ["cpu"])
