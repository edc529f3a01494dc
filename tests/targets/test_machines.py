"""Capabilities, the order of architectures, and the saved form of a machine."""

import json
from dataclasses import replace

import pytest

import rudac as rd
from rudac.targets import cuda
from rudac.targets.capabilities import PORTABLE, Capability
from rudac.targets.cuda import CudaArchitecture
from rudac.targets.machine import Machine
from rudac.targets.named import NAMED, cuda_machine


def test_architectures_parse_and_order():
    names = ["sm_70", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_100a", "sm_120"]
    assert [str(architecture) for architecture in sorted(map(CudaArchitecture.parse, reversed(names)))] == names
    with pytest.raises(rd.DeviceError, match="not a CUDA architecture"):
        CudaArchitecture.parse("gfx942")


@pytest.mark.parametrize(
    ("card", "code", "runs"),
    [
        ("sm_90", "sm_80", True),
        ("sm_80", "sm_90", False),
        ("sm_100", "sm_90", True),
        ("sm_90", "sm_100", False),
        ("sm_90", "sm_90a", True),
        ("sm_90a", "sm_90", True),
        ("sm_100", "sm_90a", False),
    ],
)
def test_which_code_a_card_runs(card, code, runs):
    assert Machine("cuda", card, 32).runs_code_for(code) == runs


@pytest.mark.parametrize(("card", "best"), [(61, None), (72, 70), (87, 86), (90, 90), (103, 100), (121, 120)])
def test_a_card_gets_the_newest_code_that_it_runs(card, best):
    assert cuda.best_for(CudaArchitecture(card)) == (best and CudaArchitecture(best))


@pytest.mark.parametrize("name", [name for name in NAMED if name.startswith("cuda")])
def test_a_named_target_plans_with_the_shared_memory_of_every_card_that_runs_it(name):
    """The sizes are those of the table of compute capabilities in CUDA's programming guide."""
    cards = {70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
    target = NAMED[name]
    runners = [size for card, size in cards.items() if Machine("cuda", f"sm_{card}", 32).runs_code_for(name[5:])]
    assert target.shared_budget == min(runners) << 10


def test_a_card_plans_with_all_of_its_own():
    assert cuda_machine(CudaArchitecture(80), shared_bytes=163 << 10).shared_budget == 163 << 10


def test_capabilities():
    assert NAMED["cpu:aarch64"].capabilities == PORTABLE
    assert NAMED["cuda:sm_75"].capabilities == PORTABLE | {Capability.DP4A}
    assert NAMED["metal:apple7"].capabilities == PORTABLE - {Capability.FLOAT64}
    for machine in NAMED["cuda:sm_80"], replace(NAMED["cuda:sm_90"], architecture="sm_90a"):
        assert all(map(machine.has, Capability))


@pytest.mark.parametrize("name", NAMED)
def test_a_machine_is_saved_and_read_back(name):
    assert Machine.from_json(json.loads(json.dumps(NAMED[name].to_json()))) == NAMED[name]
