"""Running a module on the CPU. Kernels work in the caller's own memory, and on its thread, which others may help."""

from collections.abc import Callable, Hashable, Mapping
from operator import itemgetter
from time import perf_counter

import numpy as np

from rudac.errors import DeviceError
from rudac.ir.dtypes import DType
from rudac.ir.native_host import NATIVE_ENTRY
from rudac.runtime import process, sections
from rudac.runtime.drivers import native
from rudac.runtime.drivers.interface import Argument, Module
from rudac.runtime.drivers.native.arguments import PLACEHOLDER, Calls, ResultType, values_of
from rudac.runtime.drivers.native.host_code import NativeModule
from rudac.runtime.drivers.native.vm_calls import VmModule
from rudac.runtime.drivers.placement import Placement
from rudac.runtime.operands import ArrayLibrary, Operand, data_address
from rudac.targets.cpus import CACHE_LINE

#: A smaller result gains less from starting on a cache line than that costs.
_ALIGN_FROM_BYTES = 4096
#: A call remembers the results' sizes for so many sets of arguments.
_MAX_REMEMBERED = 256


def _allocate_numpy(dtype: DType, shape: tuple[int, ...], size: int) -> tuple[object, int]:
    """An array, and its address. IREE's allocator would zero it, and use no huge pages."""
    if size < _ALIGN_FROM_BYTES:
        array = np.empty(shape, dtype.numpy)
        return array, data_address(array)
    raw = np.empty(size + CACHE_LINE, np.uint8)
    address = data_address(raw)
    skipped = -address % CACHE_LINE
    return np.ndarray(shape, dtype.numpy, raw, skipped), address + skipped


def _load(module: Module) -> NativeModule | VmModule:
    if native.runs_host_code():
        vm_module = process.iree().VmModule.copy_buffer(process.current.instance, module.data)
        if entry := vm_module.lookup_function(NATIVE_ENTRY):
            return NativeModule(module, vm_module, entry)
    return VmModule(module)


class _Loaded:
    """A module in one process."""

    def __init__(self, module: Module) -> None:
        self.process = process.current
        self.host = _load(module)
        #: One for each power of two of a call's size.
        self.placements: dict[int, Placement] = {}


class _Loader:
    """Loads a module when it is first called, and again in a forked child."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._loaded: _Loaded | None = None

    def get(self) -> _Loaded:
        if self._loaded is None or self._loaded.process is not process.current:
            self._loaded = _Loaded(self.module)
        return self._loaded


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
        self._opened: tuple[_Loaded, Calls] | None = None
        signature = loader.module.signature
        self._has_results = bool(signature.results)
        self._result_types: dict[Hashable, list[ResultType]] = {}
        self._sizing_key = _sizing_key(
            loader.module, [at for at in range(len(signature.parameters)) if at not in fixed]
        )

    def _open(self) -> tuple[_Loaded, Calls]:
        with sections.running.entered():
            loaded = self._loader.get()
            opened = self._opened = loaded, loaded.host.calls(self._fixed)
        return opened

    def _allocate_results(self, calls: Calls, library: ArrayLibrary | None, values: list[object]) -> list[object]:
        """Their addresses and sizes are appended to the values."""
        key = self._sizing_key(values)
        types = self._result_types.get(key)
        if types is None:
            if len(self._result_types) >= _MAX_REMEMBERED:
                self._result_types.clear()
            types = self._result_types[key] = list(calls.result_types(values))
        allocate = library.allocate_on_host if library else _allocate_numpy
        results = []
        for dtype, shape, size in types:
            result, address = allocate(dtype, shape, size)
            values += (address, size) if size else (data_address(PLACEHOLDER), CACHE_LINE)
            results.append(result)
        return results

    def run(self, values: list[object], size: int, library: ArrayLibrary | None) -> list[object]:
        """`values` has the other arguments: a scalar as it is, and a tensor as its address and its `Layout.packed`.

        The `library`, or else NumPy, allocates the results.
        """
        loaded, calls = self._opened or self._open()
        if loaded.process is not process.current:
            loaded, calls = self._open()
        placement = loaded.placements.get(size.bit_length())
        if placement is None:
            placement = loaded.placements[size.bit_length()] = Placement(size, loaded.host.costs)

        with sections.running.entered(), loaded.host.lock:
            try:
                results = self._allocate_results(calls, library, values) if self._has_results else []
                calls.pack(*values)
                start = perf_counter()
                if placement.on_caller:
                    calls.run_alone()
                    seconds = perf_counter() - start
                    if seconds >= placement.brief:
                        placement.record(seconds, size)
                elif calls.run_with_help():
                    placement.record(perf_counter() - start, size)
            except MemoryError as error:
                raise DeviceError(f"'{self._loader.module.signature.name}' ran out of memory: {error}") from None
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
        return self._unbound.run(values_of(arguments), size, library if library and library.can_allocate() else None)
