"""`rd.sort`, `rd.argsort`, `rd.topk` and `rd.take_along_axis`. Each moves its axis to the end, and works along that."""

import math

from rudac.dsl.builtins.arrays import concatenate
from rudac.dsl.builtins.higher_order import elementwise
from rudac.dsl.builtins.maths import where
from rudac.dsl.builtins.sorting.candidates import candidates, is_worth_narrowing
from rudac.dsl.builtins.sorting.rows import is_for_cpu, least_words, sorted_tile
from rudac.dsl.builtins.sorting.words import LAST_WORD, POSITION_MASK, high_half, key_of, low_half, numbered
from rudac.dsl.builtins.staging import require, unroll
from rudac.dsl.builtins.tensor_ops import emit
from rudac.dsl.builtins.tensor_ops.methods import ProgramTensor
from rudac.dsl.declare.annotations import Dynamic
from rudac.dsl.declare.definitions import as_func, func
from rudac.dsl.state.trace import in_program
from rudac.dsl.tracer import tensor_dispatch
from rudac.dsl.tracer.calls import call
from rudac.dsl.tracer.language import Rule
from rudac.dsl.values import tensors, tiles
from rudac.dsl.values.comptime import comptime_int, to_python
from rudac.dsl.values.constants import lift_array
from rudac.dsl.values.conversion import as_index
from rudac.dsl.values.kinds import TensorView, describe
from rudac.dsl.values.operators import between
from rudac.dsl.values.shapes import as_axis, reshape
from rudac.errors import CompileError
from rudac.ir.core import Value

Operand = Value | TensorView

#: For so few of a tile's elements, finding the least again and again beats a sort.
_MAX_PICKED = 8


# The algorithms, in the language


def _in_program() -> bool:
    return in_program()


def _take(x: Operand, indices: Operand, axis: int = -1) -> Dynamic:
    """`take_along_axis`, for indices that are known to be in range."""
    if isinstance(x, Value) and isinstance(indices, Value):
        return tiles.take_along_axis(x, indices, axis % len(x.shape), may_be_outside=False)
    return take_along_axis(x, indices, axis)


#: The builtins that only the traced code of this package uses.
BUILTINS: list[Rule] = [_in_program, _take, is_for_cpu, numbered, sorted_tile]


@func
def _least_of_tile(words: Dynamic, wanted: Dynamic) -> Dynamic:
    if wanted > _MAX_PICKED or 4 * wanted > words.shape[-1]:
        return sorted_tile(words)[..., :wanted]
    picked = [words.min(-1, keepdims=True)]
    for _ in unroll(1, wanted):
        picked = [*picked, where(words > picked[-1], words, LAST_WORD).min(-1, keepdims=True)]
    return concatenate(picked, -1)


@func
def _least(words: Dynamic, wanted: Dynamic) -> Dynamic:
    """The positions in so many of the least words."""
    return (least_words(words, wanted) if _in_program() else _least_of_tile(words, wanted)) & POSITION_MASK


@func
def _order(x: Dynamic, wanted: Dynamic, descending: Dynamic) -> Dynamic:
    """The positions of the elements along the last axis, in their order. With `wanted`, only of so many."""
    length = x.shape[-1]
    count = length if wanted is None else wanted
    if _in_program():
        require(length <= POSITION_MASK, "an axis that is sorted must have fewer than 2**32 elements")
    if x.dtype.bits == 64:
        # As in a radix sort, the low halves go first, and the stable sort of the high halves keeps that order.
        keys = elementwise(key_of, x, descending)
        by_low_half = _least(numbered(low_half(keys)), length)
        return _take(by_low_half, _least(numbered(high_half(_take(keys, by_low_half))), count))
    if _in_program() and wanted is not None and is_worth_narrowing(length, wanted):
        words = candidates(x, wanted, descending)
    else:
        words = numbered(elementwise(key_of, x, descending))
    return _least(words, count)


