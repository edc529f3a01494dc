"""Running a module in IREE's virtual machine: on the CPU in the caller's own memory, and on a GPU through copies."""

import ctypes
import math
import sys
import threading
from collections.abc import Iterator
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np

from rudac.errors import ArgumentError, DeviceError, KernelFault
from rudac.ir import faults
from rudac.ir.dtypes import DType
from rudac.ir.faults import Site
from rudac.ir.signature import SIZES_SUFFIX, STRIDED_SUFFIX, Signature
from rudac.runtime import cuda, process, sections, teams, torch_results, transfers
from rudac.runtime.device_arrays import DeviceArray, Resident
from rudac.runtime.devices import Device
from rudac.runtime.operands import Layout, as_array, memory
from rudac.runtime.placement import Placement
from rudac.runtime.process import rt

_MEMORY = int(rt.MemoryType.DEVICE_LOCAL) | int(rt.MemoryType.HOST_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT) | int(rt.BufferUsage.MAPPING)
_FAILURES = ValueError, RuntimeError, IndexError, MemoryError

_ALIGNMENT = 64
#: IREE's pool never lets go of its oldest buffers, so it is emptied after a call that was long enough to fill any.
_TRIM_AFTER = 1e-3
_NOTHING = bytearray(_ALIGNMENT)


class _Context:
    """A module loaded on one device. A context runs one call at a time."""

    def __init__(self, data: bytes, name: str, which: str | Device) -> None:
        self.process = process.current
        device, instance = self.process.device(which), self.process.instance
        module = rt.VmModule.copy_buffer(instance, data)
        try:
            self.invoke = rt.VmContext(instance, [rt.create_hal_module(instance, device), module]).invoke
        except _FAILURES as error:
            raise DeviceError(f"the device did not accept '{name}': {str(error).splitlines()[0]}") from None
        self.sizes, self.run = (module.lookup_function(name + suffix) for suffix in (SIZES_SUFFIX, STRIDED_SUFFIX))
        self.wrap, self.trim = device.allocator.import_host_allocation, device.allocator.trim
        self.lock, self.no_results = threading.Lock(), rt.VmVariantList(0)
        self.process.holders.add(self)


class _Module:
    """An `Executor` for compiled code. `refusals` are the messages of its checks, and `sites` where it can fault."""

    def __init__(
        self, data: bytes, signature: Signature, refusals: list[str], sites: list[Site], device: Device
    ) -> None:
        self._data, self._signature, self._sites, self._device = data, signature, sites, device
        self._refusals = sorted(refusals, key=len, reverse=True)
        self._contexts: dict[str | Device, _Context] = {}

    def _context(self, which: str | Device) -> _Context:
        context = self._contexts.get(which)
        if context is None or context.process is not process.current:
            with sections.running.entered():
                context = self._contexts[which] = _Context(self._data, self._signature.name, which)
        return context

    def _results(self, context: _Context, arguments: Any) -> Iterator[tuple[DType, tuple[int, ...], int]]:
        """The dtype, shape and bytes of each result."""
        if self._signature.results:
            context.invoke(context.sizes, arguments, returned := rt.VmVariantList(8))
            sizes = map(returned.get_variant, range(len(returned)))
            for dtype, rank in self._signature.results:
                yield dtype, (shape := tuple(islice(sizes, rank))), math.prod(shape) * dtype.itemsize

    def _explain(self, error: Exception) -> Exception:
        report = str(error) or type(error).__name__
        refusal = next((message for message in self._refusals if message.split("\0")[0] in report), None)
        if refusal is not None and "INVALID_ARGUMENT" in report:
            return ArgumentError(refusal)
        if (number := faults.number_in(report)) is not None:
            return self._sites[number].error()
        problem = "ran out of memory" if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in report else "failed"
        return DeviceError(f"'{self._signature.name}' {problem}: {report.splitlines()[0]}")


def _allocate(dtype: DType, shape: tuple[int, ...], length: int) -> tuple[Any, Any]:
    """An array that starts on a cache line, and its bytes. IREE's allocator would zero them, and use no huge pages."""
    raw: Any = np.empty(length + 2 * _ALIGNMENT, np.uint8)
    room = raw[-ctypes.addressof(ctypes.c_char.from_buffer(raw)) % _ALIGNMENT :]
    return np.ndarray(shape, dtype.numpy, room), room


