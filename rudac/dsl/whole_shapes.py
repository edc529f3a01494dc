"""Broadcasting and reshaping whole tensors, whose sizes may be known only at run time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from rudac.dsl import typing_rules as rules
from rudac.dsl.operators import apply, product, select
from rudac.dsl.tensors import Memory, dense_strides, require
from rudac.errors import CompileError
from rudac.ir.core import Value, constant

Sizes = tuple[Value, ...]


def same(a: Value, b: Value) -> Any:
    return a.key == b.key or apply("eq", a, b)


def _stretches(size: Value, wanted: Value) -> Any:
    return apply("or", same(size, wanted), apply("eq", size, 1))


def common_sizes(shapes: Sequence[Sizes], what: str) -> Sizes:
    def common(a: Value, b: Value) -> Value:
        require(apply("or", _stretches(a, b), apply("eq", b, 1)), f"the shapes of {what} do not broadcast")
        if a.key == b.key or b.const == 1 or a.const not in (None, 1):
            return a
        return b if b.const is not None else select(apply("eq", a, 1), b, a)

    rank = max(map(len, shapes), default=0)
    return tuple(reduce(common, [shape[axis] for shape in shapes if -axis <= len(shape)]) for axis in range(-rank, 0))


def stretched(x: Memory, sizes: Sizes, what: str, kept: int = 0) -> Memory:
    """A view of `x` that is broadcast to `sizes`. Its last `kept` axes are only checked."""
    spare, problem = len(sizes) - len(x.sizes), f"the shapes of {what} do not broadcast"
    for size in x.sizes[: max(0, -spare)]:
        require(apply("eq", size, 1), problem)
    old = [*[(constant(1), constant(0))] * spare, *zip(x.sizes, x.strides, strict=True)][max(0, -spare) :]
    axes = []
    for axis, ((size, stride), wanted) in enumerate(zip(old, sizes, strict=True)):
        require(_stretches(size, wanted), problem)
        is_kept = axis >= len(sizes) - kept
        axes.append((size, stride) if is_kept else (wanted, select(same(size, wanted), stride, constant(0))))
    return replace(x, sizes=tuple(size for size, _ in axes), strides=tuple(stride for _, stride in axes))


def new_sizes(x: Memory, shape: Sequence[Any]) -> Sizes:
    """What `reshape` was given, with a -1 worked out."""
    sizes, count = [rules.index(size, "a size") for size in shape], product(x.sizes)
    unknown = [axis for axis, size in enumerate(sizes) if size.const == -1]
    if len(unknown) > 1:
        raise CompileError("only one size can be -1")
    if unknown:
        rest = product(size for size in sizes if size.const != -1)
        require(apply("gt", rest, 0), f"the other sizes of a reshape of '{x.name}' must be positive beside a -1")
        sizes[unknown[0]] = apply("floordiv", count, apply("max", rest, 1))
    fits, room = same(product(sizes), count), apply("max", count, 1)
    for size in sizes:
        # Sizes whose product only wraps round to the right number are not right.
        fits = apply(
            "and", fits, apply("and", apply("le", 0, size), apply("or", apply("le", size, room), apply("eq", count, 0)))
        )
        room = apply("floordiv", room, apply("max", size, 1))
    require(fits, f"a reshape of '{x.name}' must keep its number of elements")
    return tuple(sizes)


def regrouped(x: Memory, sizes: Sizes) -> tuple[Memory, Any]:
    """`x` with other sizes, and whether that view is right: one stride has to walk all the axes that change."""
    old, before, after = list(zip(x.sizes, x.strides, strict=True)), list[Value](), list[Value]()
    new = list(sizes)
    while old and new and old[0][0].key == new[0].key:
        before.append(old.pop(0)[1])
        del new[0]
    while old and new and old[-1][0].key == new[-1].key:
        after.insert(0, old.pop()[1])
        del new[-1]
    old = [axis for axis in old if axis[0].const != 1]
    step, walks = old[-1][1] if old else constant(1), True
    for (size, stride), dense in zip(old, dense_strides(tuple(size for size, _ in old)), strict=True):
        walks = apply("and", walks, apply("or", same(stride, apply("mul", dense, step)), apply("le", size, 1)))
    middle = [apply("mul", dense, step) for dense in dense_strides(tuple(new))]
    return replace(x, sizes=sizes, strides=(*before, *middle, *after)), walks
