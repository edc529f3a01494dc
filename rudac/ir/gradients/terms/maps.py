"""The terms of a map. Its region is differentiated once for each active input, and once for each active `read`."""

from collections.abc import Sequence

from rudac.ir.accessors import Access, TensorMap, View, view_of
from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, SCALARS, Block, Op, Value
from rudac.ir.gradients.arrays import in_c_order
from rudac.ir.gradients.forward import Term
from rudac.ir.gradients.terms.regions import copy_statements, remove_unused, use_saved_tables
from rudac.ir.gradients.terms.scatter import scatter
from rudac.ir.gradients.terms.step import Step
from rudac.ir.ops import TRANSCENDENTALS
from rudac.ir.transforms.broadcasting import Arithmetic
from rudac.ir.transforms.derivatives import differentiate

#: A slope that needs the result of one of these reads it, and does not compute it again.
_COSTLY = TRANSCENDENTALS | {"div", "sqrt"}
#: What these do not choose gets a gradient of zero, even if that of the result is infinite.
_CHOICES = frozenset({"select", "min", "max", "if"})


def _slope(builder: Builder, mapping: TensorMap, variable: Value, copies: dict[Value, Value]) -> tuple[Value, Value]:
    """Emit the region's result, and its derivative by an element or by the result of one of its statements."""
    statements = mapping.body.statements
    split = statements.index(variable.op) + 1 if variable.op else 0
    copy_statements(builder, statements[:split], copies)
    rest = Builder(Block([Value(variable.type)]))
    inside = copies | {variable: rest.block.params[0]}
    copy_statements(rest, statements[split:], inside)
    rest.emit("yield", [inside.get(mapping.value, mapping.value)])
    return differentiate(builder, rest.block, copies[variable])


def _term(step: Step, variable: Value, gradient: Term) -> Term | None:
    """The gradient times the slope, in the shape of the map's result. None if the slope is zero."""
    mapping, dtype = TensorMap(step.op), gradient.view.buffer.dtype
    indices = [Value(INDEX) for _ in mapping.indices]
    elements = [Value(element.type) for element in mapping.elements]
    incoming, outgoing = Value(SCALARS[dtype]), Value(mapping.value.type)
    builder = Builder(Block())
    builder.location = step.op.location
    copies = {value: step.scalar(value) for value in mapping.body.captures()}
    copies.update(zip(mapping.body.params, [*indices, *elements], strict=True))
    result, slope = _slope(builder, mapping, variable, copies)
    if slope.const in (0, 1):
        return gradient if slope.const else None

    emit, body = Arithmetic(builder), builder.block
    slope = builder.apply("cast", slope, dtype=dtype)
    value = emit("mul", incoming, slope)
    if any(op.name in _CHOICES for op in mapping.body.walk()):
        value = emit("select", emit("eq", slope, 0), 0, value)
    builder.emit("yield", [value])
    if result.defined_by(*_COSTLY):
        body.replace({result: outgoing})
    remove_unused(body)
    use_saved_tables(step, body)

    used = set(body.captures())
    inputs: dict[Value, View] = {incoming: gradient.view}
    for element, view in zip(elements, mapping.inputs, strict=True):
        if element in used:
            inputs[element] = step.before(view_of(view))
    if outgoing in used:
        inputs[outgoing] = step.tensor(view_of(mapping.out))
    body.params = [*indices, *inputs]
    out = step.arrays.allocate(gradient.view.sizes, dtype)
    step.arrays.op("tensor_map", [out, *inputs.values()], [body])
    return in_c_order(out)


def _active_reads(step: Step) -> Sequence[Op]:
    body = TensorMap(step.op).body
    reads = [op for op in body.walk() if op.name == "read" and step.is_active(Access(op).view)]
    local = body.definitions()
    for read in reads:
        if read not in body.ops or Access(read).view_value in local:
            raise step.refusal("a tensor that rd.elementwise indexes in a loop, in a branch or through a view")
    return reads


def reverse_map(step: Step, gradient: Term) -> None:
    mapping = TensorMap(step.op)
    for element, view in zip(mapping.elements, map(view_of, mapping.inputs), strict=True):
        if not step.is_active(view):
            continue
        term = _term(step, element, gradient) if element.dtype.is_float else gradient
        if term:
            step.add(view, term)
    for read in _active_reads(step):
        term = _term(step, read.result, gradient) if read.result.dtype.is_float else gradient
        if term:
            step.add(Access(read).view, in_c_order(scatter(step, read, term.view)))
