"""Runs a program's host code, and starts its kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rudac.errors import ArgumentError, DeviceError, KernelFault, Location, RudacError, called_from, in_user_code
from rudac.ir.accessors import Call, Constant, Launch, TensorReduce
from rudac.ir.arithmetic import Array
from rudac.ir.core import Op, Program
from rudac.ir.effects import written_buffers
from rudac.ir.faults import with_values
from rudac.ir.interpret import whole_tensors
from rudac.ir.interpret.cube_races import CubeRaceDetector
from rudac.ir.interpret.sequential import ArrayView, SequentialInterpreter
from rudac.ir.interpret.state import Datum, Grid, State
from rudac.ir.interpret.tile_interpreter import TileLaunch
from rudac.ir.interpret.unit_interpreter import UnitLaunch
from rudac.ir.ops import TENSOR_OPS

#: Is told of each launch, and each op on whole tensors: its name, the seconds that it took, and its location.
Observer = Callable[[str, float, Location | None], None]


class DeferredFault(KernelFault):
    """The first fault of a call that ran to its end. A device may name any one of `locations`."""

    locations: tuple[Location | None, ...] = ()


class HostInterpreter(SequentialInterpreter):
    """One run of the host code. A dry run makes the host's checks, but writes nothing and launches nothing."""

    def __init__(self, state: State, is_dry_run: bool) -> None:
        super().__init__(state)
        self.is_dry_run = is_dry_run
        #: A dry run goes on after it has run out of memory, since a later check may refuse the sizes.
        self.memory_error: DeviceError | None = None
        self.races = CubeRaceDetector()

    def fault(self, op: Op, problem: str) -> None:
        """No kernel's result reaches the host, so the dry run finds each of its faults."""
        raise KernelFault(problem, location=op.location)

    def run_require(self, op: Op, condition: Array, *values: Array) -> None:
        if not condition:
            raise ArgumentError(with_values(op.attrs["message"], values), location=in_user_code(op.location))

    def run_alloc(self, op: Op, count: Array) -> Array:
        """The dry run allocates too, so that it is the first to run out of memory."""
        dtype = op.result.dtype
        try:
            buffer = np.empty(int(count), dtype.numpy)
            unwritten = np.empty(int(count), bool)
        except (MemoryError, ValueError):
            error = DeviceError(f"there is no memory for {count} elements of {dtype}", location=op.location)
            if not self.is_dry_run:
                raise error from None
            self.memory_error = self.memory_error or error
            return np.empty(1, dtype.numpy)
        if not self.is_dry_run:
            # What a kernel leaves unwritten should be easy to spot.
            buffer[:] = np.nan if dtype.is_float else dtype.max
            unwritten[:] = True
            self.state.unwritten[id(buffer)] = unwritten
        return buffer

    def run_constant(self, op: Op) -> Array:
        return Constant(op).array

    def run_clear(self, op: Op, buffer: Array, count: Array) -> None:
        if not self.is_dry_run:
            buffer[: int(count)] = 0

    def run_print(self, op: Op, *values: Array | ArrayView) -> None:
        if not self.is_dry_run:
            shown = [value.array[()] if isinstance(value, ArrayView) else value for value in values]
            print(op.attrs["text"].format(*shown), end="")

    def run_call(self, op: Op, *arguments: Datum) -> list[Datum]:
        """What goes wrong in the function gets this call as its caller."""
        faults = self.state.faults
        earlier = len(faults)
        try:
            results = self.block(Call(op).callee.body, arguments)
        except RudacError as error:
            location = called_from(error.location, op.location)
            error.location = in_user_code(location) if isinstance(error, ArgumentError) else location
            raise
        for location in list(faults)[earlier:]:
            fault = faults.pop(location)
            faults.setdefault(called_from(location, op.location), fault)
        return results

    def _unwritten(self, view: ArrayView) -> Array:
        """The flags of the view's elements that have no value yet. There are none if its buffer is not tracked."""
        flags = self.state.unwritten.get(id(view.buffer))
        if flags is None or not view.array.size:
            return np.zeros(0, bool)
        return as_strided(flags[view.offset :], view.array.shape, view.strides)

    def _compute(self, op: Op, function: Callable[..., None], out: ArrayView, *inputs: ArrayView) -> None:
        if self.is_dry_run or not out.array.size:
            return
        for flags in map(self._unwritten, inputs):
            if self.state.strict and flags.any():
                position = tuple(map(int, np.unravel_index(flags.argmax(), flags.shape)))
                self.fault(op, f"index {position} is uninitialised: nothing has written it")
        function(op, out.array, *(view.array for view in inputs))
        self._unwritten(out)[...] = False

    def run_tensor_map(self, op: Op, *views: ArrayView) -> list[Datum]:
        self._compute(op, partial(whole_tensors.map_elements, self.state), *views)
        return []

    def run_tensor_reduce(self, op: Op, *views: ArrayView) -> None:
        self._compute(op, whole_tensors.reduce, *views)

    def run_tensor_scan(self, op: Op, *views: ArrayView) -> None:
        self._compute(op, whole_tensors.scan, *views)

    def run_tensor_matmul(self, op: Op, *views: ArrayView) -> None:
        self._compute(op, whole_tensors.matmul, *views)

    def run_launch(self, op: Op, *cubes: Array) -> list[Datum]:
        if self.is_dry_run:
            return []
        launch = Launch(op)
        grid = Grid(tuple(map(int, cubes)))
        if launch.units is None or launch.is_from_tiles:
            # Only a kernel that the user wrote for units keeps track of the elements that it writes.
            for buffer in written_buffers(launch) & self.state.values.keys():
                self.state.unwritten.pop(id(self.state.values[buffer]), None)
        if launch.units is None:
            TileLaunch(launch, grid, self.state, self.races).run()
        else:
            UnitLaunch(launch, grid, self.state).run()
        return []


