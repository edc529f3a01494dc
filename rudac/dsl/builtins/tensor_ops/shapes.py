"""Broadcasting and reshaping whole tensors, whose sizes may be known only at run time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from rudac.dsl.values.conversion import as_index
from rudac.dsl.values.kinds import Condition, Number, TensorView, unwrap_constant
from rudac.dsl.values.operators import apply, product, select
from rudac.dsl.values.tensors import Sizes, dense_strides, require
from rudac.errors import CompileError
from rudac.ir.core import Value, constant

#: The size and the stride of each axis.
Axes = list[tuple[Value, Value]]


def same(a: Value, b: Value) -> Condition:
    return a.key == b.key or apply("eq", a, b)


def _stretches(size: Value, wanted: Value) -> Number:
    return apply("or", same(size, wanted), apply("eq", size, 1))


def common_sizes(shapes: Sequence[Sizes], what: str) -> Sizes:
    def common(a: Value, b: Value) -> Value:
        require(apply("or", _stretches(a, b), apply("eq", b, 1)), f"the shapes of {what} do not broadcast")
        if a.key == b.key or b.const == 1 or a.const not in (None, 1):
            return a
        return b if b.const is not None else select(apply("eq", a, 1), b, a)

    rank = max(map(len, shapes), default=0)
    return tuple(reduce(common, [shape[axis] for shape in shapes if -axis <= len(shape)]) for axis in range(-rank, 0))


def stretched(x: TensorView, sizes: Sizes, what: str, kept: int = 0) -> TensorView:
    """A view of `x` that is broadcast to `sizes`. Its last `kept` axes are only checked."""
    spare, problem = len(sizes) - len(x.sizes), f"the shapes of {what} do not broadcast"
    for size in x.sizes[: max(0, -spare)]:
        require(apply("eq", size, 1), problem)
    old = list(zip(x.sizes, x.strides, strict=True))
    old = [(constant(1), constant(0))] * spare + old if spare >= 0 else old[-spare:]
    axes = []
    for axis, ((size, stride), wanted) in enumerate(zip(old, sizes, strict=True)):
        require(_stretches(size, wanted), problem)
        is_kept = axis >= len(sizes) - kept
        axes.append((size, stride) if is_kept else (wanted, select(same(size, wanted), stride, constant(0))))
    return replace(x, sizes=tuple(size for size, _ in axes), strides=tuple(stride for _, stride in axes))


def new_sizes(x: TensorView, shape: Sequence[object]) -> Sizes:
    """What `reshape` was given, with a -1 worked out."""
    sizes, count = [as_index(size, "a size") for size in shape], product(x.sizes)
    unknown = [axis for axis, size in enumerate(sizes) if size.const == -1]
    if len(unknown) > 1:
        raise CompileError("only one size can be -1")
    if unknown:
        rest = product(size for size in sizes if size.const != -1)
        require(apply("gt", rest, 0), f"the other sizes of a reshape of '{x.name}' must be positive beside a -1")
        sizes[unknown[0]] = apply("floordiv", count, apply("max", rest, 1))
    fits: Number = same(product(sizes), count)
    room = apply("max", count, 1)
    for size in sizes:
        # Sizes whose product only wraps round to the right number are not right.
        fits = apply(
            "and", fits, apply("and", apply("le", 0, size), apply("or", apply("le", size, room), apply("eq", count, 0)))
        )
        room = apply("floordiv", room, apply("max", size, 1))
    require(fits, f"a reshape of '{x.name}' must keep its number of elements")
    return tuple(sizes)


def _walked(old: Axes, new: Sizes) -> tuple[Sizes, Number]:
    """Strides for the new axes that continue the last old one, and whether that one stride walks all the old axes."""
    step = old[-1][1] if old else constant(1)
    walks: Number = True
    for (size, stride), dense in zip(old, dense_strides(tuple(size for size, _ in old)), strict=True):
        walks = apply("and", walks, apply("or", same(stride, apply("mul", dense, step)), apply("le", size, 1)))
    return tuple(apply("mul", dense, step) for dense in dense_strides(new)), walks


def _regrouped_in_runs(old: Axes, new: Sizes) -> tuple[Sizes, Number]:
    """NumPy's rule: wherever an old axis does not continue the one after it, a new axis must begin as well.

    Axes of size 1 do not count. An axis begins at its stride in a dense tensor.
    """
    old_starts, new_starts = dense_strides(tuple(size for size, _ in old)), dense_strides(new)
    strides: list[Value] = []
    fits: Number = True
    continued = old[-1][1]
    for (size, stride), start in zip(old[::-1], old_starts[::-1], strict=True):
        is_single = apply("eq", size, 1)
        excuses: list[Number] = [is_single, same(stride, continued), *(same(start, other) for other in new_starts)]
        fits = apply("and", fits, reduce(partial(apply, "or"), excuses))
        continued = select(is_single, continued, apply("mul", stride, size))
    continued = old[-1][1]
    for new_size, new_start in zip(new[::-1], new_starts[::-1], strict=True):
        for (size, stride), start in zip(old, old_starts, strict=True):
            continued = select(apply("and", same(start, new_start), apply("ne", size, 1)), stride, continued)
        strides.insert(0, continued)
        continued = apply("mul", continued, new_size)
    return tuple(strides), apply("or", fits, apply("eq", product(new), 0))


def regrouped(x: TensorView, sizes: Sizes) -> tuple[TensorView, Number]:
    """`x` with other sizes, and whether that view is right. It is wherever NumPy's reshape gives a view."""
    if sizes and not x.sizes and x.is_scalar.const:
        return replace(x, sizes=sizes, strides=dense_strides(sizes)), False
    old, before, after = list(zip(x.sizes, x.strides, strict=True)), list[Value](), list[Value]()
    new = list(sizes)
    while old and new and old[0][0].key == new[0].key:
        before.append(old.pop(0)[1])
        del new[0]
    while old and new and old[-1][0].key == new[-1].key:
        after.insert(0, old.pop()[1])
        del new[-1]
    old = [axis for axis in old if axis[0].const != 1]
    middle, is_right = _walked(old, tuple(new))
    # A copy of an input cannot be told from a view, and the simpler rule keeps a stride of 1 known to the kernels.
    if unwrap_constant(is_right) is not True and (unwrap_constant(is_right) is False or not x.is_input):
        middle, is_right = _regrouped_in_runs(old, tuple(new))
    return replace(x, sizes=sizes, strides=(*before, *middle, *after)), is_right
