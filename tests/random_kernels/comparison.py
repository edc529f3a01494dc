"""Runs a kernel on devices, and compares their results with an oracle's."""

import contextlib
import dataclasses
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import rudac as rd
from rudac.lower.targets import TARGETS
from rudac.runtime.devices import host_target

BLOCKS = {target.lanes: (target.rows, target.columns) for target in TARGETS.values()}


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
    target = dataclasses.replace(TARGETS[host_target()], lanes=lanes, rows=rows, columns=columns)
    return mock.patch.dict(TARGETS, {host_target(): target})


class Comparison:
    """The oracle is CPython for plain Python, and otherwise the interpreter."""

    def __init__(self, kind, source):
        self.kind, self.source, self.run, self._wanted = kind, source, _load(source)["run"], {}

    def wanted(self, device):
        width = device.plane_dim if self.kind == "unit" else None
        if width not in self._wanted and self.kind == "plain":
            self._wanted[width] = _in_python(self.source)
        elif width not in self._wanted:
            self._wanted[width] = self.run(rd.device("interpret", plane_dim=width, strict=False))
        return self._wanted[width]

    def check(self, device, lanes=None):
        """Any NaN equals any other, and the two zeros are equal. Nothing else does."""
        wanted = self.wanted(device)
        with _with_lanes(lanes) if lanes and device.name == "cpu" else contextlib.nullcontext():
            found = self.run(device)
        for at, pair in enumerate(zip(found, wanted, strict=True)):
            # NumPy's comparison does not know a NaN in bfloat16.
            arrays = [array.astype(np.float32) if array.dtype.name == "bfloat16" else array for array in pair]
            np.testing.assert_array_equal(*arrays, err_msg=f"result {at} on {device.target or device.name}")


def lanes_for(kind, seed):
    return sorted(BLOCKS)[seed % len(BLOCKS)] if kind == "tile" else None
