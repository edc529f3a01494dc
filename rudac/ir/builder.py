"""Appends ops to blocks, folding constants and reusing equal scalar expressions on the way."""

import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rudac.errors import Location
from rudac.ir import arithmetic
from rudac.ir.core import Block, Op, Type, Value, constant
from rudac.ir.dtypes import BOOL, DType
from rudac.ir.ops import ELEMENTWISE

#: For integers and booleans: the right operand that leaves the left one unchanged, and the one that decides the result.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "or": 0, "xor": 0, "shl": 0, "shr": 0}
_ABSORBING = {"mul": 0, "and": 0}
_COMMUTATIVE = ("add", "mul", "and", "or", "xor")


def fold(name: str, args: Sequence[Value], dtype: DType) -> Value | None:
    """An element-wise op on constants, computed now. None if it has to be left to run."""
    if any(arg.const is None for arg in args):
        return None
    if name in ("floordiv", "mod") and dtype.is_integer and args[1].const == 0:
        return None
    result = arithmetic.evaluate(name, [arg.dtype(arg.const) for arg in args], dtype)
    number = arithmetic.widen(result).item()
    # A constant does not keep a NaN's payload.
    return None if name == "bitcast" and math.isnan(number) else constant(number, dtype)


def _simplify(name: str, args: Sequence[Value], type: Type) -> Value | None:
    """An operand that is certain to equal the result."""
    if name in ("cast", "bitcast"):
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
    for left, right in (args, args[::-1]) if name in _COMMUTATIVE else (args,):
        if right.const is None:
            continue
        if right.const == _NEUTRAL.get(name) or (name == "and" and right.const is True):
            return left
        if right.const == _ABSORBING.get(name) or (name == "or" and right.const is True):
            return right
    return None


class Builder:
    def __init__(self, block: Block) -> None:
        self.block = block
        self.location: Location | None = None
        self._known: ChainMap[Any, Value] = ChainMap()

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Append to `block` for a while."""
        outer = self.block, self._known
        self.block, self._known = block, self._known.new_child()
        try:
            yield block
        finally:
            self.block, self._known = outer

    def nested(self, block: Block) -> "Builder":
        """A builder for a region. This one can go on appending meanwhile, in front of the region's op."""
        inner = Builder(block)
        inner.location, inner._known = self.location, self._known.new_child()
        return inner

    def emit(
        self,
        name: str,
        args: Sequence[Value],
        types: Sequence[Type] = (),
        regions: Sequence[Block] = (),
        /,
        **attrs: Any,
    ) -> Op:
        op = Op(name, list(args), list(types), attrs, list(regions), self.location)
        self.block.ops.append(op)
        return op

    def value(self, name: str, args: Sequence[Value], type: Type, **attrs: Any) -> Value:
        return self.emit(name, args, [type], **attrs).result

    def shared(self, name: str, args: Sequence[Value], type: Type, **attrs: Any) -> Value:
        """Like `value`, for an op whose result depends on its operands alone: an earlier equal op is reused."""
        key = (name, type, *(arg.key for arg in args), *attrs.items())
        for scope in self._known.maps:
            if key in scope:
                return scope[key]
        self._known[key] = result = self.value(name, args, type, **attrs)
        return result

    def apply(self, name: str, *args: Value, dtype: DType | None = None) -> Value:
        """An element-wise op. `dtype` is needed for the two casts only."""
        dtype = dtype or (BOOL if ELEMENTWISE[name].compares else args[-1].dtype)
        type = Type(dtype, max((arg.shape for arg in args), key=len))
        known = fold(name, args, dtype) or _simplify(name, args, type)
        if known is not None and known.type == type:
            return known
        return self.value(name, args, type) if type.is_tile else self.shared(name, args, type)
