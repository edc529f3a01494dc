import numpy as np
import pytest

from rudac.jit.variants import Variants


@pytest.fixture(params=["traced", "recalled"])
def run(request, traces):
    """Launches a kernel, and returns what it wrote and whether it had to be traced.

    With "recalled", each launch is made again as a new process would make it, from the disk cache alone. So the next
    one meets the guards that a record has given, and then the records of all the launches before.
    """
    device = "interpret"
    if request.param == "recalled":
        request.getfixturevalue("cache_of_ir")
        device = "cpu"

    def launch(kernel, *args):
        traces.clear()
        kernel(out := np.zeros(1), *args, cubes=1, device=device)
        was_traced = bool(traces)
        if request.param == "recalled":
            kernel._variants = Variants()
            traces.clear()
            kernel(again := np.zeros(1), *args, cubes=1, device=device)
            assert again == out
            assert not traces or request.node.get_closest_marker("unprovable")
        return out[0], was_traced

    return launch


@pytest.fixture
def result(run):
    return lambda kernel, *args: run(kernel, *args)[0]
