"""The builtins that make and combine tiles, or in a program whole tensors."""

from rudac.dsl.builtins.tensor_ops import emit
from rudac.dsl.builtins.tensor_ops import methods as tensor_ops
from rudac.dsl.declare.annotations import Dynamic, Tensor, as_declared
from rudac.dsl.state.trace import in_program, kernel_builder, require_program
from rudac.dsl.tracer.operations import operate
from rudac.dsl.tracer.tensor_dispatch import is_program_tensor, is_tensor_op
from rudac.dsl.values import tensors, tiles
from rudac.dsl.values.comptime import all_to_python, as_dtype, evaluate, to_python
from rudac.dsl.values.constants import lift_array
from rudac.dsl.values.conversion import cast
from rudac.dsl.values.kinds import describe
from rudac.dsl.values.operators import apply
from rudac.errors import CompileError
from rudac.ir.dtypes import F32, I64


def empty(shape: object, dtype: object, *, clear: bool = True) -> Tensor[Dynamic]:
    """In a program: a new dense tensor for kernels to write. An element that none writes never shows old memory.

    `clear=False` saves a pass over the memory, and is a promise that every element is written before it is used.
    """
    require_program("rd.empty")
    element_type = as_dtype(dtype)
    is_cleared = bool(to_python(clear, "'clear'"))
    return as_declared(tensors.allocate("rd.empty", tensors.as_sizes(shape), element_type, is_cleared))


def full(shape: object, value: object, dtype: object = None) -> Dynamic:
    """A tile or tensor of one value."""
    return tensor_ops.full(shape, value, dtype) if in_program() else tiles.full(shape, value, dtype)


def zeros(shape: object, dtype: object = F32) -> Dynamic:
    """A tile or tensor of zeros."""
    return full(shape, 0, dtype)


def ones(shape: object, dtype: object = F32) -> Dynamic:
    """A tile or tensor of ones."""
    return full(shape, 1, dtype)


def array(items: object, dtype: object = None) -> Dynamic:
    """In a kernel: the tile of a list of numbers, or of nested lists or tiles, as `np.array` makes it."""
    kernel_builder("rd.array")
    return tiles.from_nested(items, dtype)


def broadcast_to(value: object, shape: object) -> Dynamic:
    """A tile of that shape, or in a program a read-only view."""
    return tensor_ops.broadcast_to(value, shape) if in_program() else tiles.full(shape, value, None)


def arange(start: int, stop: int | None = None, step: int = 1, dtype: object = I64) -> Dynamic:
    """The tile of `range(start, stop, step)`, whose bounds are comptime. In a program they need not be."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    if in_program():
        return tensor_ops.arange(*bounds, as_dtype(dtype))
    span = evaluate(range, *all_to_python(bounds, "a bound of rd.arange"))
    assert isinstance(span, range)
    # `len` refuses a range that is longer than an index.
    count = max(0, -((span.start - span.stop) // span.step))
    return cast(apply("add", apply("mul", tiles.iota(count), span.step), span.start), as_dtype(dtype))


def dot(a: object, b: object, precision: str | None = None) -> Dynamic:
    """`a @ b`. With `precision="tf32"`, a device may round f32 operands to 10 bits; a CPU does not."""
    if precision is not None and not (isinstance(precision, str) and precision == "tf32"):
        raise CompileError(f"precision is None or 'tf32', not {describe(precision)}")
    if precision is None:
        return operate("matmul", a, b)
    return emit.matmul(a, b, tf32=True) if is_tensor_op(a, b) else tiles.matmul(a, b, tf32=True)


def cumsum(tile: object, axis: int | None = None) -> Dynamic:
    """Running sums along an axis, or over the flattened tile."""
    tile = lift_array(tile)
    if is_program_tensor(tile):
        return tensor_ops.cumsum(tile, axis)
    return tiles.cumsum(tiles.as_tile(tile, "rd.cumsum"), axis)


def concatenate(parts: object, axis: int = 0) -> Dynamic:
    """Join tiles along an axis."""
    if not isinstance(parts, tuple) or not parts:
        raise CompileError("rd.concatenate needs a tuple of tiles")
    if is_tensor_op(*parts):
        return tensor_ops.concatenate(parts, axis)
    return tiles.concatenate([tiles.as_tile(part, "rd.concatenate") for part in parts], axis)
