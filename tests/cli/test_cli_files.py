"""The files that the `rudac` command and `Artifact.save` read and write: their names, formats, links and pipes."""

import io
import os
import shlex
import socket
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import rudac as rd
from rudac.cli import arrays, main
from rudac.ir import dtypes
from rudac.runtime.artifacts import files

SOURCE = """
import rudac as rd


@rd.program
def step(x: rd.Tensor, total: rd.Mut[rd.Tensor]):
    total += x
    return x * 2


@rd.launch
def divide(x: rd.Mut[rd.Array], at: int, by: int):
    x[0] = 7
    x[at] = 6 // by
"""
X, TOTAL = np.float32([1, 2]), np.float32([10, 20])
PRINTED = "result[0]: 2xf32=2 4\ntotal: 2xf32=11 22\n"
RUN, COMPILE = "run step.vmfb x.npy total.npy", "compile kernels.py:step x.npy 2xf32"


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    (path := tmp_path_factory.mktemp("source") / "kernels.py").write_text(SOURCE)
    exec(compile(SOURCE, path, "exec"), names := {})
    return rd.compile(names["step"], X, TOTAL)


def contents():
    return {path: path.read_bytes() if path.is_file() else path.lstat().st_mode for path in Path().rglob("*")}


@pytest.fixture
def rudac(artifact, tmp_path, monkeypatch, capsys):
    """Runs a line in a new folder. One that is to fail with the `problem` must leave that folder as it was."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("kernels.py").write_text(SOURCE)
    artifact.save("step.vmfb")
    np.save("x.npy", X)
    np.save("total.npy", TOTAL)

    def rudac(line, problem=None):
        before = contents()
        status, (out, err) = main(shlex.split(line)), capsys.readouterr()
        if problem:
            assert (status, out, contents()) == (1, "", before)
            assert problem in err
        else:
            assert (status, err) == (0, "")
        return out

    return rudac


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"{RUN} -o new.npy", "total.npy"),
        (f"{RUN} -o new.npy", "x.npy"),
        (f"{RUN} -o new.npy", "step.vmfb"),
        ("run step.vmfb x=@x.npy total=both.npz:total -o new.npy", "both.npz"),
        (f"{COMPILE} -o", "kernels.py"),
        (f"{COMPILE} -o", "x.npy"),
    ],
)
def test_an_output_never_replaces_an_input(rudac, line, name):
    np.savez("both.npz", x=X, total=TOTAL)
    os.symlink(name, "soft")
    os.link(name, "hard")
    os.symlink(".", "here")
    for spelling in name, os.path.abspath(name), "soft", "hard", f"here/{name}", f"absent/../{name}":
        rudac(f"{line} {spelling}", f"{spelling} is the same file as the input")


def test_an_artifact_never_replaces_what_a_source_may_read(rudac, artifact):
    Path("helpers.py").write_text("WIDTH = 2\n")
    os.symlink("helpers.py", "link.vmfb")
    for name in "helpers.py", "link.vmfb", "total.npy":
        rudac(f"{COMPILE} -o {name}", "holds source or arrays")
        with pytest.raises(rd.ArtifactError, match="holds source or arrays"):
            artifact.save(name)


def test_two_outputs_need_two_files(rudac):
    os.symlink("out.npy", "link.npy")
    for _ in "while it is absent", "once it is there":
        for other in "out.npy", "./out.npy", "@out.npy", "link.npy":
            rudac(f"{RUN} -o out.npy {other}", "the same file as the output out.npy")
        Path("out.npy").write_text("old")
    rudac(f"{COMPILE} --emit ir -o /dev/fd/1", "the same file as the output /dev/stdout")


@pytest.mark.parametrize("place", ["absent/out.npy", "folder", "new/", "x.npy/out.npy", "loop", "socket", "''"])
def test_nothing_is_written_unless_every_output_can_be(rudac, place):
    Path("first.npy").write_text("old")
    os.mkdir("folder")
    os.symlink("loop", "loop")
    with socket.socket(socket.AF_UNIX) as unused:
        unused.bind("socket")
    for line in f"{RUN} -o first.npy", f"{COMPILE} -o":
        rudac(f"{line} {place}", "cannot write")


def test_a_write_that_fails_replaces_no_file(rudac):
    Path("first.npy").write_text("old")
    with open("kernels.py", "rb") as unwritable:
        rudac(f"{RUN} -o first.npy /dev/fd/{unwritable.fileno()}", "cannot write /dev/fd/")


def test_a_fault_is_one_message_and_writes_nothing(rudac):
    rudac("compile kernels.py:divide ?xi64 int int -o divide.vmfb")
    assert rudac("run divide.vmfb 2xi64=0 1 2 --cubes 1") == "x: 2xi64=7 3\n"
    for options in "", "-o new.npy", "-o total.npy":
        for scalars in "2 1", "1 0":
            rudac(f"run divide.vmfb 2xi64=0 {scalars} --cubes 1 {options}", "x[at] = 6 // by")


def test_links_are_followed_and_permissions_are_kept(rudac, artifact):
    os.mkdir("store")
    Path("store/old").write_text("old")
    os.chmod("store/old", 0o640)
    os.symlink("old", "store/latest")
    os.symlink("store/latest", "chain")
    os.symlink("store/new", "dangling")
    rudac(f"{RUN} -o chain dangling")
    assert (np.load("store/old").tolist(), np.load("store/new").tolist()) == ([2, 4], [11, 22])
    assert rudac("run step.vmfb dangling chain") == "result[0]: 2xf32=22 44\ntotal: 2xf32=13 26\n"
    artifact.save(Path("chain"))
    rudac(f"{COMPILE} -o dangling")
    for name in "store/old", "store/new":
        assert rudac(f"run {name} x.npy total.npy") == PRINTED
    assert all(map(os.path.islink, ["chain", "dangling", "store/latest"]))
    assert stat.S_IMODE(os.stat("store/old").st_mode) == 0o640
    assert sorted(os.listdir("store")) == ["latest", "new", "old"]


def test_a_read_only_file_is_kept(rudac, monkeypatch):
    Path("kept.npy").write_text("old")
    os.chmod("kept.npy", 0o444)
    if not os.geteuid():  # Root may write any file.
        monkeypatch.setattr(os, "access", lambda path, _: os.stat(path).st_mode & stat.S_IWUSR)
    rudac(f"{RUN} -o new.npy kept.npy", "read-only")


def test_a_pipe_gets_the_bytes_and_stays_a_pipe(rudac, artifact):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        rudac(f"{RUN} -o pipe new.npy")
        assert reader.read() == npy(X * 2)
        artifact.save("pipe")
        assert reader.read() == Path("step.vmfb").read_bytes()
    assert Path("pipe").is_fifo()


def test_the_null_device_takes_any_number_of_outputs(rudac):
    # If this failed, the run below would replace the device.
    assert files.destination(os.devnull) == os.devnull
    assert not rudac(f"{RUN} -o {os.devnull} {os.devnull}")


def test_an_open_file_is_written_where_it_stands(rudac):
    Path("log").write_bytes(b"earlier")
    with open("log", "ab") as log:
        os.symlink(f"/dev/fd/{log.fileno()}", "stdout")
        rudac(f"{RUN} -o stdout new.npy")
    assert Path("log").read_bytes() == b"earlier" + npy(X * 2)


def test_inputs_come_through_pipes(rudac):
    def piped(name):
        reader, writer = os.pipe()
        with open(writer, "wb") as pipe:
            pipe.write(Path(name).read_bytes())
        return open(reader, "rb")

    with piped("step.vmfb") as code, piped("x.npy") as x:
        assert rudac(f"run /dev/fd/{code.fileno()} /dev/fd/{x.fileno()} total.npy") == PRINTED


def test_a_device_is_not_read(rudac):
    for line in f"inspect {os.devnull}", f"run {os.devnull}", f"run step.vmfb {os.devnull} total.npy":
        rudac(line, "it is a device")


@pytest.mark.parametrize(
    "name",
    ["lr=0.1.npy", "x=1.npy", "lr=0.1/x.npy", "2xf32=1.npy", "X.NPY", "-1.npy", " x.npy", "é 1.Npy", "a.npz:b", "a.1"],
)
def test_any_name_is_read_and_written(rudac, name):
    Path(name).parent.mkdir(exist_ok=True)
    word = shlex.quote(name)
    rudac(f"run step.vmfb '2xf32=0.5 1' total.npy -o {word} new.npy")
    assert Path(name).read_bytes() == npy(X)
    os.remove("x.npy")
    for spelling in word, f"@{word}", f"x={word}", f"--input={word}":
        assert rudac(f"run step.vmfb {spelling} total=total.npy") == PRINTED


def test_a_name_with_two_meanings_or_none(rudac):
    np.save("x=total.npy", X)
    rudac("run step.vmfb x=total.npy total=total.npy", "give ./x=total.npy, or x=@total.npy")
    assert rudac("run step.vmfb ./x=total.npy total.npy") == PRINTED
    assert rudac("run step.vmfb x=@total.npy total=x.npy").endswith("2xf32=20 40\ntotal: 2xf32=11 22\n")
    rudac("run step.vmfb lr=3.npy total.npy", "no parameter 'lr', and no file lr=3.npy")


def test_a_source_and_its_examples_have_any_name(rudac):
    os.mkdir("v=2")
    Path("v=2/Kernels.PY").write_bytes(SOURCE.replace("\n", "\r\n").encode("utf-8-sig"))
    np.savez("n=2.npz", x=X, total=TOTAL)
    rudac("compile v=2/Kernels.PY:step n=2.npz n=2.npz:total -o v=2/Step.VMFB")
    assert "step(x: 2xf32, total: Mut 2xf32)" in rudac("inspect v=2/Step.VMFB")


@pytest.mark.parametrize(
    ("name", "save", "load"),
    [
        ("a.npz", lambda path, held: np.savez(path, **held), np.load),
        ("a=1.NPZ", lambda path, held: np.savez_compressed(path, **held), np.load),
        ("a.safetensors", lambda path, held: path.write(safetensors.numpy.save(held)), safetensors.numpy.load_file),
    ],
)
def test_archives(rudac, name, save, load):
    def saved(**held):
        with open(name, "wb") as file:
            save(file, held)

    saved(**{"x": X, "total": TOTAL, "layer.0/weight": X})
    for arguments in f"{name} {name}", f"total={name} x={name}", f"@{name}:layer.0/weight {name}:total":
        assert rudac(f"run step.vmfb {arguments}") == PRINTED
    rudac(f"run step.vmfb {name}:y total.npy", "no array named 'y'")
    saved(only=X)
    assert rudac(f"run step.vmfb {name} total.npy") == PRINTED
    saved(first=X, second=X)
    rudac(f"run step.vmfb {name} total.npy", "one of first, second")
    saved()
    rudac(f"run step.vmfb {name} total.npy", "holds no arrays")
    rudac(f"{RUN} -o {name}")
    assert {key: x.tolist() for key, x in load(name).items()} == {"result[0]": [2, 4], "total": [11, 22]}
    rudac(f"{RUN} -o new.npy {name}")
    assert [*load(name)] == ["total"]


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors"])
def test_every_type_and_layout_survives_a_file(name, tmp_path):
    grid, path = np.arange(6).reshape(2, 3), tmp_path / name
    cases = [grid.astype(dtype.numpy) for dtype in dtypes.ALL.values()]
    for array in *cases, grid.T, grid.astype(">f4"), grid[1, 1, ...], grid[:0]:
        path.write_bytes(arrays.encode(name, {"a": array}))
        found = arrays.read(arrays.source(str(path)))
        assert (found.shape, found.dtype.name, found.flags.writeable) == (array.shape, array.dtype.name, True)
        assert_array_equal(found, array)


def test_an_archive_takes_any_name(tmp_path):
    (tmp_path / "a.npz").write_bytes(arrays.encode("a.npz", {"file": X, "allow_pickle": X}))
    with np.load(tmp_path / "a.npz") as archive:
        assert list(archive) == ["file", "allow_pickle"]


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors"])
def test_a_damaged_file_is_named(rudac, name):
    whole = arrays.encode(name, {"x": X})
    for data in b"", b"1,2\n", whole[:20], whole[:-1], whole.replace(b"}", b"("):
        Path(name).write_bytes(data)
        rudac(f"run step.vmfb {name} total.npy", f"{name} is not a {Path(name).suffix} file")


def test_files_that_hold_something_else(rudac):
    Path("two.npy").write_bytes(npy(X) + npy(X))
    rudac("run step.vmfb two.npy total.npy", "more bytes follow its array")
    np.savez("objects.npz", x=np.array([{}]))
    rudac("run step.vmfb objects.npz total.npy", "Object arrays cannot be loaded")
    safetensors.numpy.save_file({"x": X.astype(np.complex64)}, "complex.safetensors")
    rudac("run step.vmfb complex.safetensors total.npy", "holds C64, which is not supported")


def test_safetensors_without_its_library(rudac, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    for line in "run step.vmfb a.safetensors total.npy", f"{RUN} -o a.npy b.safetensors":
        rudac(line, "pip install safetensors")
