"""The parts of the CUDA driver that can be tested without a card."""

import numpy as np
import pytest

import rudac as rd
from rudac.runtime.artifacts import description
from rudac.runtime.drivers import cuda
from rudac.runtime.drivers.gpu import Borrowed, GpuDriver
from rudac.runtime.drivers.interface import DeviceInfo, Module
from rudac.runtime.drivers.workers import CALLING_THREAD
from rudac.runtime.operands import Layout, Operand
from rudac.targets.named import NAMED


class FakeCuda:
    """libcuda, with one card of the given compute capability."""

    def __init__(self, major, minor):
        self.attributes = {1: 1024, 75: major, 76: minor, 97: 100_000}
        self.current = 7

    def cuDeviceGet(self, handle, ordinal):
        return 0

    def cuDeviceGetAttribute(self, value, attribute, handle):
        value._obj.value = self.attributes[attribute]
        return 0

    def cuDevicePrimaryCtxRetain(self, context, handle):
        context._obj.value = 99
        return 0

    def cuCtxGetCurrent(self, context):
        context._obj.value = self.current
        return 0

    def cuCtxSetCurrent(self, context):
        self.current = context.value
        return 0


def test_a_card_is_described_by_its_attributes(monkeypatch):
    monkeypatch.setattr(cuda, "_library", lambda: FakeCuda(12, 0))
    (machine,) = cuda.CudaDriver().read_machines([{}])
    assert (str(machine), machine.max_units, machine.shared_bytes) == ("cuda:sm_90", 1024, 100_000)
    monkeypatch.setattr(cuda, "_library", lambda: FakeCuda(6, 1))
    with pytest.raises(OSError, match="is sm_61, and the oldest supported is sm_70"):
        cuda.CudaDriver().read_machines([{}])


def test_the_callers_context_comes_back(monkeypatch):
    library = FakeCuda(9, 0)
    monkeypatch.setattr(cuda, "_library", lambda: library)
    monkeypatch.setattr(cuda, "_primary_context", cuda._primary_context.__wrapped__)
    with cuda.CudaDriver().entered(DeviceInfo(0, NAMED["cuda:sm_90"])):
        assert library.current == 99
    assert library.current == 7


def aligned(size):
    """The CPU's driver takes the same DLPack tensor as CUDA's, but only at a multiple of 64 bytes."""
    room = np.zeros(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size]


def test_borrowed_memory_is_described_as_iree_expects():
    x = aligned(40)
    x[:] = np.arange(40)
    buffer = cuda.import_memory.__wrapped__(CALLING_THREAD.hal_device(), x.ctypes.data, 20)
    x[0] = 99
    assert buffer.map().asarray([buffer.byte_length()], x.dtype).tolist() == [99, *range(1, 20)]


class CpuAsGpu(GpuDriver):
    def read_machines(self, listings):
        raise NotImplementedError

    def hal_device(self, device):
        return CALLING_THREAD.hal_device()

    def borrow(self, device, address, size):
        offset = address % 64
        return Borrowed(
            cuda.import_memory.__wrapped__(self.hal_device(device), address - offset, size + offset), offset
        )


class Lender:
    """A library whose arrays on the GPU are NumPy's."""

    waits = 0

    def allocate_on_gpu(self, dtype, shape, gpu):
        array = aligned(4 * np.prod(shape)).view(np.float32).reshape(shape)
        return array, array.ctypes.data

    def synchronize(self, gpu):
        self.waits += 1


@rd.program
def doubled(x: rd.Tensor[rd.f32]) -> rd.Tensor[rd.f32]:
    return x * 2


def test_a_librarys_array_is_used_where_it_lies():
    data = rd.compile(doubled, rd.Spec(("n",), rd.f32))._data
    described, cpu, library = description.read(data, "doubled"), rd.device("cpu"), Lender()
    execute = CpuAsGpu().load(Module(data, described.signature, described.refusals, []), cpu.info)
    x = aligned(40).view(np.float32)[3:]
    x[:] = np.arange(7)
    layout = Layout(rd.f32, x.dtype, x.shape, x.strides, cpu, library)
    (result,) = execute([Operand(layout, x.ctypes.data, True, x)], 7)
    assert result.tolist() == (2 * x).tolist() and library.waits == 1
