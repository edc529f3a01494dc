"""A few seeds of `python -m tests.fuzz.random_gradients`."""

import pytest

pytest.importorskip("torch")

from tests.fuzz.random_gradients.comparison import compare

pytestmark = pytest.mark.filterwarnings("ignore:.*(empty slice|egrees of freedom)")


@pytest.mark.parametrize("seed", range(12))
def test_gradients_equal_autograd_in_the_interpreter(seed):
    assert compare(seed, ["interpret"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [5, 9])
def test_gradients_equal_autograd_on_the_cpu(seed):
    assert compare(seed, ["cpu"])
