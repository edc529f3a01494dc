"""The CPU. Kernels work in the caller's own memory, on the calling thread or on IREE's workers."""

import ctypes
import os
import platform
from collections.abc import Callable
from functools import cache, partial
from time import perf_counter

import numpy as np
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from rudac.errors import DeviceError
from rudac.ir.dtypes import DType
from rudac.runtime import process, sections
from rudac.runtime.drivers import arenas, vm, workers
from rudac.runtime.drivers.interface import Argument, DeviceInfo, Driver, Executor, Module
from rudac.runtime.drivers.placement import Placement
from rudac.runtime.drivers.workers import ALL_WORKERS, CALLING_THREAD, Scheduler
from rudac.runtime.operands import Operand, memory
from rudac.runtime.process import IreeObject
from rudac.targets.cpus import CACHE_LINE, CPUS
from rudac.targets.named import NAMED

#: A shorter call cannot have touched much new memory, so its arena is not counted.
_COUNT_ARENA_SECONDS = 2e-4
#: IREE takes no empty buffer, so this stands for an array without elements.
_PLACEHOLDER = bytearray(CACHE_LINE)


@cache
def runnable_targets() -> tuple[str, ...]:
    """The CPU targets whose code this machine can run, with the fastest first."""
    return tuple(name for name, cpu in CPUS.items() if all(map(__cpu_features__.get, cpu.required_features)))


def host_target() -> str:
    """The target that "cpu" compiles for: the best that this machine runs, unless `RUDAC_CPU` names another."""
    targets = runnable_targets()
    if not targets:
        raise DeviceError(
            f"this {platform.machine()} CPU has neither AVX2 with FMA nor 64-bit NEON",
            'device="interpret" runs anywhere, slowly',
        )
    chosen = os.environ.get("RUDAC_CPU")
    if chosen and chosen not in targets:
        raise DeviceError(f"RUDAC_CPU is {chosen!r}, but this machine runs only {', '.join(targets)}")
    return chosen or targets[0]


class CpuDriver(Driver):
    name = "cpu"
    is_gpu = False

    def devices(self) -> list[DeviceInfo]:
        return [DeviceInfo(0, NAMED[f"cpu:{host_target()}"])]

    def load(self, module: Module, device: DeviceInfo) -> Executor:
        return _CpuExecutor(module)


def _allocate_numpy(dtype: DType, shape: tuple[int, ...], size: int) -> tuple[object, memoryview]:
    """An array that starts on a cache line, and its bytes. IREE's allocator would zero them, and use no huge pages."""
    raw = np.empty(size + 2 * CACHE_LINE, np.uint8)
    aligned = raw[-ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % CACHE_LINE :]
    return np.ndarray(shape, dtype.numpy, aligned), aligned.data


def _allocator(arguments: list[Argument]) -> Callable[[DType, tuple[int, ...], int], tuple[object, memoryview]]:
    """The first tensor's library allocates the results, so that they are arrays like its others and need no copy."""
    for argument in arguments:
        if isinstance(argument, Operand):
            library = argument.layout.library
            return library.allocate_on_host if library and library.can_allocate() else _allocate_numpy
    return _allocate_numpy


class _CpuExecutor:
    def __init__(self, module: Module) -> None:
        iree = process.iree()
        self._module = module
        self._memory_type = int(iree.MemoryType.DEVICE_LOCAL) | int(iree.MemoryType.HOST_VISIBLE)
        self._usage = int(iree.BufferUsage.DEFAULT) | int(iree.BufferUsage.MAPPING)
        self._contexts: dict[Scheduler, vm.Context] = {}
        #: One for each power of two of a call's size.
        self._placements: dict[int, Placement] = {}

    def _load(self, scheduler: Scheduler) -> vm.Context:
        with sections.running.entered():
            context = self._contexts[scheduler] = vm.Context(self._module, scheduler.hal_device())
        return context

    def _marshal(self, arguments: list[Argument], context: vm.Context) -> IreeObject:
        marshalled = context.new_list(32)
        push_int = marshalled.push_int
        for argument in arguments:
            if isinstance(argument, Operand):
                layout = argument.layout
                span = memory(argument.address + layout.low, layout.span) if layout.span else _PLACEHOLDER
                marshalled.push_ref(context.import_memory(span, self._memory_type, self._usage))
                for number in layout.numbers:
                    push_int(number)
            elif type(argument) is float:
                marshalled.push_float(argument)
            else:
                push_int(argument)
        return marshalled

    def _add_results(self, arguments: list[Argument], marshalled: IreeObject, context: vm.Context) -> list[object]:
        allocate = _allocator(arguments)
        results = []
        for dtype, shape, size in context.result_types(marshalled):
            result, span = allocate(dtype, shape, size)
            marshalled.push_ref(context.import_memory(span if size else _PLACEHOLDER, self._memory_type, self._usage))
            results.append(result)
        return results

    def __call__(self, arguments: list[Argument], size: int) -> list[object]:
        placement = self._placements.get(size.bit_length())
        if placement is None:
            placement = self._placements[size.bit_length()] = Placement(size)
        team = workers.caller.team
        if placement.on_caller:
            scheduler = CALLING_THREAD
        else:
            scheduler = workers.scheduler_beside(team.threads) if team else ALL_WORKERS
        context = self._contexts.get(scheduler)
        if context is None or context.process is not process.current:
            context = self._load(scheduler)
        marshalled = self._marshal(arguments, context)

        with sections.running.entered(), context.lock:
            try:
                results = self._add_results(arguments, marshalled, context) if self._module.signature.results else []
                start = perf_counter()
                if team and scheduler is not CALLING_THREAD:
                    team.while_parked(partial(context.run, marshalled))
                else:
                    context.run(marshalled)
            except vm.FAILURES as error:
                arenas.note_use(context, CpuDriver.name)
                raise context.explain(error) from None
            seconds = perf_counter() - start
            # Beside a team of one, a call stays on this thread whatever its placement, and says nothing of the workers.
            if placement.on_caller or scheduler is not CALLING_THREAD:
                placement.record(seconds, size)
            if seconds > _COUNT_ARENA_SECONDS:
                arenas.note_use(context, CpuDriver.name)
        return results
