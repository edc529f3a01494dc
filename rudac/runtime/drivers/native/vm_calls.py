"""Calling a module's host code in IREE's virtual machine, whose own threads then run the kernels.

That is for systems other than Linux, and for modules that have no native host code.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from rudac.runtime import arenas, process
from rudac.runtime.drivers import vm, workers
from rudac.runtime.drivers.interface import Argument, Module
from rudac.runtime.drivers.native.arguments import Positions, ResultType, values_of
from rudac.runtime.drivers.native.loading import native_code
from rudac.runtime.drivers.placement import IREE_WORKERS
from rudac.runtime.drivers.workers import CALLING_THREAD, Scheduler
from rudac.runtime.process import IreeObject


class VmModule:
    """A module in one process. It is loaded once for each of IREE's schedulers that runs it."""

    costs = IREE_WORKERS

    def __init__(self, module: Module) -> None:
        self.module = module
        self.context = vm.Context(module, CALLING_THREAD.hal_device())
        self.lock = self.context.lock
        self._scheduled: dict[Scheduler, vm.Context] = {}

    def calls(self, fixed: Mapping[int, Argument]) -> "VmCalls":
        return VmCalls(self, fixed)

    def run_on_workers(self, arguments: IreeObject, count: int | None) -> None:
        scheduler = Scheduler("local-task", count)
        if scheduler not in self._scheduled:
            self._scheduled[scheduler] = vm.Context(self.module, scheduler.hal_device())
        context = self._scheduled[scheduler]
        with context.lock:
            _run(context, arguments)


def _run(context: vm.Context, arguments: IreeObject) -> None:
    try:
        context.run(arguments)
    except vm.FAILURES as error:
        raise context.explain(error) from None
    finally:
        arenas.note_use(context, "cpu")


class _Setter(NamedTuple):
    """`pack(*values)` and then `assign()` set some arguments. Both are C functions."""

    pack: Callable[..., None]
    assign: Callable[[], None]


def _buffer(contents: bytes) -> IreeObject:
    buffer = process.iree().VmBuffer(len(contents))
    memoryview(buffer)[:] = contents
    return buffer


class VmCalls:
    """Their list of arguments lasts from call to call, so that each sets only the items that may have changed."""

    def __init__(self, loaded: VmModule, fixed: Mapping[int, Argument]) -> None:
        self._loaded = loaded
        self._positions = positions = Positions(loaded.module.signature, fixed)
        self._starts = [0, *accumulate(len(packing.items) for packing in positions.packings)]
        self._items: IreeObject = process.iree().VmVariantList(self._starts[-1])
        pack, assign = self._setter(fixed, positions.count)
        pack(*values_of(fixed.values()))
        assign()
        self._without_results = self._setter(positions.free, positions.count)
        self.pack, self._assign = self._setter([*positions.free, *positions.results], len(positions.packings))

    def _setter(self, positions: Iterable[int], count: int) -> _Setter:
        """For the arguments at these positions. It leaves the list with `count` arguments."""
        plan = [struct.pack("q", self._starts[count])]
        for position in positions:
            items = self._positions.packings[position].items
            plan += [struct.pack("ii", *step) for step in enumerate(items, self._starts[position])]
        packer = self._positions.packer(positions)
        values = _buffer(bytes(packer.size + 1))
        assign = native_code().assignment(self._items, _buffer(b"".join(plan)), values)
        return _Setter(partial(packer.pack_into, memoryview(values), 0), assign)

    def result_types(self, values: list[object]) -> Iterator[ResultType]:
        self._without_results.pack(*values)
        self._without_results.assign()
        context = self._loaded.context
        try:
            yield from context.result_types(self._items)
        except vm.FAILURES as error:
            raise context.explain(error) from None

    def run_alone(self) -> None:
        self._assign()
        _run(self._loaded.context, self._items)

    def run_with_help(self) -> bool:
        pool = workers.caller.pool
        count = workers.count_beside(pool.threads) if pool else None
        if count == 1:
            self.run_alone()
            return False
        self._assign()
        run = partial(self._loaded.run_on_workers, self._items, count)
        if pool:
            pool.while_parked(run)
        else:
            run()
        return True
