"""Gives each innermost block of a unit kernel a copy without checks, and one test that says when a cube can take it.

The test covers every access and every `index < limit` whose index is the same for the whole cube but for a known
offset for each unit. The original block stays, for the cubes at an edge.
"""

from functools import partial, reduce

import numpy as np

from rudac.ir.builder import Builder
from rudac.ir.core import Block, Op, Program, Value, constant
from rudac.ir.dtypes import BOOL, I64
from rudac.ir.ops import ELEMENT_ACCESSES, view_of
from rudac.lower.passes.bounds import mark_safe
from rudac.lower.passes.scalars import derivation
from rudac.lower.passes.spread import Level, Spreads

_MAX_OFFSET = 1 << 32
#: Up to so many bytes for a unit, the copy gets local arrays of its own, which LLVM may then keep in registers.
_COPIED_LOCAL_BYTES = 2 << 10


class _Guard:
    def __init__(self, block: Block, spreads: Spreads, units: int) -> None:
        self.builder, self._spreads, self._units = Builder(Block()), spreads, units
        self._inner = {result for op in block.walk() for result in op.results}
        self._in_first_unit: dict[Value, Value] = {}
        #: For a base and a limit, the least and the greatest offset that has to stay between 0 and the limit.
        self._spans: dict[tuple[object, object], tuple[Value, Value, int, int]] = {}
        self._flags: list[Value] = []

    def _hoisted(self, value: Value) -> Value | None:
        """What the first unit will hold, computed before the block."""
        (ops, sources), known = derivation([value]), self._in_first_unit
        for source in sources:
            if source.op and source.op.name == "unit_pos":
                known[source] = constant(0)
            elif source in self._inner or self._spreads.level(source) > Level.CUBE:
                return None
        for op in (op for op in ops if op.result not in known):
            args = [known.get(arg, arg) for arg in op.args]
            known[op.result] = (
                self.builder.apply(op.name, *args, dtype=op.result.dtype)
                if args
                else self.builder.value(op.name, [], op.result.type, **op.attrs)
            )
        return known.get(value, value)

    def holds(self, flag: Value) -> bool:
        hoisted = self._hoisted(flag) if self._spreads.level(flag) is Level.CUBE else None
        self._flags += [hoisted] if hoisted else []
        return hoisted is not None

    def in_range(self, index: Value, size: Value) -> bool:
        """Make the test cover 0 <= index < size, if it can."""
        spread = self._spreads[index]
        if index.dtype is not I64 or max(spread.level, self._spreads.level(size)) > Level.CUBE:
            return False
        base, limit, table = self._hoisted(index), self._hoisted(size), np.atleast_1d(spread.table)[: self._units]
        if base is None or limit is None:
            return False
        shift = -int(table[0])
        if (op := base.op) and op.name == "add" and op.args[1].const is not None:
            base, shift = op.args[0], shift + op.args[1].const
        low, high = int(table.min()) + shift, int(table.max()) + shift
        if max(-low, high) > _MAX_OFFSET:
            return False
        *_, least, greatest = self._spans.get((base.key, limit.key), (base, limit, low, high))
        self._spans[base.key, limit.key] = base, limit, min(low, least), max(high, greatest)
        return True

    def test(self) -> Value:
        apply, tests = self.builder.apply, list(self._flags)
        for base, limit, low, high in self._spans.values():
            first = apply("add", base, constant(low))
            room = apply("sub", apply("max", limit, constant(0)), constant(high - low))
            tests += [apply("le", constant(0), first), apply("lt", first, room)]
        return reduce(partial(apply, "and"), tests, constant(True, BOOL))


def _speculate(block: Block, spreads: Spreads, units: int) -> None:
    guard, copies = _Guard(block, spreads, units), dict[Value, Value]()
    fast, decided, saved = Block([], [op.clone(copies) for op in block.ops]), {}, 0
    conditions = {op.args[0] for op in block.walk() if op.name == "if"}
    for op, copy in zip(block.walk(), fast.walk(), strict=True):
        if op.name in ELEMENT_ACCESSES and not op.attrs.get("safe"):
            view = view_of(op.args[0])
            if all(map(guard.in_range, op.args[1:], view.sizes)) and guard.holds(view.valid):
                mark_safe(copy)
                saved += 1
        elif op.name in ("lt", "le") and op.result in conditions and spreads[op.result].level is Level.UNIT:
            if guard.in_range(*(op.args if op.name == "lt" else op.args[::-1])):
                decided[copy.result] = constant(op.name == "lt", BOOL)
    if saved + len(decided) > 1 and (test := guard.test()).const is not False:
        fast.replace(decided)
        choice = guard.builder.emit("if", [test], [value.type for value in block.yields], [fast, Block([], block.ops)])
        guard.builder.emit("yield", choice.results)
        block.ops = guard.builder.block.ops


def _take_large_locals(body: Block) -> list[Op]:
    """Take the local arrays out of a kernel, if a second set of them could pass the limit on its memory."""
    arrays = [op for op in body.walk() if op.name == "local"]
    if sum(op.attrs["size"] * op.result.dtype.itemsize for op in arrays) <= _COPIED_LOCAL_BYTES:
        return []
    for block in body, *(region for op in body.walk() for region in op.regions):
        block.ops = [op for op in block.ops if op.name != "local"]
    return arrays


def speculate(program: Program) -> None:
    for launch in [launch for launch in program.launches() if "units" in launch.attrs]:
        spreads, loops = Spreads(launch), [op for op in launch.regions[0].walk() if op.name == "for"]
        arrays = _take_large_locals(launch.regions[0])
        for (block,) in (op.regions for op in (launch, *loops)):
            if not any(op.name in ("for", "sync_cube", "shared") for op in block.walk()):
                _speculate(block, spreads, launch.attrs["units"])
        launch.regions[0].ops[:0] = arrays
