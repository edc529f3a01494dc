"""The kernel that tests a GPU before its first use, and its compiled files."""

import zipfile

import numpy as np
import pytest

import rudac as rd
from rudac.runtime.artifacts import description, probe
from rudac.targets.capabilities import Capability
from rudac.targets.named import NAMED
from tools import probes


def test_each_target_has_a_file_for_this_runtime_that_any_of_its_devices_can_load():
    with zipfile.ZipFile(probe.ARCHIVE) as archive:
        for machine in [*probes.machines(), *(machine for machine in NAMED.values() if machine.is_gpu)]:
            described = description.read(archive.read(probe.member_name(machine)), str(machine))
            (target,) = described.targets
            assert described.iree_version == description.iree_version(), "run python -m tools.probes"
            assert machine.runs_code_for(target.machine.architecture) and not machine.shortfall(target.demands)
            if machine.driver == "vulkan":
                assert all(name.endswith(("Float32", "Shuffle")) for name in target.demands.features)


@pytest.mark.parametrize("machine", probes.machines(), ids=probe.member_name)
def test_the_interpreter_gives_what_is_expected(machine):
    wanted = np.stack([values for _, values in probe.expected(machine)])
    out, device = np.full_like(wanted, -1), rd.device("interpret", plane_dim=machine.plane_dim)
    probes.probe(probe.INPUTS, out, machine.has(Capability.SHUFFLE), cubes=1, units=out.shape[1], device=device)
    np.testing.assert_array_equal(out, wanted)


@pytest.mark.parametrize(
    ("inputs", "subject"), [([3e38, 0, 1, 2**-24], "infinities"), ([np.inf, 0, 1, 2**-23], "rounding")]
)
def test_a_wrong_result_is_named(inputs, subject, vulkan, monkeypatch):
    assert probe.failures(vulkan, vulkan.machine) == []
    monkeypatch.setattr(probe, "INPUTS", np.float32(inputs))
    assert probe.failures(vulkan, vulkan.machine) == [subject]
