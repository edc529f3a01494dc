"""The type rules that the table in `rudac.ir.ops` refers to. Each says whether an op's operands and results fit.

The verifier has checked the op's attributes and counted its regions before it asks. A rule need not count operands: it
may raise IndexError or ValueError if there are too few or too many.
"""

import math
from collections.abc import Callable, Sequence

from rudac.ir.accessors import (
    Access,
    Branch,
    Call,
    Constant,
    Dot,
    Launch,
    Loop,
    TensorMap,
    TensorMatmul,
    TensorReduce,
    TensorScan,
    carried,
)
from rudac.ir.core import FLAG, INDEX, Op, Type, Value, buffer_type, view_type
from rudac.ir.dtypes import BOOL, F32, F64, I8, I32, I64, U8, U32, DType, accumulator

Rule = Callable[[Op], bool]
Shape = tuple[int, ...]

#: The matrix instructions keep 16-bit floats in pairs, as words, and shared memory is an array of those.
WORD = Type(U32)
WORDS = view_type(U32, 1)
#: A device has room for so many of the values that a `check` shows.
MAX_SHOWN_VALUES = 4


def _plain(value: Value) -> Type:
    """A value's type without its layout, which never affects validity."""
    return value.type if value.type.lanes is None else Type(value.dtype, value.shape)


def _are(values: Sequence[Value], *types: Type) -> bool:
    return [_plain(value) for value in values] == list(types)


def _all_are(values: Sequence[Value], type: Type) -> bool:
    return all(value.type == type for value in values)


def _without(shape: Shape, axis: int) -> Shape:
    if axis not in range(len(shape)):
        raise IndexError(axis)
    return shape[:axis] + shape[axis + 1 :]


def fixed(operands: Sequence[Type] = (), results: Sequence[Type] = ()) -> Rule:
    """The rule of an op whose types are always the same."""
    return lambda op: _are(op.args, *operands) and _are(op.results, *results)


def variadic(operand: Type) -> Rule:
    """The rule of an op that takes any number of one type, and gives nothing."""
    return lambda op: _all_are(op.args, operand) and not op.results


def assertion(op: Op) -> bool:
    """A condition, and the integers that the user is shown if it fails."""
    condition, *values = op.args
    return condition.type == FLAG and len(values) <= MAX_SHOWN_VALUES and _all_are(values, INDEX) and not op.results


def no_results(op: Op) -> bool:
    return not op.results


# Element-wise ops. `elementwise` checks what they share, and one of the rules that follow it checks the dtypes.


def elementwise(op: Op, arity: int, kinds: str) -> bool:
    """Each operand is a scalar or a tile of the result's shape. The result is a tile only if an operand is."""
    (result,) = op.results
    if len(op.args) != arity or op.args[-1].dtype.kind not in kinds:
        return False
    if any(value.type.memory for value in (*op.args, result)):
        return False
    tile_shapes = {arg.shape for arg in op.args if arg.shape}
    return tile_shapes == {result.shape} if result.shape else not tile_shapes


def _have_dtype(values: Sequence[Value], dtype: DType) -> bool:
    return all(value.dtype is dtype for value in values)


def same_dtype(op: Op) -> bool:
    return _have_dtype(op.args, op.result.dtype)


def comparison(op: Op) -> bool:
    return _have_dtype(op.args, op.args[0].dtype) and op.result.dtype is BOOL


def select(op: Op) -> bool:
    condition, *choices = op.args
    return condition.dtype is BOOL and _have_dtype(choices, op.result.dtype)


def any_dtype(op: Op) -> bool:
    return True


def same_width(op: Op) -> bool:
    return op.args[0].dtype.bits == op.result.dtype.bits


# Control flow


def _carries_alike(op: Op) -> bool:
    """Each carried value keeps one type. None is a view, so that every view's parts stay known."""
    return all(len({_plain(value) for value in x.values}) == 1 and not x.result.type.is_view for x in carried(op))


def loop(op: Op) -> bool:
    loop = Loop(op)
    is_typed = _are([*loop.bounds, loop.index, loop.condition], INDEX, INDEX, INDEX, INDEX, FLAG)
    return is_typed and loop.step.const is not None and loop.step.const > 0 and _carries_alike(op)


