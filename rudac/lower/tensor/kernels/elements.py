"""What a group reads and writes, and the code that computes its members at one place."""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass

from rudac.ir.accessors import TensorMap, view_of
from rudac.ir.core import Value, constant
from rudac.ir.dtypes import I64, DType
from rudac.lower.tensor.groups import Group, Member, Use, dense_strides
from rudac.lower.tensor.writer import Expr, Writer


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor that the kernel walks. Without a buffer it is an index: each element is its own position."""

    buffer: Value | None
    offset: Value
    #: The size and the stride along each of the group's axes that moves it.
    layout: dict[int, tuple[Value, Value]]

    @property
    def dtype(self) -> DType:
        return I64 if self.buffer is None else self.buffer.dtype

    def is_contiguous(self, axis: int | None) -> bool:
        """Whether its stride along the axis is known to be 1, unless it is broadcast."""
        return axis in self.layout and self.layout[axis][1].const == 1

    def stride(self, w: Writer, axis: int, extent: Value) -> Expr:
        """Its stride along an axis of that size, which is 0 if it is broadcast."""
        if axis not in self.layout:
            return w(0)
        size, stride = self.layout[axis]
        return w(stride) if size.key == extent.key else w.select(w(size).equals(1), 0, stride)

    def read(self, w: Writer, position: Expr) -> Expr:
        return position if self.buffer is None else w.read(self.buffer, position)

    def write(self, w: Writer, position: Expr, value: Expr) -> None:
        assert self.buffer is not None
        w.write(self.buffer, position, value)


def cone(members: Iterable[Member], known: Collection[Member] = ()) -> list[Member]:
    """The members, and all that they need which are not known, each after its producers."""
    found: dict[Member, None] = {}

    def visit(member: Member) -> None:
        if member not in found and member not in known:
            for producer in member.producers.values():
                visit(producer)
            found[member] = None

    for member in members:
        visit(member)
    return list(found)


class Operands:
    """Those of a group. Inputs that are the same elements are one operand."""

    def __init__(self, host: Writer, group: Group) -> None:
        self._host = host
        self._known: dict[Hashable, Operand] = {}
        #: For each member, where each argument of its region comes from. None for an index that is 0, or not used.
        self.arguments = {member: self._arguments(member) for member in group.members}
        self.outputs = {member: self._tensor(member.out) for member in group.stored}

    def _tensor(self, use: Use) -> Operand:
        """Strides are multiplied out again, so that the builder recognises them when axes are merged."""
        view = view_of(use.view)
        restated: dict[Value, Value] = {}
        for stride, (inner, size) in dense_strides(view).items():
            restated[stride] = (self._host(restated.get(inner, inner)) * size).value
        layout = {axis: (size, restated.get(stride, stride)) for axis, (size, stride) in use.layout.items()}
        return Operand(view.buffer, view.offset, layout)

    def _index(self, axis: int, size: Value) -> Operand:
        return self._known.setdefault((axis, size.key), Operand(None, constant(0), {axis: (size, constant(1))}))

    def _arguments(self, member: Member) -> list[Member | Operand | None]:
        arguments: list[Member | Operand | None] = []
        if member.is_map:
            used = {arg for op in member.region_ops for arg in op.args}
            for index, axis in zip(TensorMap(member.op).indices, member.axes, strict=True):
                arguments.append(self._index(axis, member.sizes[axis]) if axis is not None and index in used else None)
        for position, use in enumerate(member.inputs):
            arguments.append(member.producers.get(position) or self._known.setdefault(use.key, self._tensor(use)))
        return arguments

    def sources(self, members: Iterable[Member]) -> list[Operand]:
        """The operands that these members read themselves."""
        return list(dict.fromkeys(x for member in members for x in self.arguments[member] if isinstance(x, Operand)))


class Elements:
    """The values at one place. Each is fetched or computed once, when it is first needed."""

    def __init__(
        self,
        w: Writer,
        operands: Operands,
        fetch: Callable[[Operand], Expr],
        known: Iterable[tuple[Member | Operand, Expr]] = (),
    ) -> None:
        self._w = w
        self._operands = operands
        self._fetch = fetch
        self.known = dict(known)

    def copy(self) -> "Elements":
        """For the arm of a branch, whose values must not be used after it."""
        return Elements(self._w, self._operands, self._fetch, self.known.items())

    def get(self, source: Member | Operand | None) -> Expr:
        if source is None:
            return self._w(0)
        if source not in self.known:
            self.known[source] = self.compute(source) if isinstance(source, Member) else self._fetch(source)
        return self.known[source]

    def fetch_for(self, members: Iterable[Member]) -> None:
        """Read all that the members need, so that no read has to wait for arithmetic or can come after a write."""
        known = {source for source in self.known if isinstance(source, Member)}
        for operand in self._operands.sources(cone(members, known)):
            self.get(operand)

    def compute(self, member: Member) -> Expr:
        """The element of a map, or that which a reduction or a scan takes in."""
        arguments = [self.get(source) for source in self._operands.arguments[member]]
        if not member.is_map:
            return arguments[0]
        mapping = TensorMap(member.op)
        copies = dict(zip(mapping.body.params, self._w.values(arguments), strict=True))
        for statement in mapping.body.statements:
            self._w.builder.clone(statement, copies)
        return self._w(copies.get(mapping.value, mapping.value))
