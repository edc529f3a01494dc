"""Emitting arithmetic with NumPy's broadcasting, which the IR's own element-wise ops do not have."""

from functools import partial
from itertools import zip_longest

from rudac.errors import CompileError
from rudac.ir.builder import Builder
from rudac.ir.core import Type, Value, constant
from rudac.ir.transforms.constants import by_cases


def common_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that all of these broadcast to."""
    if not any(shapes):
        return ()
    result = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        if len(set(sizes) - {1}) > 1:
            raise CompileError(f"shapes {' and '.join(str(shape) for shape in shapes if shape)} do not broadcast")
        result.append(max(sizes))
    return tuple(reversed(result))


def reshape(builder: Builder, value: Value, shape: tuple[int, ...]) -> Value:
    """The same elements in another shape. A scalar counts as one element."""
    if value.shape == shape:
        return value
    if not shape:
        return builder.value("extract", [reshape(builder, value, (1,)), constant(0)], Type(value.dtype), axis=0)
    return builder.value("reshape" if value.shape else "broadcast", [value], Type(value.dtype, shape))


def broadcast(builder: Builder, value: Value, shape: tuple[int, ...]) -> Value:
    """The value, repeated to fill a shape that it broadcasts to."""
    if value.shape:
        new_axes = (1,) * (len(shape) - len(value.shape))
        value = reshape(builder, value, new_axes + value.shape)
    if value.shape == shape:
        return value
    return builder.value("broadcast", [value], Type(value.dtype, shape))


def elementwise(builder: Builder, name: str, *operands: Value) -> Value:
    """An element-wise op on operands that already have the right element types."""
    shape = common_shape(*[operand.type.shape for operand in operands])
    if shape:
        operands = tuple(broadcast(builder, operand, shape) if operand.shape else operand for operand in operands)
    if name != "select" and operands[0].dtype.is_weak:
        return broadcast(builder, by_cases(builder, partial(builder.apply, name), operands), shape)
    return builder.apply(name, *operands)


def power_by_squaring(builder: Builder, base: Value, exponent: int) -> Value:
    """`base ** exponent`, for a positive exponent."""
    result = base
    for position in reversed(range(exponent.bit_length() - 1)):
        result = elementwise(builder, "mul", result, result)
        if exponent >> position & 1:
            result = elementwise(builder, "mul", result, base)
    return result


class Arithmetic:
    """`elementwise` for one builder, as in `emit("mul", x, 2)`. A Python number takes the last IR operand's type."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def __call__(self, name: str, *operands: Value | float) -> Value:
        dtype = next(operand.dtype for operand in reversed(operands) if isinstance(operand, Value))
        values = [operand if isinstance(operand, Value) else constant(operand, dtype) for operand in operands]
        return elementwise(self.builder, name, *values)

    def in_range(self, index: Value, size: Value) -> Value:
        """Whether `0 <= index < size`."""
        return self("and", self("le", 0, index), self("lt", index, size))
