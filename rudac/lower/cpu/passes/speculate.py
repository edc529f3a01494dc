"""Versions each innermost block of a unit kernel: a copy without checks, and a guard for when a cube can take it.

The guard covers every access and every `index < limit` whose index is the same for the whole cube but for a known
offset for each unit. The original block stays, for the cubes at an edge.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from rudac.ir.accessors import Access, Branch, Launch, launches
from rudac.ir.builder import Builder
from rudac.ir.core import Block, Op, Program, Value, constant
from rudac.ir.dtypes import BOOL, I64
from rudac.ir.ops import ELEMENT_ACCESSES
from rudac.ir.rewriter import Rewriter, erase_ops
from rudac.ir.transforms.slicing import backward_slice
from rudac.lower.passes.bounds import mark_in_bounds
from rudac.lower.passes.uniformity import Scope, Uniformity

#: Larger offsets could make the guard's own arithmetic overflow.
_MAX_OFFSET = 1 << 32
#: Up to so many bytes for a unit, the copy gets local arrays of its own, which LLVM may then keep in registers.
_MAX_COPIED_LOCAL_BYTES = 2 << 10


class _Range(NamedTuple):
    """The demand that 0 <= base + offset < limit, for every offset from `low` to `high`."""

    base: Value
    limit: Value
    low: int
    high: int


class _Guard:
    """Collects conditions, and writes the ops that test them all into `builder`'s block."""

    def __init__(self, block: Block, uniformity: Uniformity, units: int) -> None:
        self.builder = Builder(Block())
        self._uniformity = uniformity
        self._units = units
        self._made_in_block = {result for op in block.walk() for result in op.results}
        self._in_first_unit: dict[Value, Value] = {}
        self._ranges: dict[tuple[Hashable, Hashable], _Range] = {}
        self._flags: list[Value] = []

    def _hoist(self, value: Value) -> Value | None:
        """What the first unit will hold, computed before the block. None if that cannot be done."""
        ops, inputs = backward_slice([value])
        hoisted = self._in_first_unit
        for source in inputs:
            if source.defined_by("unit_pos"):
                hoisted[source] = constant(0)
            elif source in self._made_in_block or self._uniformity.scope(source) > Scope.CUBE:
                return None
        for op in ops:
            if op.result in hoisted:
                continue
            if op.name == "cube_pos":
                self.builder.clone(op, hoisted)
            else:
                args = [hoisted.get(arg, arg) for arg in op.args]
                hoisted[op.result] = self.builder.apply(op.name, *args, dtype=op.result.dtype)
        return hoisted.get(value, value)

    def require(self, flag: Value) -> bool:
        """Make the guard cover a flag. Returns whether it can."""
        if self._uniformity.scope(flag) is not Scope.CUBE:
            return False
        hoisted = self._hoist(flag)
        if hoisted is not None:
            self._flags.append(hoisted)
        return hoisted is not None

    def require_in_range(self, index: Value, size: Value) -> bool:
        """Make the guard cover 0 <= index < size. Returns whether it can."""
        form = self._uniformity[index]
        if index.dtype is not I64 or max(form.scope, self._uniformity.scope(size)) > Scope.CUBE:
            return False
        base, limit = self._hoist(index), self._hoist(size)
        if base is None or limit is None:
            return False
        offsets = np.atleast_1d(form.offsets)[: self._units]
        shift = -int(offsets[0])
        # Indices that differ by a constant share a base, and so one test.
        if (addition := base.defined_by("add")) and addition.args[1].const is not None:
            base = addition.args[0]
            shift += addition.args[1].const
        low, high = int(offsets.min()) + shift, int(offsets.max()) + shift
        if max(-low, high) > _MAX_OFFSET:
            return False
        if earlier := self._ranges.get((base.key, limit.key)):
            low, high = min(low, earlier.low), max(high, earlier.high)
        self._ranges[base.key, limit.key] = _Range(base, limit, low, high)
        return True

    def condition(self) -> Value:
        apply = self.builder.apply
        tests = list(self._flags)
        for base, limit, low, high in self._ranges.values():
            first = apply("add", base, constant(low))
            room = apply("sub", apply("max", limit, constant(0)), constant(high - low))
            tests += [apply("le", constant(0), first), apply("lt", first, room)]
        condition = constant(True, BOOL)
        for test in tests:
            condition = apply("and", condition, test)
        return condition


def _versioned(block: Block, uniformity: Uniformity, units: int) -> Block:
    """A block that picks between a fast copy and the original. It is the original if that would not pay."""
    guard = _Guard(block, uniformity, units)
    copies: dict[Value, Value] = {}
    fast = Block([], [op.clone(copies) for op in block.ops])
    conditions = {Branch(op).condition for op in block.walk() if op.name == "if"}
    decided: dict[Value, Value] = {}
    removed_checks = 0
    for op, copy in zip(block.walk(), fast.walk(), strict=True):
        if op.name in ELEMENT_ACCESSES and not op.attrs.get("in_bounds"):
            access = Access(op)
            if all(map(guard.require_in_range, access.indices, access.view.sizes)) and guard.require(access.view.valid):
                mark_in_bounds(copy)
                removed_checks += 1
        elif op.name in ("lt", "le") and op.result in conditions and uniformity[op.result].scope is Scope.UNIT:
            # Guess that `index < limit` holds, and so that `limit <= index` does not.
            index, limit = op.args if op.name == "lt" else reversed(op.args)
            if guard.require_in_range(index, limit):
                decided[copy.result] = constant(op.name == "lt", BOOL)
    if removed_checks + len(decided) <= 1:
        return block
    condition = guard.condition()
    if condition.const is False:
        return block
    fast.replace(decided)
    types = [value.type for value in block.yields]
    branch = guard.builder.emit("if", [condition], types, [fast, Block([], block.ops)])
    guard.builder.emit("yield", branch.results)
    return Block(block.params, guard.builder.block.ops)


def _take_large_locals(body: Block) -> list[Op]:
    """Take the local arrays out of a kernel, if a second set of them could pass the limit on its memory."""
    arrays = [op for op in body.walk() if op.name == "local"]
    if sum(op.attrs["size"] * op.result.dtype.itemsize for op in arrays) <= _MAX_COPIED_LOCAL_BYTES:
        return []
    erase_ops(body, lambda op: op.name == "local")
    return arrays


def _speculate(launch: Launch, units: int) -> None:
    uniformity = Uniformity(launch)
    shared_by_versions = _take_large_locals(launch.body)
    loops = [op for op in launch.body.walk() if op.name == "for"]
    for owner in (launch.op, *loops):
        (block,) = owner.regions
        if not any(op.name in ("for", "sync_cube", "shared") for op in block.walk()):
            owner.regions = [_versioned(block, uniformity, units)]
    start = Rewriter(launch.body)
    for array in shared_by_versions:
        start.insert(array)


def speculate(program: Program) -> None:
    for launch in launches(program):
        if launch.units is not None:
            _speculate(launch, launch.units)
