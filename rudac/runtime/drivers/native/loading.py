"""Loading the native code, once in each process."""

import ctypes
import platform
from functools import cache, partial

from rudac.runtime import process
from rudac.runtime.drivers import native
from rudac.runtime.drivers.workers import CALLING_THREAD
from rudac.runtime.operands import ADDRESS_SPACE
from rudac.runtime.process import IreeObject

#: LLVM's names for those that Python reports.
_ARCHITECTURES = {"aarch64": "aarch64", "arm64": "aarch64", "riscv64": "riscv64"}


@cache
def c_address(name: str) -> int:
    """That of a function of the C library."""
    return ctypes.c_int64.from_buffer(ctypes.CDLL(None)[name]).value


def host_buffer(memory: memoryview) -> IreeObject:
    """The memory as one of IREE's buffers."""
    iree = process.iree()
    memory_type = int(iree.MemoryType.DEVICE_LOCAL) | int(iree.MemoryType.HOST_VISIBLE)
    usage = int(iree.BufferUsage.DEFAULT) | int(iree.BufferUsage.MAPPING)
    return CALLING_THREAD.hal_device().allocator.import_host_allocation(memory, memory_type, usage)


class NativeCode:
    def __init__(self) -> None:
        iree, instance, device = process.iree(), process.current.instance, CALLING_THREAD.hal_device()
        architecture = _ARCHITECTURES.get(platform.machine().lower(), "x86_64")
        module = iree.VmModule.copy_buffer(instance, native.path(architecture).read_bytes())
        self._invoke = iree.VmContext(instance, [iree.create_hal_module(instance, device), module]).invoke
        self._assign = module.lookup_function("assign")
        #: Each array is a part of this buffer, so that no call has to import any.
        self._memory = host_buffer(ADDRESS_SPACE)

        self.functions = native.Functions()
        arguments = iree.VmVariantList(1)
        arguments.push_ref(host_buffer(memoryview(self.functions).cast("B")))
        self._invoke(module.lookup_function("locate"), arguments, iree.VmVariantList(0))
        self.dismiss = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(self.functions.dismiss)

    def assignment(self, target: IreeObject, plan: IreeObject, values: IreeObject) -> partial[None]:
        """A function that sets items of the list `target`, as `tools/native/module.py` describes."""
        iree = process.iree()
        arguments = iree.VmVariantList(4)
        arguments.push_list(target)
        for buffer in plan, values, self._memory:
            arguments.push_ref(buffer)
        return partial(self._invoke, self._assign, arguments, iree.VmVariantList(0))


def native_code() -> NativeCode:
    """It is never freed, since threads run it until the process ends."""
    return process.current.open_once(NativeCode, NativeCode)
