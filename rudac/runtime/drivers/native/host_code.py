"""Calling a module's native host code, which launches on a team of threads. `rudac.ir.native_host` has the contract."""

import ctypes
import math
import os
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice

import numpy as np

from rudac.errors import ArgumentError, DeviceError, RudacError
from rudac.ir.native_host import IMPORTS, PLAN_LISTS, HostState, Outcome
from rudac.runtime import arenas, process, profiling
from rudac.runtime.drivers import native, vm, workers
from rudac.runtime.drivers.interface import Argument, Module
from rudac.runtime.drivers.native import teams
from rudac.runtime.drivers.native.arguments import Positions, ResultType, values_of
from rudac.runtime.drivers.native.loading import c_address, host_buffer, native_code
from rudac.runtime.drivers.outcomes import failure_at, record_launches
from rudac.runtime.drivers.placement import TEAM
from rudac.runtime.drivers.workers import CALLING_THREAD
from rudac.runtime.operands import data_address
from rudac.runtime.process import IreeObject

_Function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
#: The words in each of the plan's lists at first, and the most that are kept from one call to the next.
_FIRST_LIST_WORDS, _KEPT_LIST_WORDS = 128, 1 << 16
_LIST_GROWTH = 8
#: An arena that has to grow gets so large a share on top, since a cache's temporaries grow with each token.
_HEADROOM = 8
_ARENA_ALIGNMENT = 256


