"""Appends ops to blocks, folding constants and reusing equal scalar expressions on the way."""

import math
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from rudac.errors import Location
from rudac.ir import arithmetic
from rudac.ir.core import Block, Op, Type, Value, constant
from rudac.ir.dtypes import BOOL, DType
from rudac.ir.ops import CASTS, COMMUTATIVE, COMPARISONS, DIVISIONS

#: For integers and booleans: the right operand that leaves the left one unchanged, and the one that decides the result.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "or": 0, "xor": 0, "shl": 0, "shr": 0}
_ABSORBING = {"mul": 0, "and": 0}


def fold(name: str, args: Sequence[Value], dtype: DType) -> Value | None:
    """An element-wise op on constants, computed now. None if it has to be left to run."""
    if any(arg.const is None for arg in args):
        return None
    if name in DIVISIONS and dtype.is_integer and args[1].const == 0:
        return None
    result = arithmetic.evaluate(name, [arg.dtype(arg.const) for arg in args], dtype)
    number = arithmetic.widen(result).item()
    # A constant does not keep a NaN's payload.
    return None if name == "bitcast" and math.isnan(number) else constant(number, dtype)


def _simplify(name: str, args: Sequence[Value], type: Type) -> Value | None:
    """An operand that equals the result, provided that it has the result's type."""
    if name in CASTS:
        return args[0]
    if name == "select":
        condition, yes, no = args
        if condition.const is not None:
            return yes if condition.const else no
        if type.dtype is BOOL and (yes.const, no.const) == (True, False):
            return condition
        return yes if yes.key == no.key else None
    if len(args) != 2 or args[0].dtype.is_float:
        return None
    orders = [args, args[::-1]] if name in COMMUTATIVE else [args]
    for left, right in orders:
        if right.const is None:
            continue
        if right.const == _NEUTRAL.get(name) or (name == "and" and right.const is True):
            return left
        if right.const == _ABSORBING.get(name) or (name == "or" and right.const is True):
            return right
    return None


class Builder:
    """Appends to `block`. Each new op is given the current `location`."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.location: Location | None = None
        self._known: ChainMap[Hashable, Value] = ChainMap()

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Append to `block` for a while."""
        outer_block, outer_known = self.block, self._known
        self.block = block
        self._known = outer_known.new_child()
        try:
            yield block
        finally:
            self.block = outer_block
            self._known = outer_known

    def nested(self, block: Block) -> "Builder":
        """A builder for a region. This one can go on appending meanwhile, in front of the region's op."""
        inner = Builder(block)
        inner.location = self.location
        inner._known = self._known.new_child()
        return inner

    def insert(self, op: Op) -> Op:
        """Add an op that has been made already."""
        self.block.ops.append(op)
        return op

    def clone(self, op: Op, replacements: dict[Value, Value]) -> Op:
        """Add a copy of an op. Its operands go through `replacements`, which its results then join."""
        return self.insert(op.clone(replacements))

    def emit(
        self,
        name: str,
        args: Sequence[Value],
        types: Sequence[Type] = (),
        regions: Sequence[Block] = (),
        /,
        **attrs: object,
    ) -> Op:
        return self.insert(Op(name, list(args), list(types), attrs, list(regions), self.location))

    def value(self, name: str, args: Sequence[Value], type: Type, **attrs: object) -> Value:
        """Add an op that has one result, and return that."""
        return self.emit(name, args, [type], **attrs).result

    def shared(self, name: str, args: Sequence[Value], type: Type, **attrs: object) -> Value:
        """Like `value`, for an op whose result depends on its operands alone: an earlier equal op is reused."""
        key = (name, type, *(arg.key for arg in args), *attrs.items())
        for scope in self._known.maps:
            if key in scope:
                return scope[key]
        result = self.value(name, args, type, **attrs)
        self._known[key] = result
        return result

    def apply(self, name: str, *args: Value, dtype: DType | None = None) -> Value:
        """An element-wise op. `dtype` is needed for the two casts only."""
        dtype = dtype or (BOOL if name in COMPARISONS else args[-1].dtype)
        type = Type(dtype, max((arg.shape for arg in args), key=len))
        known = fold(name, args, dtype) or _simplify(name, args, type)
        if known is not None and known.type == type:
            return known
        return self.value(name, args, type) if type.is_tile else self.shared(name, args, type)
