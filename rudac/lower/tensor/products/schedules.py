"""The host code of a product: it picks a kernel by the sizes. What static sizes rule out is never written."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rudac.ir.accessors import View
from rudac.ir.builder import Builder
from rudac.ir.core import Op, Value
from rudac.lower.tensor.products.direct import finish_partials, multiply_along_batch, multiply_directly
from rudac.lower.tensor.products.matching import describe
from rudac.lower.tensor.products.product import Product, Split, Staging
from rudac.lower.tensor.products.stacks import COLUMNS, ROWS, Stack, allocate, contiguous_axis
from rudac.lower.tensor.products.thin import InnerProducts, ScaledRows, thin_schedule
from rudac.lower.tensor.products.tiled import DEPTH_GRANULE, Tiles
from rudac.lower.tensor.writer import Expr, Writer, ceil_div
from rudac.targets.machine import Machine

#: A product is direct if its depth is shorter than this, or than a plane, or if its matrices are small.
_SHORT_DEPTH = 8
_SMALL_SIDE = 16
#: A CPU reads the right operand again for every few rows, so that has to stay in the cache, and come as vectors.
_SMALL_OPERAND, _NARROWEST = 2048, 16
#: If it has to be gathered, it must be smaller.
_SMALL_GATHERED_SIDE = 24
#: On a CPU, lanes run along the batch if a matrix takes at most so many multiplications.
_TINY_VOLUME = 16
#: A long depth is split until there are about so many cubes. It does not follow the number of cores, so that neither
#: do the bits of the result.
_CPU_CUBES = 32


class _Choice(NamedTuple):
    """A schedule, and when it is taken. The conditions of a product's choices exclude each other.

    A schedule has `cubes` for each matrix, and `gpu_cubes` of them fill a GPU. It takes no less than `min_part` of
    the depth.
    """

    condition: Expr
    schedule: InnerProducts | ScaledRows | Tiles
    is_transposed: bool = False


def _broadcasts_result(host: Writer, product: Product) -> Expr:
    """Whether the epilogue's result is larger than the product."""
    differs = host(False)
    for size, out_size in zip(product.sizes, product.out.sizes, strict=True):
        if size.key != out_size.key:
            differs |= ~host(size).equals(out_size)
    return differs


def _merge_into_rows(host: Writer, product: Product, axis: int, is_allowed: Expr) -> Product:
    """Where one right operand serves all of a leading axis, that axis becomes more rows, if the strides let it."""
    views = [*product.left.views, *product.epilogue.views, product.out]
    if (
        product.left.sizes[axis].const == 1
        or any(view.strides[axis].const != 0 for view in product.right.views)
        or any(contiguous_axis(view) == ROWS for view in views)
        or any(index is not None for index in product.epilogue.index_axes)
    ):
        return product
    count, rows = host(product.left.sizes[axis]), host(product.rows)
    is_one_row, is_even = rows.equals(1), host(True)
    for view in views:
        is_even &= (rows * view.strides[ROWS]).equals(view.strides[axis])
    merges = is_allowed & (is_one_row | is_even)

    def new_sizes(sizes: list[Value], has_rows: bool = True) -> list[Value]:
        sizes = list(sizes)
        sizes[axis] = host.select(merges, 1, sizes[axis]).value
        if has_rows:
            sizes[ROWS] = host.select(merges, count * rows, sizes[ROWS]).value
        return sizes

    def new_view(view: View, has_rows: bool = True) -> View:
        strides = list(view.strides)
        if has_rows:
            strides[ROWS] = host.select(merges & is_one_row, strides[axis], strides[ROWS]).value
        return view._replace(sizes=new_sizes(view.sizes, has_rows), strides=strides)

    def new_stack(stack: Stack, has_rows: bool = True) -> Stack:
        inputs = [view and new_view(view, has_rows) for view in stack.inputs]
        return replace(stack, sizes=new_sizes(stack.sizes, has_rows), inputs=inputs)

    return replace(
        product,
        left=new_stack(product.left),
        right=new_stack(product.right, has_rows=False),
        epilogue=new_stack(product.epilogue),
        out=new_view(product.out),
    )


