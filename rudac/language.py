"""The names that kernels and programs are written with. `rudac` exports them all, and the ops import them from here."""

from typing import TYPE_CHECKING

from rudac.dsl.builtins.arrays import arange, array, broadcast_to, concatenate, cumsum, dot, empty, full, ones, zeros
from rudac.dsl.builtins.elementary import cross, degrees, fmod, isinf, logaddexp, radians, sign, signbit, square, trunc
from rudac.dsl.builtins.floats import frexp, ldexp, modf, nextafter
from rudac.dsl.builtins.higher_order import differentiate, elementwise, reduce, scan
from rudac.dsl.builtins.library import (
    clip,
    empty_like,
    isfinite,
    isnan,
    ones_like,
    philox,
    rint,
    rsqrt,
    sigmoid,
    softmax,
    stack,
    zeros_like,
)
from rudac.dsl.builtins.maths import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitcast,
    cast,
    cbrt,
    cdiv,
    ceil,
    copysign,
    cos,
    cosh,
    count_ones,
    erf,
    erfc,
    exp,
    exp2,
    expm1,
    floor,
    fma,
    gamma,
    hypot,
    leading_zeros,
    lgamma,
    log,
    log1p,
    log2,
    log10,
    maximum,
    minimum,
    mul_hi,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trailing_zeros,
    where,
)
from rudac.dsl.builtins.planes import (
    plane_all,
    plane_any,
    plane_ballot,
    plane_broadcast,
    plane_exclusive_sum,
    plane_inclusive_sum,
    plane_max,
    plane_min,
    plane_prod,
    plane_shuffle,
    plane_shuffle_xor,
    plane_sum,
)
from rudac.dsl.builtins.sorting.functions import argsort, sort, take_along_axis, topk
from rudac.dsl.builtins.staging import comptime, require, static, static_assert, unroll
from rudac.dsl.builtins.units import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_exchange,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xor,
    local,
    prefetch,
    shared,
    sync_cube,
    sync_plane,
)
from rudac.dsl.builtins.variables import (
    ABSOLUTE_POS,
    ABSOLUTE_POS_X,
    ABSOLUTE_POS_Y,
    ABSOLUTE_POS_Z,
    CUBE_COUNT,
    CUBE_COUNT_X,
    CUBE_COUNT_Y,
    CUBE_COUNT_Z,
    CUBE_DIM,
    CUBE_DIM_X,
    CUBE_DIM_Y,
    CUBE_DIM_Z,
    CUBE_POS,
    CUBE_POS_X,
    CUBE_POS_Y,
    CUBE_POS_Z,
    MATRIX_UNITS,
    ON_GPU,
    PLANE_DIM,
    PLANE_POS,
    SHARED_BYTES,
    UNIT_POS,
    UNIT_POS_PLANE,
    UNIT_POS_X,
    UNIT_POS_Y,
    UNIT_POS_Z,
)
from rudac.dsl.declare.annotations import Array, Comptime, Float, Integer, Mut, Tensor, Tile
from rudac.dsl.declare.definitions import func, struct
from rudac.errors import ArgumentError, ArtifactError, CompileError, DeviceError, KernelFault, RudacError
from rudac.ir import dtypes
from rudac.jit.kernel import launch, program

if TYPE_CHECKING:
    i8 = int
    i16 = int
    i32 = int
    i64 = int
    u8 = int
    u16 = int
    u32 = int
    u64 = int
    f16 = float
    bf16 = float
    f32 = float
    f64 = float
else:
    i8, i16, i32, i64 = dtypes.I8, dtypes.I16, dtypes.I32, dtypes.I64
    u8, u16, u32, u64 = dtypes.U8, dtypes.U16, dtypes.U32, dtypes.U64
    f16, bf16, f32, f64 = dtypes.F16, dtypes.BF16, dtypes.F32, dtypes.F64

# fmt: off
__all__ = [  # noqa: RUF022 - grouped by subject
    "func", "struct", "launch", "program",
    "Array", "Tensor", "Tile", "Comptime", "Mut", "Float", "Integer",
    "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f16", "bf16", "f32", "f64",
    "CUBE_POS", "CUBE_POS_X", "CUBE_POS_Y", "CUBE_POS_Z", "CUBE_COUNT", "CUBE_COUNT_X", "CUBE_COUNT_Y", "CUBE_COUNT_Z",
    "UNIT_POS", "UNIT_POS_X", "UNIT_POS_Y", "UNIT_POS_Z", "CUBE_DIM", "CUBE_DIM_X", "CUBE_DIM_Y", "CUBE_DIM_Z",
    "ABSOLUTE_POS", "ABSOLUTE_POS_X", "ABSOLUTE_POS_Y", "ABSOLUTE_POS_Z", "PLANE_DIM", "PLANE_POS", "UNIT_POS_PLANE",
    "local", "shared", "sync_cube", "sync_plane", "plane_sum", "plane_prod", "plane_min", "plane_max", "plane_all",
    "plane_any", "plane_broadcast", "plane_shuffle", "plane_shuffle_xor", "plane_inclusive_sum", "plane_exclusive_sum",
    "atomic_add", "atomic_min", "atomic_max", "atomic_exchange", "atomic_cas", "atomic_and", "atomic_or", "atomic_xor",
    "plane_ballot", "prefetch",
    "ON_GPU", "MATRIX_UNITS", "SHARED_BYTES",
    "comptime", "static", "static_assert", "unroll", "require", "empty",
    "arange", "full", "zeros", "concatenate", "cumsum", "dot", "cast", "bitcast", "where", "minimum", "maximum",
    "exp", "exp2", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "sin", "cos", "floor", "ceil",
    "fma", "mul_hi", "cdiv", "isnan", "isfinite", "philox", "elementwise", "differentiate",
    "empty_like", "zeros_like", "stack", "clip", "rint", "ones", "ones_like", "broadcast_to", "softmax",
    "expm1", "log10", "cbrt", "erfc", "hypot", "logaddexp", "square", "tan", "asin", "acos", "atan", "atan2",
    "sinh", "cosh", "asinh", "acosh", "atanh", "degrees", "radians", "trunc", "fmod", "sign", "signbit", "copysign",
    "isinf", "count_ones", "leading_zeros", "trailing_zeros",
    "scan", "reduce", "sort", "argsort", "topk", "take_along_axis", "array", "cross",
    "gamma", "lgamma", "frexp", "ldexp", "nextafter", "modf",
    "RudacError", "CompileError", "ArgumentError", "DeviceError", "KernelFault", "ArtifactError",
]
# fmt: on
