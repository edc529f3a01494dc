"""A group of tensor ops that one kernel computes.

A group numbers its axes, and each of its ops says which of them it runs along. If the group reduces or scans, the axes
along which it does so are its columns, and each place along the others is a row.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from rudac.ir.accessors import TensorOp, View, view_of
from rudac.ir.core import Op, Value
from rudac.ir.effects import has_effect
from rudac.ir.ops import DIVISIONS, TRANSCENDENTALS

#: For each axis of a view, the group's axis that moves with it. None if there is only one element along it.
Axes = tuple[int | None, ...]

#: About how many instructions a transcendental function takes. Code that costs so much is not worth computing twice.
EXPENSIVE = 20


def _cost(op: Op) -> int:
    return EXPENSIVE if op.name in TRANSCENDENTALS or op.name in DIVISIONS or op.name in ("read", "for") else 1


def dense_strides(view: View) -> dict[Value, tuple[Value, Value]]:
    """The strides that are plainly the product of a later axis's stride and size, with those two. The last is first."""
    later: dict[frozenset[Hashable], tuple[Value, Value]] = {}
    found = {}
    for size, stride in zip(reversed(view.sizes), reversed(view.strides), strict=True):
        product = stride.defined_by("mul")
        if product and (factors := later.get(frozenset(arg.key for arg in product.args))):
            found[stride] = factors
        later[frozenset((stride.key, size.key))] = stride, size
    return found


class Use(NamedTuple):
    """A view, and how the group walks it."""

    view: Value
    axes: Axes

    @property
    def buffer(self) -> Value:
        return view_of(self.view).buffer

    @property
    def layout(self) -> dict[int, tuple[Value, Value]]:
        """The size and the stride along each of the group's axes that moves it."""
        view = view_of(self.view)
        along = zip(self.axes, view.sizes, view.strides, strict=True)
        return {
            axis: (size, stride)
            for axis, size, stride in along
            if axis is not None and size.const != 1 and stride.const != 0
        }

    @property
    def key(self) -> Hashable:
        """Equal for two uses only if they reach the same element at every place."""
        layout = frozenset((axis, size.key, stride.key) for axis, (size, stride) in self.layout.items())
        return self.buffer, view_of(self.view).offset.key, layout

    def axes_of(self, other: Value) -> Axes | None:
        """How the group has to walk another view to meet the same elements in step. None if it cannot."""
        view = view_of(other)
        by_layout = {(size.key, stride.key): axis for axis, (size, stride) in self.layout.items()}
        layout = list(zip(view.sizes, view.strides, strict=True))
        axes = tuple(by_layout.pop((size.key, stride.key), None) for size, stride in layout)
        is_whole = all(axis is not None or size.const == 1 for axis, size in zip(axes, view.sizes, strict=True))
        return axes if is_whole and Use(other, axes).key == self.key else None


@dataclass(eq=False)
class Member:
    """An op of a group. `axes` are those of its result, and of the source of a reduction."""

    op: Op
    axes: Axes
    #: Whether its result has to reach memory.
    is_stored: bool = True
    #: Whether the kernel is certain to compute every element, which it has to if that can fault.
    is_complete: bool = True
    #: The member that gives an input, by the input's position. The other inputs come from memory.
    producers: dict[int, "Member"] = field(default_factory=dict)

    @property
    def is_map(self) -> bool:
        return self.op.name == "tensor_map"

    @property
    def is_reduction(self) -> bool:
        return self.op.name == "tensor_reduce"

    @cached_property
    def out(self) -> Use:
        return Use(TensorOp(self.op).out, self.axes)

    @cached_property
    def inputs(self) -> list[Use]:
        return [Use(view, self.axes) for view in TensorOp(self.op).inputs]

    @cached_property
    def sizes(self) -> dict[int, Value]:
        """How far it runs along each of its axes."""
        sizes = view_of((self.inputs[0] if self.is_reduction else self.out).view).sizes
        return {axis: size for axis, size in zip(self.axes, sizes, strict=True) if axis is not None}

    @cached_property
    def shape(self) -> dict[int, Hashable]:
        """Equal for two members only if their sizes are."""
        return {axis: size.key for axis, size in self.sizes.items()}

    @cached_property
    def region_ops(self) -> list[Op]:
        return [op for region in self.op.regions for op in region.walk()]

    @cached_property
    def captured(self) -> list[Value]:
        """The buffers that its region reads, at any place."""
        return [view_of(op.args[0]).buffer for op in self.region_ops if op.name == "read"]

    @cached_property
    def cost(self) -> int:
        return sum(map(_cost, self.region_ops))

    @cached_property
    def is_expensive(self) -> bool:
        return any(_cost(op) >= EXPENSIVE for op in self.region_ops)

    @cached_property
    def can_fault(self) -> bool:
        return any(has_effect(op) or "site" in op.attrs for op in self.region_ops)

    def loads(self) -> Iterator[Use]:
        """The inputs that come from memory."""
        return (use for position, use in enumerate(self.inputs) if position not in self.producers)


@dataclass(eq=False)
class Group:
    """`members` are in program order. The kernel runs where the last one stands, at `position` in its block."""

    members: list[Member]
    position: int
    rank: int = 0
    columns: tuple[int, ...] = ()

    @property
    def last(self) -> Member:
        return self.members[-1]

    @property
    def stored(self) -> list[Member]:
        return [member for member in self.members if member.is_stored]

    @property
    def rows(self) -> list[int]:
        return [axis for axis in range(self.rank) if axis not in self.columns]

    @property
    def has_only_maps(self) -> bool:
        return all(member.is_map for member in self.members)

    @property
    def product(self) -> Member | None:
        return next((member for member in self.members if member.op.name == "tensor_matmul"), None)

    @property
    def cost(self) -> int:
        return sum(member.cost for member in self.members)

    @property
    def name(self) -> str:
        """What it does, for a profile: "map", say, or "max+sum+map"."""
        words = []
        for member in self.members:
            word: str = member.op.attrs.get("kind", member.op.name.removeprefix("tensor_"))
            word = {"add": "sum", "mul": "prod"}.get(word, word)
            if member is self.last or not member.is_map:
                words.append(f"cum{word}" if member.op.name == "tensor_scan" else word)
        return "+".join(words)

    def loads(self) -> list[Use]:
        return [use for member in self.members for use in member.loads()]

    def captured(self) -> list[Value]:
        return [buffer for member in self.members for buffer in member.captured]

    def buffers(self) -> set[Value]:
        """Those that the kernel reads or writes."""
        uses = [*self.loads(), *(member.out for member in self.stored)]
        return {*(use.buffer for use in uses), *self.captured()}

    def is_per_row(self, member: Member) -> bool:
        """Whether the member has one result for each row."""
        return member.is_reduction or member.sizes.keys().isdisjoint(self.columns)


def start_group(op: Op, position: int) -> Group:
    """A group of one op."""
    shaped = TensorOp(op).inputs[0] if op.name == "tensor_reduce" else TensorOp(op).out
    along = op.attrs["axes"] if "axes" in op.attrs else (op.attrs["axis"],) if "axis" in op.attrs else ()
    sizes = view_of(shaped).sizes
    kept = [axis for axis, size in enumerate(sizes) if size.const != 1 or axis in along]
    axes = tuple(kept.index(axis) if axis in kept else None for axis in range(len(sizes)))
    return Group([Member(op, axes)], position, len(kept), tuple(map(kept.index, along)))