def _is_direct(host: Writer, product: Product) -> Expr:
    rows, depth, columns = host(product.rows), host(product.depth), host(product.columns)
    is_short = depth < max(_SHORT_DEPTH, host.machine.plane_dim)
    if host.machine.is_gpu:
        return is_short | (rows.max(columns).max(depth) <= _SMALL_SIDE)
    if product.right.contiguous_axis == COLUMNS:
        return is_short | (depth * columns.max(_NARROWEST) <= _SMALL_OPERAND)
    return is_short | (rows.max(columns).max(depth) <= _SMALL_GATHERED_SIDE)


def _lower_direct(host: Writer, product: Product) -> None:
    if product.columns.const == 1 or contiguous_axis(product.out) == ROWS:
        product = product.transposed()
    is_tiny = host(False)
    if not host.machine.is_gpu:
        is_many = host.product(product.batch) >= host.machine.plane_dim
        is_tiny = is_many & (host.product([product.rows, product.depth, product.columns]) <= _TINY_VOLUME)
    host.branch(is_tiny, partial(multiply_along_batch, host, product), partial(multiply_directly, host, product))


def _choices(host: Writer, product: Product, is_direct: Expr) -> list[_Choice]:
    """The schedules for products that are not direct."""
    rows, columns = host(product.rows), host(product.columns)
    by_rows, by_columns = thin_schedule(host, product), thin_schedule(host, product.transposed())
    has_few_rows, has_few_columns = rows <= by_rows.max_rows, columns <= by_columns.max_rows
    if has_few_rows.const and columns.const is None:
        takes_rows = has_few_rows
    elif has_few_columns.const and rows.const is None:
        takes_rows = ~has_few_columns
    else:
        takes_rows = has_few_rows & ((rows <= columns) | ~has_few_columns)
    choices = [
        _Choice(~is_direct & takes_rows, by_rows),
        _Choice(~is_direct & ~takes_rows & has_few_columns, by_columns, is_transposed=True),
        _Choice(~is_direct & ~has_few_rows & ~has_few_columns, Tiles(host, product)),
    ]
    return [choice for choice in choices if choice.condition.const is not False]


def _split(host: Writer, product: Product, choices: list[_Choice]) -> Split:
    depth, matrices = host(product.depth), host.product(product.batch)
    parts = host(1)
    for condition, schedule, _ in choices:
        wanted = schedule.gpu_cubes if host.machine.is_gpu else _CPU_CUBES
        most = depth // schedule.min_part
        useful = host(wanted) // (schedule.cubes * matrices).max(1)
        if not any(limit.const in (0, 1) for limit in (most, useful)):
            parts = host.select(condition, most.min(useful).max(1), parts)
    if parts.const == 1:
        return Split(parts, depth)
    length = ceil_div(depth, parts * DEPTH_GRANULE).max(1) * DEPTH_GRANULE
    return Split(host.on_host(ceil_div(depth, length).max(1)), host.on_host(length))


def lower_product(
    builder: Builder,
    matmul: Op,
    machine: Machine,
    left: Op | None = None,
    right: Op | None = None,
    epilogue: Op | None = None,
) -> None:
    """Write the launches of a `tensor_matmul`, with the maps that give its operands and that take its result."""
    host = Writer(builder, machine)
    product = replace(describe(host, matmul, left, right, epilogue), tf32=matmul.attrs.get("tf32", False))
    is_broadcast = _broadcasts_result(host, product)
    for axis in reversed(range(-len(product.sizes), ROWS)):
        product = _merge_into_rows(host, product, axis, is_allowed=~is_broadcast)

    is_direct = _is_direct(host, product)
    choices = _choices(host, product, is_direct)
    split = _split(host, product, choices)
    is_staged = (split.parts > 1) | is_broadcast
    if is_staged.const is not False:
        partials = allocate(host, [split.parts.value, *product.sizes], product.sum_dtype, is_needed=is_staged)
        product = replace(product, staging=Staging(is_staged, partials))

    with host.when(is_direct):
        _lower_direct(host, replace(product, staging=None) if is_broadcast.const is False else product)
    for condition, schedule, is_transposed in choices:
        with host.when(condition):
            schedule.launch(product.transposed() if is_transposed else product, split)
    if product.staging:
        with host.when(is_staged):
            finish_partials(host, product, product.staging.partials)
