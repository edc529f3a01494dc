"""Everything that traced code can call, and where the attributes of its values come from.

To add a builtin, write a function that takes traced values and emits IR, list it here, and export it from `rudac`.
One that is written in the language, as those of `library` are, needs no row.
"""

import math

from rudac.dsl.builtins import arrays, floats, higher_order, maths, planes, python, python_maths, staging, units
from rudac.dsl.builtins.sorting import functions as sorting
from rudac.dsl.builtins.tensor_ops import emit, methods
from rudac.dsl.declare.annotations import NumberMethods, Tensor, Tile
from rudac.dsl.tracer import containers, statements
from rudac.dsl.tracer.language import Language, Rule

#: The functions of the `rd` namespace. Each is its own rule.
# fmt: off
RUDAC_BUILTINS: list[Rule] = [
    staging.comptime, staging.static, staging.static_assert, staging.unroll, staging.require,

    arrays.empty, arrays.full, arrays.zeros, arrays.arange, arrays.dot, arrays.cumsum, arrays.concatenate,
    arrays.ones, arrays.broadcast_to, arrays.array,

    maths.cast, maths.bitcast, maths.where, maths.minimum, maths.maximum, maths.fma, maths.mul_hi, maths.cdiv,
    maths.exp, maths.exp2, maths.log, maths.log2, maths.log1p, maths.sqrt,
    maths.tanh, maths.erf, maths.sin, maths.cos, maths.floor, maths.ceil,
    maths.expm1, maths.log10, maths.cbrt, maths.erfc, maths.hypot, maths.copysign,
    maths.tan, maths.asin, maths.acos, maths.atan, maths.atan2,
    maths.sinh, maths.cosh, maths.asinh, maths.acosh, maths.atanh,
    maths.gamma, maths.lgamma, floats.frexp, floats.ldexp, floats.nextafter, floats.modf,
    maths.count_ones, maths.leading_zeros, maths.trailing_zeros,

    higher_order.elementwise, higher_order.differentiate, higher_order.scan, higher_order.reduce,

    sorting.sort, sorting.argsort, sorting.topk, sorting.take_along_axis,

    units.local, units.shared, units.prefetch, units.sync_cube, units.sync_plane,
    units.atomic_add, units.atomic_min, units.atomic_max, units.atomic_exchange, units.atomic_cas,
    units.atomic_and, units.atomic_or, units.atomic_xor,

    planes.plane_sum, planes.plane_prod, planes.plane_min, planes.plane_max, planes.plane_all, planes.plane_any,
    planes.plane_broadcast, planes.plane_shuffle, planes.plane_shuffle_xor, planes.plane_ballot,
    planes.plane_inclusive_sum, planes.plane_exclusive_sum,
]
# fmt: on

#: Python's own builtins that take run-time values, and the rule for each. Any other runs as plain Python.
PYTHON_BUILTINS: dict[object, Rule] = {
    abs: python.abs_,
    all: python.all_,
    any: python.any_,
    bool: python.bool_,
    breakpoint: python.breakpoint_,
    divmod: python.divmod_,
    enumerate: python.enumerate_,
    float: python.float_,
    int: python.int_,
    isinstance: python.isinstance_,
    len: containers.length,
    list: python.list_,
    math.prod: python.prod,
    max: python.max_,
    min: python.min_,
    pow: python.pow_,
    print: python.print_,
    range: python.range_,
    reversed: python.reversed_,
    sum: python.sum_,
    super: python.super_,
    tuple: python.tuple_,
    zip: python.zip_,
    **python_maths.RULES,
}

_OWN_RULES: list[Rule] = [*RUDAC_BUILTINS, *methods.BUILTINS, *sorting.BUILTINS]

LANGUAGE = Language(
    builtins={id(rule): rule for rule in _OWN_RULES} | {id(callee): rule for callee, rule in PYTHON_BUILTINS.items()},
    scalar_methods=NumberMethods,
    tile_methods=Tile,
    kernel_tensor_methods=Tensor,
    program_tensor_methods=methods.ProgramTensor,
    tensor_ops=emit,
    trace_body=statements.trace_body,
)
