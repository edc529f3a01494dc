"""rudac: write a kernel in Python, compile it through IREE, and run it with or without Python."""

import typing as _typing

from rudac.dsl.builtins.arrays import arange, concatenate, cumsum, dot, empty, full, zeros
from rudac.dsl.builtins.higher_order import differentiate, elementwise
from rudac.dsl.builtins.library import (
    clip,
    empty_like,
    isfinite,
    isnan,
    philox,
    rint,
    rsqrt,
    sigmoid,
    stack,
    zeros_like,
)
from rudac.dsl.builtins.maths import (
    bitcast,
    cast,
    cdiv,
    ceil,
    cos,
    erf,
    exp,
    exp2,
    floor,
    fma,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    mul_hi,
    sin,
    sqrt,
    tanh,
    where,
)
from rudac.dsl.builtins.planes import (
    plane_all,
    plane_any,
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
from rudac.dsl.builtins.staging import comptime, require, static, static_assert, unroll
from rudac.dsl.builtins.units import (
    atomic_add,
    atomic_cas,
    atomic_exchange,
    atomic_max,
    atomic_min,
    local,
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
from rudac.ir import dtypes as _dtypes
from rudac.jit.inputs import Spec
from rudac.jit.kernel import compile, launch, program
from rudac.jit.timing import Timing, benchmark
from rudac.jit.tuning import autotune
from rudac.runtime.artifacts.artifact import Artifact, load
from rudac.runtime.device_arrays import DeviceArray
from rudac.runtime.devices import device, devices
from rudac.runtime.interop.arrays import to_device

__version__ = "0.1.0"

if _typing.TYPE_CHECKING:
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
    i8, i16, i32, i64 = _dtypes.I8, _dtypes.I16, _dtypes.I32, _dtypes.I64
    u8, u16, u32, u64 = _dtypes.U8, _dtypes.U16, _dtypes.U32, _dtypes.U64
    f16, bf16, f32, f64 = _dtypes.F16, _dtypes.BF16, _dtypes.F32, _dtypes.F64

# Ops are written in the language, so they come after it.
from rudac import ops

# fmt: off
__all__ = [  # noqa: RUF022 - grouped by subject
    "func", "struct", "launch", "program", "compile", "load", "Artifact", "Spec", "device", "devices", "ops",
    "to_device", "DeviceArray", "autotune", "benchmark", "Timing",
    "Array", "Tensor", "Tile", "Comptime", "Mut", "Float", "Integer",
    "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f16", "bf16", "f32", "f64",
    "CUBE_POS", "CUBE_POS_X", "CUBE_POS_Y", "CUBE_POS_Z", "CUBE_COUNT", "CUBE_COUNT_X", "CUBE_COUNT_Y", "CUBE_COUNT_Z",
    "UNIT_POS", "UNIT_POS_X", "UNIT_POS_Y", "UNIT_POS_Z", "CUBE_DIM", "CUBE_DIM_X", "CUBE_DIM_Y", "CUBE_DIM_Z",
    "ABSOLUTE_POS", "ABSOLUTE_POS_X", "ABSOLUTE_POS_Y", "ABSOLUTE_POS_Z", "PLANE_DIM", "PLANE_POS", "UNIT_POS_PLANE",
    "local", "shared", "sync_cube", "sync_plane", "plane_sum", "plane_prod", "plane_min", "plane_max", "plane_all",
    "plane_any", "plane_broadcast", "plane_shuffle", "plane_shuffle_xor", "plane_inclusive_sum", "plane_exclusive_sum",
    "atomic_add", "atomic_min", "atomic_max", "atomic_exchange", "atomic_cas",
    "ON_GPU", "MATRIX_UNITS", "SHARED_BYTES",
    "comptime", "static", "static_assert", "unroll", "require", "empty",
    "arange", "full", "zeros", "concatenate", "cumsum", "dot", "cast", "bitcast", "where", "minimum", "maximum",
    "exp", "exp2", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "sin", "cos", "floor", "ceil",
    "fma", "mul_hi", "cdiv", "isnan", "isfinite", "philox", "elementwise", "differentiate",
    "empty_like", "zeros_like", "stack", "clip", "rint",
    "RudacError", "CompileError", "ArgumentError", "DeviceError", "KernelFault", "ArtifactError",
]
# fmt: on