@func
def _positions(x: Dynamic, axis: Dynamic, wanted: Dynamic, descending: Dynamic) -> Dynamic:
    if axis == x.ndim - 1:
        return _order(x, wanted, descending)
    # The sum puts a tensor in C order.
    return _order(x.swapaxes(axis, -1), wanted, descending).swapaxes(axis, -1) + 0


@as_func(_positions).defvjp
def _positions_backward(*arguments: Dynamic) -> None:
    """Positions have no gradient. Saying so keeps `rd.grad` from following the elements' bits into the sort."""


# The builtins


def _rank(x: Operand) -> int:
    return x.rank if isinstance(x, TensorView) else len(x.shape)


def _operand(given: object, axis: object, what: str) -> tuple[Operand, int]:
    """A tile or a program's tensor, and its axis. As in NumPy, an axis of None flattens it."""
    x = lift_array(given)
    if not tensor_dispatch.is_program_tensor(x):
        if in_program():
            raise CompileError(f"{what} needs a tensor, not {describe(x)}")
        tile = tiles.as_tile(x, what)
        return (reshape(tile, (math.prod(tile.shape),)), 0) if axis is None else (tile, as_axis(axis, _rank(tile)))
    return (ProgramTensor(x).ravel(), 0) if axis is None else (x, as_axis(axis, x.rank))


def _sortable(given: object, axis: object, what: str) -> tuple[Dynamic, int]:
    """The order is read from the bits, so a weak float needs its type now."""
    x, along = _operand(given, axis, what)
    return tensor_dispatch.cast(x, x.dtype.alone) if x.dtype.is_weak else x, along


def _flag(value: object, name: str) -> bool:
    return bool(to_python(value, f"'{name}'"))


def take_along_axis(x: object, indices: object, axis: int | None = -1) -> Dynamic:
    """The elements that `indices` picks along an axis. The other axes broadcast."""
    source, along = _operand(x, axis, "rd.take_along_axis")
    places, _ = _operand(indices, 0, "rd.take_along_axis")
    if not places.dtype.is_integer or _rank(places) != _rank(source):
        raise CompileError(f"rd.take_along_axis needs integers with {_rank(source)} axes, not {describe(places)}")
    if isinstance(source, TensorView):
        assert isinstance(places, TensorView)
        return emit.take_along_axis(source, places, along)
    return tiles.take_along_axis(source, tiles.as_tile(places, "rd.take_along_axis"), along)


def argsort(x: object, axis: int | None = -1, *, descending: bool = False) -> Dynamic:
    """The positions that sort an axis. Equal elements keep their order, and NaN is the greatest."""
    source, along = _sortable(x, axis, "rd.argsort")
    return call(_positions, [source, along, None, _flag(descending, "descending")])


def sort(x: object, axis: int | None = -1, *, descending: bool = False) -> Dynamic:
    """The elements in the order of `rd.argsort`."""
    source, along = _sortable(x, axis, "rd.sort")
    if isinstance(source, Value) and source.dtype.is_integer:
        # Equal integers cannot be told apart, so they need no positions.
        rising, size = tiles.sort_integers(source, along), source.shape[along]
        return tiles.slice_axis(rising, along, range(size)[:: -1 if _flag(descending, "descending") else 1])
    return _take(source, argsort(source, along, descending=descending), along)


def topk(x: object, k: int, axis: int | None = -1, *, largest: bool = True) -> tuple[Dynamic, Dynamic]:
    """The first `k` elements of a sort, and their positions. For a tile, `k` is comptime."""
    source, along = _sortable(x, axis, "rd.topk")
    wanted: int | Value
    if isinstance(source, TensorView):
        wanted, size = as_index(k, "'k'"), source.sizes[along]
        problem = f"rd.topk cannot take {{}} of the {{}} elements along axis {along} of '{source.name}'"
        tensors.require(between(0, wanted, size), problem, wanted, size)
    elif not 1 <= (wanted := comptime_int(k, "'k'")) <= source.shape[along]:
        raise CompileError(f"rd.topk cannot take {wanted} of the {source.shape[along]} elements along axis {along}")
    positions: Dynamic = call(_positions, [source, along, wanted, _flag(largest, "largest")])
    return _take(source, positions, along), positions
