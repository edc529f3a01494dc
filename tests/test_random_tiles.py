import pytest
from random_tiles import compare


@pytest.mark.parametrize("seed", range(9))
def test_random_kernels_agree_with_the_interpreter(seed, tmp_path):
    compare(seed, tmp_path)
