"""The parts of the CUDA driver that can be tested without a card or the stand-in."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest

import rudac as rd
from rudac.errors import DeviceError
from rudac.runtime.drivers import cuda, elf
from rudac.runtime.drivers.cuda import api, executables, faults, kernels
from rudac.runtime.drivers.cuda.api import Attribute
from rudac.runtime.drivers.workers import CALLING_THREAD
from tests.runtime.cuda.kernels import mark
from tests.support import validators
from tests.support.devices import unavailable


def test_a_card_is_described_by_its_attributes_or_left_out(monkeypatch):
    def attribute(ordinal, which):
        if ordinal == 1:
            raise DeviceError("it has fallen off the bus")
        major, minor = (6, 1) if ordinal == 0 else (8, 7)
        capability = {Attribute.COMPUTE_CAPABILITY_MAJOR: major, Attribute.COMPUTE_CAPABILITY_MINOR: minor}
        return {Attribute.MAX_THREADS_PER_BLOCK: 1024, **capability}.get(which, 100_000)

    monkeypatch.setattr(api, "attribute", attribute)
    old, silent, machine = cuda.CudaDriver().read_machines([{}] * 3)
    assert "is sm_61, and the oldest supported is sm_70" in old.reason and "fallen off" in silent.reason
    assert (str(machine), machine.max_units, machine.shared_bytes) == ("cuda:sm_86", 1024, 100_000)


@pytest.mark.skipif(sys.platform != "linux", reason="needs ELF")
def test_an_alias_leads_to_the_real_library():
    elf.load_alias("librudac-test-alias.so", "libm.so.6", {})
    assert ctypes.CDLL("librudac-test-alias.so").ilogb(ctypes.c_double(40)) == 5


def test_borrowed_memory_is_described_as_iree_expects():
    # The CPU's driver takes the same DLPack tensor as CUDA's, but only at a multiple of 64 bytes.
    room = np.zeros(104, np.uint8)
    x = room[-room.ctypes.data % 64 :][:40]
    x[:] = np.arange(40)
    buffer = cuda.import_memory.__wrapped__(CALLING_THREAD.hal_device(), x.ctypes.data, 20)
    x[0] = 99
    assert buffer.map().asarray([buffer.byte_length()], x.dtype).tolist() == [99, *range(1, 20)]


def test_a_kernel_is_read_from_its_file():
    artifact = rd.compile(mark, rd.Spec(("n",), rd.f32), rd.Spec(("m",), rd.i32), units=96, target="cuda:sm_75")
    (export,) = executables.exports(artifact._data)
    declared = export.ptx.decode().partition(f".entry {export.name}(")[2].partition(")")[0].split(",")
    assert export.block == (96, 1, 1) and export.shared_bytes == 0
    assert export.parameter_sizes == tuple(4 if "32" in line.split()[1] else 8 for line in declared)


@pytest.mark.parametrize("export", [kernels.WRITE, faults.REPORT], ids=lambda export: export.name)
def test_ptxas_takes_the_runtimes_own_kernels(export, tmp_path):
    if not validators.are_installed():
        unavailable("tools", "spirv-val and ptxas are not both on the PATH")
    (tmp_path / "kernel.ptx").write_bytes(export.ptx)
    for architecture in "sm_75", "sm_90":
        subprocess.run(
            ["ptxas", "-Werror", f"-arch={architecture}", "kernel.ptx"],
            cwd=tmp_path,
            check=True,
        )
