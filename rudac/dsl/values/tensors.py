"""Tensors: strided views of memory. A view is only scalars, so making one costs nothing."""

from dataclasses import dataclass, replace
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from rudac.dsl.state.context import builder, current, in_program, kernel_builder
from rudac.dsl.values import typing_rules as rules
from rudac.dsl.values.operators import apply, ceil_div, product, select
from rudac.dsl.values.specialise import longest, static
from rudac.dsl.values.tiles import Tile, as_tile, expand_key, permutation
from rudac.errors import ArgumentError, CompileError
from rudac.ir.core import Block, Type, Value, buffer_type, constant, view_type
from rudac.ir.dtypes import BOOL, I64, DType

E = TypeVar("E", covariant=True)

#: No allocation comes near this, and the product of two such sizes in bytes would overflow.
_MAX_ELEMENTS = 1 << 44
TRUE, FALSE = constant(True, BOOL), constant(False, BOOL)


@dataclass(frozen=True, eq=False, repr=False)
class Memory:
    """What a tensor is while tracing. `valid` is false once an index that made this view was out of range.

    `origin` numbers the parameter or the allocation that the buffer is. It is a run-time value if the buffer is.
    """

    name: str
    buffer: Value
    mutable: bool
    valid: Value
    offset: Value
    sizes: tuple[Value, ...]
    strides: tuple[Value, ...]
    origin: Value
    #: Whether NumPy would have a scalar here, and not an array without axes. It may differ between paths.
    is_scalar: Value = FALSE
    #: Whether it is part of a read-only argument, which no other name can change either.
    is_input: bool = False

    def not_a_number(self) -> CompileError:
        """The error for using this as a scalar or a tile, as happens when an argument has an axis too many."""
        return _RankError(
            f"expected a number or a tile, not {self}",
            "read an element with one index for each axis, or a tile with x.load(offsets, shape)",
        )

    def __repr__(self) -> str:
        return f"the {self.buffer.dtype} tensor '{self.name}' with {len(self.sizes)} axes"

    def view(self) -> Value:
        operands = [self.buffer, self.valid, self.offset, *self.sizes, *self.strides]
        return builder().shared("view", operands, view_type(self.buffer.dtype, len(self.sizes)))

    def require_mutable(self) -> None:
        if not self.mutable:
            raise CompileError(f"'{self.name}' is read-only", "declare the parameter as Mut[...] to write to it")
        if self.is_scalar.const is not False:
            raise CompileError(
                f"this scalar from '{self.name}' cannot be changed in place",
                "assign to its variable, or make a tensor of it with rd.full((), s)",
            )

    def writable_view(self) -> Value:
        self.require_mutable()
        return self.view()


def new_origin() -> Value:
    current().origins += 1
    return constant(current().origins)


def dense(name: str, buffer: Value, sizes: tuple[Value, ...]) -> Memory:
    return Memory(name, buffer, True, TRUE, constant(0), sizes, dense_strides(sizes), new_origin())


def as_result(memory: Memory) -> Memory:
    """What NumPy computes is a scalar if it has no axes."""
    return replace(memory, is_scalar=FALSE if memory.sizes else TRUE)


def may_share(a: Memory, b: Memory) -> bool:
    """Whether two tensors can be in one buffer. A new allocation is in none that was there before it."""
    maker = max(a.buffer, b.buffer, key=lambda buffer: buffer.serial).op
    differ = None not in (a.origin.const, b.origin.const) and a.origin.const != b.origin.const
    return a.buffer is b.buffer or not (differ or (maker is not None and maker.name == "alloc"))


def allocate(name: str, sizes: tuple[Value, ...], dtype: DType, clear: bool = False) -> Memory:
    """Without `clear`, the caller has to write every element."""
    room, fits = constant(_MAX_ELEMENTS), True
    for size in sizes:
        fits = apply("and", fits, apply("and", apply("le", 0, size), apply("le", size, room)))
        room = apply("floordiv", room, apply("max", size, 1))
    require(fits, f"the sizes of {name} must not be negative, and must come to at most 2**44 elements")
    attrs = {"clear": True} if clear else {}
    return dense(name, builder().value("alloc", [product(sizes)], buffer_type(dtype), **attrs), sizes)


