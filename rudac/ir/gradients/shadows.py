"""The gradient of each buffer, at the place that the backward pass has reached.

A shadow is made only when its first term comes, and is then that term's own buffer if the layouts agree. So straight
code neither clears nor copies, and its temporaries fuse as those of a forward pass do.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rudac.ir.accessors import View
from rudac.ir.core import Block, Value, constant
from rudac.ir.dtypes import DType
from rudac.ir.gradients.arrays import Arrays, in_c_order, permuted
from rudac.ir.gradients.counts import Counts, may_repeat
from rudac.ir.gradients.forward import Term
from rudac.ir.gradients.heaps import Heaps
from rudac.ir.gradients.memory import Memories
from rudac.ir.gradients.scalars import Scalars
from rudac.ir.transforms.broadcasting import Arithmetic


class Shadows:
    """Its methods take views of the forward pass."""

    def __init__(self, arrays: Arrays, scalars: Scalars, counts: Counts, memories: Memories, heaps: Heaps) -> None:
        self._arrays = arrays
        self._scalars = scalars
        self._counts = counts
        self._memories = memories
        self._places = heaps.places
        #: A memory that has none has a gradient of zeros.
        self._buffers: dict[Value, Value] = {}
        #: The memories whose shadow may be something else too, and so has to be copied before it is changed.
        self._borrowed: set[Value] = set()
        #: Those whose shadow has to stay the buffer that it is.
        self._pinned = set(heaps.sizes)
        for memory, size in heaps.sizes.items():
            dtype = min((buffer.dtype for buffer in memories.carried[memory]), key=lambda dtype: dtype.is_weak)
            self._buffers[memory] = arrays.zeros([size], dtype).buffer

    def has(self, buffer: Value) -> bool:
        """Whether its gradient may be other than zero."""
        return self._memories.of(buffer) in self._buffers

    @contextmanager
    def pinned(self, memories: Iterable[Value]) -> Iterator[None]:
        """Make these shadows now, so that the code of a loop or a branch can change them in place."""
        added = [memory for memory in memories if memory not in self._pinned]
        for memory in added:
            self._own(memory)
        self._pinned.update(added)
        yield
        self._pinned.difference_update(added)

    def _length(self, memory: Value) -> Value:
        return self._scalars(self._memories.extent(memory).length)

    def _own(self, memory: Value) -> None:
        """See that the memory has a shadow, which may be changed."""
        arrays = self._arrays
        if memory not in self._buffers:
            self._buffers[memory] = arrays.zeros([self._length(memory)], memory.dtype).buffer
        elif memory in self._borrowed:
            self._buffers[memory] = arrays.copy(arrays.dense(self._buffers[memory], [self._length(memory)])).buffer
            self._borrowed.remove(memory)

    def _layout(self, view: View) -> View:
        """The view with its place in the shadow. It still names the buffer of the forward pass."""
        source, layout = self._memories.source(view.buffer), self._scalars.view(view)
        if source in self._places:
            return layout._replace(offset=self._arrays.emit("add", layout.offset, self._scalars(self._places[source])))
        start = self._memories.extent(source).start
        is_at_start = layout.offset.key == start.key
        return layout._replace(offset=constant(0) if is_at_start else self._arrays.emit("sub", layout.offset, start))

    def _is_replaceable(self, memory: Value, layout: View) -> bool:
        """Whether a view that repeats no element is all of a shadow, and a new buffer may take that one's place."""
        return memory not in self._pinned and self._counts.are_equal(layout.sizes, [self._length(memory)])

    def _has_order(self, memory: Value, layout: View, order: tuple[int, ...]) -> bool:
        return self._counts.is_dense(permuted(layout, order), self._length(memory))

    def take(self, view: View, clears: bool) -> Term | None:
        """The gradient of what an op has written. With `clears`, what was there before then has a gradient of zero."""
        memory = self._memories.of(view.buffer)
        if memory not in self._buffers:
            return None
        layout = self._layout(view)
        if self._is_replaceable(memory, layout):
            self._borrowed.discard(memory)
            term = in_c_order(layout._replace(buffer=self._buffers.pop(memory)))
            return term if term.order is not None and self._has_order(memory, layout, term.order) else Term(term.view)
        if not clears:
            return Term(layout._replace(buffer=self._buffers[memory]))
        self._own(memory)
        shadow = layout._replace(buffer=self._buffers[memory])
        gradient = self._arrays.copy(shadow)
        self._arrays.fill(shadow, 0)
        return in_c_order(gradient)

    def add(self, view: View, term: Term) -> None:
        """Add a term to the gradient of a view. The view broadcasts to the term's shape, and may repeat elements."""
        arrays, memory = self._arrays, self._memories.of(view.buffer)
        layout = self._without_repeats(self._layout(view))
        term = self._summed(term, layout.sizes)
        dtype = self._buffers.get(memory, memory).dtype

        def plus(emit: Arithmetic, old: Value, new: Value) -> Value:
            return emit("add", *(arrays.builder.apply("cast", x, dtype=_wider(old, new)) for x in (old, new)))

        if not self._is_replaceable(memory, layout):
            self._own(memory)
            shadow = layout._replace(buffer=self._buffers[memory])
            arrays.map_into(shadow, plus, shadow, term.view)
            return
        old = self._buffers.get(memory)
        if old is None and term.view.buffer.dtype is dtype and term.order is not None:
            if self._has_order(memory, layout, term.order):
                self._buffers[memory] = term.view.buffer
                self._borrowed.add(memory)
                return
        shadow = layout._replace(buffer=arrays.buffer(self._length(memory), dtype))
        if old is None:
            arrays.assign(shadow, term.view)
        else:
            arrays.map_into(shadow, plus, layout._replace(buffer=old), term.view)
        self._buffers[memory] = shadow.buffer
        self._borrowed.discard(memory)

    # Broadcasting

    def _without_repeats(self, layout: View) -> View:
        """An axis along which the view does not move gets size 1."""
        emit, sizes = self._arrays.emit, []
        for size, stride in zip(layout.sizes, layout.strides, strict=True):
            if size.const != 1 and may_repeat(stride):
                is_filled = stride.const == 0 and all(other.const != 0 for other in layout.sizes)
                single = constant(1) if is_filled else emit("min", size, 1)
                size = emit("select", emit("eq", stride, 0), single, size)
            sizes.append(size)
        return layout._replace(sizes=sizes)

    def _summed(self, term: Term, sizes: list[Value]) -> Term:
        """The term, summed along each axis for which `sizes` has 1."""
        differing = [
            axis
            for axis, (size, wanted) in enumerate(zip(term.view.sizes, sizes, strict=True))
            if size.const != 1 and wanted.const in (None, 1) and not self._counts.are_equal([size], [wanted])
        ]
        if certain := [axis for axis in differing if sizes[axis].const == 1]:
            term = in_c_order(self._arrays.reduce("add", term.view, certain))
        for axis in differing:
            if axis not in certain:
                term = self._summed_if_needed(term, axis, sizes[axis])
        return term

    def _summed_if_needed(self, term: Term, axis: int, wanted: Value) -> Term:
        """For an axis of which only the run can tell. The sum always has three axes, so that all share a kernel."""
        arrays, builder = self._arrays, self._arrays.builder
        view, order = term if term.order is not None else in_c_order(arrays.copy(term.view))
        assert order is not None
        sizes, position = permuted(view, order).sizes, order.index(axis)
        around = [arrays.product(sizes[:position]), sizes[position], arrays.product(sizes[position + 1 :])]
        with builder.inside(Block()) as summing:
            total = arrays.reduce("add", arrays.dense(view.buffer, around), [1])
            builder.emit("yield", [arrays.converted(total, view.buffer.dtype).buffer])
        with builder.inside(Block()) as keeping:
            builder.emit("yield", [view.buffer])
        differs = arrays.emit("ne", sizes[position], wanted)
        buffer = builder.emit("if", [differs], [view.buffer.type], [summing, keeping]).result
        sizes[position] = wanted
        return Term(permuted(arrays.dense(buffer, sizes), [order.index(at) for at in range(len(order))]), order)


def _wider(old: Value, new: Value) -> DType:
    """The type in which a term is added, so that it is rounded only once."""
    return new.dtype if new.dtype.alone.bits > old.dtype.alone.bits else old.dtype
