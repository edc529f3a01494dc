"""The least that a call into IREE costs from Python: a linalg function on the calling thread, with no copies."""

from collections.abc import Callable

import iree.compiler
import numpy as np
from numpy.typing import NDArray

from rudac.runtime import process
from rudac.runtime.drivers.workers import CALLING_THREAD

_SOURCE = """
func.func @double(%n: index, %in: !hal.buffer, %out: !hal.buffer {iree.abi.output = 0 : index}) -> tensor<?xf32> {
  %x = hal.tensor.import %in "x" : !hal.buffer -> tensor<?xf32>{%n}
  %sum = arith.addf %x, %x : tensor<?xf32>
  return %sum : tensor<?xf32>
}
"""
_FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-stream-resource-min-offset-alignment=4",
]


def bare_call() -> Callable[[NDArray, NDArray], None]:
    """A function that writes 2 * x to out, and checks only what it must."""
    runtime, instance, device = process.iree(), process.current.instance, CALLING_THREAD.hal_device()
    module = runtime.VmModule.copy_buffer(instance, iree.compiler.compile_str(_SOURCE, extra_args=_FLAGS))
    invoke = runtime.VmContext(instance, [runtime.create_hal_module(instance, device), module]).invoke
    function, wrap, new_list = (
        module.lookup_function("double"),
        device.allocator.import_host_allocation,
        runtime.VmVariantList,
    )
    memory = int(runtime.MemoryType.DEVICE_LOCAL) | int(runtime.MemoryType.HOST_VISIBLE)
    usage = int(runtime.BufferUsage.DEFAULT) | int(runtime.BufferUsage.MAPPING)

    def double(x: NDArray, out: NDArray) -> None:
        if (
            x.shape != out.shape
            or not x.dtype == out.dtype == np.float32
            or not (x.flags.aligned and out.flags.aligned)
        ):
            raise ValueError("expected two aligned float32 arrays of one shape")
        arguments = new_list(3)
        arguments.push_int(x.size)
        arguments.push_ref(wrap(x, memory, usage))
        arguments.push_ref(wrap(out, memory, usage))
        invoke(function, arguments, new_list(1))

    return double