def empty(name: str, shape: Any, dtype: DType, clear: bool = False) -> Memory:
    return allocate(name, tuple(rules.index(size, "a size") for size in rules.as_tuple(shape)), dtype, clear)


def permuted(memory: Memory, order: tuple[int, ...]) -> Memory:
    sizes, strides = (tuple(values[axis] for axis in order) for values in (memory.sizes, memory.strides))
    return replace(memory, sizes=sizes, strides=strides)


class _RankError(CompileError, ArgumentError):
    """A `Tensor` takes its argument's rank, so a mismatch may be the fault of the code or of the call."""


def rank_error(memory: Memory, use: str) -> CompileError:
    return _RankError(f"{use} does not fit {memory}", f"check the rank of the argument for '{memory.name}'")


class Shape(tuple[Value, ...]):
    """A tensor's sizes, which remember the tensor so that a wrong rank can be blamed on it."""

    memory: Memory


def require(condition: Any, message: str) -> None:
    """Refuse the call unless the condition holds: now if that is certain, else when the program runs."""
    flag = rules.convert(condition, BOOL)
    if flag.const is False and not current().regions:
        raise ArgumentError(message)
    if flag.const is not True:
        # A module holds its messages in UTF-8, which has no lone surrogates.
        builder().emit("require", [flag], message=message.encode(errors="backslashreplace").decode())


def _position(item: Any) -> Value:
    position = rules.index(item, "an index", "read with x.gather(rows); to write through indices, use a unit kernel")
    if position.const is not None and position.const < 0:
        raise CompileError(
            f"index {position.const} is out of range: an index into memory does not count from the end",
            "write x[len(x) - 1]",
        )
    return position


def _span(item: slice, size: Value) -> tuple[Any, Any, int]:
    """The start, length and step of a slice, clamped as in NumPy."""
    step = 1 if item.step is None else rules.comptime_int(item.step, "a slice's step")
    if step == 0:
        raise CompileError("a slice's step cannot be zero")
    low, high = (0, size) if step > 0 else (-1, apply("sub", size, 1))

    def bound(given: Any, default: Any) -> Any:
        if given is None:
            return default
        position = rules.index(given, "a slice's bound")
        from_end = apply("max", apply("add", position, size), low)
        return select(apply("lt", position, 0), from_end, apply("min", position, high))

    start, stop = bound(item.start, low if step > 0 else high), bound(item.stop, high if step > 0 else low)
    if item.start is None and item.stop is None and step == 1:
        return start, size, step
    distance = apply("sub", stop, start) if step > 0 else apply("sub", start, stop)
    length = apply("max", distance if abs(step) == 1 else ceil_div(distance, abs(step)), 0)
    written = 0 if item.start is None and step > 0 else item.start, item.stop
    if written[0] is not None and written[1] is not None:
        first, last = (rules.index(given, "a slice's bound") for given in written)
        current().slices[length] = first, last, step
    return start, length, step


def element_indices(memory: Memory, key: Any) -> list[Value] | None:
    """The indices, if the subscript picks out one element."""
    used = sum(item is not None and item is not Ellipsis for item in rules.as_tuple(key))
    if used > len(memory.sizes) and not isinstance(key, rules.List):
        raise rank_error(memory, f"a subscript with {used} indices")
    items = expand_key(key, len(memory.sizes))
    if in_program() and any(item is Ellipsis for item in rules.as_tuple(key)):
        return None  # As in NumPy, `x[i, ...]` is a view even if no axis is left.
    return None if any(item is None or isinstance(item, slice) for item in items) else [*map(_position, items)]


def get_item(memory: Memory, key: Any) -> Any:
    if (indices := element_indices(memory, key)) is not None:
        return kernel_builder("reading an element").value("read", [memory.view(), *indices], Type(memory.buffer.dtype))
    return view_item(memory, key)


