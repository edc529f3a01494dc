"""The IR's data structures: types, values, ops, blocks, programs and functions."""

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rudac.errors import Location
from rudac.ir.dtypes import ALL, BOOL, I64, WEAK_TYPES, DType, Number

#: Numbers values in order of creation, so "was this made before that region began?" is a comparison.
serials = itertools.count()

#: An op's attributes by name. `rudac.ir.ops` declares the type of each, and the verifier checks it.
Attributes = dict[str, Any]


@dataclass(frozen=True)
class Type:
    """A scalar (no shape), a tile, a buffer of elements, or a strided view of a buffer.

    A view's shape gives only its rank. `lanes` is the tile axis that a back end has laid along its vector lanes.
    """

    dtype: DType
    shape: tuple[int, ...] = ()
    memory: Literal["buffer", "view"] | None = None
    lanes: int | None = None

    @property
    def is_tile(self) -> bool:
        return bool(self.shape) and not self.memory

    @property
    def is_scalar(self) -> bool:
        return not self.shape and not self.memory

    @property
    def is_buffer(self) -> bool:
        return self.memory == "buffer"

    @property
    def is_view(self) -> bool:
        return self.memory == "view"

    def __str__(self) -> str:
        if self.is_buffer:
            return f"buffer<{self.dtype}>"
        if self.is_view:
            return f"view<{self.dtype}, {len(self.shape)}>"
        if not self.shape:
            return self.dtype.name
        lanes = "" if self.lanes is None else f", lanes {self.lanes}"
        return f"tile<{self.dtype}, {'x'.join(map(str, self.shape))}{lanes}>"


#: The scalar type of each dtype. There are many constants, so they share these objects.
SCALARS = {dtype: Type(dtype) for dtype in (*ALL.values(), *WEAK_TYPES)}
INDEX = SCALARS[I64]
FLAG = SCALARS[BOOL]


def buffer_type(dtype: DType) -> Type:
    return Type(dtype, memory="buffer")


def view_type(dtype: DType, rank: int) -> Type:
    return Type(dtype, (0,) * rank, "view")


class Value:
    """An op's result, a block's parameter (no `op`), or a scalar constant.

    A constant's `const` is a bool, an int or a float, as its dtype says. Any other value's is None.
    """

    __slots__ = ("const", "op", "serial", "type")

    def __init__(self, type: Type, op: "Op | None" = None, const: Number = None) -> None:
        self.type = type
        self.op = op
        self.const = const
        self.serial = next(serials)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def key(self) -> Hashable:
        """Equal for two values only if they hold the same bits."""
        return self if self.const is None else (self.dtype, repr(self.const))

    def defined_by(self, *names: str) -> "Op | None":
        """The op that gives this value, if it has one of those names."""
        return self.op if self.op is not None and self.op.name in names else None

    def __repr__(self) -> str:
        return f"<run-time {self.type}>" if self.const is None else f"{self.dtype}({self.const!r})"


def constant(number: Number, dtype: DType = I64) -> Value:
    """A scalar constant. Floats are rounded to `dtype`; integers must already fit."""
    if not dtype.is_float:
        return Value(SCALARS[dtype], const=bool(number) if dtype is BOOL else int(number))
    with np.errstate(over="ignore"):
        rounded = float(np.array(float(number)).astype(dtype.numpy))
    return Value(SCALARS[dtype], const=math.nan if math.isnan(rounded) else rounded)


@dataclass(eq=False)
class Block:
    """Straight-line ops. The last is always a `yield`."""

    params: list[Value] = field(default_factory=list)
    ops: list["Op"] = field(default_factory=list)

    @property
    def terminator(self) -> "Op":
        return self.ops[-1]

    @property
    def statements(self) -> list["Op"]:
        """The ops before the terminator."""
        return self.ops[:-1]

    @property
    def yields(self) -> list[Value]:
        return self.ops[-1].args

    def walk(self) -> Iterator["Op"]:
        """Every op in program order, each before those of its regions."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def blocks(self) -> Iterator["Block"]:
        """This block and every block nested in it."""
        yield self
        for op in self.walk():
            yield from op.regions

    def definitions(self) -> set[Value]:
        """The parameters and results that this block and those nested in it define."""
        defined = {param for block in self.blocks() for param in block.params}
        defined.update(result for op in self.walk() for result in op.results)
        return defined

    def captures(self) -> list[Value]:
        """The values used in this block but defined outside it, in order of first use."""
        defined = self.definitions()
        used = (arg for op in self.walk() for arg in op.args)
        return list(dict.fromkeys(arg for arg in used if arg.const is None and arg not in defined))

    def replace(self, replacements: Mapping[Value, Value]) -> None:
        """Redirect every use of the given values."""
        for op in self.walk():
            op.args = [replacements.get(arg, arg) for arg in op.args]


class Op:
    """One operation. `rudac.ir.ops` declares each name, and `rudac.ir.accessors` names the operands."""

    __slots__ = ("args", "attrs", "location", "name", "regions", "results")

    def __init__(
        self,
        name: str,
        args: list[Value],
        types: list[Type],
        attrs: Attributes | None = None,
        regions: list[Block] | None = None,
        location: Location | None = None,
    ) -> None:
        self.name = name
        self.args = args
        self.results = [Value(type, self) for type in types]
        self.attrs = attrs or {}
        self.regions = regions or []
        self.location = location

    @property
    def result(self) -> Value:
        return self.results[0]

    def walk(self) -> Iterator["Op"]:
        """This op, and then every op in its regions."""
        yield self
        for region in self.regions:
            yield from region.walk()

    def clone(self, replacements: dict[Value, Value]) -> "Op":
        """A deep copy. Its operands go through `replacements`, which its results then join."""
        args = [replacements.get(arg, arg) for arg in self.args]
        regions = [Block([Value(param.type) for param in region.params]) for region in self.regions]
        for region, original in zip(regions, self.regions, strict=True):
            replacements.update(zip(original.params, region.params, strict=True))
            region.ops = [op.clone(replacements) for op in original.ops]
        copy = Op(self.name, args, [result.type for result in self.results], dict(self.attrs), regions, self.location)
        replacements.update(zip(self.results, copy.results, strict=True))
        return copy


@dataclass(eq=False)
class Program:
    """Host code whose `launch` ops hold the kernels. It yields a view of each tensor that it returns."""

    name: str
    body: Block


class Function(Program):
    """Host code that `call` ops share. Like a program it takes scalars and buffers, but it yields only scalars.

    Its ops' locations and fault sites are relative: each call adds its own.
    """