def branch(op: Op) -> bool:
    branch = Branch(op)
    return _are(op.args, FLAG) and not branch.then.params and not branch.otherwise.params and _carries_alike(op)


def call(op: Op) -> bool:
    body = Call(op).callee.body
    is_typed = _are(op.args, *(param.type for param in body.params))
    return is_typed and _are(op.results, *(value.type for value in body.yields))


def launch(op: Op) -> bool:
    launch = Launch(op)
    if launch.units is not None and min(launch.units, op.attrs.get("plane_dim", 0)) < 1:
        return False
    return _are(launch.cubes, INDEX, INDEX, INDEX) and not (launch.body.params or launch.body.yields or op.results)


# Buffers and views


def _gives_buffer(op: Op) -> bool:
    return _are(op.results, buffer_type(op.result.dtype))


def alloc(op: Op) -> bool:
    return _are(op.args, INDEX) and _gives_buffer(op)


def array(op: Op) -> bool:
    return not op.args and _gives_buffer(op) and op.attrs["size"] > 0


def constant(op: Op) -> bool:
    if op.args or not _gives_buffer(op):
        return False
    elements = Constant(op).array
    is_compact = len(Constant(op).hex) == 2 * elements.nbytes
    return is_compact and elements.size > 0 and (op.result.dtype is not BOOL or elements.view("u1").max() <= 1)


def retype(op: Op) -> bool:
    return _are(op.args, buffer_type(op.args[0].dtype)) and _gives_buffer(op)


def clear(op: Op) -> bool:
    return _are(op.args, buffer_type(op.args[0].dtype), INDEX) and not op.results


def view(op: Op) -> bool:
    dtype, rank = op.result.dtype, len(op.result.shape)
    sizes_and_strides = [INDEX] * (2 * rank)
    is_typed = _are(op.args, buffer_type(dtype), FLAG, INDEX, *sizes_and_strides)
    return is_typed and _are(op.results, view_type(dtype, rank))


# Accesses to memory


def _accesses(op: Op, operands: Sequence[Type], results: Sequence[Type]) -> bool:
    """Whether the op takes a view, an index for each of its axes and then `operands`, and gives `results`."""
    view = Access(op).view_value
    indices = [INDEX] * len(view.shape)
    return view.type.is_view and _are(op.args, view.type, *indices, *operands) and _are(op.results, *results)


def _element(op: Op) -> Type:
    return Type(Access(op).view_value.dtype)


def _tile_of_view(op: Op) -> Type:
    """The type that an access's tile must have. It has the view's dtype and rank."""
    access = Access(op)
    if not 0 < len(access.tile.shape) == len(access.view_value.shape):
        raise ValueError(access.tile.shape)
    return Type(access.view_value.dtype, access.tile.shape)


def read(op: Op) -> bool:
    return _accesses(op, [], [_element(op)])


def write(op: Op) -> bool:
    return _accesses(op, [_element(op)], [])


def atomic(op: Op) -> bool:
    element = _element(op)
    operands = [element, element] if op.attrs["kind"] == "cas" else [element]
    has_bits = element.dtype.is_integer or op.attrs["kind"] not in ("and", "or", "xor")
    return _accesses(op, operands, [element]) and element.dtype.bits >= 32 and has_bits


def _is_line(op: Op, length: int) -> bool:
    view = Access(op).view
    return length > 1 and view.strides[-1].const == 1 and not view.buffer.defined_by("local", "shared")


def read_line(op: Op) -> bool:
    return _accesses(op, [], [_element(op)] * len(op.results)) and _is_line(op, len(op.results))


def write_line(op: Op) -> bool:
    length = len(Access(op).operands)
    return _accesses(op, [_element(op)] * length, []) and _is_line(op, length)


def load(op: Op) -> bool:
    return _accesses(op, [_element(op)], [_tile_of_view(op)])


def store(op: Op) -> bool:
    tile = _tile_of_view(op)
    return any(_accesses(op, [tile, mask], []) for mask in (FLAG, Type(BOOL, tile.shape)))