def view_item(memory: Memory, key: Any) -> Memory:
    valid, offset, sizes, strides = memory.valid, memory.offset, [], []
    axes = zip(memory.sizes, memory.strides, strict=True)
    for item in expand_key(key, len(memory.sizes)):
        size, stride = (constant(1), constant(0)) if item is None else next(axes)
        if item is None or isinstance(item, slice):
            start, length, step = _span(item or slice(None), size)
            sizes.append(length)
            strides.append(apply("mul", stride, step))
        else:
            start = _position(item)
            valid = apply("and", valid, apply("and", apply("le", 0, start), apply("lt", start, size)))
        offset = apply("add", offset, apply("mul", start, stride))
    return replace(memory, valid=valid, offset=offset, sizes=tuple(sizes), strides=tuple(strides))


def set_item(memory: Memory, key: Any, value: Any) -> None:
    indices = element_indices(memory, key)
    if rules.is_tile(value) or any(isinstance(item, slice) for item in rules.as_tuple(key)):
        raise CompileError("assignment writes one element of a tensor", "write a tile with x.store(offsets, tile)")
    if indices is None:
        raise rank_error(memory, "this subscript, which must pick out one element,")
    element = rules.assign(value, memory.buffer.dtype, f"'{memory.name}'")
    kernel_builder("writing an element").emit("write", [memory.writable_view(), *indices, element])


def dense_strides(sizes: tuple[Value, ...]) -> tuple[Value, ...]:
    rules.limit_axes(len(sizes))
    return tuple(product(sizes[:axis:-1]) for axis in range(len(sizes)))


def flatten(memory: Memory) -> Memory:
    """The tensor as one axis, in C order."""
    if len(memory.sizes) == 1:
        return memory
    count, dense = product(memory.sizes), True
    for size, stride, wanted in zip(memory.sizes, memory.strides, dense_strides(memory.sizes), strict=True):
        if stride.key != wanted.key:
            dense = apply("and", dense, apply("or", apply("eq", stride, wanted), apply("eq", size, 1)))
    if dense is not True:
        if current().in_kernel:
            raise CompileError(f"{memory} cannot be seen as an Array", "index it down to one axis first")
        require(apply("or", dense, apply("eq", count, 0)), f"'{memory.name}' must be contiguous to be seen as an Array")
    return replace(memory, sizes=(count,), strides=(constant(1),))


def _as_one_axis(memory: Memory, indices: list[Value]) -> tuple[Memory, Value]:
    """A view whose first axis walks all the memory that the indexed axes span, and the indices along it."""
    low, span, place, inside = constant(0), constant(1), constant(0), True
    for index, size, stride in zip(indices, memory.sizes, memory.strides, strict=False):
        reach = apply("mul", apply("sub", size, 1), stride)
        low, span = apply("add", low, apply("min", reach, 0)), apply("add", span, apply("abs", reach))
        place = apply("add", place, apply("mul", index, stride))
        inside = apply("and", inside, apply("and", apply("le", 0, index), apply("lt", index, size)))
    count = len(indices)
    sizes = select(apply("eq", product(memory.sizes[:count]), 0), 0, span), *memory.sizes[count:]
    strides = constant(1), *memory.strides[count:]
    flat = replace(memory, offset=apply("add", memory.offset, low), sizes=sizes, strides=strides)
    return flat, select(inside, apply("sub", place, low), -1)


def gather(memory: Memory, indices: list[Value], fill: Value) -> Value:
    memory, rows = _as_one_axis(memory, indices) if len(indices) > 1 else (memory, indices[0])
    bounds = [longest(size) for size in memory.sizes[1:]]
    row = tuple(bound or static(size) for bound, size in zip(bounds, memory.sizes[1:], strict=True))
    type = rules.tile_type(memory.buffer.dtype, rows.shape + row)
    if not any(bounds):
        return builder().value("gather", [memory.view(), rows, fill], type)
    # Only a slice that its tensor's end cuts short has to be read element by element.
    is_whole, arms = TRUE, [Block(), Block()]
    for size, length in zip(memory.sizes[1:], row, strict=True):
        is_whole = apply("and", is_whole, apply("eq", size, length))
    with builder().inside(arms[0]):
        whole = replace(memory, sizes=(memory.sizes[0], *map(constant, row)))
        builder().emit("yield", [builder().value("gather", [whole.view(), rows, fill], type)])
    with builder().inside(arms[1]):
        places = [rules.reshape(rows, rows.shape + (1,) * len(row))]
        for axis, length in enumerate(row):
            counting = builder().value("iota", [], Type(I64, (length,)))
            places.append(rules.reshape(counting, (length,) + (1,) * (len(row) - axis - 1)))
        builder().emit("yield", [gather(memory, places, fill)])
    return builder().emit("if", [is_whole], [type], arms).result


