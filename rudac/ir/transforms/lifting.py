"""Lifting scalar code to tiles, so that it runs on every element at once.

Control flow becomes predication: both arms of a branch run, and a mask chooses between their results.
"""

from collections.abc import Sequence

from rudac.errors import CompileError
from rudac.ir.accessors import Access, Branch, Loop, view_of
from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Op, Type, Value, constant
from rudac.ir.dtypes import BOOL, I64, WEAK, WEAK32, WEAK_TYPES
from rudac.ir.ops import CASTS, DIVISIONS, ELEMENTWISE
from rudac.ir.transforms.broadcasting import Arithmetic, broadcast
from rudac.ir.transforms.gathering import emit_gather, emit_view, merge_indices

#: Ops that have no form for tiles, and are kept as they are if their operands are the same for all elements.
_UNIFORM = ("view", "retype", "cube_pos", "cube_count")


class _Lifter:
    """Emits each op again. Throughout, `mask` says which elements have reached the op."""

    def __init__(self, builder: Builder, shape: tuple[int, ...]) -> None:
        self.builder = builder
        self.emit = Arithmetic(builder)
        self.shape = shape
        self.values: dict[Value, Value] = {}

    def lifted(self, old: Value) -> Value:
        return self.values.get(old, old)

    def block(self, block: Block, params: list[Value], mask: Value) -> list[Value]:
        """Returns what the block yields."""
        self.values.update(zip(block.params, params, strict=True))
        for op in block.statements:
            self.builder.location = op.location
            self.values.update(zip(op.results, self._op(op, mask), strict=True))
        return [self.lifted(value) for value in block.yields]

    def _op(self, op: Op, mask: Value) -> list[Value]:
        if any(result.type.is_tile for result in op.results):
            raise CompileError("a function that is applied to each element cannot make tiles", location=op.location)
        args = [self.lifted(arg) for arg in op.args]
        if op.name in CASTS:
            return [self.builder.apply(op.name, *args, dtype=op.result.dtype)]
        if op.name in DIVISIONS and op.result.dtype.is_integer and not args[1].const:
            # An enclosing branch may be there to keep a zero divisor away.
            dividend, divisor = args
            return [self.emit(op.name, dividend, self.emit("select", mask, divisor, 1))]
        if op.name in ELEMENTWISE:
            return [self.emit(op.name, *args)]
        if op.name == "if":
            return self._branch(Branch(op), mask)
        if op.name == "for":
            return self._loop(Loop(op), mask)
        if op.name == "read":
            return [self._read(Access(op), mask)]
        if op.name == "check":
            holds, *values = args
            self._check(holds, mask, op.attrs["problem"], *values)
            return []
        if op.name in _UNIFORM and not any(arg.type.is_tile for arg in args):
            return [self.builder.shared(op.name, args, op.result.type, **op.attrs)]
        remedy = "give all the indices in one subscript" if op.name == "view" else "return a value instead"
        raise CompileError(f"a function that is applied to each element cannot use '{op.name}'", remedy, op.location)

    def _reduce(self, kind: str, tile: Value) -> Value:
        """The least element, for "min", or the greatest, for "max". For flags, that is whether all are set, or any."""
        while tile.shape:
            tile = self.builder.value("reduce", [tile], Type(tile.dtype, tile.shape[1:]), kind=kind, axis=0)
        return tile

    def _merge(self, flags: Value, yes: Value, no: Value) -> Value:
        """A `select`. Weak floats are promoted as the front end promotes them: a tile of them counts as `WEAK32`."""
        if yes.dtype.is_weak:
            dtypes = [WEAK32 if value.shape and value.dtype is WEAK else value.dtype for value in (yes, no)]
            dtype = max(dtypes, key=WEAK_TYPES.index)
            yes = self.builder.apply("cast", yes, dtype=dtype)
            no = self.builder.apply("cast", no, dtype=dtype)
        return self.emit("select", flags, yes, no)

    def _branch(self, branch: Branch, mask: Value) -> list[Value]:
        condition = self.lifted(branch.condition)
        negated = self.emit("not", condition)
        then = self.block(branch.then, [], self.emit("and", mask, condition))
        otherwise = self.block(branch.otherwise, [], self.emit("and", mask, negated))
        return [self._merge(condition, yes, no) for yes, no in zip(then, otherwise, strict=True)]

    def _loop(self, loop: Loop, mask: Value) -> list[Value]:
        """The loop goes on while any element does. Those that have finished keep their values."""
        emit = self.emit
        start, stop, step = (self.lifted(bound) for bound in loop.bounds)
        enters = emit("and", mask, emit("lt", start, stop))
        inits = [broadcast(self.builder, value, self.shape) for value in (enters, *map(self.lifted, loop.inits))]
        types = [init.type for init in inits]
        with self.builder.inside(Block([Value(type) for type in (INDEX, *types)])) as body:
            trip, running, *params = body.params
            index = emit("add", start, emit("mul", trip, step))
            goes_on, *updates = self.block(loop.body, [index, *params], running)
            updates = [self._merge(running, update, param) for update, param in zip(updates, params, strict=True)]
            has_next = emit("lt", index, emit("sub", stop, step))
            running = emit("and", running, emit("and", goes_on, has_next))
            self.builder.emit("yield", [self._reduce("max", running), running, *updates])
        endless = [constant(0), constant(I64.max), constant(1)]
        _, *results = self.builder.emit("for", endless + inits, types, [body]).results
        return results

    def _check(self, holds: Value, mask: Value, problem: str, *values: Value) -> None:
        """Fault unless the condition holds wherever the mask is set. Mostly it holds everywhere: that test is first."""
        builder = self.builder
        everywhere = self._reduce("min", holds)
        if everywhere.const:
            return
        if mask.const and not any(value.shape for value in values):
            builder.emit("check", [everywhere, *values], problem=problem)
            return
        with builder.inside(Block()) as then:
            builder.emit("yield", [])
        with builder.inside(Block()) as otherwise:
            is_excused = self.emit("or", holds, self.emit("not", mask))
            shown = self._of_one_element(values, is_excused)
            builder.emit("check", [self._reduce("min", is_excused), *shown], problem=problem)
            builder.emit("yield", [])
        builder.emit("if", [everywhere], [], [then, otherwise])

    def _of_one_element(self, values: Sequence[Value], is_excluded: Value) -> list[Value]:
        """The values of an element that is not excluded. It has the least first value, then second, and so on."""
        chosen = []
        for value in values:
            if value.shape:
                chosen.append(self._reduce("min", self.emit("select", is_excluded, I64.max, value)))
                is_excluded = self.emit("or", is_excluded, self.emit("ne", value, chosen[-1]))
            else:
                chosen.append(value)
        return chosen

    def _read(self, read: Access, mask: Value) -> Value:
        view = view_of(self.lifted(read.view_value))
        indices = [self.lifted(index) for index in read.indices]
        dtype = view.buffer.dtype
        if not indices:
            view = view._replace(sizes=[constant(1)], strides=[constant(0)])
            indices = [constant(0)]
        if mask.const and not any(index.shape for index in indices):
            return self.builder.value("read", [emit_view(self.builder, view), *indices], Type(dtype))
        # A gather clips its indices, but it faults on an invalid view even if the mask is all clear.
        # So an invalid view becomes an empty one.
        length = self.emit("select", view.valid, view.sizes[0], 0)
        view = view._replace(valid=constant(True, BOOL), sizes=[length, *view.sizes[1:]])
        for index, size in zip(indices, view.sizes, strict=True):
            self._check(self.emit.in_range(index, size), mask, "an element is read out of range")
        indices = [broadcast(self.builder, index, self.shape) for index in indices]
        view, rows = merge_indices(self.builder, view, indices)
        return emit_gather(self.builder, view, rows, constant(0, dtype), Type(dtype, rows.shape))


def lift(builder: Builder, block: Block, tiles: list[Value], shape: tuple[int, ...]) -> list[Value]:
    """Emit a block of scalar code, with tiles for its parameters. Each result is a tile of `shape`."""
    location = builder.location
    results = _Lifter(builder, shape).block(block, tiles, constant(True, BOOL))
    builder.location = location
    return [broadcast(builder, result, shape) for result in results]
