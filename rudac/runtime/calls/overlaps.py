"""Finding arguments that share memory, in time that grows with their number and not with its square."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from rudac.runtime.operands import Operand

#: The effort that NumPy may spend on finding whether two arrays share an element.
_EFFORT = 100_000


def _share_an_element(first: Operand, second: Operand) -> bool:
    if first.gpu_array or second.gpu_array:
        return first.gpu_array is second.gpu_array
    if first.owner is second.owner:
        return True
    try:
        return np.shares_memory(first.as_numpy(), second.as_numpy(), _EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _extent(tensor: Operand) -> tuple[int, int]:
    """Where its bytes start and end. A buffer on a GPU has no address, and stands at a negative one of its own."""
    if tensor.gpu_array:
        return -id(tensor.gpu_array), -id(tensor.gpu_array) + 1
    start = tensor.address + tensor.layout.low
    return start, start + tensor.layout.span


def _meeting_spans(tensors: Sequence[Operand], is_written: Sequence[bool]) -> Iterator[tuple[int, int]]:
    """One sweep over the addresses, which keeps the spans that it is inside."""
    reads: list[tuple[int, int]] = []
    writes: list[tuple[int, int]] = []
    for (start, end), at in sorted((_extent(tensor), at) for at, tensor in enumerate(tensors) if tensor.layout.span):
        if writes:
            writes = [(until, other) for until, other in writes if until > start]
        for _, other in writes:
            yield (min(at, other), max(at, other)) if is_written[at] else (other, at)
        if is_written[at]:
            reads = [(until, other) for until, other in reads if until > start]
            yield from ((at, other) for _, other in reads)
        (writes if is_written[at] else reads).append((end, at))


def find_overlap(tensors: Sequence[Operand], is_written: Sequence[bool]) -> tuple[int, int] | None:
    """The positions of a written tensor and another that share an element."""
    pairs = _meeting_spans(tensors, is_written)
    return next(
        ((first, second) for first, second in pairs if _share_an_element(tensors[first], tensors[second])), None
    )


class Spans:
    """Tensors on the host, against which others are tested."""

    def __init__(self, tensors: Iterable[Operand]) -> None:
        self._tensors = sorted((tensor for tensor in tensors if tensor.layout.span), key=_extent)
        self._starts = [_extent(tensor)[0] for tensor in self._tensors]
        #: The furthest that each one, or any before it, reaches.
        self._reaches = list(accumulate((_extent(tensor)[1] for tensor in self._tensors), max))

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def overlap(self, tensor: Operand) -> bool:
        start = tensor.address + tensor.layout.low
        at = bisect_left(self._starts, start + tensor.layout.span) - 1
        while at >= 0 and self._reaches[at] > start:
            if _extent(self._tensors[at])[1] > start and _share_an_element(self._tensors[at], tensor):
                return True
            at -= 1
        return False
