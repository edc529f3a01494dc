"""The `rudac` command."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac.cli import main, notation
from rudac.ir import dtypes
from rudac.runtime.drivers import registry

SOURCE = """
import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, f32


@rd.launch
def axpy(x: Array[f32], target: Mut[Array[f32]], a: f32):
    if rd.ABSOLUTE_POS < len(x):
        target[rd.ABSOLUTE_POS] += a * x[rd.ABSOLUTE_POS]


@rd.program
def blend(x: Tensor, counts: Mut[Tensor[rd.u8]], gain: f32, mode: Comptime[str] = "plain"):
    counts += 1
    return (-x if mode == "negated" else x), x.astype(f32) * gain
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    (folder / "user_kernels.py").write_text(SOURCE)
    (folder / "raises.py").write_text("x = 1\nx /= 0\n")
    (folder / "exits.py").write_text("raise SystemExit(0)\n")
    (folder / "interrupted.py").write_text("raise KeyboardInterrupt\n")
    np.save(folder / "objects.npy", np.array([{}]))
    np.save(folder / "x.npy", np.arange(4, dtype=np.float32))
    (folder / "short.npy").write_bytes((folder / "x.npy").read_bytes()[:-1])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", [*sys.path])
        for line in (
            "user_kernels.py:axpy {n}xf32 target={n}xf32 a=f32 --units 32 -o axpy.vmfb",
            "user_kernels:blend ?x2xbf16 -o blend.vmfb --input=?xui8 gain=0.5 mode=negated",
        ):
            assert main(["compile", *line.split()]) == 0
    return folder


@pytest.fixture
def rudac(folder, monkeypatch, capsys):
    """Runs a line that must end with the status. Returns what it printed, which for a failure is on stderr alone."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def rudac(line, status=0):
        found, (out, err) = main(shlex.split(line)), capsys.readouterr()
        assert (found, out if status else err) == (status, "")
        return err if status else out

    return rudac


@pytest.mark.parametrize(
    "arguments",
    [
        "x.npy 4xf32=1 -2e0 --cubes 1",
        "--elements 4 --input=@x.npy '4xf32=1, 1, 1, 1' --input=-2",
        "a=f32=-2 --device cpu target=4xf32=1 'x=4xf32=[0 1 2 3]' --cubes 1 1 1",
    ],
)
def test_spellings_of_a_run(rudac, arguments):
    assert rudac(f"run axpy.vmfb {arguments}") == "target: 4xf32=1 -1 -3 -5\n"


def test_results_come_before_mut_arguments_and_bf16_survives_npy(rudac, tmp_path):
    first, second, third = (tmp_path / f"{at}.npy" for at in range(3))
    assert not rudac(f"run blend.vmfb '2x2xbf16=1 2.5 3 4' 3xui8=7 -o {first} {second} -o {third}")
    assert_array_equal(np.load(second), [[0.5, 1.25], [1.5, 2]])
    assert rudac(f"run blend.vmfb {first} {third}").splitlines() == [
        "result[0]: 2x2xbf16=[1 2.5][3 4]",
        "result[1]: 2x2xf32=[-0.5 -1.25][-1.5 -2]",
        "counts: 3xui8=9 9 9",
    ]


@pytest.mark.parametrize("dtype", dtypes.ALL.values(), ids=str)
def test_printed_values_read_back(dtype):
    extremes = np.array([dtype.min, dtype.max, 0, 1 / 3 if dtype.is_float else 1], dtype.numpy)
    for array in extremes.reshape(2, 1, 2), extremes[1, ...], extremes[:0].reshape(2, 0):
        assert_array_equal(notation.value(notation.value_text(array)), array, strict=True)


def test_infinities_nan_and_the_sign_of_zero(rudac):
    assert notation.value_text(notation.value("4xf16=-0 -inf NaN 65504")) == "4xf16=-0 -inf nan 6.55e+04"
    assert rudac("run axpy.vmfb 1xf32=1 1xf32=0 -Infinity --cubes 1") == "target: 1xf32=-inf\n"


def test_a_long_value_is_cut():
    assert notation.value_text(np.zeros((999, 99), bool)) == f"999x99xi1={'0 ' * 1024}..."


def test_arguments_of_a_compilation():
    spec = rd.Spec(("max", 3), rd.u32)
    forms = {"{max}x3xui32": spec, "tensor<i1>": rd.Spec((), bool), "int": rd.i64, "-inf": -np.inf, "(1, 2)": (1, 2)}
    for text, wanted in (forms | {"None": None, "true": True, "bhsd": "bhsd", "'f32'": "f32"}).items():
        assert notation.described(text, 0) == wanted
    assert len({size for place in (0, 1) for size in notation.described("?x?xf32", place).shape}) == 4


def test_inspect(rudac):
    assert "program: blend(x: ?x2xbf16, counts: Mut ?xui8) -> ?x?xbf16, ?x?xf32\n" in rudac("inspect blend.vmfb")
    summary = rudac("inspect axpy.vmfb")
    assert "kernel: axpy(x: {n}xf32, target: Mut {n}xf32, a: f32)\n" in summary
    for part in "format: 1", "IREE: 3.", "CPU features", "32 units in a cube", "runs here: yes, on cpu":
        assert part in summary


def test_inspect_a_file_for_other_machines(rudac):
    rudac("compile user_kernels.py:axpy x.npy 4xf32 2 --units 64 --target hip:gfx942 vulkan:plane32 -o far.vmfb")
    summary = rudac("inspect far.vmfb")
    for part in "axpy(x: 4xf32, target: Mut 4xf32)", "hip:gfx942\n", "vulkan:plane32\n", "runs here: no":
        assert part in summary


def without_source_lines(text):
    """A file's IR does not say where its ops came from, as the description and the messages of faults do."""
    return re.sub(r'rudac_format.*|, at line \d+ of [^"]+', "", text)


