"""A unit kernel on the CPU. Between two barriers, a loop runs the cube's planes one after another."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

from rudac.ir.core import Block, Op, Value
from rudac.ir.dtypes import U8, accumulator
from rudac.ir.ops import ELEMENTWISE
from rudac.lower.cpu.code import CpuCode
from rudac.lower.cpu.elements import Access
from rudac.lower.cpu.lanes import Lanes
from rudac.lower.cpu.loops import strips
from rudac.lower.cpu.memory import Point, Ramp, Window, advance
from rudac.lower.cpu.worker import Worker
from rudac.lower.dispatch import Interface
from rudac.lower.mlir.text import POINTER, Code, Register
from rudac.lower.passes.spread import Level, Spreads
from rudac.targets.cpus import CACHE_LINE, Target

#: Local arrays up to this size in all go on the stack, from which LLVM moves them into registers if it can.
_STACK_BYTES = 16 << 10


def _has_barrier(op: Op) -> bool:
    return op.name == "sync_cube" or any(inner.name == "sync_cube" for region in op.regions for inner in region.walk())


class _UnitKernel(Lanes):
    """`homes` holds, for each plane, the values that outlive one loop over the planes."""

    def __init__(self, launch: Op, interface: Interface, target: Target) -> None:
        super().__init__(CpuCode(launch.attrs.get("flush_denormals", False)), Spreads(launch))
        self.units, (self.body,) = launch.attrs["units"], launch.regions
        self.worker = Worker(self, launch, interface, target)
        self.scalars.update(self.worker.arguments)
        self.is_split = self.spreads.planes > 1 and _has_barrier(launch)
        self.first_unit: int | Register = 0
        self.homes: dict[Value, Window] = {}
        self.locals: dict[Value, Register] = {}
        self._place(self.spreads.planes if self.is_split else 1)

    def _place(self, planes: int) -> None:
        arrays = {op.result: op for op in self.body.walk() if op.name in ("local", "shared")}
        copies = {"local": planes * self.width, "shared": 1}
        sizes = {array: op.attrs["size"] * copies[op.name] * array.dtype.itemsize for array, op in arrays.items()}
        private = [array for array, op in arrays.items() if op.name == "local"]
        for array in private if planes == 1 and sum(map(sizes.__getitem__, private)) <= _STACK_BYTES else ():
            self.locals[array] = self._on_stack(sizes.pop(array))
        sizes.update(dict.fromkeys(self._crossing(self.body) if self.is_split else (), planes * self.width * 8))
        offsets, total = {}, 0
        for value, size in sizes.items():
            offsets[value], total = total, total + -(-size // CACHE_LINE) * CACHE_LINE
        scratch = self.worker.scratch(total)
        for value, offset in offsets.items():
            pointer = advance(scratch, offset, U8)
            if value not in arrays:
                self.homes[value] = Window(pointer, accumulator(value.dtype), (1,))
            else:
                # An element that nothing sets must not show what an earlier kernel left there.
                self._clear(pointer, sizes[value])
                (self.locals if value in private else self.scalars)[value] = pointer

    def _on_stack(self, size: int) -> Register:
        """It starts as zeros: LLVM would take an index read from unset memory to be whatever passes its check."""
        code, count = self.code, self.code.integer(size)
        pointer = code.value(f"llvm.alloca {count} x i8 {{alignment = {CACHE_LINE}}} : (i64) -> !llvm.ptr", POINTER)
        self._clear(pointer, size)
        return pointer

    def _clear(self, pointer: Register, size: int) -> None:
        operands = f"{pointer}, {self.code.constant(0, U8)}, {self.code.integer(size)}"
        self.code.emit(f'"llvm.intr.memset"({operands}) <{{isVolatile = false}}> : (!llvm.ptr, i8, i64) -> ()')

    def _needs(self, ops: list[Op]) -> list[Value]:
        """The scalars that these ops take from elsewhere. A view stands for its operands."""
        taken = Block([], ops).captures()
        through = [arg for view in taken if view.op and view.op.name == "view" for arg in view.op.args]
        return [value for value in dict.fromkeys(taken + through) if value.type.is_scalar and value.const is None]

    def _crossing(self, block: Block) -> list[Value]:
        values = [*block.params]
        for has_barrier, group in groupby(block.ops, _has_barrier):
            ops = list(group)
            for op in ops if has_barrier else ():
                values += [*op.args, *(value for region in op.regions for value in self._crossing(region))]
            values += [*block.yields, *(self._needs(ops) if not has_barrier else ())]
            values += [result for op in ops if has_barrier for result in op.results]
        return [value for value in values if value.const is None and value not in self.worker.arguments]

    def _home(self, value: Value) -> Point:
        is_vector = self.spreads.pattern(value) is None
        return Point((Ramp(self.first_unit) if is_vector else self.first_unit,), self.width, self.width)

    def _each_plane(self, needs: list[Value], body: Callable[[], None]) -> None:
        outer = dict(self.scalars)
        for first, count in strips(self.code, self.units, self.width, self.units):
            self.first_unit = first
            self.mask = None if count == self.width else Point((), count, self.width).mask(self.code)
            for value in needs:
                if value not in outer:
                    self.scalars[value] = self.homes[value].read(self._home(value))
            for array, pointer in self.locals.items():
                assert array.op
                start = self.first_unit * array.op.attrs["size"] if self.is_split else 0
                self.scalars[array] = advance(pointer, start, array.dtype)
            body()
            self.scalars = dict(outer)
        self.mask, self.first_unit = None, 0

    def _pass_on(self, values: list[Value], receivers: list[Value]) -> None:
        def copy() -> None:
            for receiver, register in zip(receivers, self.hand_over(values, receivers), strict=True):
                self.homes[receiver].write(self._home(receiver), register)

        if values:
            self._each_plane([value for value in values if value.const is None], copy)

    def _stretch(self, ops: list[Op]) -> None:
        """Ops with no barrier among them. What the whole cube agrees on is computed once, before the loop."""
        rest = []
        for op in ops:
            is_ready = all(arg.const is not None or arg in self.scalars for arg in op.args)
            if (op.name in ELEMENTWISE or op.name in ("cube_pos", "check")) and is_ready:
                self.op(op)
            elif op.name != "yield":
                rest.append(op)

        def run() -> None:
            for op in rest:
                self.op(op)
                for result in filter(self.homes.__contains__, op.results):
                    self.homes[result].write(self._home(result), self.scalars[result])

        if [(op.name, op.results) for op in rest] == [("if", [])] and rest[0].args[0] in self.scalars:
            self._branch(rest[0])
        else:
            self._each_plane(self._needs(rest), run)

    def _branch(self, op: Op) -> None:
        self.code.branch(self._agreed(op.args[0]), *(partial(self._arm, op, arm) for arm in op.regions))

    def _agreed(self, value: Value) -> Register:
        """A value that all units agree on, outside any loop over the planes."""
        is_ready = value.const is not None or value in self.scalars
        return self.scalar(value) if is_ready else self.homes[value].read(self._home(value))

    def _arm(self, op: Op, region: Block) -> None:
        outer = dict(self.scalars)
        self.split(region)
        self._pass_on(region.yields, op.results)
        self.scalars = outer

    def _loop(self, op: Op) -> None:
        (body,), (start, stop, step), outer = op.regions, map(self._agreed, op.args[:3]), dict(self.scalars)
        index, is_agreed = body.params[0], self.spreads.level(body.params[0]) <= Level.CUBE
        self._pass_on([op.args[0], *op.args[3:]][is_agreed:], body.params[is_agreed:])
        state = [start < stop, start]

        def advance_index() -> None:
            self.homes[index].write(self._home(index), self.scalars[index] + step)

        with self.code.repeat(state):
            if is_agreed:
                self.scalars[index] = state[1]
            self.split(body)
            state[:] = self._agreed(body.yields[0]) & step.indexes(stop - state[1]), state[1] + step
            self._pass_on(body.yields[1:], body.params[1:])
            if not is_agreed:
                self._each_plane([index], advance_index)
        self.scalars = outer
        self._pass_on(body.params[1:], op.results)

    def split(self, block: Block) -> None:
        """Branches and loops with a barrier inside are taken by the whole cube."""
        for has_barrier, group in groupby(block.ops, lambda op: self.is_split and _has_barrier(op)):
            for op in group if has_barrier else ():
                if op.name == "if":
                    self._branch(op)
                elif op.name == "for":
                    self._loop(op)
            if not has_barrier:
                self._stretch(list(group))

    def op(self, op: Op) -> None:
        # Lanes run in step, and arrays have their places already.
        if op.name not in ("sync_cube", "sync_plane", "local", "shared"):
            super().op(op)

    def emit_cube_pos(self, op: Op) -> None:
        self.scalars[op.result] = self.cube

    def emit_unit_pos(self, op: Op) -> None:
        self.scalars[op.result] = self.code.integer(self.first_unit)

    def emit_read(self, op: Op) -> None:
        self.define(op.result, Access(self, op).read())

    def emit_write(self, op: Op) -> None:
        Access(self, op).write()

    def emit_atomic(self, op: Op) -> None:
        self.define(op.result, Access(self, op).update())

    def emit(self) -> Code:
        for cube in self.worker.cubes():
            self.cube = cube
            self.split(self.body)
        return self.code


def emit_unit_kernel(launch: Op, interface: Interface, target: Target) -> Code:
    return _UnitKernel(launch, interface, target).emit()
