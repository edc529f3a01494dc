"""Emits the IR's ops on whole tensors, each where it stands in the program. How they run is left to the lowering."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rudac.dsl.builtins.tensor_ops.shapes import aligned, common_sizes, preferred_sizes, stretched
from rudac.dsl.builtins.tensor_ops.subscripts import Gather, checked_index, index_items
from rudac.dsl.state.trace import builder, current, operation_builder
from rudac.dsl.tracer.language import Rule
from rudac.dsl.values import tensors
from rudac.dsl.values.accesses import read, readable
from rudac.dsl.values.constants import lift_array
from rudac.dsl.values.conversion import cast, coerce, convert
from rudac.dsl.values.kinds import TensorView, as_number, describe
from rudac.dsl.values.promotion import array_dtype, common_dtype, dtype_of, possible_literals
from rudac.dsl.values.sizes import same
from rudac.dsl.values.tensors import Sizes, allocate, require
from rudac.errors import CompileError
from rudac.ir.core import INDEX, SCALARS, Block, Value, constant
from rudac.ir.dtypes import BOOL, I64, WEAK, WEAK64, DType
from rudac.ir.faults import index_problem
from rudac.ir.ops import OPS, Level

#: Takes an element's indices, and the operands with an element in the place of each tensor. Gives a number.
IndexedRule = Callable[[list[Value], list[object]], object]


def _tensors_in(operands: Sequence[object]) -> list[TensorView]:
    return [x for x in operands if isinstance(x, TensorView)]


def _names(operands: Sequence[object]) -> str:
    return " and ".join(f"'{x.name}'" for x in _tensors_in(operands))


# Maps


def _refuse_kernel_ops(body: Block) -> None:
    for op in body.walk():
        if any(result.type.is_tile for result in op.results):
            raise CompileError("a function that is applied to each element cannot make tiles", location=op.location)
        if not OPS[op.name].level & (Level.ELEMENT | Level.TRACING):
            problem = f"a function that is applied to each element cannot use '{op.name}'"
            raise CompileError(problem, "return a value instead, or launch a kernel", op.location)


def _trace_region(rule: IndexedRule, rank: int, operands: Sequence[object]) -> Block:
    """The region of a map. The rule has to give a typed value."""
    trace = current()
    indices = [Value(INDEX) for _ in range(rank)]
    values = [Value(SCALARS[x.dtype]) if isinstance(x, TensorView) else x for x in operands]
    elements = [value for value, x in zip(values, operands, strict=True) if isinstance(value, Value) and value is not x]
    trace.in_kernel, trace.units = True, (1, 1, 1)
    try:
        with builder().inside(Block([*indices, *elements])) as body:
            result = rule(indices, values)
            assert isinstance(result, Value)
            builder().emit("yield", [result])
    finally:
        trace.in_kernel, trace.units = False, None
    _refuse_kernel_ops(body)
    return body


def _emit_map(out: TensorView, inputs: list[TensorView], body: Block, what: str) -> None:
    views = [readable(x) for x in (out, *(aligned(x, out.sizes, what) for x in inputs))]
    operation_builder().emit("tensor_map", views, [], [body])


def generate(name: str, sizes: Sizes, rule: IndexedRule, operands: Sequence[object] = ()) -> TensorView:
    """A new tensor, of the type of the values that the rule gives."""
    body = _trace_region(rule, len(sizes), operands)
    out = allocate(name, sizes, body.yields[0].dtype)
    _emit_map(out, _tensors_in(operands), body, _names(operands))
    return tensors.as_result(out)


def map_elements(rule: Rule, operands: Sequence[object]) -> TensorView:
    operands = list(map(lift_array, operands))
    inputs = _tensors_in(operands)

    def typed(indices: list[Value], values: list[object]) -> Value:
        result = rule(*values)
        # The rule cannot tell an element of 64 bits from a size.
        is_long = any(x.dtype is I64 for x in inputs)
        if is_long and dtype_of(result) is WEAK and not possible_literals(as_number(result)):
            return convert(result, WEAK64)
        return convert(result, array_dtype(result))

    return generate(inputs[0].name, common_sizes(inputs, _names(inputs)), typed, operands)


def copy(x: TensorView) -> TensorView:
    return map_elements(lambda value: value, [x])


def converted(x: TensorView, dtype: DType) -> TensorView:
    """`x` itself if it has that type."""
    return x if x.dtype is dtype else map_elements(lambda value: cast(value, dtype), [x])


def _layout(x: TensorView) -> list[object]:
    return [value.key for value in (x.buffer, x.offset, *x.sizes, *x.strides)]


def map_into(target: TensorView, rule: Rule, operands: Sequence[object]) -> None:
    tensors.require_mutable(target)
    operands = list(map(lift_array, operands))

    def typed(indices: list[Value], values: list[object]) -> Value:
        return coerce(rule(*values), target.dtype, f"'{target.name}'")

    def apart(x: TensorView) -> TensorView:
        return copy(x) if tensors.may_share_buffer(x, target) and _layout(x) != _layout(target) else x

    body = _trace_region(typed, target.rank, operands)
    _emit_map(target, [apart(x) for x in _tensors_in(operands)], body, _names([target, *operands]))


def assign(target: TensorView, value: object) -> None:
    # `x[i] += y` has changed the view already, and then assigns it to itself.
    if not isinstance(value, TensorView) or _layout(value) != _layout(target):
        map_into(target, lambda element: element, [value])


def gather(x: TensorView, key: object) -> TensorView:
    plan = Gather(x, index_items(key))
    out = generate(x.name, plan.sizes, plan.element, plan.ids)
    # With scalars for indices NumPy gives a view, so a write to this copy would be lost.
    return replace(out, mutable=False) if out.rank and plan.may_be_view else out


def take_along_axis(x: TensorView, indices: TensorView, axis: int) -> TensorView:
    def with_size(sizes: Sizes, size: Value) -> Sizes:
        return *sizes[:axis], size, *sizes[axis + 1 :]

    what, length = f"'{x.name}' and its indices", preferred_sizes(x)[axis]
    sizes = common_sizes([indices, replace(x, sizes=with_size(x.sizes, constant(1)))], what)
    table = stretched(x, with_size(sizes, length), what)
    # Made here, the view is the host's, and not one for each element.
    readable(table)

    def element(place: list[Value], given: list[object]) -> Value:
        index = checked_index(given[0], length, index_problem(x.name, axis))
        return read(table, [*place[:axis], index, *place[axis + 1 :]])

    return generate(x.name, sizes, element, [indices])


# Reductions, scans and products


def reduce(kind: str, x: TensorView, axes: Sequence[int]) -> TensorView:
    """The result keeps the axes, with size 1."""
    whole = preferred_sizes(x)
    sizes = tuple(constant(1) if axis in axes else size for axis, size in enumerate(whole))
    tensors.require_allocatable(x.name, sizes, within=whole)
    out = allocate(x.name, sizes, I64 if kind in ("argmin", "argmax") else x.dtype)
    operation_builder().emit(
        "tensor_reduce", [readable(out), readable(replace(x, sizes=whole))], kind=kind, axes=tuple(axes)
    )
    return out


def scan(kind: str, x: TensorView, axis: int) -> TensorView:
    out = allocate(x.name, preferred_sizes(x), x.dtype)
    operation_builder().emit(
        "tensor_scan", [readable(out), readable(replace(x, sizes=out.sizes))], kind=kind, axis=axis
    )
    return out


def matmul(left: object, right: object, tf32: bool = False) -> TensorView:
    left, right = lift_array(left), lift_array(right)
    if not (isinstance(left, TensorView) and isinstance(right, TensorView) and left.sizes and right.sizes):
        raise CompileError(f"@ needs two tensors with axes, not {describe(left)} and {describe(right)}")
    what, dtype = _names([left, right]), common_dtype(*(Value(SCALARS[x.dtype]) for x in (left, right)))
    a = left if left.rank > 1 else tensors.subview(left, None)
    b = right if right.rank > 1 else tensors.subview(right, (..., None))
    require(same(a.sizes[-1], b.sizes[-2]), f"the inner sizes of {what} must agree for @")
    batch = common_sizes([a, b], what, skipped=2)
    (rows, depth), columns = preferred_sizes(a)[-2:], preferred_sizes(b)[-1]
    a, b = aligned(a, (*batch, rows, depth), what), aligned(b, (*batch, depth, columns), what)
    # Booleans are counted, and the count is then compared with 0.
    out = allocate(left.name, (*batch, rows, columns), I64 if dtype is BOOL else dtype)
    operation_builder().emit("tensor_matmul", [readable(x) for x in (out, a, b)], **({"tf32": True} if tf32 else {}))
    added = [axis for axis, x in enumerate((left, right), start=len(batch)) if x.rank == 1]
    return tensors.as_result(tensors.without_axes(converted(out, dtype), added))
