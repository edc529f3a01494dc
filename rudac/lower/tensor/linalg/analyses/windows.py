"""Finds the slice of a tensor that a strided view is, from its sizes, its strides and its offset."""

from collections.abc import Iterator
from typing import NamedTuple

from rudac.ir.accessors import View
from rudac.lower.tensor.linalg.analyses.facts import Facts
from rudac.lower.tensor.linalg.analyses.polynomials import (
    ONE,
    ZERO,
    Polynomial,
    Shape,
    dense_strides,
    product,
    squeezed,
)


class Span(NamedTuple):
    """The part of an axis that a slice takes."""

    start: Polynomial
    length: Polynomial
    step: int


class Window(NamedTuple):
    """Reshape the buffer to `frame`, and take `spans` of it. That has the view's `axes` in C order, slowest first.

    An axis of the view that is not among them has size 1, or repeats one element.
    """

    frame: Shape
    spans: list[Span]
    axes: list[int]
    #: Whether the first span may start outside the frame when the view is empty.
    may_stray: bool

    @property
    def is_whole(self) -> bool:
        return all(span == (ZERO, size, 1) for span, size in zip(self.spans, self.frame, strict=True))


class _Run(NamedTuple):
    """One axis of a view, or several that one stride walks."""

    size: Polynomial
    stride: Polynomial


def _merged(runs: list[_Run]) -> list[_Run]:
    merged = runs[:1]
    for size, stride in runs[1:]:
        if merged[-1].stride == size * stride:
            merged[-1] = _Run(merged[-1].size * size, stride)
        else:
            merged.append(_Run(size, stride))
    return merged


def _frames(count: Polynomial, runs: list[_Run]) -> Iterator[Shape]:
    """The shapes in which each run has an axis of its own. The last run's stride may also be a step."""
    strides = [run.stride for run in runs]
    for inner in (strides, strides[:-1]):
        sizes = [outer.over(stride) for outer, stride in zip([count, *inner], [*inner, ONE], strict=True)]
        if all(sizes):
            yield squeezed(size for size in sizes if size)


def _candidates(shape: Shape, runs: list[_Run]) -> Iterator[tuple[Shape, list[_Run]]]:
    """The buffer's own shape comes first, since it needs no reshape."""
    merged = _merged(runs)
    yield shape, runs
    yield shape, merged
    for grouping in (runs, merged):
        for frame in _frames(product(shape), grouping):
            yield frame, grouping


def _spans(frame: Shape, runs: list[_Run], offset: Polynomial, facts: Facts, given: Shape) -> list[Span] | None:
    """None unless each run walks an axis of the frame, in order, and all but the first axis are never left."""
    spans: list[Span] = []
    remaining = list(runs)
    for size, stride in zip(frame, dense_strides(frame), strict=True):
        start, offset = divmod(offset, stride)
        if offset.terms and offset.leading.coefficient < 0 and facts.is_not_negative(offset + stride, given):
            # The last of n columns in row i is at (i + 1) * n - 1.
            start, offset = start - 1, offset + stride
        steps = remaining[0].stride.over(stride) if remaining else None
        step = steps.const if steps else None
        span = Span(start, remaining.pop(0).size, step) if step and step > 0 else Span(start, ONE, 1)
        if spans and not _is_inside(span, size, facts, given):
            return None
        spans.append(span)
    return None if remaining or offset != ZERO else spans


def _is_inside(span: Span, size: Polynomial, facts: Facts, given: Shape) -> bool:
    room = size - span.start - (span.length - 1) * span.step - 1
    return facts.is_not_negative(span.start, given) and facts.is_not_negative(room, given)


def _magnitude(stride: Polynomial) -> tuple[int, int]:
    """A key that puts a stride after its divisors."""
    return max(len(term.factors) for term in stride.terms), stride.leading.coefficient


def find_window(view: View, shape: Shape, facts: Facts) -> Window | None:
    """`shape` is the buffer's. A view has no window if it runs backwards, or if its strides are known only later."""
    solutions = facts.solutions_unless_zero(facts.normal(product(shape)))

    def normal(polynomial: Polynomial) -> Polynomial:
        return facts.normal(polynomial).substitute(solutions)

    sizes = tuple(normal(facts.expanded(size)) for size in view.sizes)
    strides = [normal(facts.expanded(stride)) for stride in view.strides]
    offset = normal(facts.expanded(view.offset))
    shape = tuple(map(normal, shape))
    axes = [axis for axis, size in enumerate(sizes) if size != ONE and strides[axis] != ZERO]
    axes.sort(key=lambda axis: _magnitude(strides[axis]), reverse=True)
    given = (*sizes, *shape)
    for frame, runs in _candidates(shape, [_Run(sizes[axis], strides[axis]) for axis in axes]):
        if (spans := _spans(frame, runs, offset, facts, given)) is not None:
            # A view is inside its buffer, so the first axis needs no proof unless the view is empty.
            may_stray = bool(spans) and not _is_inside(spans[0], frame[0], facts, given)
            return Window(frame, spans, axes, may_stray)
    return None
