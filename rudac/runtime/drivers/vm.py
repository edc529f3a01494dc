"""Calling a module in IREE's virtual machine, which is the same on every device."""

import math
import re
import threading
from collections.abc import Iterator
from itertools import islice
from time import perf_counter

from rudac.errors import ArgumentError, DeviceError, RudacError
from rudac.ir import faults
from rudac.ir.dtypes import DType
from rudac.ir.signature import (
    FAILURE_MODULE,
    LAUNCHES_MODULE,
    SET_PROFILING,
    SIZES_SUFFIX,
    STRIDED_SUFFIX,
    TRIM_SUFFIX,
)
from rudac.ir.type_rules import MAX_SHOWN_VALUES
from rudac.runtime import process, profiling
from rudac.runtime.drivers.interface import Module
from rudac.runtime.drivers.outcomes import failure_at, record_launches
from rudac.runtime.drivers.reports import Report, reporting_module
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
        self._signature = module.signature
        self._module = module
        self._failure, self._launches = Report(), Report()
        imported = [reporting_module(FAILURE_MODULE, self._failure), reporting_module(LAUNCHES_MODULE, self._launches)]
        instance = self.process.instance
        loaded = iree.VmModule.copy_buffer(instance, module.data)
        try:
            hal = iree.create_hal_module(instance, hal_device)
            self._invoke = iree.VmContext(instance, [hal, *imported, loaded]).invoke
        except FAILURES as error:
            raise DeviceError(f"the device did not accept '{name}': {first_line(error)}") from None
        self._loaded = loaded
        self._sizes_entry = loaded.lookup_function(name + SIZES_SUFFIX)
        self._strided_entry = loaded.lookup_function(name + STRIDED_SUFFIX)
        self._set_profiling_entry = loaded.lookup_function(SET_PROFILING)
        self._trim_entry = loaded.lookup_function(name + TRIM_SUFFIX)
        self.has_arena = self._trim_entry is not None
        self.kept_bytes = self.last_used = 0
        self._no_results = self.new_list(0)
        self.process.holders.add(self)

    def entry(self, suffix: str) -> IreeObject | None:
        return self._loaded.lookup_function(self._signature.name + suffix)

    def call(self, entry: IreeObject, arguments: IreeObject) -> IreeObject:
        """The list of what an entry returns."""
        returned = self.new_list(8)
        self._invoke(entry, arguments, returned)
        return returned

    def result_types(self, arguments: IreeObject) -> Iterator[tuple[DType, tuple[int, ...], int]]:
        """The dtype, shape and bytes of each result. The caller appends a buffer for each to the arguments."""
        if self._signature.results:
            yield from self.types_from(self.call(self._sizes_entry, arguments))

    def types_from(self, returned: IreeObject) -> Iterator[tuple[DType, tuple[int, ...], int]]:
        """The same, from a list that opens with the sizes of all results."""
        sizes = map(returned.get_variant, range(len(returned)))
        for dtype, rank in self._signature.results:
            shape = tuple(islice(sizes, rank))
            yield dtype, shape, math.prod(shape) * dtype.itemsize

    def run(self, arguments: IreeObject) -> None:
        if not profiling.active.get():
            self._invoke(self._strided_entry, arguments, self._no_results)
        elif self._set_profiling_entry:
            self._time_launches(arguments)
        else:
            self._time_whole_call(arguments)

    def _set_profiling(self, is_on: bool) -> None:
        flag = self.new_list(1)
        flag.push_int(int(is_on))
        self._invoke(self._set_profiling_entry, flag, self._no_results)

    def _time_launches(self, arguments: IreeObject) -> None:
        self._launches.clear()
        try:
            self._set_profiling(True)
            self._invoke(self._strided_entry, arguments, self._no_results)
        finally:
            self._set_profiling(False)
            record_launches(self._module, self._launches)
            self._launches.clear()

    def _time_whole_call(self, arguments: IreeObject) -> None:
        """For an artifact that was saved before modules could time their launches."""
        start = perf_counter()
        self._invoke(self._strided_entry, arguments, self._no_results)
        profiling.record(self._signature.name, perf_counter() - start, None)

    def explain(self, error: Exception) -> RudacError:
        """Our own error for a failed call. Call this while the lock is still held."""
        reported = self._failure[-2 - MAX_SHOWN_VALUES :]
        self._failure.clear()
        if reported and reported[0] >= 0 and re.search("INVALID_ARGUMENT|OUT_OF_RANGE", str(error)):
            first, with_values, *values = reported
            return failure_at(self._module, first, with_values, values)
        return _from_message(self._module, error)

    def trim_arena(self, limit: int) -> int:
        """Free the memory that is kept for temporaries if it has more bytes than this. Returns the bytes left."""
        arguments, returned = self.new_list(1), self.new_list(1)
        arguments.push_int(limit)
        self._invoke(self._trim_entry, arguments, returned)
        return returned.get_variant(0)


def _from_message(module: Module, error: Exception) -> RudacError:
    """A check that has no site, and any in an older artifact, reaches us only as text in IREE's message."""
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