class CpuModule(_Module):
    def __init__(
        self, data: bytes, signature: Signature, refusals: list[str], sites: list[Site], device: Device
    ) -> None:
        super().__init__(data, signature, refusals, sites, device)
        self._placements: dict[int, Placement] = {}

    def __call__(self, values: list[Any], size: int) -> list[Any]:
        if (placement := self._placements.get(size.bit_length())) is None:
            placement = self._placements[size.bit_length()] = Placement(size)
        driver, torch_threads = "local-sync" if placement.on_caller else "local-task", teams.caller.threads
        if torch_threads and not placement.on_caller:
            driver = teams.driver_beside(torch_threads)
        context, arguments = self._context(driver), rt.VmVariantList(32)
        push_int, results = arguments.push_int, []
        for value in values:
            if type(value) is tuple:
                layout, address = value
                span = memory(address + layout.low, layout.span) if layout.span else _NOTHING
                arguments.push_ref(context.wrap(span, _MEMORY, _USAGE))
                for number in layout.numbers:
                    push_int(number)
            elif type(value) is float:
                arguments.push_float(value)
            else:
                push_int(value)
        with sections.running.entered(), context.lock:
            try:
                if self._signature.results:
                    allocate = torch_results.allocate if torch_results.wanted(values) else _allocate
                    for described in self._results(context, arguments):
                        result, room = allocate(*described)
                        arguments.push_ref(context.wrap(room, _MEMORY, _USAGE))
                        results.append(result)
                start = perf_counter()
                if torch_threads and driver != "local-sync":
                    teams.while_parked(context.invoke, context.run, arguments, context.no_results)
                else:
                    context.invoke(context.run, arguments, context.no_results)
            except _FAILURES as error:
                raise self._explain(error) from None
            seconds = perf_counter() - start
            if placement.on_caller or driver != "local-sync":
                placement.record(seconds, size)
            if seconds > _TRIM_AFTER:
                context.trim()
        return results


class GpuModule(_Module):
    """An array on the host is copied to the device for the call, and back if it is `Mut`."""

    def _borrow(self, address: int, size: int) -> tuple[Any, int]:
        """A buffer over torch's memory, and how many bytes before the address it starts."""
        early = address % cuda.ALIGNMENT
        if not size:
            return transfers.allocate(self._device, 0), 0
        return cuda.borrow(self._device, address - early, size + early), early

    def _result(self, dtype: DType, shape: tuple[int, ...], length: int, in_torch: bool) -> tuple[Any, Any]:
        """A new array, and its buffer."""
        if not in_torch:
            buffer = transfers.allocate(self._device, length)
            return DeviceArray(self._device, dtype, shape, buffer), buffer
        torch = sys.modules["torch"]
        tensor = torch.empty(shape, dtype=getattr(torch, dtype.numpy_name), device=self._device.number)
        return tensor, self._borrow(tensor.data_ptr(), length)[0]

    def __call__(self, values: list[Any], size: int) -> list[Any]:
        with transfers.entered(self._device):
            return self._run(values)

    def _run(self, values: list[Any]) -> list[Any]:
        device, arguments, changed, results, in_torch = self._device, rt.VmVariantList(32), [], [], []
        context, parameters = self._context(device), self._signature.parameters
        for at, value in enumerate(values):
            if type(value) is not tuple:
                (arguments.push_float if type(value) is float else arguments.push_int)(value)
                continue
            (layout, address), early = value, 0
            in_torch.append(not isinstance(address, Resident) and layout.device == device)
            if in_torch[-1]:
                buffer, early = self._borrow(address + layout.low, layout.span)
            elif isinstance(address, Resident):
                buffer = address.buffer
            else:
                buffer = transfers.upload(device, memory(address + layout.low, layout.span))
                changed += [(layout, address, buffer)] if parameters[at].mutable and layout.count else []
            arguments.push_ref(buffer)
            for number in layout.numbers[0] + early // layout.dtype.itemsize, *layout.numbers[1:]:
                arguments.push_int(number)
        with context.lock:
            try:
                for described in self._results(context, arguments):
                    result, buffer = self._result(*described, any(in_torch[:1]))
                    arguments.push_ref(buffer)
                    results.append(result)
                if any(in_torch):
                    # IREE has a stream of its own, and the call returns once that is idle.
                    sys.modules["torch"].cuda.current_stream(device.number).synchronize()
                context.invoke(context.run, arguments, context.no_results)
            except _FAILURES as error:
                if isinstance(explained := self._explain(error), KernelFault):
                    self._download(changed)
                raise explained from None
        self._download(changed)
        return results

    def _download(self, changed: list[tuple[Layout, int, Any]]) -> None:
        for layout, address, buffer in changed:
            # Only the array's own elements: what lies between them may be another argument's.
            span = transfers.download(self._device, buffer)
            as_array(layout, address)[...] = as_array(layout, span.ctypes.data - layout.low)
