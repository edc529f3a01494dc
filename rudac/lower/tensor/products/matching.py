"""Which maps can become a product's prologues and epilogue, and how their axes match the product's."""

from rudac.ir.accessors import TensorMap, TensorMatmul, View, view_of
from rudac.ir.core import Op, Value, constant
from rudac.ir.ops import DIVISIONS, ELEMENTWISE, TRANSCENDENTALS
from rudac.lower.tensor.products.product import Product
from rudac.lower.tensor.products.stacks import ROWS, Stack, stretched
from rudac.lower.tensor.writer import Writer

#: An element of an operand is computed again for each tile or block that needs it, so a prologue has to be cheap.
_MAX_PROLOGUE_OPS = 8
_COSTLY = TRANSCENDENTALS | {"div", "sqrt"}
#: Each schedule has its own copies of an epilogue.
_MAX_EPILOGUE_OPS = 32
#: With those of the other two maps, the result and the partial sums, a kernel can bind them on every device.
_MAX_INPUTS = 4

#: For each axis of a product, the axis of a map that moves with it. None for an axis of size 1 that the map lacks.
_Axes = list[int | None]


def _match_axes(in_product: View, in_map: View) -> _Axes | None:
    """None unless the two views are the same elements, with their axes in any order."""
    if in_product.buffer is not in_map.buffer or in_product.offset.key != in_map.offset.key:
        return None
    layout = enumerate(zip(in_map.sizes, in_map.strides, strict=True))
    unmatched = [(axis, (size.key, stride.key)) for axis, (size, stride) in layout if size.const != 1]
    axes: _Axes = []
    for size, stride in zip(in_product.sizes, in_product.strides, strict=True):
        match = next((item for item in unmatched if item[1] == (size.key, stride.key)), None)
        if match is None and size.const != 1:
            return None
        if match is not None:
            unmatched.remove(match)
        axes.append(None if match is None else match[0])
    return None if unmatched else axes


def _is_arithmetic(mapping: TensorMap, most: int) -> bool:
    """Whether the map is straight code that cannot fault, so that it may run on the padding of tiles too."""
    ops = mapping.body.statements
    is_straight = all(op.name in ELEMENTWISE and op.name not in DIVISIONS for op in ops)
    return is_straight and len(ops) <= most and len(mapping.inputs) <= _MAX_INPUTS


def _prologue_axes(operand: Value, mapping: TensorMap) -> _Axes | None:
    return _match_axes(view_of(operand), view_of(mapping.out))


def can_fuse_prologue(matmul: Op, position: int, map_op: Op) -> bool:
    """Whether the map that writes a product's left operand, at position 0, or its right one can run inside it."""
    mapping = TensorMap(map_op)
    ops = mapping.body.ops
    is_cheap = _is_arithmetic(mapping, _MAX_PROLOGUE_OPS) and not any(op.name in _COSTLY for op in ops)
    is_match = _prologue_axes(TensorMatmul(matmul).inputs[position], mapping) is not None
    # The product's indices are not the map's along an axis that it broadcasts.
    uses_indices = any(arg in mapping.indices for op in ops for arg in op.args)
    return is_cheap and is_match and bool(mapping.inputs) and not uses_indices


def _epilogue_axes(out: View, mapping: TensorMap) -> _Axes | None:
    reads = [view for view in map(view_of, mapping.inputs) if view.buffer is out.buffer]
    matches = [_match_axes(out, view) for view in reads]
    if not matches or matches[0] is None or any(axes != matches[0] for axes in matches):
        return None
    sizes = view_of(mapping.out).sizes
    return matches[0] if all(size.const == 1 or axis in matches[0] for axis, size in enumerate(sizes)) else None


def can_fuse_epilogue(matmul: Op, map_op: Op) -> bool:
    """Whether a map that reads a product's result can run inside it."""
    mapping = TensorMap(map_op)
    is_match = _epilogue_axes(view_of(TensorMatmul(matmul).out), mapping) is not None
    return is_match and _is_arithmetic(mapping, _MAX_EPILOGUE_OPS)


def _rearranged(view: View, axes: _Axes) -> View:
    """A map's view, with the product's axes."""
    return view._replace(
        sizes=[constant(1) if axis is None else view.sizes[axis] for axis in axes],
        strides=[constant(0) if axis is None else view.strides[axis] for axis in axes],
    )


def _stack(mapping: TensorMap, axes: _Axes, sizes: list[Value], inputs: list[View | None]) -> Stack:
    used = {arg for op in mapping.body.walk() for arg in op.args}
    index_axes = [
        axes.index(axis) - len(axes) if axis in axes and index in used else None
        for axis, index in enumerate(mapping.indices)
    ]
    return Stack(sizes, inputs, mapping.body, index_axes)


def _operand(host: Writer, operand: Value, batch: list[Value], prologue: Op | None) -> Stack:
    view = view_of(operand)
    sizes = [*batch, *view.sizes[ROWS:]]
    if prologue is None:
        return Stack(sizes, [stretched(host, view, sizes)])
    mapping = TensorMap(prologue)
    axes = _prologue_axes(operand, mapping)
    assert axes is not None
    inputs = [stretched(host, _rearranged(view_of(value), axes), sizes) for value in mapping.inputs]
    return _stack(mapping, axes, sizes, [*inputs])


def describe(host: Writer, matmul: Op, left: Op | None, right: Op | None, epilogue: Op | None) -> Product:
    op = TensorMatmul(matmul)
    out = view_of(op.out)
    batch, dtype = out.sizes[:ROWS], out.buffer.dtype
    operands = _operand(host, op.left, batch, left), _operand(host, op.right, batch, right)
    if epilogue is None:
        return Product(*operands, dtype, Stack(out.sizes, [None]), stretched(host, out, out.sizes))
    mapping = TensorMap(epilogue)
    axes = _epilogue_axes(out, mapping)
    assert axes is not None
    target = _rearranged(view_of(mapping.out), axes)
    inputs = [
        None if view.buffer is out.buffer else stretched(host, _rearranged(view, axes), target.sizes)
        for view in map(view_of, mapping.inputs)
    ]
    return Product(*operands, dtype, _stack(mapping, axes, target.sizes, inputs), stretched(host, target, target.sizes))
