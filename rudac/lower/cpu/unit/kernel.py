"""A unit kernel on the CPU, by loop fission: between two barriers, a loop runs the cube's planes one after another.

Values that live across a barrier are spilled to scratch memory, with a place for each unit.
"""

from collections.abc import Callable
from functools import partial
from itertools import groupby

from rudac.ir.accessors import Branch, Launch, Loop
from rudac.ir.core import Block, Op, Value
from rudac.ir.dtypes import U8, accumulator
from rudac.ir.ops import ARRAYS, BARRIERS, ELEMENTWISE
from rudac.lower.cpu.atomics import Atomics
from rudac.lower.cpu.code import CpuCode, hide_quotient
from rudac.lower.cpu.loops import strip_mine
from rudac.lower.cpu.memory import Number, Point, Ramp, StridedPointer, advance
from rudac.lower.cpu.unit.accesses import PlaneAccess
from rudac.lower.cpu.unit.barriers import has_barrier, live_across_barriers, scalar_inputs
from rudac.lower.cpu.unit.emitter import PlaneEmitter
from rudac.lower.cpu.worker import Worker
from rudac.lower.dispatch import Interface
from rudac.lower.mlir.code import Code, Register
from rudac.lower.mlir.syntax import POINTER
from rudac.lower.passes.uniformity import Scope, Uniformity
from rudac.lower.rounding import round_up
from rudac.targets.cpus import CACHE_LINE, Cpu

#: Local arrays up to this size in all go on the stack, from which LLVM moves them into registers if it can.
_MAX_STACK_BYTES = 16 << 10
#: A unit's place for a spilled value holds any scalar.
_SPILL_BYTES = 8
#: If all their operands are known outside the loop over the planes, these are computed there, once.
_HOISTABLE = frozenset({*ELEMENTWISE, "cube_pos", "check"})


