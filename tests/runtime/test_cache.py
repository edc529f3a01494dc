"""The disk cache, across processes."""

import os
import subprocess
import sys

import pytest

import rudac as rd
from rudac.runtime.artifacts import cache

SCRIPT = """
import os, sys
import numpy as np
import rudac as rd
from rudac.dsl import entry

FACTOR = int(os.environ["FACTOR"])

@rd.func
def scaled(x):
    return x * FACTOR

HELPERS = [scaled]

@rd.launch
def kernel(x: rd.Mut[rd.Array[int]]):
    first, second, third = x[0], x[1], x[2]
    for _ in range(len(x)):
        if third > 0:
            first, second, third = second, HELPERS[0](first), third - 1
    x[0] = first + second

traces, trace = [], entry.trace
entry.trace = lambda *args: traces.append(args) or trace(*args)
kernel(x := np.array([1, 10, 2]), cubes=1)
print(x[0], "compiled" if "rudac.lower.iree" in sys.modules else "traced" if traces else "cached")
if "FAULT" in os.environ:
    try:
        kernel(np.array([1, 2]), cubes=1)
    except rd.KernelFault as fault:
        print(fault.location.render())
"""


@pytest.fixture
def start(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)

    def start(**settings):
        environment = {**os.environ, "RUDAC_CACHE_DIR": str(tmp_path / "cache"), "FACTOR": "2", **settings}
        return subprocess.Popen([sys.executable, script], env=environment, stdout=subprocess.PIPE, text=True)

    return start


def output(process):
    return process.communicate(timeout=120)[0].strip()


def test_unchanged_source_hits_and_a_changed_global_shows(start):
    runs = [output(start(FACTOR=factor, PYTHONHASHSEED=str(seed))) for seed, factor in enumerate("2232")]
    assert runs == ["22 compiled", "22 cached", "33 compiled", "22 cached"]


def test_a_fault_after_a_hit_names_the_line_where_it_is_now(start, tmp_path):
    line = SCRIPT.splitlines().index("    first, second, third = x[0], x[1], x[2]") + 1
    for moved, how in (0, "compiled"), (0, "cached"), (3, "traced"), (3, "cached"):
        (script := tmp_path / "script.py").write_text("\n" * moved + SCRIPT)
        status, place, text, carets = output(start(FAULT="1")).splitlines()
        assert status == f"22 {how}" and place == f'  File "{script}", line {line + moved}, in kernel'
        assert text[carets.index("^") :] == "x[2]"


def test_racing_processes_make_one_entry(start, tmp_path):
    processes = [start(PYTHONHASHSEED=str(seed)) for seed in range(4)]
    assert [output(process).split()[0] for process in processes] == ["22"] * 4
    assert sorted(path.suffix for path in (tmp_path / "cache").iterdir()) == [".record", ".record", ".vmfb"]


def test_a_damaged_entry_is_rebuilt(start, tmp_path):
    output(start())
    (entry,) = (tmp_path / "cache").glob("*.vmfb")
    intact = entry.read_bytes()
    output(start(FACTOR="3"))
    (other,) = {*(tmp_path / "cache").glob("*.vmfb")} - {entry}
    for damaged in b"", intact[:-100] + bytes([intact[-100] ^ 1]) + intact[-99:], other.read_bytes():
        entry.write_bytes(damaged)
        assert output(start()) == "22 compiled"
        assert entry.read_bytes() == intact


def test_a_cache_that_cannot_be_written_only_costs_time(start, tmp_path):
    # Permissions do not stop root, but nobody can make a directory inside a file.
    assert output(start(RUDAC_CACHE_DIR=str(tmp_path / "script.py" / "cache"))) == "22 compiled"


def test_the_entries_used_last_stay_within_the_bound(tmp_path, monkeypatch):
    monkeypatch.setenv("RUDAC_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("RUDAC_CACHE_MIB", "2.5")
    names = [f"{cache.key_of(number)}.vmfb" for number in range(3)]
    for age, name in enumerate(["mine.vmfb", f".{'0' * 16}.partial", *names[:2]]):
        (tmp_path / name).write_bytes(bytes(1 << 20))
        os.utime(tmp_path / name, (age, age))
    cache.read(names[0])
    cache.write(names[2], bytes(1 << 20))
    assert {path.name for path in tmp_path.iterdir()} == {"mine.vmfb", names[0], names[2]}
    monkeypatch.setenv("RUDAC_CACHE_MIB", "lots")
    with pytest.raises(rd.DeviceError, match="RUDAC_CACHE_MIB"):
        cache.write(names[1], b"")


def test_small_writes_keep_the_bound_and_seldom_look_at_every_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("RUDAC_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("RUDAC_CACHE_MIB", "2")
    trims, trim = [], cache._trim
    monkeypatch.setattr(cache, "_trim", lambda bound: trims.append(trim(bound)))
    for number in range(800):
        cache.write(f"{cache.key_of(number)}.json", b"{}")
    # 512 blocks fit, and one write in five trims.
    assert 512 <= len(list(tmp_path.iterdir())) < 650 and len(trims) < 300