class NativeModule:
    """A module in one process. It runs one call at a time, under `lock`."""

    costs = TEAM
    has_arena = True

    def __init__(self, module: Module, vm_module: IreeObject, entry: IreeObject) -> None:
        iree, instance = process.iree(), process.current.instance
        self.module = module
        self.lock = threading.Lock()
        self.seat = native.Seat(native_code().functions.fork)
        names = entry.reflection.get(IMPORTS, "").split()
        self._imports = np.array([c_address(name) for name in names], np.int64)
        self.sizes = np.zeros(sum(rank for _, rank in module.signature.results), np.int64)
        self.state = HostState(
            imports=data_address(self._imports),
            seat=ctypes.addressof(self.seat),
            sizes=data_address(self.sizes),
            profile_file=-1,
        )
        self._arena: np.ndarray | None = None
        self.kept_bytes = self.last_used = 0
        self._make_lists(_FIRST_LIST_WORDS)
        arguments = iree.VmVariantList(1)
        arguments.push_ref(host_buffer(memoryview(self.state).cast("B")))
        try:
            #: It holds the machine code and the constants.
            self._context = iree.VmContext(
                instance, [iree.create_hal_module(instance, CALLING_THREAD.hal_device()), vm_module]
            )
            self._context.invoke(entry, arguments, iree.VmVariantList(0))
        except vm.FAILURES as error:
            raise DeviceError(f"the device did not accept '{module.signature.name}': {vm.first_line(error)}") from None
        process.current.holders.add(self)

    def calls(self, fixed: Mapping[int, Argument]) -> "NativeCalls":
        return NativeCalls(self, fixed)

    def _make_lists(self, words: int) -> None:
        self._lists = np.empty(PLAN_LISTS * words, np.int64)
        self.state.lists, self.state.list_words = data_address(self._lists), words

    def make_room(self, outcome: Outcome) -> None:
        state = self.state
        if outcome is Outcome.NEEDS_LONGER_LISTS:
            self._make_lists(state.list_words * _LIST_GROWTH)
            return
        size = max(state.needed_bytes, state.arena_bytes + state.arena_bytes // _HEADROOM)
        self.trim_arena(0)
        try:
            self._arena = np.empty(size + _ARENA_ALIGNMENT, np.uint8)
        except ValueError:
            raise MemoryError(f"no array can have {size} bytes") from None
        address = data_address(self._arena)
        state.arena, state.arena_bytes = address + -address % _ARENA_ALIGNMENT, size

    def end_growing(self) -> None:
        """After a call that needed more room."""
        if self.state.list_words > _KEPT_LIST_WORDS:
            self._make_lists(_KEPT_LIST_WORDS)
        arenas.note_use(self, "cpu")

    def trim_arena(self, limit: int) -> int:
        """Free the arena if it has more bytes than this. Returns the bytes left."""
        if self.state.arena_bytes > limit:
            self.state.arena_bytes = 0
            self._arena = None
        return self.state.arena_bytes

    def failure(self) -> RudacError:
        first, with_values, *values = self.state.failure
        if first < 0:
            return ArgumentError(self.module.refusals[-1 - first])
        return failure_at(self.module, first, with_values, values)


class NativeCalls:
    def __init__(self, loaded: NativeModule, fixed: Mapping[int, Argument]) -> None:
        self._loaded = loaded
        self._seat = loaded.seat
        self._positions = positions = Positions(loaded.module.signature, fixed)
        #: The address of each argument's words.
        self._addresses = np.zeros(len(positions.packings), np.int64)
        self._fixed = self._place(list(fixed))
        positions.packer(fixed).pack_into(self._fixed, 0, *values_of(fixed.values()))
        changing = [*positions.free, *positions.results]
        words = self._place(changing)
        self.pack = partial(positions.packer(changing).pack_into, words, 0)
        self._pack_without_results = partial(positions.packer(positions.free).pack_into, words, 0)
        state = loaded.state
        addresses = ctypes.c_int64(ctypes.addressof(state)), ctypes.c_int64(data_address(self._addresses))
        self._enter = partial(_Function(state.run), *addresses)
        self._find_sizes = partial(_Function(state.find_sizes), *addresses)

    def _place(self, positions: Sequence[int]) -> memoryview:
        """Memory for the words of these arguments, in a row."""
        sizes = [struct.calcsize(self._positions.packings[position].format) for position in positions]
        words = np.zeros(sum(sizes) // 8, np.int64)
        self._addresses[positions] = data_address(words) + np.cumsum([0, *sizes])[:-1]
        return words.data

    def result_types(self, values: list[object]) -> Iterator[ResultType]:
        self._pack_without_results(*values)
        if self._find_sizes():
            raise self._loaded.failure()
        sizes = iter(self._loaded.sizes.tolist())
        for dtype, rank in self._loaded.module.signature.results:
            shape = tuple(islice(sizes, rank))
            yield dtype, shape, math.prod(shape) * dtype.itemsize

    def run_alone(self) -> None:
        self._run(0)

    def run_with_help(self) -> bool:
        pool = workers.caller.pool
        if pool is None:
            self._run(teams.own_team(None))
            return True
        count = workers.count_beside(pool.threads)
        if count == 1:
            self._run(0)
            return False
        if count and pool.can_lend():
            teams.with_borrowed_team(pool, count, self._run)
        else:
            pool.while_parked(lambda: self._run(teams.own_team(count)))
        return True

    def _run(self, team: int) -> None:
        """`team` is its address, or 0."""
        seat, loaded = self._seat, self._loaded
        seat.team = team
        seat.scratch = teams.scratch.address or teams.scratch.reserve()
        loaded.last_used = next(arenas.clock)
        outcome = self._enter_and_time() if profiling.active.get() else self._enter()
        if not outcome:
            return
        try:
            while outcome in (Outcome.NEEDS_LONGER_LISTS, Outcome.NEEDS_LARGER_ARENA):
                loaded.make_room(Outcome(outcome))
                outcome = self._enter_and_time() if profiling.active.get() else self._enter()
        finally:
            loaded.end_growing()
        if outcome == Outcome.FAILED:
            raise loaded.failure()

    def _enter_and_time(self) -> int:
        state = self._loaded.state
        with open(os.memfd_create("rudac-profile"), "rb") as file:
            try:
                state.profile_file = file.fileno()
                return self._enter()
            finally:
                state.profile_file = -1
                file.seek(0)
                record_launches(self._loaded.module, memoryview(file.read()).cast("q"))
