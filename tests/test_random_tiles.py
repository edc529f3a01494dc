import pytest
from conftest import GPUS, present
from random_tiles import compare


@pytest.mark.parametrize("seed", range(9))
def test_random_kernels_agree_with_the_interpreter(seed, tmp_path):
    compare(seed, tmp_path)


@pytest.mark.parametrize("name", ["cuda:sm_80", "vulkan:plane8", *GPUS])
@pytest.mark.parametrize("seed", range(12))
def test_random_kernels_agree_on_a_gpu(seed, name, tmp_path):
    compare(seed, tmp_path, present(name))