@pytest.mark.parametrize(("stage", "mark"), [("ir", "launch"), ("mlir", "hal.executable"), ("assembly", ".text")])
def test_a_file_gives_the_stages_of_its_source(rudac, stage, mark):
    text = rudac(f"compile user_kernels.py:axpy {{n}}xf32 {{n}}xf32 f32 --units 32 --emit {stage}")
    assert mark in text
    assert without_source_lines(rudac(f"inspect axpy.vmfb --emit {stage}")) == without_source_lines(text)


def test_an_op_by_its_name(rudac):
    """The manual's page on the command line does this with attention."""
    rudac("compile rms_norm ?x{width}xf32 {width}xf32 eps=3 -o op.vmfb")
    assert rudac("run op.vmfb '1x2xf32=1 -1' '2xf32=2 6'") == "result[0]: 1x2xf32=[1 -3]\n"


def test_devices(rudac):
    listing, present = rudac("devices"), rd.devices()
    for device in present:
        assert f"{device.name}: {device.machine}" in listing
        assert f"planes of {device.plane_dim}," in listing
    for driver in {"vulkan", "cuda", "hip", "metal"} - {device.name for device in present}:
        assert f"{driver}: absent" in listing
        assert registry.get(driver).remedy in listing


@pytest.mark.parametrize(
    ("line", "status", "problem"),
    [
        ("", 2, "COMMAND"),
        ("build", 2, "invalid choice"),
        ("run axpy.vmfb --cubes many", 2, "invalid int"),
        ("compile attention", 1, "-o FILE"),
        ("compile attend -o new", 1, "no op 'attend'"),
        ("compile absent.py:f -o new", 1, "no file absent.py"),
        ("compile absent:f -o new", 1, "No module named 'absent'"),
        ("compile raises.py:f -o new", 1, "raises.py, line 2"),
        ("compile exits.py:f -o new", 1, "SystemExit"),
        ("compile interrupted.py:f -o new", 130, "interrupted"),
        ("compile user_kernels.py:f32 -o new", 1, "it has axpy, blend"),
        ("compile attention 4xf32 -o new", 1, "missing a required argument: 'k'"),
        ("compile attention 4xf33 -o new", 1, "cannot read the argument '4xf33'"),
        ("compile attention casual=True -o new", 1, "no parameter 'casual'"),
        ("compile user_kernels.py:axpy 4xf32 4xf32 1 --target abacus -o new", 1, "abacus"),
        ("compile user_kernels.py:axpy 4xf32 4xf32 1 --units 8 -o absent/new", 1, "cannot write absent/new"),
        ("inspect absent.vmfb", 1, "cannot read absent.vmfb"),
        ("inspect x.npy", 1, "not made by rudac"),
        ("run axpy.vmfb x.npy x.npy 1", 1, "--cubes or --elements"),
        ("run axpy.vmfb x.npy --cubes 1", 1, "each of its arguments"),
        ("run axpy.vmfb x.npy 5xf32=0 1 --cubes 1 -o new", 1, "size 'n'"),
        ("run axpy.vmfb x.npy x.npy a=1 a=2 --cubes 1", 1, "twice"),
        ("run axpy.vmfb x.npy x.npy 1 --cubes 1 -o absent/new", 1, "cannot write absent/new"),
        ("run axpy.vmfb x.npy x.npy 1 --cubes 1 --device abacus", 1, "abacus"),
        ("run blend.vmfb 1x2xbf16=0 1xui8=0 -o new", 1, "one file for each output"),
        ("run blend.vmfb objects.npy", 1, "not a .npy file of numbers"),
        ("run blend.vmfb short.npy", 1, "not a .npy file of numbers"),
        ("run blend.vmfb '3xf32=1 2'", 1, "needs 3 elements"),
        ("run blend.vmfb 1xui8=256", 1, "256 does not fit u8"),
        ("run blend.vmfb ?xf32=1", 1, "all its sizes"),
        *((f"run blend.vmfb {text}", 1, "no values") for text in ("2xf32=", "2xf32", "2xf32=[,]", "f32=", "x=1xi8=")),
        ("compile user_kernels.py:axpy 4xf32= 4xf32 1 --units 8 -o new", 1, "no values"),
        ("run blend.vmfb '2xf16=1 -1e5'", 1, "-1e5 does not fit f16"),
        ("run blend.vmfb 1xbf16=1e39", 1, "1e39 does not fit bf16"),
        ("run blend.vmfb 1xf64=1e400", 1, "1e400 does not fit f64"),
        ("run blend.vmfb 1xi32=0.5", 1, "0.5 does not fit i32"),
        ("run axpy.vmfb x.npy x.npy -1e39 --cubes 1 -o new", 1, "'a' does not fit f32"),
        ("run axpy.vmfb x.npy x.npy 1e400 --cubes 1 -o new", 1, "1e400 does not fit f64"),
        ("run axpy.vmfb x.npy x.npy 0,5 --cubes 1 -o new", 1, "no number, tensor or file"),
        ("compile user_kernels.py:axpy 4xf32 4xf32 1e39 --units 8 -o new", 1, "'a' does not fit f32"),
        ("compile user_kernels.py:axpy 4xf32 4xf32 1e400 --units 8 -o new", 1, "1e400 does not fit f64"),
    ],
)
def test_a_failure_is_one_message_and_leaves_no_file(rudac, folder, line, status, problem):
    before = {*folder.iterdir()}
    message = rudac(line, status)
    assert message.startswith("rudac: ")
    assert problem in message
    assert {*folder.iterdir()} - {folder / "__pycache__"} <= before


def python(*words, **options):
    environment = {**os.environ, "PYTHONPATH": str(Path(rd.__file__).parents[1])}
    return subprocess.run([sys.executable, *words], env=environment, text=True, timeout=60, **options)


def test_version():
    assert python("-m", "rudac", "--version", capture_output=True).stdout == f"rudac {rd.__version__}\n"


def test_a_closed_pipe(folder):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        run = python("-m", "rudac", "inspect", folder / "axpy.vmfb", stdout=pipe, stderr=subprocess.PIPE)
    assert (run.returncode, run.stderr) == (141, "rudac: the output was closed\n")


def test_running_needs_no_compiler(folder):
    script = """if True:
        import sys
        sys.modules["iree.compiler"] = None
        from rudac.cli import main
        main("run axpy.vmfb x.npy x.npy 2 --elements 4".split())
        main("inspect axpy.vmfb --emit assembly".split())
    """
    run = python("-c", script, cwd=folder, capture_output=True)
    assert run.stdout == "target: 4xf32=0 3 6 9\n"
    assert run.stderr.startswith("rudac: IREE's compiler is not installed")
