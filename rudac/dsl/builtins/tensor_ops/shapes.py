"""Broadcasting and reshaping whole tensors, whose sizes may be known only at run time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from rudac.dsl.state.trace import current
from rudac.dsl.values.conversion import as_index
from rudac.dsl.values.kinds import Number, TensorView, unwrap_constant
from rudac.dsl.values.operators import apply, product, select
from rudac.dsl.values.sizes import covers, known_equal, note_broadcast, note_covers, parts, representative, same
from rudac.dsl.values.tensors import Sizes, dense_strides, has_dense_strides, require
from rudac.errors import CompileError
from rudac.ir.core import Value, constant

#: The size and the stride of each axis.
Axes = list[tuple[Value, Value]]


def _stretches(size: Value, wanted: Value) -> Number:
    return apply("or", apply("eq", size, wanted), apply("eq", size, 1))


def _mismatch(what: str) -> str:
    return f"the shapes of {what} do not broadcast"


def _common_size(what: str, a: Value, b: Value) -> Value:
    if covers(a, b):
        return a
    if covers(b, a):
        return b
    if earlier := current().facts.broadcasts.get(parts(a) | parts(b)):
        return earlier
    require(apply("or", _stretches(a, b), apply("eq", b, 1)), _mismatch(what))
    if a.const is None and b.const is None:
        result = select(apply("eq", a, 1), b, a)
    else:
        result = b if a.const is None else a
    note_broadcast(result, a, b)
    return result


def _is_temporary(x: TensorView) -> bool:
    """Its sizes must stay the values that it was made with, or the lowering would not see that a view is all of it."""
    return x.buffer.defined_by("alloc") is not None


def preferred_sizes(x: TensorView) -> Sizes:
    """The values that stand for its sizes in what is made from it."""
    return x.sizes if _is_temporary(x) else tuple(map(representative, x.sizes))


def common_sizes(tensors: Sequence[TensorView], what: str, skipped: int = 0) -> Sizes:
    """The shape that the tensors broadcast to, without their last `skipped` axes."""
    # Of equal sizes the first is taken.
    in_order = sorted(tensors, key=_is_temporary, reverse=True)
    shapes = [preferred_sizes(x)[: x.rank - skipped] for x in in_order]
    rank = max(map(len, shapes), default=0)
    axes = ([shape[axis] for shape in shapes if -axis <= len(shape)] for axis in range(-rank, 0))
    return tuple(reduce(partial(_common_size, what), sizes) for sizes in axes)


def aligned(x: TensorView, sizes: Sizes, what: str) -> TensorView:
    """`x` with as many axes as `sizes`, to which it has to broadcast. Its axes are not stretched."""
    spare = len(sizes) - x.rank
    for size in x.sizes[: max(0, -spare)]:
        require(apply("eq", size, 1), _mismatch(what))
    old = list(zip(x.sizes, x.strides, strict=True))
    old = [(constant(1), constant(0))] * spare + old if spare >= 0 else old[-spare:]
    own = []
    for (size, _), wanted in zip(old, sizes, strict=True):
        if not covers(wanted, size):
            require(_stretches(size, wanted), _mismatch(what))
            note_covers(wanted, size)
        own.append(wanted if not _is_temporary(x) and known_equal(size, wanted) else size)
    return replace(x, sizes=tuple(own), strides=tuple(stride for _, stride in old))


def stretched(x: TensorView, sizes: Sizes, what: str) -> TensorView:
    """A view of `x` that has these sizes, with a stride of 0 where it repeats."""
    x = aligned(x, sizes, what)
    axes = zip(x.sizes, x.strides, sizes, strict=True)
    strides = (select(size.const != 1 and same(size, wanted), stride, constant(0)) for size, stride, wanted in axes)
    return replace(x, sizes=sizes, strides=tuple(strides))


def _left_over(x: TensorView, given: Sequence[Value]) -> list[Value] | None:
    """The sizes of `x` that are not among the given ones, if all of those are sizes of `x`."""
    left = list(x.sizes)
    for size in given:
        match = next((own for own in left if known_equal(own, size)), None)
        if match is not None:
            left.remove(match)
        elif size.const != 1:
            return None
    return left


def new_sizes(x: TensorView, shape: Sequence[object]) -> Sizes:
    """What `reshape` was given, with a -1 worked out."""
    sizes, count = [as_index(size, "a size") for size in shape], product(x.sizes)
    unknown = [axis for axis, size in enumerate(sizes) if size.const == -1]
    if len(unknown) > 1:
        raise CompileError("only one size can be -1")
    if unknown:
        given = [size for size in sizes if size.const != -1]
        rest = product(given)
        require(apply("gt", rest, 0), f"the other sizes of a reshape of '{x.name}' must be positive beside a -1")
        if (left := _left_over(x, given)) is not None:
            # With no division, this is the value that a stride or another reshape has for the same product.
            sizes[unknown[0]] = product(reversed(left))
            return tuple(sizes)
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
    if has_dense_strides(x):
        return replace(x, sizes=sizes, strides=dense_strides(sizes)), True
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
