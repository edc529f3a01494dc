"""Every step of the pipeline leaves valid IR. Nothing here reaches IREE, so it can cover every kind of target."""

import runpy

import pytest

import rudac as rd
from rudac import ops
from rudac.ir.accessors import launches
from rudac.lower import pipeline
from rudac.targets.named import NAMED
from tests.fuzz.random_kernels import WRITERS
from tests.fuzz.random_kernels.search import drawn
from tests.support.passes import kernel

HEADS = rd.Spec(("b", "n", "h", 64), rd.bf16)
GATES = rd.Spec(("b", "n", "h"), rd.f32)
SUMS = rd.Spec(("b", "h", "n"), rd.f32)
CHANNELS = rd.Spec(("b", "n", "c"), rd.f32)
CALLS = {
    "attention": ([HEADS] * 3, {"causal": True}),
    "attention_backward": ([HEADS] * 5 + [SUMS], {}),
    "gated_delta_rule": ([HEADS] * 3 + [GATES] * 2, {}),
    "chunk_gated_delta_rule": ([HEADS] * 3 + [GATES] * 2, {}),
    "causal_conv1d": ([CHANNELS, rd.Spec(("c", 4), rd.f32)], {}),
    "gated_rms_norm": ([HEADS, HEADS, rd.Spec((64,), rd.f32)], {}),
}


class Transformed(BaseException):
    """A program has been through the whole pipeline."""


@pytest.fixture
def stop_after_pipeline(monkeypatch, tmp_path):
    transform = pipeline.transform

    def stopping(program, machine):
        transform(program, machine)
        raise Transformed

    monkeypatch.setattr(pipeline, "VERIFY_EACH_STEP", True)
    monkeypatch.setattr(pipeline, "transform", stopping)
    # What is found in the cache skips the pipeline.
    monkeypatch.setenv("RUDAC_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("target", ["cpu:x86-64-v3", "cuda:sm_80", "vulkan:plane32"])
@pytest.mark.parametrize("name", CALLS)
def test_the_ops(name, target, stop_after_pipeline):
    specs, options = CALLS[name]
    with pytest.raises(Transformed):
        rd.compile(getattr(ops, name), *specs, **options, target=target)


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("seed", range(2))
def test_random_kernels(kind, seed, stop_after_pipeline, tmp_path):
    path = tmp_path / "kernel.py"
    path.write_text(drawn(kind, seed))
    run = runpy.run_path(str(path))["run"]
    for device in rd.device("cpu"), rd.device("interpret", target="cuda:sm_80"):
        with pytest.raises(Transformed):
            run(device)


def test_the_step_that_breaks_the_ir_is_named(monkeypatch):
    def careless(program):
        launches(program)[0].op.attrs["fast"] = True

    monkeypatch.setattr(pipeline, "VERIFY_EACH_STEP", True)
    monkeypatch.setattr(pipeline, "flatten_grids", careless)
    with pytest.raises(rd.CompileError, match="no attribute 'fast', after the step 'flatten grids'"):
        pipeline.transform(kernel("write %y, %n, %n, f32(1.0)"), NAMED["cuda:sm_80"])
