"""The rules for torch's views. Each comes down to a reshape, a broadcast, a permutation or a slice."""

import itertools
from collections.abc import Sequence

from rudac.torch._transformers.fusion import operations
from rudac.torch._transformers.fusion.graph import TensorValue
from rudac.torch._transformers.fusion.sizes import ONE, Extent, Shape, Untraceable, give_up_unless, product
from rudac.torch._transformers.fusion.tracing.recorder import Recorder

_INFERRED = Extent(-1)


def axis_of(shape: Sequence[Extent], dim: int) -> int:
    give_up_unless(type(dim) is int)
    return range(len(shape))[dim]


def _listed(arguments: tuple[object, ...]) -> Sequence[object]:
    """torch takes sizes and axes either one by one or in a sequence."""
    first = arguments[0]
    return first if isinstance(first, tuple | list) and not isinstance(first, Extent) else arguments


def _extent(size: object) -> Extent:
    if isinstance(size, Extent):
        return size
    if type(size) is not int:
        raise Untraceable
    return Extent(size)


def _reshaped(recorder: Recorder, x: TensorValue, shape: Shape) -> TensorValue:
    return x if shape == x.shape else recorder.apply(operations.RESHAPE, x.dtype, shape, x, shape)


def _completed(recorder: Recorder, sizes: Sequence[object], count: Extent) -> Shape:
    """The sizes, with any -1 replaced so that they hold `count` elements."""
    shape = [recorder.canonical(_extent(size)) for size in sizes]
    if _INFERRED in shape:
        known = product(size for size in shape if size != _INFERRED)
        shape[shape.index(_INFERRED)] = recorder.divide(count, known)
    give_up_unless(all(size.factor >= 0 for size in shape))
    recorder.same(product(shape), count)
    return tuple(shape)


def contiguous(recorder: Recorder, x: TensorValue) -> TensorValue:
    return recorder.apply(operations.CONTIGUOUS, x.dtype, x.shape, x)


def reshape(recorder: Recorder, x: TensorValue, *sizes: object) -> TensorValue:
    return _reshaped(recorder, x, _completed(recorder, _listed(sizes), product(x.shape)))


def flatten(recorder: Recorder, x: TensorValue, start_dim: int = 0, end_dim: int = -1) -> TensorValue:
    start, stop = axis_of(x.shape, start_dim), axis_of(x.shape, end_dim) + 1
    give_up_unless(start < stop)
    return _reshaped(recorder, x, (*x.shape[:start], product(x.shape[start:stop]), *x.shape[stop:]))


def unflatten(recorder: Recorder, x: TensorValue, dim: int, sizes: Sequence[object]) -> TensorValue:
    axis = axis_of(x.shape, dim)
    return _reshaped(recorder, x, (*x.shape[:axis], *_completed(recorder, sizes, x.shape[axis]), *x.shape[axis + 1 :]))


def squeeze(recorder: Recorder, x: TensorValue, dim: int) -> TensorValue:
    axis = axis_of(x.shape, dim)
    return _reshaped(recorder, x, x.shape[:axis] + x.shape[axis + 1 :]) if x.shape[axis] == ONE else x


def unsqueeze(recorder: Recorder, x: TensorValue, dim: int) -> TensorValue:
    axis = axis_of((*x.shape, ONE), dim)
    return _reshaped(recorder, x, (*x.shape[:axis], ONE, *x.shape[axis:]))


def expand(recorder: Recorder, x: TensorValue, *sizes: object) -> TensorValue:
    shape = []
    for own, size in zip(x.shape, map(_extent, _listed(sizes)), strict=True):
        give_up_unless(size == _INFERRED or size.factor > 0)
        shape.append(own if size == _INFERRED else size if own == ONE else recorder.same(own, size))
    return recorder.apply(operations.EXPAND, x.dtype, tuple(shape), x, tuple(shape))


def permute(recorder: Recorder, x: TensorValue, *dims: object) -> TensorValue:
    axes = tuple(axis_of(x.shape, _extent(dim).static) for dim in _listed(dims))
    give_up_unless(sorted(axes) == list(range(len(x.shape))))
    return recorder.apply(operations.PERMUTE, x.dtype, tuple(x.shape[axis] for axis in axes), x, axes)


def transpose(recorder: Recorder, x: TensorValue, dim0: int, dim1: int) -> TensorValue:
    axes = list(range(len(x.shape)))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return permute(recorder, x, axes)


def _sliced(recorder: Recorder, x: TensorValue, axis: int, part: slice) -> TensorValue:
    """Of an axis whose size may change, a slice must be all or nothing."""
    size = x.shape[axis]
    if size.symbols:
        give_up_unless(part.step is None)
        start = Extent(0) if part.start in (None, 0) else recorder.same(_extent(part.start), size)
        stop, step = size if part.stop is None else recorder.same(_extent(part.stop), size), 1
        length = Extent(0) if start.factor else size
    else:
        places = range(size.factor)[part]
        give_up_unless(places.step > 0)
        start, stop, step, length = Extent(places.start), Extent(places.stop), places.step, Extent(len(places))
    if length == size:
        return x
    shape = *x.shape[:axis], length, *x.shape[axis + 1 :]
    return recorder.apply(operations.SLICE, x.dtype, shape, x, axis, start, stop, step)


def _selected(recorder: Recorder, x: TensorValue, axis: int, index: int) -> TensorValue:
    place = range(x.shape[axis].static)[index]
    return squeeze(recorder, _sliced(recorder, x, axis, slice(place, place + 1)), axis)


def subscript(recorder: Recorder, x: TensorValue, index: object) -> TensorValue:
    parts = list(index) if type(index) is tuple else [index]
    if ... in parts:
        at = parts.index(...)
        parts[at : at + 1] = [slice(None)] * (len(x.shape) - len(parts) + parts.count(None) + 1)
    axis = 0
    for part in parts:
        if part is None:
            x, axis = unsqueeze(recorder, x, axis), axis + 1
        elif isinstance(part, slice):
            x, axis = _sliced(recorder, x, axis, part), axis + 1
        else:
            x = _selected(recorder, x, axis, _extent(part).static)
    return x


def tensor_split(
    recorder: Recorder, x: TensorValue, indices: Sequence[object], dim: int = 0
) -> tuple[TensorValue, ...]:
    axis = axis_of(x.shape, dim)
    give_up_unless(type(indices) in (list, tuple))
    return tuple(_sliced(recorder, x, axis, slice(*ends)) for ends in itertools.pairwise([None, *indices, None]))


def split(recorder: Recorder, x: TensorValue, sizes: int | Sequence[int], dim: int = 0) -> tuple[TensorValue, ...]:
    length = x.shape[dim].static
    if isinstance(sizes, int):
        return tensor_split(recorder, x, list(range(sizes, length, sizes)), dim)
    give_up_unless(sum(sizes) == length and min(sizes) >= 0)
    return tensor_split(recorder, x, list(itertools.accumulate(sizes[:-1])), dim)


def chunk(recorder: Recorder, x: TensorValue, chunks: int, dim: int = 0) -> tuple[TensorValue, ...]:
    give_up_unless(chunks > 0)
    return split(recorder, x, (x.shape[dim].static + chunks - 1) // chunks, dim)


def unbind(recorder: Recorder, x: TensorValue, dim: int = 0) -> tuple[TensorValue, ...]:
    axis = axis_of(x.shape, dim)
    return tuple(_selected(recorder, x, axis, index) for index in range(x.shape[axis].static))