def prefetch(op: Op) -> bool:
    return _accesses(op, [], []) and len(op.attrs["shape"]) == len(Access(op).indices)


def prefetch_rows(op: Op) -> bool:
    view, _ = op.args
    count, _ = op.attrs["shape"]
    return _are(op.args, view_type(view.dtype, 2), Type(I64, (count,))) and not op.results


def prefetch_element(op: Op) -> bool:
    return _accesses(op, [], [])


def gather(op: Op) -> bool:
    """The result has the axes of `rows` in place of the view's first."""
    view, rows, _ = op.args
    dtype, rank, shape = view.dtype, len(view.shape), op.result.shape
    rows_shape = shape[: len(shape) - (rank - 1)]
    is_typed = _are(op.args, view_type(dtype, rank), Type(I64, rows_shape), Type(dtype))
    return is_typed and rank > 0 and rows.type.is_tile and _are(op.results, Type(dtype, shape))


def scatter(op: Op) -> bool:
    """The tile has the axes of `rows` in place of the view's first."""
    view, rows, *_, tile, mask = op.args
    dtype, offsets = view.dtype, [INDEX] * (len(view.shape) - 1)
    rows_type = Type(I64, tile.shape[: len(tile.shape) - len(offsets)])
    operands = [view_type(dtype, len(offsets) + 1), rows_type, *offsets, Type(dtype, tile.shape)]
    is_typed = _are(op.args, *operands, Type(BOOL, tile.shape) if mask.shape else FLAG) and not op.results
    is_wide_enough = "kind" not in op.attrs or dtype.bits >= 32
    return is_typed and is_wide_enough and rows.type.is_tile and len(tile.shape) > len(offsets)


# Tiles


def _shapes(op: Op, *other_operands: Type) -> tuple[Shape, Shape]:
    """The shapes of the first operand and of the one result, which must be tiles or scalars of one dtype."""
    source, (result,) = op.args[0], op.results
    if result.type.memory or not _are(op.args, Type(result.dtype, source.shape), *other_operands):
        raise ValueError(source.type)
    return source.shape, result.shape


def iota(op: Op) -> bool:
    (length,) = op.result.shape
    return not op.args and _are(op.results, Type(I64, (length,)))


def same_tile(op: Op) -> bool:
    source, shape = _shapes(op)
    return bool(shape) and source == shape


def broadcast(op: Op) -> bool:
    source, shape = _shapes(op)
    if not source:
        return bool(shape)
    return all(old in (1, new) for old, new in zip(source, shape, strict=True))


def reshape(op: Op) -> bool:
    source, shape = _shapes(op)
    return bool(source and shape) and math.prod(source) == math.prod(shape)


def transpose(op: Op) -> bool:
    source, shape = _shapes(op)
    order = op.attrs["order"]
    return sorted(order) == list(range(len(source))) and shape == tuple(source[axis] for axis in order)


def strided_slice(op: Op) -> bool:
    source, shape = _shapes(op)
    axes = zip(source, shape, op.attrs["starts"], op.attrs["steps"], strict=True)
    return all(0 <= start < size and 0 <= start + (count - 1) * step < size for size, count, start, step in axes)


def extract(op: Op) -> bool:
    source, shape = _shapes(op, INDEX)
    return shape == _without(source, op.attrs["axis"])


def insert(op: Op) -> bool:
    tile = Type(op.result.dtype, op.result.shape)
    part = Type(tile.dtype, _without(tile.shape, op.attrs["axis"]))
    return _are(op.args, tile, part, INDEX) and _are(op.results, tile)


def take(op: Op) -> bool:
    source, shape = _shapes(op, Type(I64, op.result.shape))
    return _without(source, op.attrs["axis"]) == _without(shape, op.attrs["axis"])


def sort(op: Op) -> bool:
    shape, axis = op.result.shape, op.attrs["axis"]
    return same_tile(op) and op.result.dtype.is_integer and axis in range(len(shape)) and shape[axis].bit_count() == 1


