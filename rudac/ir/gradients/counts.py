"""Which products of sizes are equal, as far as can be told before the program runs."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

from rudac.ir.accessors import View
from rudac.ir.core import Value
from rudac.ir.transforms.disjoint_sets import DisjointSets


class Counts:
    def __init__(self, equal: Mapping[Hashable, Value]) -> None:
        self._equal = dict(equal)
        self._products = DisjointSets[Hashable]()
        for size, other in equal.items():
            if isinstance(size, Value):
                self._products.union(self._factors([size]), self._factors([other]))

    def _factors(self, sizes: Iterable[Value]) -> Hashable:
        number, unknown = 1, Counter[Value]()
        pending = list(sizes)
        while pending:
            size = pending.pop()
            if size.const is not None:
                number *= int(size.const)
            elif product := size.defined_by("mul"):
                pending += product.args
            elif size in self._equal:
                pending.append(self._equal[size])
            else:
                unknown[size] += 1
        return number, frozenset(unknown.items())

    def are_equal(self, left: Iterable[Value], right: Iterable[Value]) -> bool:
        """Whether the two lists of sizes are known to have the same product."""
        return self._products.find(self._factors(left)) == self._products.find(self._factors(right))

    def is_dense(self, view: View, count: Value) -> bool:
        """Whether a view that has `count` elements is known to be in C order."""
        axes = [axis for axis, size in enumerate(view.sizes) if size.const != 1]
        return all(self.are_equal([view.strides[axis], *view.sizes[: axis + 1]], [count]) for axis in axes)


def may_repeat(stride: Value) -> bool:
    """Whether the stride may be that of a broadcast. A size of 0 makes a stride 0 too, but leaves nothing to repeat."""
    pending, seen = [stride], {stride}
    while pending:
        value = pending.pop()
        if value.const == 0 or value.defined_by("for", "if"):
            return True
        if op := value.defined_by("mul", "select"):
            operands = set(op.args[-2:]) - seen
            seen |= operands
            pending += operands
    return False
