"""Calling a module in IREE's virtual machine, which is the same on every device."""

import math
import threading
from collections.abc import Iterator
from itertools import islice

from rudac.errors import ArgumentError, DeviceError, RudacError
from rudac.ir import faults
from rudac.ir.dtypes import DType
from rudac.ir.signature import SIZES_SUFFIX, STRIDED_SUFFIX
from rudac.runtime import process
from rudac.runtime.drivers.interface import Module
from rudac.runtime.process import IreeObject

#: The exceptions that IREE's statuses turn into.
FAILURES = ValueError, RuntimeError, IndexError, MemoryError


def first_line(error: Exception) -> str:
    """IREE's messages go on with a stack of its own."""
    return (str(error) or type(error).__name__).splitlines()[0]


class Context:
    """A module that is loaded on one of IREE's devices. It runs one call at a time, under `lock`."""

    def __init__(self, module: Module, hal_device: IreeObject) -> None:
        iree, name = process.iree(), module.signature.name
        #: A forked child cannot use its parent's context.
        self.process = process.current
        self.lock = threading.Lock()
        self.new_list = iree.VmVariantList
        self.import_memory = hal_device.allocator.import_host_allocation
        self.trim_pool = hal_device.allocator.trim
        self._signature = module.signature
        instance = self.process.instance
        loaded = iree.VmModule.copy_buffer(instance, module.data)
        try:
            self._invoke = iree.VmContext(instance, [iree.create_hal_module(instance, hal_device), loaded]).invoke
        except FAILURES as error:
            raise DeviceError(f"the device did not accept '{name}': {first_line(error)}") from None
        self._sizes_entry = loaded.lookup_function(name + SIZES_SUFFIX)
        self._strided_entry = loaded.lookup_function(name + STRIDED_SUFFIX)
        self._no_results = self.new_list(0)
        self.process.holders.add(self)

    def result_types(self, arguments: IreeObject) -> Iterator[tuple[DType, tuple[int, ...], int]]:
        """The dtype, shape and bytes of each result. The caller appends a buffer for each to the arguments."""
        if not self._signature.results:
            return
        returned = self.new_list(8)
        self._invoke(self._sizes_entry, arguments, returned)
        sizes = map(returned.get_variant, range(len(returned)))
        for dtype, rank in self._signature.results:
            shape = tuple(islice(sizes, rank))
            yield dtype, shape, math.prod(shape) * dtype.itemsize

    def run(self, arguments: IreeObject) -> None:
        self._invoke(self._strided_entry, arguments, self._no_results)


def explain(module: Module, error: Exception) -> RudacError:
    """Our own error for a failed call. The module's checks and faults reach us only as text in IREE's message."""
    report = str(error)
    if "INVALID_ARGUMENT" in report:
        # One message may be part of another, and IREE cuts a message at its first null character.
        for refusal in sorted(module.refusals, key=len, reverse=True):
            if refusal.split("\0")[0] in report:
                return ArgumentError(refusal)
    if (number := faults.number_in(report)) is not None:
        return module.sites[number].error()
    problem = "ran out of memory" if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in report else "failed"
    return DeviceError(f"'{module.signature.name}' {problem}: {first_line(error)}")