class _UnitKernel(PlaneEmitter):
    def __init__(self, launch: Launch, interface: Interface, cpu: Cpu) -> None:
        super().__init__(CpuCode(cpu, launch.flushes_denormals), Uniformity(launch), cpu)
        assert launch.units is not None
        self._units = launch.units
        self._body = launch.body
        self._worker = Worker(self, launch, interface, cpu)
        self.scalars.update(self._worker.arguments)
        #: With one plane, or no barrier, the whole kernel is one loop over the planes.
        self._is_split = self.uniformity.planes > 1 and has_barrier(launch.op)
        #: The position of the current plane's first unit.
        self._first_unit: Number = 0
        self._spill_slots: dict[Value, StridedPointer] = {}
        #: Where the first plane's copy of each `local` is.
        self._local_arrays: dict[Op, Register] = {}
        self._atomics = Atomics(self.code, launch)
        self._allocate_memory()

    def emit(self) -> Code:
        with self._worker.each_cube() as cube:
            self._cube = cube
            self._visit_for_cube(self._body)
        self._atomics.finish(self.cpu)
        return self.code

    # Memory

    def _allocate_memory(self) -> None:
        # Planes that run from start to end, one after another, can use the same memory.
        live_units = self.uniformity.planes * self.width if self._is_split else self.width
        arrays = {
            op: op.attrs["size"] * op.result.dtype.itemsize * (live_units if op.name == "local" else 1)
            for op in self._body.walk()
            if op.name in ARRAYS
        }
        local_arrays = [op for op in arrays if op.name == "local"]
        if not self._is_split and sum(arrays[op] for op in local_arrays) <= _MAX_STACK_BYTES:
            for op in local_arrays:
                self._local_arrays[op] = self._allocate_on_stack(arrays.pop(op))

        crossing = live_across_barriers(self._body) if self._is_split else []
        spilled = [value for value in dict.fromkeys(crossing) if value not in self._worker.arguments]
        spill_size = round_up(live_units * _SPILL_BYTES, CACHE_LINE)
        total = sum(round_up(size, CACHE_LINE) for size in arrays.values()) + len(spilled) * spill_size
        scratch = self._worker.allocate_scratch(total + self._atomics.scratch_bytes)
        self._atomics.start(self.scalars, scratch, total)
        offset = 0
        for op, size in arrays.items():
            pointer = advance(scratch, offset, U8)
            # An element that nothing sets must not show what an earlier kernel left there.
            if not op.attrs.get("uninitialised"):
                self._clear(pointer, size)
            if op.name == "local":
                self._local_arrays[op] = pointer
            else:
                self.scalars[op.result] = pointer
            offset += round_up(size, CACHE_LINE)
        for value in spilled:
            self._spill_slots[value] = StridedPointer(advance(scratch, offset, U8), accumulator(value.dtype), (1,))
            offset += spill_size

    def _allocate_on_stack(self, size: int) -> Register:
        """It starts as zeros: LLVM would take an index read from unset memory to be whatever passes its check."""
        text = f"llvm.alloca {self.code.integer(size)} x i8 {{alignment = {CACHE_LINE}}} : (i64) -> !llvm.ptr"
        pointer = self.code.value(text, POINTER)
        self._clear(pointer, size)
        return pointer

    def _clear(self, pointer: Register, size: int) -> None:
        operands = f"{pointer}, {self.code.constant(0, U8)}, {self.code.integer(size)}"
        self.code.emit(f'"llvm.intr.memset"({operands}) <{{isVolatile = false}}> : (!llvm.ptr, i8, i64) -> ()')

    def _spill_point(self, value: Value) -> Point:
        """The current plane's place in a value's spill slot."""
        index = Ramp(self._first_unit) if self.is_vector(value) else self._first_unit
        return Point((index,), self.width, self.width)

    def _spill(self, value: Value, register: Register) -> None:
        self._spill_slots[value].write(self._spill_point(value), register)

    def _reload(self, value: Value) -> Register:
        return self._spill_slots[value].read(self._spill_point(value))

    # What the whole cube does

    def _is_in_register(self, value: Value) -> bool:
        return value.const is not None or value in self.scalars

    def _cube_scalar(self, value: Value) -> Register:
        """A value that all units agree on, outside any loop over the planes."""
        return self.scalar(value) if self._is_in_register(value) else self._reload(value)

    def _for_each_plane(self, inputs: list[Value], emit_body: Callable[[], None]) -> None:
        """A loop over the planes. Each reloads those of the `inputs` that are not in registers."""
        outer = dict(self.scalars)
        for first_unit, count in strip_mine(self.code, self._units, self.width):
            self._first_unit = first_unit
            self.mask = None if count == self.width else Point((), count, self.width).mask(self.code)
            for value in inputs:
                if value not in outer:
                    self.scalars[value] = self._reload(value)
            for op, pointer in self._local_arrays.items():
                start = first_unit * op.attrs["size"] if self._is_split else 0
                self.scalars[op.result] = advance(pointer, start, op.result.dtype)
            emit_body()
            self.scalars = dict(outer)
        self.mask = None
        self._first_unit = 0

    def _visit_for_cube(self, block: Block) -> None:
        """A barrier only ends a loop over the planes. The whole cube takes a branch or a loop that has one inside."""
        for is_cut, ops in groupby(block.ops, lambda op: self._is_split and has_barrier(op)):
            if not is_cut:
                self._visit_barrier_free([op for op in ops if op.name != "yield"])
                continue
            for op in ops:
                if op.name == "if":
                    self._cube_branch(Branch(op))
                elif op.name == "for":
                    self._cube_loop(Loop(op))

    def _visit_barrier_free(self, ops: list[Op]) -> None:
        """What the whole cube agrees on is computed once, and the rest in a loop over the planes."""
        rest = []
        for op in ops:
            if op.name in _HOISTABLE and all(map(self._is_in_register, op.args)):
                self.visit(op)
            else:
                rest.append(op)

        def visit_rest() -> None:
            for op in rest:
                self.visit(op)
                for result in op.results:
                    if result in self._spill_slots:
                        self._spill(result, self.scalars[result])

        match rest:
            case [only] if only.name == "if" and not only.results and Branch(only).condition in self.scalars:
                # Unswitch the loop, so that each arm has one of its own.
                self._cube_branch(Branch(only))
            case _:
                self._for_each_plane(scalar_inputs(rest), visit_rest)

    def _pass_through_memory(self, values: list[Value], receivers: list[Value]) -> None:
        """Pass values into or out of a region that the whole cube takes."""

        def copy() -> None:
            for receiver, register in zip(receivers, self.pass_values(values, receivers), strict=True):
                self._spill(receiver, register)

        if values:
            self._for_each_plane([value for value in values if value.const is None], copy)

    def _cube_branch(self, branch: Branch) -> None:
        def visit_arm(arm: Block) -> None:
            outer = dict(self.scalars)
            self._visit_for_cube(arm)
            self._pass_through_memory(arm.yields, branch.results)
            self.scalars = outer

        condition = self._cube_scalar(branch.condition)
        self.code.if_else(condition, partial(visit_arm, branch.then), partial(visit_arm, branch.otherwise))

    def _cube_loop(self, loop: Loop) -> None:
        """All units make as many trips, so the first unit's index counts them. The others' may differ from it."""
        start, stop, step = map(self._cube_scalar, loop.bounds)
        outer = dict(self.scalars)
        has_uniform_index = self.uniformity.scope(loop.index) <= Scope.CUBE
        if has_uniform_index:
            self._pass_through_memory(loop.inits, loop.params)
        else:
            self._pass_through_memory([loop.start, *loop.inits], [loop.index, *loop.params])
        state = [start < stop, start]
        with self.code.while_loop(state):
            _, index = state
            if has_uniform_index:
                self.scalars[loop.index] = index
            self._visit_for_cube(loop.body)
            state[:] = self._cube_scalar(loop.condition) & step.in_range(stop - index), index + step
            self._pass_through_memory(loop.updates, loop.params)
            if not has_uniform_index:
                self._for_each_plane([loop.index], lambda: self._spill(loop.index, self.scalars[loop.index] + step))
        self.scalars = outer
        self._pass_through_memory(loop.params, loop.results)

    # What one plane does

    def visit(self, op: Op) -> None:
        # Lanes run in step, and arrays have their places already.
        if op.name not in BARRIERS and op.name not in ARRAYS:
            super().visit(op)
            hide_quotient(op, self.scalars)

    def emit_cube_pos(self, op: Op) -> None:
        self.scalars[op.result] = self._cube

    def emit_unit_pos(self, op: Op) -> None:
        self.scalars[op.result] = self.code.integer(self._first_unit)

    def emit_read(self, op: Op) -> None:
        self.define(op.result, PlaneAccess(self, op).read())

    def emit_write(self, op: Op) -> None:
        PlaneAccess(self, op).write()

    def emit_read_line(self, op: Op) -> None:
        for result, lanes in zip(op.results, PlaneAccess(self, op).read_line(), strict=True):
            self.define(result, lanes)

    def emit_write_line(self, op: Op) -> None:
        PlaneAccess(self, op).write_line()

    def emit_prefetch_element(self, op: Op) -> None:
        PlaneAccess(self, op).prefetch()

    def emit_atomic(self, op: Op) -> None:
        self.define(op.result, PlaneAccess(self, op).atomic(self._atomics))


def emit_unit_kernel(launch: Launch, interface: Interface, cpu: Cpu) -> Code:
    return _UnitKernel(launch, interface, cpu).emit()