class Tensor(Generic[E]):
    """An argument's memory, with the argument's rank. Indexing gives an element or a view, and never copies."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def __class_getitem__(cls, dtype: Any) -> Any:
        return GenericAlias(cls, dtype)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The sizes, which are run-time values. `rd.static` specialises on one."""
        shape = Shape(self._memory.sizes)
        shape.memory = self._memory
        return shape

    @property
    def dtype(self) -> Any:
        return self._memory.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return product(self.shape)

    @property
    def T(self) -> "Tensor[E]":
        return self.transpose()

    @property
    def mT(self) -> "Tensor[E]":
        """The view with its last two axes swapped."""
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def transpose(self, *axes: Any) -> Any:
        """The view with its axes in the given order, or reversed."""
        if len(axes) > 1 and len(axes) != self.ndim:
            raise rank_error(self._memory, f"an order of {len(axes)} axes")
        return permuted(self._memory, permutation(axes, self.ndim))

    def load(self, offsets: Any, shape: Any, fill: Any = 0) -> Tile[E]:
        """The tile of `shape` whose first element is at `offsets`. What lies outside this view reads as `fill`."""
        type = rules.tile_type(self.dtype, shape)
        operands = [self._memory.view(), *self._offsets(offsets, type.shape), self._fill(fill)]
        tile: Any = kernel_builder("load").value("load", operands, type)
        return tile

    def store(self, offsets: Any, tile: Tile[Any], mask: Any = None) -> None:
        """Write a tile at `offsets`, except where it lies outside this view or `mask` is false."""
        value = rules.assign(as_tile(tile, "store"), self.dtype, f"'{self._memory.name}'")
        flags = rules.assign(True if mask is None else mask, BOOL, "a mask")
        flags = rules.broadcast(flags, value.shape) if flags.shape else flags
        builder().emit("store", [self._memory.writable_view(), *self._offsets(offsets, value.shape), value, flags])

    def gather(self, rows: Any, fill: Any = 0) -> Tile[E]:
        """The tile `x[rows]`; a row outside this view reads as `fill`. Specialises on the sizes of a row.

        `rows` is a tile of indices, or a tuple of them, one for each leading axis, which broadcast together.
        """
        indices = rules.as_tuple(rows)
        if not any(map(rules.is_tile, indices)):
            as_tile(rows, "gather")
        if len(indices) > self.ndim or not all(rules.dtype_of(index).is_integer for index in indices):
            raise CompileError("gather needs a tile of integers, and a tensor with at least one axis for each tile")
        tile: Any = gather(self._memory, [rules.convert(index, I64) for index in indices], self._fill(fill))
        return tile

    def _offsets(self, offsets: Any, shape: tuple[int, ...]) -> list[Value]:
        offsets = rules.as_tuple(offsets)
        if not 0 < len(offsets) == len(shape):
            raise CompileError(f"{len(offsets)} offsets do not match a tile of shape {shape}", "give one for each axis")
        if len(shape) != self.ndim:
            raise rank_error(self._memory, f"a tile of shape {shape}")
        return [rules.index(offset, "an offset") for offset in offsets]

    def _fill(self, fill: Any) -> Value:
        if rules.is_tile(fill):
            raise CompileError("fill must be a scalar")
        return rules.assign(fill, self.dtype, f"'{self._memory.name}'")

    if TYPE_CHECKING:

        def __getitem__(self, key: Any) -> Any: ...
        def __setitem__(self, key: Any, value: Any) -> None: ...
        def __len__(self) -> int: ...
        # In a program, tensors also have NumPy's operators, and the methods of `Whole`.
        def __getattr__(self, name: str) -> Any: ...
        def __add__(self, other: Any) -> "Tensor[Any]": ...
        def __neg__(self) -> "Tensor[E]": ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __floordiv__ = __mod__ = __pow__ = __matmul__ = __and__ = __or__ = __xor__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __add__


class Array(Tensor[E]):
    """An argument of any rank, seen as one axis in C order."""
