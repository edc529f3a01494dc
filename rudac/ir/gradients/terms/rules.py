"""The terms of reductions, scans and products. Each rule takes the gradient of the op's result."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from rudac.ir.accessors import TensorMatmul, TensorReduce, TensorScan, View, view_of
from rudac.ir.core import Value, constant
from rudac.ir.gradients.arrays import in_c_order, last_two_swapped, transposed
from rudac.ir.gradients.forward import Term
from rudac.ir.gradients.terms.maps import reverse_map
from rudac.ir.gradients.terms.step import Step
from rudac.ir.transforms.broadcasting import Arithmetic

# Reductions


def _of_sum(step: Step, source: View, gradient: View) -> View:
    term = step.arrays.allocate(step.scalars.view(source).sizes, gradient.buffer.dtype)
    step.arrays.assign(term, gradient)
    return term


def _of_extreme(step: Step, source: View, gradient: View) -> View:
    """Elements that tie share the gradient evenly, as in torch's `amax`."""
    arrays, reduction, dtype = step.arrays, TensorReduce(step.op), gradient.buffer.dtype

    def is_extreme(emit: Arithmetic, x: Value, extreme: Value) -> Value:
        return emit("or", emit("eq", x, extreme), emit("ne", x, x))

    def shared(emit: Arithmetic, x: Value, extreme: Value, share: Value) -> Value:
        return emit("select", is_extreme(emit, x, extreme), share, 0)

    operands = step.before(source), step.tensor(view_of(reduction.out))
    ties = arrays.reduce("add", arrays.map(dtype, is_extreme, *operands), reduction.axes)
    share = arrays.map(dtype, lambda emit, whole, count: emit("div", whole, count), gradient, ties)
    return arrays.map(dtype, shared, *operands, share)


def _of_product(step: Step, source: View, gradient: View) -> View:
    """The slope is the product of the other elements, which dividing by a zero would not give."""
    arrays, axes, dtype = step.arrays, TensorReduce(step.op).axes, gradient.buffer.dtype

    def term(emit: Arithmetic, x: Value, zeros: Value, nonzero: Value, whole: Value) -> Value:
        at_only_zero = emit("select", emit("and", emit("eq", zeros, 1), emit("eq", x, 0)), nonzero, 0)
        return emit("mul", whole, emit("select", emit("eq", zeros, 0), emit("div", nonzero, x), at_only_zero))

    x = arrays.converted(step.before(source), dtype)
    zeros = arrays.reduce("add", arrays.map(dtype, lambda emit, x: emit("eq", x, 0), x), axes)
    nonzero = arrays.reduce("mul", arrays.map(dtype, lambda emit, x: emit("select", emit("eq", x, 0), 1, x), x), axes)
    return arrays.map(dtype, term, x, zeros, nonzero, gradient)


_REDUCTIONS = {"add": _of_sum, "min": _of_extreme, "max": _of_extreme, "mul": _of_product}


def _reverse_reduce(step: Step, gradient: Term) -> None:
    reduction = TensorReduce(step.op)
    source = view_of(reduction.source)
    step.add(source, in_c_order(_REDUCTIONS[reduction.kind](step, source, gradient.view)))


# Scans


def _flipped(emit: Arithmetic, view: View, axis: int) -> View:
    stride = view.strides[axis]
    last = emit("mul", emit("max", emit("sub", view.sizes[axis], 1), 0), stride)
    strides = [emit("neg", stride) if at == axis else other for at, other in enumerate(view.strides)]
    return view._replace(offset=emit("add", view.offset, last), strides=strides)


def _reverse_scan(step: Step, gradient: Term) -> None:
    """An element goes into all the sums from its own on, so its gradient is a running sum from the end."""
    scan, arrays = TensorScan(step.op), step.arrays
    if scan.kind != "add":
        raise step.refusal(f"a running '{scan.kind}'")
    sums = arrays.allocate(gradient.view.sizes, gradient.view.buffer.dtype)
    arrays.op("tensor_scan", [sums, _flipped(arrays.emit, gradient.view, scan.axis)], kind="add", axis=scan.axis)
    step.add(view_of(scan.source), Term(_flipped(arrays.emit, sums, scan.axis)))


# Products


def _multiply(step: Step, batch: Sequence[Value], left: View, right: View, like: View, gradient: View) -> Term:
    """`left @ right`, by rows or by columns as the operand `like` is, so that it can become that one's shadow."""
    is_by_columns = like.strides[-2].const == 1 and like.strides[-1].const != 1
    if is_by_columns:
        left, right = transposed(right), transposed(left)
    out = step.arrays.allocate([*batch, left.sizes[-2], right.sizes[-1]], gradient.buffer.dtype)
    step.arrays.op("tensor_matmul", [out, left, right])
    return Term(transposed(out), last_two_swapped(len(out.sizes))) if is_by_columns else in_c_order(out)


def _stacked(step: Step, view: View) -> View:
    """A batch of matrices as one tall matrix, with the leading axes left at size 1."""
    *rows, (columns, column_stride) = zip(view.sizes, view.strides, strict=True)
    long_axes = [axis for axis in rows if axis[0].const != 1] or rows[-1:]
    for (_, outer), inner in pairwise(long_axes):
        if not step.counts.are_equal([outer], inner):
            return _stacked(step, step.arrays.copy(view))
    spare = len(rows) - 1
    sizes = [*[constant(1)] * spare, step.arrays.product(size for size, _ in rows), columns]
    return view._replace(sizes=sizes, strides=[*[constant(0)] * spare, long_axes[-1][1], column_stride])


def _reverse_matmul(step: Step, gradient: Term) -> None:
    product, incoming = TensorMatmul(step.op), gradient.view
    left, right = view_of(product.left), view_of(product.right)
    if step.is_active(left):
        step.add(left, _multiply(step, incoming.sizes[:-2], incoming, transposed(step.before(right)), left, incoming))
    if step.is_active(right):
        factor = step.before(left)
        if all(size.const == 1 for size in right.sizes[:-2]):
            # The sum over the batch becomes part of the product's own.
            factor, incoming = _stacked(step, factor), _stacked(step, incoming)
        step.add(right, _multiply(step, incoming.sizes[:-2], transposed(factor), incoming, right, incoming))


RULES: dict[str, Callable[[Step, Term], None]] = {
    "tensor_map": reverse_map,
    "tensor_reduce": _reverse_reduce,
    "tensor_scan": _reverse_scan,
    "tensor_matmul": _reverse_matmul,
}
