"""Running a module on the CPU. Kernels work in the caller's own memory, and on its thread, which others may help."""

import ctypes
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from time import perf_counter

import numpy as np

from rudac.errors import RudacError
from rudac.ir.dtypes import DType
from rudac.runtime import arenas, process, sections
from rudac.runtime.drivers import native, vm, workers
from rudac.runtime.drivers.interface import Argument, Module
from rudac.runtime.drivers.native import teams
from rudac.runtime.drivers.native.lists import GRID_AXES, ArgumentList
from rudac.runtime.drivers.native.loading import native_code
from rudac.runtime.drivers.placement import IREE_WORKERS, TEAM, Placement
from rudac.runtime.drivers.workers import CALLING_THREAD, Scheduler
from rudac.runtime.operands import ArrayLibrary, Operand, data_address
from rudac.runtime.process import IreeObject
from rudac.targets.cpus import CACHE_LINE

#: A shorter call cannot have touched much new memory, so its arena is not counted.
_COUNT_ARENA_SECONDS = 2e-4
#: A smaller result gains less from starting on a cache line than that costs.
_ALIGN_FROM_BYTES = 4096
#: A call remembers the results' sizes for so many sets of arguments.
_MAX_REMEMBERED = 256
#: IREE takes no empty buffer, so this stands for an array without elements.
_PLACEHOLDER = np.zeros(CACHE_LINE, np.uint8)


def _allocate_numpy(dtype: DType, shape: tuple[int, ...], size: int) -> tuple[object, int]:
    """An array, and its address. IREE's allocator would zero it, and use no huge pages."""
    if size < _ALIGN_FROM_BYTES:
        array = np.empty(shape, dtype.numpy)
        return array, data_address(array)
    raw = np.empty(size + CACHE_LINE, np.uint8)
    address = data_address(raw)
    skipped = -address % CACHE_LINE
    return np.ndarray(shape, dtype.numpy, raw, skipped), address + skipped


def _values(arguments: Sequence[Argument]) -> list[object]:
    values: list[object] = []
    for argument in arguments:
        if isinstance(argument, Operand):
            values += argument.address if argument.layout.span else data_address(_PLACEHOLDER), argument.layout.packed
        else:
            values.append(argument)
    return values


class _Loaded:
    """A module in one process. It runs one call at a time, under its context's lock."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self.seat = native.Seat(native_code().functions.fork)
        self.context = vm.Context(module, CALLING_THREAD.hal_device())
        #: Elsewhere, and for an artifact that was saved before there were teams, IREE's own threads do the work.
        self._has_seat = sys.platform == "linux" and self.context.take_seat(ctypes.addressof(self.seat))
        self.costs = TEAM if self._has_seat else IREE_WORKERS
        self._scheduled: dict[Scheduler, vm.Context] = {}
        #: One for each power of two of a call's size.
        self.placements: dict[int, Placement] = {}

    def run_with_help(self, arguments: IreeObject) -> bool:
        """Returns whether other threads could take part."""
        pool = workers.caller.pool
        if pool is None:
            self._run_on_own_threads(arguments, None)
            return True
        count = workers.count_beside(pool.threads)
        if count == 1:
            self.context.run(arguments)
            return False
        if self._has_seat and count and pool.can_lend():
            teams.with_borrowed_team(pool, count, partial(self._run_in_team, arguments))
        else:
            pool.while_parked(partial(self._run_on_own_threads, arguments, count))
        return True

    def _run_in_team(self, arguments: IreeObject, team: int) -> None:
        try:
            self.seat.team = team
            self.context.run(arguments)
        finally:
            self.seat.team = 0

    def _run_on_own_threads(self, arguments: IreeObject, count: int | None) -> None:
        if self._has_seat:
            self._run_in_team(arguments, teams.own_team(count))
            return
        scheduler = Scheduler("local-task", count)
        if scheduler not in self._scheduled:
            self._scheduled[scheduler] = vm.Context(self._module, scheduler.hal_device())
        context = self._scheduled[scheduler]
        with context.lock:
            try:
                context.run(arguments)
            except vm.FAILURES as error:
                raise context.explain(error) from None
            finally:
                arenas.note_use(context, "cpu")


class _Loader:
    """Loads a module when it is first called, and again in a forked child."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._loaded: _Loaded | None = None

    def get(self) -> _Loaded:
        if self._loaded is None or self._loaded.context.process is not process.current:
            with sections.running.entered():
                self._loaded = _Loaded(self.module)
        return self._loaded


