"""Running traced scalar code on every element of tiles at once. Both arms of a branch run, and a mask chooses."""

from dataclasses import replace

from rudac.dsl.state.context import builder
from rudac.dsl.values import tensors
from rudac.dsl.values.operators import apply, select
from rudac.dsl.values.tiles import Tile
from rudac.dsl.values.typing_rules import broadcast, elementwise
from rudac.errors import CompileError
from rudac.ir.core import INDEX, Block, Op, Value, constant
from rudac.ir.dtypes import BOOL, I64
from rudac.ir.ops import ELEMENTWISE, view_of

_OUT_OF_RANGE = "an element is read out of range"


def _all(flags: Value) -> Value:
    return Tile(flags).all() if flags.shape else flags


class _Lifter:
    """`active` says which elements have reached the block being replayed."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.values: dict[Value, Value] = {}

    def block(self, block: Block, params: list[Value], active: Value) -> list[Value]:
        self.values.update(zip(block.params, params, strict=True))
        for op in block.ops[:-1]:
            builder().location = op.location
            results = self._op(op, [self.values.get(arg, arg) for arg in op.args], active)
            self.values.update(zip(op.results, results, strict=True))
        return [self.values.get(value, value) for value in block.yields]

    def _op(self, op: Op, args: list[Value], active: Value) -> list[Value]:
        if any(result.type.is_tile for result in op.results):
            raise CompileError("a function that is applied to each element cannot make tiles", location=op.location)
        if op.name in ("cast", "bitcast"):
            return [builder().apply(op.name, *args, dtype=op.result.dtype)]
        if op.name in ("floordiv", "mod") and op.result.dtype.is_integer and not args[1].const:
            # The branch may be there to keep a zero away.
            return [elementwise(op.name, args[0], select(active, args[1], 1))]
        if op.name in ELEMENTWISE:
            return [elementwise(op.name, *args)]
        if op.name == "if":
            flags = args[0], apply("not", args[0])
            arms = [
                self.block(arm, [], apply("and", active, flag)) for arm, flag in zip(op.regions, flags, strict=True)
            ]
            return [select(args[0], *pair) for pair in zip(*arms, strict=True)]
        if op.name == "for":
            return self._loop(op.regions[0], args, active)
        if op.name == "check":
            self._check(args[0], active, op.attrs["problem"])
            return []
        if op.name == "read":
            return [self._read(args[0], args[1:], active)]
        if op.name in ("view", "retype", "cube_pos", "cube_count") and not any(arg.type.is_tile for arg in args):
            return [builder().shared(op.name, args, op.result.type, **op.attrs)]
        remedy = "give all the indices in one subscript" if op.name == "view" else "return a value instead"
        raise CompileError(f"a function that is applied to each element cannot use '{op.name}'", remedy, op.location)

    def _check(self, holds: Value, active: Value, problem: str) -> None:
        """Fault unless the condition holds for every active element. Mostly it holds for the others too."""
        everywhere = _all(holds)
        if everywhere.const:
            return
        if active.const:
            builder().emit("check", [everywhere], problem=problem)
            return
        arms = [Block(), Block()]
        with builder().inside(arms[0]):
            builder().emit("yield", [])
        with builder().inside(arms[1]):
            builder().emit("check", [_all(apply("or", holds, apply("not", active)))], problem=problem)
            builder().emit("yield", [])
        builder().emit("if", [everywhere], [], arms)

    def _read(self, view: Value, indices: list[Value], active: Value) -> Value:
        buffer, valid, offset, sizes, strides = view_of(view)
        memory = tensors.Memory("", buffer, False, valid, offset, tuple(sizes), tuple(strides), constant(0))
        if not indices:
            memory, indices = replace(memory, sizes=(constant(1),), strides=(constant(0),)), [constant(0)]
        if active.const and not any(index.shape for index in indices):
            return tensors.get_item(memory, tuple(indices))
        # A gather clips, but faults on a view that is not valid, even if no element is active. So that one is emptied.
        memory = replace(memory, valid=tensors.TRUE, sizes=(select(valid, memory.sizes[0], 0), *memory.sizes[1:]))
        for index, size in zip(indices, memory.sizes, strict=True):
            self._check(apply("and", apply("le", 0, index), apply("lt", index, size)), active, _OUT_OF_RANGE)
        return tensors.gather(memory, [broadcast(index, self.shape) for index in indices], constant(0, buffer.dtype))

    def _loop(self, body: Block, args: list[Value], active: Value) -> list[Value]:
        """It goes on while any element does. The others keep what they had."""
        start, stop, step, *firsts = args
        firsts = [broadcast(value, self.shape) for value in (apply("and", active, apply("lt", start, stop)), *firsts)]
        block = Block([Value(INDEX), *(Value(value.type) for value in firsts)])
        trip, going, *olds = block.params
        with builder().inside(block):
            index = apply("add", start, apply("mul", trip, step))
            more, *news = self.block(body, [index, *olds], going)
            news = [select(going, *pair) for pair in zip(news, olds, strict=True)]
            going = apply("and", going, apply("and", more, apply("lt", index, apply("sub", stop, step))))
            builder().emit("yield", [Tile(going).any(), going, *news])
        bounds = [constant(0), constant(I64.max), constant(1)]
        return builder().emit("for", [*bounds, *firsts], [value.type for value in firsts], [block]).results[1:]


def lifted(block: Block, tiles: list[Value], shape: tuple[int, ...]) -> list[Value]:
    """Emit a block of scalar code, with tiles for its parameters. Each result is a tile of `shape`."""
    location = builder().location
    results = _Lifter(shape).block(block, tiles, constant(True, BOOL))
    builder().location = location
    return [broadcast(result, shape) for result in results]
