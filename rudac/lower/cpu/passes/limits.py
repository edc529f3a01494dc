"""Run-time indices that a pass has worked out, and emitting them at whichever op turns out to need them."""

from collections.abc import Collection, Iterator
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

from rudac.ir.builder import Builder
from rudac.ir.core import Block, Op, Value, constant
from rudac.ir.dtypes import I64
from rudac.ir.ops import ELEMENTWISE
from rudac.ir.rewriter import Rewriter

#: The longest chain of the kernel's own ops that is repeated.
_MAX_REPEATED = 10


class Formula(NamedTuple):
    """An op on scalars that has not been emitted. A `cast` is to i64."""

    name: str
    args: tuple["Limit", ...]


#: A run-time index.
Limit: TypeAlias = Value | Formula


def formula(name: str, *args: Limit | int) -> Formula:
    return Formula(name, tuple(constant(arg) if isinstance(arg, int) else arg for arg in args))


def _defined_in(block: Block) -> list[Value]:
    return [*block.params, *(result for op in block.ops for result in op.results)]


class Scope:
    """Knows which values are in scope as it walks through a kernel. Arithmetic that is not can be repeated."""

    def __init__(self, body: Block) -> None:
        self._body = body
        self._hidden: set[Value] = set()

    def walk(self) -> Iterator[tuple[Op, Rewriter]]:
        self._hidden = {value for block in self._body.blocks() for value in _defined_in(block)}
        return self._walk(self._body)

    def _walk(self, block: Block) -> Iterator[tuple[Op, Rewriter]]:
        self._hidden.difference_update(block.params)
        rewriter = Rewriter(block)
        for op in rewriter:
            yield op, rewriter
            for region in op.regions:
                yield from self._walk(region)
            self._hidden.difference_update(op.results)
        self._hidden.update(_defined_in(block))

    def can_emit(self, limit: Limit, repeated: int = 0) -> bool:
        if isinstance(limit, Formula):
            return all(map(self.can_emit, limit.args))
        if limit not in self._hidden:
            return True
        op = limit.op
        if op is None or op.name not in ELEMENTWISE or op.attrs or repeated == _MAX_REPEATED:
            return False
        return all(self.can_emit(arg, repeated + 1) for arg in op.args)

    def emit(self, limit: Limit, builder: Builder) -> Value:
        if isinstance(limit, Formula):
            args = [self.emit(arg, builder) for arg in limit.args]
            return builder.apply(limit.name, *args, dtype=I64 if limit.name == "cast" else None)
        if limit not in self._hidden:
            return limit
        assert limit.op
        return builder.apply(limit.op.name, *(self.emit(arg, builder) for arg in limit.op.args), dtype=limit.dtype)

    def largest(self, limits: Collection[Limit], builder: Builder) -> Value | None:
        """None unless all of them can be known here."""
        if not limits or not all(map(self.can_emit, limits)):
            return None
        return reduce(partial(builder.apply, "max"), dict.fromkeys(self.emit(limit, builder) for limit in limits))