class _Call:
    """The calls of a module that have some arguments in common, in one process."""

    def __init__(self, loader: _Loader, fixed: Mapping[int, Argument]) -> None:
        signature = loader.module.signature
        self.loaded = loader.get()
        arguments = ArgumentList(signature)
        self.items = arguments.items
        count = len(signature.parameters) + GRID_AXES * signature.is_kernel
        if fixed:
            pack, assign = arguments.setter(fixed, count)
            pack(*_values(list(fixed.values())))
            with sections.running.entered():
                assign()
        free = [at for at in range(count) if at not in fixed]
        with_results = count + len(signature.results)
        self.pack, self.assign = arguments.setter([*free, *range(count, with_results)], with_results)
        self.has_results = bool(signature.results)
        if self.has_results:
            self._without_results = arguments.setter(free, count)
            self._sizes: dict[Hashable, list[tuple[DType, tuple[int, ...], int]]] = {}
            self._sizing_key = _sizing_key(loader.module, free)

    def allocate_results(self, library: ArrayLibrary | None, values: list[object]) -> list[object]:
        """Their addresses and sizes are appended to the values."""
        key = self._sizing_key(values)
        types = self._sizes.get(key)
        if types is None:
            self._without_results.pack(*values)
            self._without_results.assign()
            if len(self._sizes) >= _MAX_REMEMBERED:
                self._sizes.clear()
            types = self._sizes[key] = list(self.loaded.context.result_types(self.items))
        allocate = library.allocate_on_host if library else _allocate_numpy
        results = []
        for dtype, shape, size in types:
            result, address = allocate(dtype, shape, size)
            values += (address, size) if size else (data_address(_PLACEHOLDER), CACHE_LINE)
            results.append(result)
        return results


def _sizing_key(module: Module, free: list[int]) -> Callable[[list[object]], Hashable]:
    """Takes from a call's values all that the sizes of its results depend on."""
    signature = module.signature
    places = []
    has_floats = False
    last = -1
    for at in free:
        parameter = signature.parameters[at]
        last += 1 if parameter.shape is None else 2
        if signature.sizing is None or at in signature.sizing:
            places.append(last)
            has_floats |= parameter.shape is None and parameter.dtype.is_float
    if not places:
        return len
    take = itemgetter(*places)
    # As keys, 0.0 and -0.0 would be the same.
    return (lambda values: repr(take(values))) if has_floats else take


class PreparedCall:
    """A module with some of its arguments. Their memory has to outlive this."""

    def __init__(self, loader: _Loader, fixed: Mapping[int, Argument]) -> None:
        self._loader = loader
        self._fixed = fixed
        self._call: _Call | None = None

    def run(self, values: list[object], size: int, library: ArrayLibrary | None) -> list[object]:
        """`values` has the other arguments: a scalar as it is, and a tensor as its address and its `Layout.packed`.

        The `library`, or else NumPy, allocates the results.
        """
        call = self._call
        if call is None or call.loaded.context.process is not process.current:
            call = self._call = _Call(self._loader, self._fixed)
        loaded = call.loaded
        context = loaded.context
        placement = loaded.placements.get(size.bit_length())
        if placement is None:
            placement = loaded.placements[size.bit_length()] = Placement(size, loaded.costs)

        with sections.running.entered(), context.lock:
            try:
                results = call.allocate_results(library, values) if call.has_results else []
                call.pack(*values)
                call.assign()
                loaded.seat.scratch = teams.scratch.address or teams.scratch.reserve()
                start = perf_counter()
                if placement.on_caller:
                    context.run(call.items)
                    seconds = perf_counter() - start
                    if seconds < placement.brief:
                        return results
                    is_as_placed = True
                else:
                    is_as_placed = loaded.run_with_help(call.items)
                    seconds = perf_counter() - start
            except RudacError:
                raise
            except vm.FAILURES as error:
                arenas.note_use(context, "cpu")
                raise context.explain(error) from None
            if is_as_placed:
                placement.record(seconds, size)
            if seconds > _COUNT_ARENA_SECONDS:
                arenas.note_use(context, "cpu")
        return results


class CpuExecutor:
    def __init__(self, module: Module) -> None:
        self._loader = _Loader(module)
        self._unbound = PreparedCall(self._loader, {})

    def prepare(self, fixed: Mapping[int, Argument]) -> PreparedCall:
        """`fixed` has arguments by their positions."""
        return PreparedCall(self._loader, fixed) if fixed else self._unbound

    def __call__(self, arguments: list[Argument], size: int) -> list[object]:
        """The first tensor's library allocates the results, so that they are arrays like its others."""
        library = next((argument.layout.library for argument in arguments if isinstance(argument, Operand)), None)
        return self._unbound.run(_values(arguments), size, library if library and library.can_allocate() else None)
