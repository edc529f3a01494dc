"""Runs a kernel on devices, and compares their results with an oracle's."""

import contextlib
import dataclasses
import re
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import rudac as rd
from rudac.runtime.drivers.cpu import host_target
from rudac.targets.cpus import CPUS
from tests.support import stock_iree

from . import JUDGED_IN_PYTHON

BLOCKS = {
    target.lanes: (target.rows, target.columns) for target in map(CPUS.get, ("x86-64-v4", "x86-64-v3", "aarch64"))
}


def _load(source):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "random_kernel.py")).write_text(source)
        return runpy.run_path(str(path))


def _in_python(source):
    """Nothing of the compiler takes part."""
    with mock.patch.multiple(rd, func=lambda function: function, struct=dataclasses.dataclass, unroll=range):
        return _load(source)["run_in_python"]()


def _with_lanes(lanes):
    """Tile code is right at any vector width, whatever this machine's own is."""
    rows, columns = BLOCKS[lanes]
    target = dataclasses.replace(CPUS[host_target()], lanes=lanes, rows=rows, columns=columns)
    return mock.patch.dict(CPUS, {host_target(): target})


class _Watched:
    """A kernel that notes each call's fault, or None. What it wrote in spite of a fault is compared too."""

    def __init__(self, kernel):
        self.kernel, self.faults = kernel, []

    def __call__(self, *args, **options):
        try:
            self.kernel(*args, **options)
            self.faults.append(None)
        except rd.KernelFault as fault:
            self.faults.append(fault)


def _assert_same_faults(found, wanted):
    """Of several places that fault, a device may name any."""
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours is None) == (theirs is None), f"only one faults: the device with {ours}, the oracle with {theirs}"
        assert ours is None or ours.location in theirs.locations, f"the oracle does not fault here: {ours}"


def _from_linalg(program, shares_sizes):
    """A random program as stock `iree-compile` builds its linalg. With `shares_sizes`, it knows that `y` fits `x`."""
    x, y = rd.Spec(("a", "b", "c"), rd.i64), rd.Spec(("b", "c") if shares_sizes else ("d", "e"), rd.i64)
    function = stock_iree.load(stock_iree.iree_compile(stock_iree.linalg_of(program, x, y, rd.i64)), "program")

    def call(x, y, n, device):
        *results, changed = function(x, y, n)
        np.testing.assert_array_equal(changed, x, err_msg="the Mut argument, as it is returned")
        return results

    return call


def _assert_same_results(found, wanted, place):
    """Any NaN equals any other, and the two zeros are equal. Nothing else does."""
    for at, pair in enumerate(zip(found, wanted, strict=True)):
        # NumPy's comparison does not know a NaN in bfloat16.
        arrays = [array.astype(np.float32) if array.dtype.name == "bfloat16" else array for array in pair]
        np.testing.assert_array_equal(*arrays, err_msg=f"result {at} on {place}")


class Comparison:
    """The oracle is CPython for plain Python and the rules for numbers, and otherwise the interpreter."""

    def __init__(self, kind, source):
        self.kind, self.source, self._run, self._wanted = kind, source, _load(source)["run"], {}

    def run(self, device):
        """The results, and the faults. Only unit and tile kernels are drawn with any."""
        if self.kind not in ("unit", "tile"):
            return self._run(device), []
        with mock.patch.dict(self._run.__globals__, kernel=(watched := _Watched(self._run.__globals__["kernel"]))):
            return self._run(device), watched.faults

    def wanted(self, device):
        width = device.plane_dim if self.kind == "unit" else None
        if width not in self._wanted and self.kind in JUDGED_IN_PYTHON:
            self._wanted[width] = _in_python(self.source), []
        elif width not in self._wanted:
            self._wanted[width] = self.run(rd.device("interpret", plane_dim=width, strict=False))
        return self._wanted[width]

    def check(self, device, lanes=None):
        wanted, wanted_faults = self.wanted(device)
        if device.name == "interpret" and any(wanted_faults):
            device = rd.device(device, strict=False)
        with _with_lanes(lanes) if lanes and device.name == "cpu" else contextlib.nullcontext():
            found, faults = self.run(device)
        _assert_same_faults(faults, wanted_faults)
        _assert_same_results(found, wanted, device.target or device.name)

    def check_linalg(self, seed):
        """Only for programs. A dense tensor cannot show how `x` lies in memory, so the oracle gets one too."""
        source = re.sub(r"'\w+', \[\(\(", "'dense', [((", self.source)
        names = _load(source)["run"].__globals__
        names["program"] = _from_linalg(names["program"], shares_sizes=seed % 2)
        _assert_same_results(names["run"](None), _in_python(source), "linalg")


def lanes_for(kind, seed):
    return sorted(BLOCKS)[seed % len(BLOCKS)] if kind == "tile" else None
