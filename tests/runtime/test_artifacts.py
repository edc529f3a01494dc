"""Compiling ahead of time, and running the file from Python and from IREE's own tools."""

import re
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac import Array, Mut, Spec, Tensor, f32
from rudac.ops import attention
from rudac.runtime.artifacts import description
from rudac.runtime.drivers.cpu import host_target, runnable_targets
from rudac.targets.cpus import CPUS
from tests.support.attention import LOW, inputs, plain
from tests.support.passes import stages_of
from tests.support.stock_iree import run_module


@rd.launch
def axpy(x: Array[f32], y: Mut[Array[f32]], a: f32, shift: int):
    at = rd.CUBE_POS * 8
    y.store(at, a * x.load(at, 8) + y.load(at, 8) + shift)


@rd.program
def weighted_sum(x: Tensor[f32], weight: f32):
    out = rd.empty(x.shape[1], f32)
    clear(out, cubes=len(out))
    for row in range(len(x)):
        axpy(x[row], out, weight, 0, cubes=rd.cdiv(len(out), 8))
        weight /= 2
    return out


@rd.launch
def clear(x: Mut[Array[f32]]):
    x[rd.CUBE_POS] = 0


def numbers(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@cache
def compiled_axpy(a=f32, shift=int, target="cpu"):
    return rd.compile(axpy, Spec(("n",), f32), Spec(("n",), f32), a, shift, target=target)


@cache
def compiled_attention(target, build=rd.compile):
    q, kv = Spec(("b", "queries", 4, 64), f32), Spec(("b", "keys", 2, 64), f32)
    return build(attention, q, kv, kv, **LOW, target=target)


@pytest.fixture
def saved(tmp_path):
    def saved(artifact):
        artifact.save(tmp_path / "saved.vmfb")
        return tmp_path / "saved.vmfb"

    return saved


def test_a_scalar_is_baked_in_or_left_as_an_argument(saved):
    x, y = numbers(20), numbers(40)
    rd.load(saved(compiled_axpy()))(x, y[::2], shift=-3, a=0.5, cubes=3)
    baked = rd.load(saved(compiled_axpy(a=10)))
    baked(x, y[1::2], 2, cubes=3)
    assert_array_equal(y.reshape(20, 2).T, [2.5 * x - 3, 12 * x + 3])
    with pytest.raises(rd.ArgumentError, match=r"axpy\(x, y, shift\)"):
        baked(x, y, 10, 2, cubes=3)


def test_arguments_must_fit_the_specs(saved):
    loaded, y = rd.load(saved(compiled_axpy())), numbers(8)
    for x, problem in (numbers(9), "'n'"), (np.zeros(8), "'x' holds f64"), (y, "overlaps"):
        with pytest.raises(rd.ArgumentError, match=problem):
            loaded(x, y, 1, 1, cubes=1)
    assert_array_equal(y, numbers(8))


def test_a_program_with_a_fixed_and_a_named_size(saved):
    loaded = rd.load(saved(rd.compile(weighted_sum, Spec((2, "n"), f32), f32)))
    for x in numbers(2, 0), numbers(2, 11), numbers(30, 2).T:
        assert_array_equal(loaded(x, 4), 4 * x[0] + 2 * x[1], strict=True)
    for x in numbers(3, 5), numbers(2):
        with pytest.raises(rd.ArgumentError, match="'x'"):
            loaded(x, 4)


def test_attention_at_any_length(saved, target):
    loaded = rd.load(saved(compiled_attention(target)))
    for arguments in inputs(0, 3, 64), inputs(5, 2, 64), inputs(130, 210, 64, batch=1):
        for found, wanted in zip(loaded(*arguments), plain(*arguments, **LOW), strict=True):
            assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("problem", "spoil"),
    [
        ("not made by rudac", lambda data: b""),
        ("cut short|damaged", lambda data: data[: len(data) // 2]),
        ("damaged", lambda data: data[:-1]),
        ("damaged", lambda data: data.replace(b"ELF", b"ELK")),
        ("damaged", lambda data: data.replace(b'"f32"', b'"f16"')),
        ("format version 9", lambda data: re.sub(rb'(?<="rudac_format": )\d', b"9", data)),
    ],
)
def test_a_spoilt_file_is_refused(problem, spoil, saved):
    path = saved(compiled_axpy())
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(rd.ArtifactError, match=problem):
        rd.load(path)


def test_a_file_for_another_machine_is_refused(saved, monkeypatch):
    foreign = next(name for name in CPUS if name not in runnable_targets())
    with pytest.raises(rd.ArtifactError, match=f"is for {foreign}"):
        rd.load(saved(compiled_axpy(target=f"cpu:{foreign}")))
    path = saved(compiled_axpy())
    monkeypatch.setattr(description, "iree_version", lambda: "4.0")
    with pytest.raises(rd.ArtifactError, match="needs IREE 3"):
        rd.load(path)


def test_a_missing_file_or_folder(tmp_path):
    for use in rd.load, compiled_axpy().save:
        with pytest.raises(rd.ArtifactError, match="absent"):
            use(tmp_path / "absent" / "file.vmfb")


def test_the_stages_are_text():
    artifact = compiled_axpy()
    assert "launch" in artifact.ir
    assert "hal.executable" in artifact.mlir
    assert "axpy" in artifact.assembly


FMA = {"x86-64-v3": r"vfmadd\w+ps.*ymm", "x86-64-v4": r"vfmadd\w+ps.*zmm", "aarch64": r"fmla\s+v\d+\.4s"}


def product_loops(name):
    """The innermost loops that are mostly multiply-adds on the widest registers."""
    assembly = re.sub(r"\n\t\.loc.*", "", compiled_attention(f"cpu:{name}", stages_of).assembly)
    blocks = re.findall(r"^(\.LBB\w+):((?:\n\t.*)+)", assembly, re.MULTILINE)
    loops = [loop[0] for label, body in blocks if (loop := re.match(rf"(?s).*\s{label}\b", body))]
    return [loop for loop in loops if len(re.findall(FMA[name], loop)) >= max(24, loop.count("\n") / 3)]


@pytest.mark.long
@pytest.mark.parametrize("name", FMA)
def test_products_use_whole_registers_and_spill_none(name):
    loops = product_loops(name)
    assert len(loops) >= 4
    assert not re.search(r"maskmov|\{%k\d|%[yz]mm\d+, .*\(%rsp\)|\bstu?[rp]\s+q.*\[(?:sp|x29)", "".join(loops))


def test_stock_iree_runs_attention(saved):
    path = saved(compiled_attention(f"cpu:{host_target()}"))
    for arguments in inputs(3, 7, 64), inputs(200, 210, 64):
        results = run_module(path, "attention", *arguments, outputs=2)
        for found, wanted in zip(results, plain(*arguments, **LOW), strict=True):
            assert_allclose(found, wanted, atol=1e-5)


def test_stock_iree_runs_a_kernel_and_checks_its_arguments(saved):
    path, x = saved(compiled_axpy()), numbers(20)
    assert_array_equal(run_module(path, "axpy", x, x, 0.5, -3, 3, 1, 1), [1.5 * x - 3])
    for wrong, problem in (numbers(20, 1), "rank"), (np.array(x[0]), "rank"), (np.zeros(20), "type"), (x[1:], "'n'"):
        assert problem in run_module(path, "axpy", wrong, x, 0.5, -3, 3, 1, 1)


def test_loading_needs_no_compiler(saved):
    script = """if True:
        import sys
        sys.modules["iree.compiler"] = None
        import numpy as np, rudac as rd
        from rudac.ops import attention
        rd.load(sys.argv[1])(np.ones(2, np.float32), y := np.ones(2, np.float32), 2, 4, cubes=1)
        print(y)
        try:
            rd.compile(attention, *[np.ones((1, 1, 1, 1))] * 3)
        except rd.CompileError as error:
            print(error.message)
    """
    printed = subprocess.check_output([sys.executable, "-c", script, saved(compiled_axpy())], text=True, timeout=60)
    assert printed.splitlines() == ["[7. 7.]", "IREE's compiler is not installed"]
