"""An artifact has host code of two kinds, and they refuse, fault, time and compute alike."""

import numpy as np
import pytest

import rudac as rd
from rudac import Mut, Tensor, f32, i64
from rudac.runtime.drivers.cpu import runnable_targets
from tests.support import ROOT
from tests.support.devices import present

TABLE = np.arange(5, dtype=np.float32) ** 2


@rd.program
def look_up(ids: Tensor[i64], out: Mut[Tensor[f32]], trips: int, scale: Tensor[f32]) -> Tensor[f32]:
    rd.require(trips < 1000, "too many trips")
    for trip in range(trips):
        rd.require(trip != 500, "a later check")
        out[...] += rd.cumsum(scale[ids] * TABLE[: len(ids)], 0)
    return out + 1


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("hosts") / "look_up.vmfb"
    rd.compile(look_up, rd.Spec(["n"], i64), rd.Spec(["n"], f32), int, rd.Spec(["m"], f32)).save(path)
    return path


def test_results_refusals_faults_and_profiles(saved, either_host):
    ids, out, scale = np.array([2, 0, 1]), np.zeros(3, np.float32), np.array([1, 10, 100], np.float32)
    function = rd.load(saved).bind(scale=scale)
    with rd.profile() as profile:
        result = function(ids, out, 400)
    assert result.tolist() == [1, 401, 16401] and out.tolist() == [0, 400, 16400]
    assert len(profile.launches) > 400 and {launch.file for launch in profile.launches} == {"test_both_hosts.py"}

    # The loop of checks ends with the first that fails, and nothing has been written.
    for trips, message in (2**62, "too many trips"), (999, "a later check"):
        with pytest.raises(rd.ArgumentError, match=message):
            function(ids, out, trips)
    assert out.tolist() == [0, 400, 16400]

    with pytest.raises(rd.KernelFault, match="77"):
        function(np.array([0, 77, 0]), out, 1)
    assert function(ids, np.zeros(3, np.float32), 1).tolist() == [1, 2, 42]


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_saved_file_keeps_its_contract_with_the_runtime(name):
    """The file is `look_up`, with native host code for the CPU and lists of commands for CUDA."""
    if name == "cpu" and "x86-64-v3" not in runnable_targets():
        pytest.skip("the file has no code for this CPU")
    function = rd.load(ROOT / "tests/fixtures/format1_hosts.vmfb", present(name))
    out, scale = np.zeros(3, np.float32), np.array([1, 10, 100], np.float32)
    assert function(np.array([2, 0, 1]), out, 2, scale).tolist() == [1, 3, 83]
    with pytest.raises(rd.ArgumentError, match="too many trips"):
        function(np.array([2, 0, 1]), out, 1000, scale)
    with pytest.raises(rd.KernelFault, match="77"):
        function(np.array([0, 77, 0]), out, 1, scale)
