"""Takes apart the tiles of a unit kernel. Each belongs to one unit, and becomes a scalar for each of its elements."""

import math
import string
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from rudac.errors import CompileError
from rudac.ir.accessors import Access, Dot, view_of
from rudac.ir.builder import Builder
from rudac.ir.core import Block, Op, Type, Value, constant
from rudac.ir.ops import ELEMENTWISE, OPS
from rudac.ir.transforms.broadcasting import Arithmetic

#: Every element is code of its own, and takes a register.
MAX_UNIT_TILE = 64

#: A `Value` for each element of a tile. Anything else is an array with no axes.
Elements: TypeAlias = np.ndarray[tuple[int, ...], np.dtype[np.object_]]
#: Appends some ops, and returns what they give.
_Arm: TypeAlias = Callable[[], Sequence[Value]]


def _array(values: Sequence[Value], shape: tuple[int, ...] = ()) -> Elements:
    return np.array(values, object).reshape(shape)


def _each(function: Callable[..., Value], *operands: Elements | Value) -> Elements:
    arrays = np.broadcast_arrays(*(np.asarray(operand, object) for operand in operands))
    return _array([function(*items) for items in zip(*(x.flat for x in arrays), strict=True)], arrays[0].shape)


def _tile_shape(value: Value) -> tuple[int, ...]:
    return value.shape if value.type.is_tile else ()


def _scalar_types(values: Sequence[Value]) -> list[Type]:
    return [Type(x.dtype) if x.type.is_tile else x.type for x in values for _ in range(math.prod(_tile_shape(x)))]


def _bracketed(field: str, shape: tuple[int, ...]) -> str:
    return f"[{' '.join([_bracketed(field, shape[1:])] * shape[0])}]" if shape else field


class _Memory:
    """Reads and writes blocks of a view, clipped to its edges. A block that is clear of them needs only one test."""

    def __init__(self, builder: Builder, view: Value) -> None:
        self._builder = builder
        self._emit = Arithmetic(builder)
        self._value = view
        self._view = view_of(view)
        self._element = Type(view.dtype)

    def branch(self, condition: Value, then: _Arm, otherwise: _Arm = tuple) -> Sequence[Value]:
        if condition.const is not None:
            return then() if condition.const else otherwise()
        arms = []
        for arm in (then, otherwise):
            with self._builder.inside(Block()) as block:
                self._builder.emit("yield", arm())
            arms.append(block)
        return self._builder.emit("if", [condition], [value.type for value in arms[0].yields], arms).results

    def _contains(self, starts: Sequence[Value], shape: tuple[int, ...]) -> Value:
        emit, inside = self._emit, self._view.valid
        for start, extent, size in zip(starts, shape, self._view.sizes, strict=True):
            inside = emit("and", inside, emit.in_range(start, emit("sub", size, extent - 1)))
        return inside

    def _at(self, starts: Sequence[Value], place: tuple[int, ...]) -> list[Value]:
        return [self._emit("add", start, step) for start, step in zip(starts, place, strict=True)]

    def _has_lines(self, shape: tuple[int, ...]) -> bool:
        is_tensor = not self._view.buffer.defined_by("local", "shared")
        return is_tensor and shape[-1] > 1 and self._view.strides[-1].const == 1

    def _access(self, name: str, indices: list[Value], values: Sequence[Value], results: int, **attrs: str) -> Op:
        operands = [self._value, *indices, *values]
        return self._builder.emit(name, operands, [self._element] * results, in_bounds=True, **attrs)

    def read(self, starts: Sequence[Value], shape: tuple[int, ...], fill: Value) -> Elements:
        def element(place: tuple[int, ...]) -> list[Value]:
            return self._access("read", self._at(starts, place), [], results=1).results

        def whole() -> list[Value]:
            if not self._has_lines(shape):
                return [value for place in np.ndindex(shape) for value in element(place)]
            rows = [self._at(starts, (*row, 0)) for row in np.ndindex(shape[:-1])]
            return [value for row in rows for value in self._access("read_line", row, [], shape[-1]).results]

        def clipped() -> list[Value]:
            values: list[Value] = []
            for place in np.ndindex(shape):
                is_inside = self._contains(self._at(starts, place), (1,) * len(shape))
                values += self.branch(is_inside, partial(element, place), lambda: [fill])
            return values

        is_single = math.prod(shape) == 1
        return _array(clipped() if is_single else self.branch(self._contains(starts, shape), whole, clipped), shape)

    def write(self, starts: Sequence[Value], values: Elements, mask: Elements, kind: str | None = None) -> None:
        """With a `kind`, each element is updated atomically."""
        shape = values.shape

        def element(place: tuple[int, ...]) -> list[Value]:
            if kind:
                self._access("atomic", self._at(starts, place), [values[place]], results=1, kind=kind)
            else:
                self._access("write", self._at(starts, place), [values[place]], results=0)
            return []

        def whole() -> list[Value]:
            for row in np.ndindex(shape[:-1]):
                self._access("write_line", self._at(starts, (*row, 0)), list(values[row]), results=0)
            return []

        def clipped() -> list[Value]:
            for place in np.ndindex(shape):
                is_inside = self._contains(self._at(starts, place), (1,) * len(shape))
                self.branch(self._emit("and", is_inside, mask[place]), partial(element, place))
            return []

        if kind or not self._has_lines(shape):
            clipped()
        else:
            self.branch(reduce(partial(self._emit, "and"), mask.flat, self._contains(starts, shape)), whole, clipped)


