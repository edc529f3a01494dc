"""Running a module in IREE's virtual machine, on the caller's own memory."""

import ctypes
import math
import os
import threading
from itertools import islice
from time import perf_counter
from typing import Any

import numpy as np

# The package `iree.runtime` wraps this extension, and imports ml_dtypes, which alone can take a second.
from iree._runtime.libs import _runtime as rt

from rudac.errors import ArgumentError, DeviceError
from rudac.ir.signature import MAX_SCRATCH_BYTES, SIZES_SUFFIX, STRIDED_SUFFIX, Signature
from rudac.runtime.devices import thread_count
from rudac.runtime.operands import memory

_MEMORY = int(rt.MemoryType.DEVICE_LOCAL) | int(rt.MemoryType.HOST_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT) | int(rt.BufferUsage.MAPPING)

#: Waking the workers and being woken by them costs about this many seconds, so shorter work stays on the caller.
_HANDOVER = 40e-6
_ALIGNMENT = 64
_NOTHING = bytearray(_ALIGNMENT)


def _keep_forever(value: Any) -> Any:
    """A buffer does not keep its device alive, and a device's destructor hangs in a forked child."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


class _Process:
    """The IREE devices of this process. A forked child starts again, because it has none of the workers."""

    def __init__(self) -> None:
        self.instance = _keep_forever(rt.VmInstance())
        self._lock = threading.Lock()
        self._devices: dict[str, Any] = {}

    def device(self, driver: str) -> Any:
        with self._lock:
            if driver not in self._devices:
                rt.parse_flags(
                    f"--task_topology_group_count={thread_count()}", f"--task_worker_local_memory={MAX_SCRATCH_BYTES}"
                )
                factory = _keep_forever(rt.create_hal_driver(driver))
                self._devices[driver] = _keep_forever(factory.create_default_device())
            return self._devices[driver]


def _restart() -> None:
    global _process
    _process = _Process()


rt.disable_leak_checker()
_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart)


class _Context:
    """A module loaded on one device. A context runs one call at a time."""

    def __init__(self, data: bytes, name: str, driver: str) -> None:
        self.process = _process
        device, instance = _process.device(driver), _process.instance
        module = rt.VmModule.copy_buffer(instance, data)
        self.invoke = rt.VmContext(instance, [rt.create_hal_module(instance, device), module]).invoke
        self.sizes, self.run = (module.lookup_function(name + suffix) for suffix in (SIZES_SUFFIX, STRIDED_SUFFIX))
        self.wrap = device.allocator.import_host_allocation
        self.lock, self.no_results = threading.Lock(), rt.VmVariantList(0)


def _room(size: int) -> Any:
    """Bytes that start on a cache line. IREE's allocator would zero them, on one core, and use no huge pages."""
    raw: Any = np.empty(size + 2 * _ALIGNMENT, np.uint8)
    return raw[-ctypes.addressof(ctypes.c_char.from_buffer(raw)) % _ALIGNMENT :]


class Module:
    """An `Executor` for compiled code. `refusals` are the messages of the checks inside it."""

    def __init__(self, data: bytes, signature: Signature, refusals: list[str]) -> None:
        self._data, self._signature = data, signature
        self._refusals = sorted(refusals, key=len, reverse=True)
        self._contexts: dict[str, _Context] = {}
        #: Calls up to this size are too brief to gain from the workers. Each call's time corrects the guess.
        self._brief_size = 1 << 14

    def __call__(self, values: list[Any], size: int) -> list[Any]:
        on_caller = size <= self._brief_size
        driver = "local-sync" if on_caller else "local-task"
        context = self._contexts.get(driver)
        if context is None or context.process is not _process:
            context = self._contexts[driver] = _Context(self._data, self._signature.name, driver)
        arguments = rt.VmVariantList(32)
        push_int = arguments.push_int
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
        with context.lock:
            try:
                results = self._add_results(context, arguments) if self._signature.results else []
                start = perf_counter()
                context.invoke(context.run, arguments, context.no_results)
            except (ValueError, RuntimeError, IndexError, MemoryError) as error:
                raise self._explain(error) from None
            elapsed = perf_counter() - start
        if on_caller and elapsed > 3 * _HANDOVER:
            self._brief_size = size // 2
        elif not on_caller and elapsed < 2 * _HANDOVER:
            self._brief_size = size
        return results

    def _add_results(self, context: _Context, arguments: Any) -> list[Any]:
        returned, results = rt.VmVariantList(8), []
        context.invoke(context.sizes, arguments, returned)
        sizes = map(returned.get_variant, range(len(returned)))
        for dtype, rank in self._signature.results:
            shape = tuple(islice(sizes, rank))
            room = _room(math.prod(shape) * dtype.itemsize)
            arguments.push_ref(context.wrap(room, _MEMORY, _USAGE))
            results.append(np.ndarray(shape, dtype.numpy, room))
        return results

    def _explain(self, error: Exception) -> Exception:
        report = str(error) or type(error).__name__
        refusal = next((message for message in self._refusals if message in report), None)
        if refusal is not None and "INVALID_ARGUMENT" in report:
            return ArgumentError(refusal)
        problem = "ran out of memory" if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in report else "failed"
        return DeviceError(f"'{self._signature.name}' {problem}: {report.splitlines()[0]}")