def concat(op: Op) -> bool:
    (result,) = op.results
    axis = op.attrs["axis"]
    other_axes = _without(result.shape, axis)
    tiles = [*op.args, result]
    if not all(tile.type.is_tile and _without(tile.shape, axis) == other_axes for tile in tiles):
        return False
    return same_dtype(op) and sum(arg.shape[axis] for arg in op.args) == result.shape[axis]


def _can_accumulate(dtype: DType, kind: str) -> bool:
    """16-bit floats are widened first, and booleans have no sum or product."""
    return dtype is accumulator(dtype) and not (kind in ("add", "mul") and dtype is BOOL)


def reduce(op: Op) -> bool:
    source, shape = _shapes(op)
    return shape == _without(source, op.attrs["axis"]) and _can_accumulate(op.result.dtype, op.attrs["kind"])


def cumsum(op: Op) -> bool:
    source, shape = _shapes(op)
    return source == shape and op.attrs["axis"] in range(len(shape)) and _can_accumulate(op.result.dtype, "add")


def dot(op: Op) -> bool:
    dot = Dot(op)
    (rows, depth), (_, columns) = dot.left.shape, dot.right.shape
    dtype, total = dot.left.dtype, op.result.dtype
    if dtype.is_float:
        is_wide_enough = total is (F64 if dtype is F64 else F32)
    else:
        is_wide_enough = total in (I32, I64)
    result = Type(total, (rows, columns))
    right_dtype = dot.right.dtype if {dtype, dot.right.dtype} == {I8, U8} else dtype
    operands = [Type(dtype, (rows, depth)), Type(right_dtype, (depth, columns))]
    if dot.accumulator is not None:
        operands.append(result if dot.accumulator.shape else Type(total))
    return is_wide_enough and _are(op.args, *operands) and _are(op.results, result)


# Whole tensors


def _rank_of_views(op: Op, count: int) -> int:
    """The rank that the operands share. There have to be `count` of them, and no results."""
    (rank,) = {len(arg.shape) for arg in op.args}
    if op.results or len(op.args) != count or not all(arg.type.is_view for arg in op.args):
        raise ValueError(op.args)
    return rank


def tensor_map(op: Op) -> bool:
    map = TensorMap(op)
    indices = [INDEX] * _rank_of_views(op, len(op.args))
    elements = [Type(view.dtype) for view in map.inputs]
    return _are(map.body.params, *indices, *elements) and _are(map.body.yields, Type(map.out.dtype))


def tensor_reduce(op: Op) -> bool:
    reduce = TensorReduce(op)
    in_order = tuple(axis for axis in range(_rank_of_views(op, 2)) if axis in reduce.axes)
    if not in_order or reduce.axes != in_order or not _can_accumulate(reduce.source.dtype, reduce.kind):
        return False
    if reduce.gives_index:
        return len(reduce.axes) == 1 and reduce.out.dtype is I64
    return reduce.out.dtype is reduce.source.dtype


def tensor_scan(op: Op) -> bool:
    scan = TensorScan(op)
    has_axis = scan.axis in range(_rank_of_views(op, 2))
    return has_axis and scan.out.dtype is scan.source.dtype and _can_accumulate(scan.out.dtype, scan.kind)


def tensor_matmul(op: Op) -> bool:
    return _rank_of_views(op, 3) >= 2 and TensorMatmul(op).out.dtype is not BOOL


# Units


def shuffle(op: Op) -> bool:
    scalar = Type(op.args[0].dtype)
    return _are(op.args, scalar, INDEX) and _are(op.results, scalar)


def mma(op: Op) -> bool:
    sums = [Type(I32 if op.attrs["dtype"] in ("i8", "u8") else F32)] * 4
    return _are(op.args, *[WORD] * 6, *sums) and _are(op.results, *sums)


def copy_async(op: Op) -> bool:
    *_, source = op.args
    return _are(op.args, WORDS, INDEX, view_type(source.dtype, 0)) and not op.results


def copy_out(op: Op) -> bool:
    target, *_ = op.args
    return _are(op.args, view_type(target.dtype, 0), WORDS, INDEX) and not op.results


def copy_wait(op: Op) -> bool:
    return _all_are(op.args, WORDS) and not op.results and op.attrs["pending"] >= 0