class _Scalariser:
    """An op on tiles goes to the method `on_<name>`, which takes the op and the elements of its operands."""

    def __init__(self) -> None:
        self.builder = Builder(Block())
        self._emit = Arithmetic(self.builder)
        self._elements: dict[Value, Elements] = {}

    def _of(self, value: Value) -> Elements:
        return self._elements[value] if value in self._elements else _array([value])

    def _flatten(self, values: Sequence[Value]) -> list[Value]:
        return [element for value in values for element in self._of(value).flat]

    def _bind(self, values: Sequence[Value], scalars: Sequence[Value]) -> None:
        remaining = iter(scalars)
        for value in values:
            shape = _tile_shape(value)
            self._elements[value] = _array([next(remaining) for _ in range(math.prod(shape))], shape)

    def block(self, block: Block) -> Block:
        with self.builder.inside(Block([Value(type) for type in _scalar_types(block.params)])) as new:
            self._bind(block.params, new.params)
            for op in block.ops:
                self._op(op)
        return new

    def _op(self, op: Op) -> None:
        for result in op.results:
            if math.prod(_tile_shape(result)) > MAX_UNIT_TILE:
                problem = f"a unit's own tile has at most {MAX_UNIT_TILE} elements, and not the shape {result.shape}"
                raise CompileError(problem, "for the tiles of a whole cube, launch with cubes= alone", op.location)
        regions = [self.block(region) for region in op.regions]
        self.builder.location = op.location
        operands = [self._of(arg) for arg in op.args]
        if regions or op.name == "yield" or not any(value.type.is_tile for value in (*op.args, *op.results)):
            new = self.builder.emit(op.name, self._flatten(op.args), _scalar_types(op.results), regions, **op.attrs)
            self._bind(op.results, new.results)
        elif op.name in ELEMENTWISE:
            self._elements[op.result] = _each(partial(self.builder.apply, op.name, dtype=op.result.dtype), *operands)
        elif (result := getattr(self, f"on_{op.name}")(op, *operands)) is not None:
            self._elements[op.result] = np.asarray(result, object)

    # Making and rearranging

    def on_iota(self, op: Op) -> Elements:
        return _array([constant(number) for number in range(op.result.shape[0])], op.result.shape)

    def on_broadcast(self, op: Op, tile: Elements) -> Elements:
        return np.broadcast_to(tile, op.result.shape)

    def on_reshape(self, op: Op, tile: Elements) -> Elements:
        return tile.reshape(op.result.shape)

    on_materialise = on_reshape

    def on_transpose(self, op: Op, tile: Elements) -> Elements:
        return tile.transpose(op.attrs["order"])

    def on_slice(self, op: Op, tile: Elements) -> Elements:
        axes = zip(op.attrs["starts"], op.attrs["steps"], op.result.shape, strict=True)
        return tile[np.ix_(*(start + step * np.arange(count) for start, step, count in axes))]

    def on_concat(self, op: Op, *tiles: Elements) -> Elements:
        return np.concatenate(tiles, op.attrs["axis"])

    # Indices that are known only as the kernel runs. Registers cannot be indexed, so each one is tried.

    def _check_index(self, op: Op, index: Value) -> None:
        is_inside = self._emit.in_range(index, constant(op.args[0].shape[op.attrs["axis"]]))
        if not is_inside.const:
            self.builder.emit("check", [is_inside], problem=OPS[op.name].fault)

    def _if_at(self, position: int, index: Value, yes: Value, no: Value) -> Value:
        return self._emit("select", self._emit("eq", index, position), yes, no)

    def on_extract(self, op: Op, tile: Elements, index: Elements) -> Elements:
        self._check_index(op, index.item())
        found = _array([constant(0, op.result.dtype)])
        for position, part in enumerate(np.moveaxis(tile, op.attrs["axis"], 0)):
            found = _each(partial(self._if_at, position), index, part, found)
        return found

    def on_insert(self, op: Op, tile: Elements, part: Elements, index: Elements) -> Elements:
        self._check_index(op, index.item())
        olds = enumerate(np.moveaxis(tile, op.attrs["axis"], 0))
        return np.stack([_each(partial(self._if_at, at), index, part, old) for at, old in olds], op.attrs["axis"])

    def on_take(self, op: Op, tile: Elements, indices: Elements) -> Elements:
        def if_from(position: int, index: Value, yes: Value, no: Value) -> Value:
            return self._emit("select", self._emit("le", position, index), yes, no)

        found, *others = np.split(tile, tile.shape[op.attrs["axis"]], op.attrs["axis"])
        for position, part in enumerate(others, start=1):
            found = _each(partial(if_from, position), indices, part, found)
        return np.broadcast_to(found, indices.shape)

    # Arithmetic along an axis

    def _running(self, kind: str, tile: Elements, axis: int) -> list[Elements]:
        first, *others = np.moveaxis(tile, axis, 0)
        totals = [np.asarray(first, object)]
        for part in others:
            totals.append(_each(partial(self._emit, kind), totals[-1], part))
        return totals

    def on_reduce(self, op: Op, tile: Elements) -> Elements:
        return self._running(op.attrs["kind"], tile, op.attrs["axis"])[-1]

    def on_cumsum(self, op: Op, tile: Elements) -> Elements:
        return np.stack(self._running("add", tile, op.attrs["axis"]), op.attrs["axis"])

    def on_sort(self, op: Op, tile: Elements) -> Elements:
        """Batcher's bitonic sort."""
        parts = list(np.moveaxis(tile, op.attrs["axis"], 0))
        for level in range(1, len(parts).bit_length()):
            for step in reversed(range(level)):
                names = ["max" if (at >> step ^ at >> level) & 1 else "min" for at in range(len(parts))]
                partners = [parts[at ^ 1 << step] for at in range(len(parts))]
                parts = [_each(partial(self._emit, x), a, b) for x, a, b in zip(names, parts, partners, strict=True)]
        return np.stack(parts, op.attrs["axis"])

    def on_dot(self, op: Op, *operands: Elements) -> Elements:
        emit, dtype = self._emit, op.result.dtype

        def add_product(a: Value, b: Value, total: Value) -> Value:
            return emit("fma", a, b, total) if dtype.is_float else emit("add", emit("mul", a, b), total)

        left, right = (_each(partial(self.builder.apply, "cast", dtype=dtype), tile) for tile in operands)
        total = _each(partial(emit, "mul"), left[:, :1], right[0])
        for step in range(1, Dot(op).right.shape[0]):
            total = _each(add_product, left[:, step, None], right[step], total)
        return total

    # Memory, planes and printing

    def _memory(self, op: Op) -> _Memory:
        view = self._of(Access(op).view_value).item()
        if not view_of(view).valid.const:
            self.builder.emit("check", [view_of(view).valid], problem=OPS[op.name].fault)
        return _Memory(self.builder, view)

    def on_load(self, op: Op, *_: Elements) -> Elements:
        *starts, fill = self._flatten(op.args[1:])
        return self._memory(op).read(starts, op.result.shape, fill)

    def on_store(self, op: Op, *operands: Elements) -> None:
        *_, tile, mask = operands
        self._memory(op).write(self._flatten(Access(op).indices), tile, np.broadcast_to(mask, tile.shape))

    def on_gather(self, op: Op, view: Elements, rows: Elements, fill: Elements) -> Elements:
        memory, shape = self._memory(op), op.result.shape[rows.ndim :]
        parts = [memory.read([row, *[constant(0)] * len(shape)], (1, *shape), fill.item()) for row in rows.flat]
        return np.concatenate(parts).reshape(op.result.shape)

    def on_scatter(self, op: Op, view: Elements, rows: Elements, *operands: Elements) -> None:
        memory, offsets = self._memory(op), self._flatten(Access(op).indices[1:])
        tile, mask = np.broadcast_arrays(*operands[-2:])
        for place in np.ndindex(rows.shape):
            part = (*place, None, ...)
            memory.write([rows[place], *offsets], tile[part], mask[part], op.attrs.get("kind"))

    def on_shuffle(self, op: Op, tile: Elements, lane: Elements) -> Elements:
        return _each(lambda value: self.builder.value("shuffle", [value, lane.item()], value.type, **op.attrs), tile)

    def on_print(self, op: Op, *operands: Elements) -> None:
        shapes, text = (operand.shape for operand in operands), ""
        for literal, name, spec, conversion in string.Formatter().parse(op.attrs["text"]):
            text += literal.replace("{", "{{").replace("}", "}}")
            if name is not None:
                text += _bracketed(f"{{{f'!{conversion}' if conversion else ''}:{spec}}}", next(shapes))
        self.builder.emit("print", self._flatten(op.args), text=text)


def scalarise(kernel: Block) -> Block:
    """The body of a unit kernel without tiles. It is the same block if it has none."""
    has_tiles = any(result.type.is_tile for op in kernel.walk() for result in op.results)
    return _Scalariser().block(kernel) if has_tiles else kernel
