"""Which CPU target a machine gets, and which files it refuses, given its features."""

import pytest

import rudac as rd
from rudac.runtime.drivers import cpu

AVX2 = "AVX2 FMA3 F16C"
AVX512 = f"{AVX2} AVX512F AVX512CD AVX512VL AVX512BW AVX512DQ"


@pytest.fixture
def pretend(monkeypatch):
    def with_features(features):
        monkeypatch.delenv("RUDAC_CPU", raising=False)
        monkeypatch.setattr(cpu, "features", lambda: frozenset(features.split()))
        cpu.runnable_targets.cache_clear()

    yield with_features
    cpu.runnable_targets.cache_clear()


@pytest.mark.parametrize(
    ("features", "name"),
    [
        ("SSSE3 SSE41 SSE42 POPCNT AVX", "x86-64-v2"),
        (AVX2, "x86-64-v3"),
        (f"{AVX2} AVXVNNI", "x86-64-v3-vnni"),
        (AVX512, "x86-64-v4"),
        (f"{AVX512} AVX512VNNI", "x86-64-v4-vnni"),
        (f"{AVX512} AVX512VNNI AVX512BF16", "x86-64-v4-bf16"),
        (f"{AVX512} AVX512VNNI AVX512BF16 AVX512FP16", "x86-64-v4-vnni"),
        ("ASIMD", "aarch64"),
        ("ASIMD ASIMDDP", "aarch64-dotprod"),
        ("ASIMD ASIMDDP ASIMDBF16", "aarch64-bf16"),
        ("RV64GC", "riscv64"),
    ],
)
def test_a_machine_gets_its_best_target(features, name, pretend):
    pretend(features)
    assert cpu.host_target() == name


def test_any_target_that_runs_can_be_asked_for(pretend, monkeypatch):
    pretend(f"{AVX512} AVX512VNNI AVX512BF16 AVX512FP16")
    for name in "x86-64-v4-bf16", "x86-64-v4", "x86-64-v3":
        monkeypatch.setenv("RUDAC_CPU", name)
        assert cpu.host_target() == name


@rd.launch
def clear(x: rd.Mut[rd.Tensor]):
    x.store((0,), rd.zeros((16,), rd.f32))


def test_a_machine_without_the_instructions_refuses_a_file(pretend, tmp_path):
    rd.compile(clear, rd.Spec([16], rd.f32), target="cpu:x86-64-v4-vnni").save(tmp_path / "clear.vmfb")
    pretend(AVX512)
    with pytest.raises(rd.ArtifactError, match="AVX512VNNI, and this is not one"):
        rd.load(tmp_path / "clear.vmfb")
