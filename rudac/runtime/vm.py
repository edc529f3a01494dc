"""Running a module in IREE's virtual machine, on the caller's own memory."""

import ctypes
import os
import threading
from time import perf_counter
from typing import Any

import iree.runtime as rt

from rudac.errors import ArgumentError, DeviceError
from rudac.ir.signature import MAX_SCRATCH_BYTES, STRIDED_SUFFIX, Signature
from rudac.runtime.devices import thread_count
from rudac.runtime.operands import memory

_MEMORY = int(rt.MemoryType.DEVICE_LOCAL) | int(rt.MemoryType.HOST_VISIBLE)
_USAGE = int(rt.BufferUsage.DEFAULT) | int(rt.BufferUsage.MAPPING)

#: Waking the workers and being woken by them costs about this many seconds, so shorter work stays on the caller.
_HANDOVER = 40e-6
_NOTHING = bytearray(64)


def _keep_forever(value: Any) -> Any:
    """A result does not keep its device alive, and a device's destructor hangs in a forked child."""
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
                rt.flags.parse_flags(
                    f"--task_topology_group_count={thread_count()}", f"--task_worker_local_memory={MAX_SCRATCH_BYTES}"
                )
                factory = _keep_forever(rt._binding.create_hal_driver(driver))
                self._devices[driver] = _keep_forever(factory.create_default_device())
            return self._devices[driver]


def _restart() -> None:
    global _process
    _process = _Process()


rt._binding.disable_leak_checker()
_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart)


class _Context:
    """A module loaded on one device. A context runs one call at a time."""

    def __init__(self, data: bytes, entry: str, driver: str) -> None:
        self.process = _process
        device, instance = _process.device(driver), _process.instance
        module = rt.VmModule.copy_buffer(instance, data)
        self.invoke = rt.VmContext(instance, [rt.create_hal_module(instance, device), module]).invoke
        self.function = module.lookup_function(entry)
        self.wrap = device.allocator.import_host_allocation
        self.lock = threading.Lock()


class Module:
    """An `Executor` for compiled code. `refusals` are the messages of the checks inside it."""

    def __init__(self, data: bytes, signature: Signature, refusals: list[str]) -> None:
        self._data, self._signature = data, signature
        self._refusals = sorted(refusals, key=len, reverse=True)
        self._contexts: dict[str, _Context] = {}
        #: Calls up to this size have been seen to be too brief to gain from the workers.
        self._brief_size = -1

    def __call__(self, values: list[Any], size: int) -> list[Any]:
        on_caller = size <= self._brief_size
        driver = "local-sync" if on_caller else "local-task"
        context = self._contexts.get(driver)
        if context is None or context.process is not _process:
            context = self._contexts[driver] = _Context(self._data, self._signature.name + STRIDED_SUFFIX, driver)
        arguments, returned = rt.VmVariantList(32), rt.VmVariantList(1)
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
            start = perf_counter()
            try:
                context.invoke(context.function, arguments, returned)
            except (ValueError, RuntimeError, IndexError, MemoryError) as error:
                raise self._explain(str(error)) from None
            elapsed = perf_counter() - start
        if on_caller and elapsed > 3 * _HANDOVER:
            self._brief_size = size // 2
        elif not on_caller and elapsed < 2 * _HANDOVER:
            self._brief_size = size
        return [self._result(returned, at) for at in range(len(returned))] if self._signature.results else []

    def _result(self, returned: Any, at: int) -> Any:
        view, dtype = returned.get_as_object(at, rt.HalBufferView), self._signature.results[at]
        return view.get_buffer().map().asarray(view.shape, dtype.numpy)

    def _explain(self, report: str) -> Exception:
        refusal = next((message for message in self._refusals if message in report), None)
        if refusal is not None and "INVALID_ARGUMENT" in report:
            return ArgumentError(refusal)
        problem = "ran out of memory" if "RESOURCE_EXHAUSTED" in report else "failed"
        return DeviceError(f"'{self._signature.name}' {problem}: {report.splitlines()[0]}")
