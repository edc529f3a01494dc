"""The builtins of unit kernels: arrays, barriers, prefetching and atomics. Tile kernels have the last two too."""

import math

from rudac.dsl.builtins.variables import plane_dim
from rudac.dsl.declare.annotations import Array, Dynamic, as_declared
from rudac.dsl.state.trace import builder, current, kernel_builder, require_unit_kernel
from rudac.dsl.values import accesses, tensors
from rudac.dsl.values.comptime import as_dtype, comptime_int
from rudac.dsl.values.kinds import TensorView, as_tuple, describe, is_tile, rank_error
from rudac.errors import CompileError
from rudac.ir.core import Type, Value, buffer_type, constant
from rudac.ir.dtypes import F32

# Arrays


def _array(space: str, shape: object, dtype: object) -> TensorView:
    name = f"rd.{space}"
    require_unit_kernel(name)
    sizes = tuple(comptime_int(size, f"the size of {name}") for size in as_tuple(shape))
    if min(sizes, default=1) < 1 or math.prod(sizes) > 2**24:
        raise CompileError(
            f"{name} needs between 1 and 2**24 elements, not the shape {describe(sizes)}",
            "use smaller arrays, or a Mut argument" if min(sizes) > 0 else "make every size at least 1",
        )
    buffer = builder().value(space, [], buffer_type(as_dtype(dtype)), size=math.prod(sizes))
    return tensors.dense(name, buffer, tuple(map(constant, sizes)))


def local(shape: object, dtype: object = F32) -> Array[Dynamic]:
    """An array of this unit's own, of a comptime size or shape. Its elements are not set."""
    return as_declared(_array("local", shape, dtype))


def shared(shape: object, dtype: object = F32) -> Array[Dynamic]:
    """An array that a cube's units share, of a comptime size or shape. Its elements are not set."""
    return as_declared(_array("shared", shape, dtype))


def prefetch(array: object, index: object) -> None:
    """Ask a CPU to bring an element into its cache, or in a tile kernel the rows that `array.gather(index)` reads.

    It changes no result, and the index may be out of range.
    """
    kernel_builder("rd.prefetch")
    if not isinstance(array, TensorView):
        raise CompileError(f"rd.prefetch needs a tensor, not {describe(array)}")
    if current().units is None:
        accesses.prefetch_rows(array, index)
        return
    indices = tensors.element_indices(array, index)
    if indices is None:
        raise rank_error(array, "this index, which must pick out one element,")
    builder().emit("prefetch_element", [accesses.readable(array), *indices])


# Barriers


def sync_cube() -> None:
    """Wait for every unit of the cube. What each wrote before is seen by all after."""
    require_unit_kernel("rd.sync_cube")
    builder().emit("sync_cube", [])


def sync_plane() -> None:
    """Wait for every unit of the plane. What each wrote before is seen by all after."""
    units = math.prod(require_unit_kernel("a plane operation"))
    if units % plane_dim() != 0:
        raise CompileError(
            f"a plane operation needs whole planes of {plane_dim()} units, and this cube has {units}",
            "launch with a multiple of rd.PLANE_DIM, or of rd.device(...).plane_dim",
        )
    builder().emit("sync_plane", [])


# Atomics


def _atomic(kind: str, array: object, index: object, *values: object) -> Value:
    kernel_builder(f"rd.atomic_{kind}")
    if not isinstance(array, TensorView) or array.buffer.defined_by("local"):
        raise CompileError(f"rd.atomic_{kind} needs a Mut tensor or a shared array, not {describe(array)}")
    indices = tensors.element_indices(array, index)
    accesses.require_atomics(array)
    if array.dtype.is_float and kind in ("and", "or", "xor"):
        raise CompileError(f"rd.atomic_{kind} needs integers, not {array.dtype}")
    if any(map(is_tile, values)):
        remedy = "for a tile, write x.atomic_add(offsets, tile) or x.scatter_add(rows, tile)"
        raise CompileError(f"rd.atomic_{kind} updates one element", remedy)
    if indices is None:
        raise rank_error(array, "this index, which must pick out one element,")
    operands = [accesses.as_element(value, array) for value in values]
    return builder().value("atomic", [accesses.writable(array), *indices, *operands], Type(array.dtype), kind=kind)


def atomic_add(array: object, index: object, value: object) -> Dynamic:
    """Add to an element, and return what it held."""
    return _atomic("add", array, index, value)


def atomic_min(array: object, index: object, value: object) -> Dynamic:
    """Lower an element to `value` if it is greater, and return what it held."""
    return _atomic("min", array, index, value)


def atomic_max(array: object, index: object, value: object) -> Dynamic:
    """Raise an element to `value` if it is less, and return what it held."""
    return _atomic("max", array, index, value)


def atomic_and(array: object, index: object, value: object) -> Dynamic:
    """Clear the bits that `value` lacks, in an element, and return what it held."""
    return _atomic("and", array, index, value)


def atomic_or(array: object, index: object, value: object) -> Dynamic:
    """Set the bits that `value` has, in an element, and return what it held."""
    return _atomic("or", array, index, value)


def atomic_xor(array: object, index: object, value: object) -> Dynamic:
    """Flip the bits that `value` has, in an element, and return what it held."""
    return _atomic("xor", array, index, value)


def atomic_exchange(array: object, index: object, value: object) -> Dynamic:
    """Set an element, and return what it held."""
    return _atomic("exchange", array, index, value)


def atomic_cas(array: object, index: object, expected: object, value: object) -> Dynamic:
    """Set an element if it has the bits of `expected`, and return what it held."""
    return _atomic("cas", array, index, expected, value)