def _kernel_name(op: Op, args: list[Datum]) -> str | None:
    """The name of what a device would launch for an op, if anything."""
    if op.name == "launch" and all(args):
        return Launch(op).name
    if op.name in TENSOR_OPS and args[0].array.size:
        return TensorReduce(op).kind if op.name == "tensor_reduce" else op.name.removeprefix("tensor_")
    return None


class _ObservedInterpreter(HostInterpreter):
    def __init__(self, state: State, observer: Observer) -> None:
        super().__init__(state, is_dry_run=False)
        self._observer = observer
        self._caller: Location | None = None

    def run_call(self, op: Op, *arguments: Datum) -> list[Datum]:
        outer = self._caller
        self._caller = called_from(op.location, outer)
        results = super().run_call(op, *arguments)
        self._caller = outer
        return results

    def execute(self, op: Op, args: list[Datum]) -> Datum:
        start = perf_counter()
        try:
            return super().execute(op, args)
        finally:
            if (name := _kernel_name(op, args)) is not None:
                self._observer(name, perf_counter() - start, called_from(op.location, self._caller))


def interpret(
    program: Program, arguments: Sequence[Datum], strict: bool = True, observer: Observer | None = None
) -> list[Array]:
    """Run a program on NumPy scalars and flat buffers, and return the arrays that it yields.

    With `strict`, any misstep raises `KernelFault` at once. Without it the program runs as on a device: an element out
    of range reads as 0 and is not written, and that or an integer division by zero is raised when the call has ended.
    """
    state = State(strict)
    with np.errstate(all="ignore"):
        dry_run = HostInterpreter(State(strict), is_dry_run=True)
        dry_run.block(program.body, arguments)
        if dry_run.memory_error:
            raise dry_run.memory_error
        host = _ObservedInterpreter(state, observer) if observer else HostInterpreter(state, is_dry_run=False)
        views = host.block(program.body, arguments)
    if state.faults:
        location, problem = next(iter(state.faults.items()))
        fault = DeferredFault(problem, location=location)
        fault.locations = tuple(state.faults)
        raise fault
    # An empty view is a read-only broadcast, which the caller should not get.
    return [view.array if view.array.size else view.array.copy() for view in views]
