"""Sorts the tensor ops of a block into groups, in one pass from its end.

An op can only join the first group that uses its result, and then moves down to that group's place. A group's size is
bounded, so the time is linear in the block's.
"""

from rudac.ir.accessors import TensorOp, view_of
from rudac.ir.core import Block, Op, Value
from rudac.ir.ops import TENSOR_OPS
from rudac.lower.tensor.fusion.ordering import Aliases, LaterUses, buffers_used
from rudac.lower.tensor.groups import Axes, Group, Member, start_group
from rudac.lower.tensor.products.matching import can_fuse_epilogue, can_fuse_prologue
from rudac.targets.machine import Machine

#: Limits on a kernel's code. Compile time grows faster than it does, and beyond these fusion saves little.
_MAX_MEMBERS = 96
_MAX_COST = 640
_MAX_REDUCTIONS = 6
_MAX_LOADS = 24

#: A member, and the position of one of its inputs.
_Reader = tuple[Member, int]


def _from_reductions(block: Block) -> set[Op]:
    """The maps that take the result of a reduction, directly or through other maps."""
    buffers: set[Value] = set()
    maps = set()
    for op in block.ops:
        if op.name == "tensor_map" and any(view_of(view).buffer in buffers for view in TensorOp(op).inputs):
            maps.add(op)
        if op.name == "tensor_reduce" or op in maps:
            buffers.add(view_of(TensorOp(op).out).buffer)
    return maps


class _Grouper:
    def __init__(self, block: Block, aliases: Aliases, machine: Machine, fuses_products: bool) -> None:
        self._block = block
        self._machine = machine
        self._fuses_products = fuses_products
        self._later = LaterUses(aliases)
        # A cleared `rd.empty` is always allocated, so that whether it runs out of memory does not depend on what fuses.
        self._temporaries = {op.result for op in block.ops if op.name == "alloc" and not op.attrs.get("clear")}
        self._from_reductions = _from_reductions(block)

    def run(self) -> list[Group]:
        groups = []
        for position, op in reversed(list(enumerate(self._block.ops))):
            if op.name not in TENSOR_OPS:
                buffers = list(buffers_used(op))
                self._later.note(Group([], position), buffers, buffers)
                continue
            own = start_group(op, position)
            member, out = own.last, own.last.out.buffer
            group = self._later.first_user(out)
            if group is None and out in self._temporaries and not member.can_fault:
                continue
            reads = [*(use.buffer for use in member.inputs), *member.captured]
            if group is None or not self._join(group, member, reads):
                group = own
                groups.append(own)
            self._later.note(group, reads, [out])
        return groups[::-1]

    def _join(self, group: Group, alone: Member, reads: list[Value]) -> bool:
        """Add an op to the group if that is possible, and return whether it was."""
        out = alone.out.buffer
        if any(self._later.is_written_before(buffer, group) for buffer in reads):
            return False
        if any(self._later.may_alias(buffer, out) for buffer in group.captured()):
            return False
        readers = [
            (member, position)
            for member in group.members
            for position, use in enumerate(member.inputs)
            if position not in member.producers and self._later.may_alias(use.buffer, out)
        ]
        if not readers:
            return False
        if group.product or alone.op.name == "tensor_matmul":
            return self._fuses_products and self._join_product(group, alone, readers, reads)
        joined = self._joined(group, alone.op, readers)
        if joined is None:
            return False
        for reader, position in readers:
            reader.producers[position] = joined.members[0]
        if self._fits(joined) and self._is_safe(joined):
            group.members, group.rank, group.columns = joined.members, joined.rank, joined.columns
            return True
        for reader, position in readers:
            del reader.producers[position]
        return False

    def _is_private(self, buffer: Value) -> bool:
        """Whether only one group ever sees what is written there."""
        return buffer in self._temporaries and not self._later.has_several_users(buffer)

    # Maps and reductions

    def _joined(self, group: Group, op: Op, readers: list[_Reader]) -> Group | None:
        """The group with the op in front, if all the readers meet its result in one way."""
        ways = {reader.inputs[position].axes_of(TensorOp(op).out) for reader, position in readers}
        axes = ways.pop()
        if ways or axes is None or op.name == "tensor_scan":
            return None
        joined = Group(group.members, group.position, group.rank, group.columns)
        if op.name == "tensor_reduce" and (axes := _add_columns(joined, op, axes)) is None:
            return None
        member = Member(op, axes)
        writes = [other.out for other in group.members if self._later.may_alias(other.out.buffer, member.out.buffer)]
        if any(write.key != member.out.key for write in writes):
            return None
        member.is_stored = not writes and not self._is_private(member.out.buffer)
        if member.is_map and not member.is_stored:
            member.is_complete = any(reader.is_complete and reader.shape == member.shape for reader, _ in readers)
            # Only a kernel that reduces computes a value once for a whole row.
            is_repeated = len(member.sizes) < group.rank and op not in self._from_reductions
            if (member.can_fault and not member.is_complete) or (member.is_expensive and is_repeated):
                return None
        joined.members = [member, *group.members]
        return joined if _has_regular_shapes(joined) else None

    def _fits(self, group: Group) -> bool:
        reductions = [member for member in group.members if not member.is_map]
        # Partial results take a buffer for each of their types, and indices one more.
        partials = len({member.inputs[0].buffer.dtype for member in reductions}) + 1 if reductions else 0
        return (
            len(group.members) <= _MAX_MEMBERS
            and group.cost <= _MAX_COST
            and len(reductions) <= _MAX_REDUCTIONS
            and len({use.key for use in group.loads()}) <= _MAX_LOADS
            and len(group.buffers()) + partials <= self._machine.limits.tensors
        )

    def _is_safe(self, group: Group) -> bool:
        """Memory that a kernel overwrites may only be read by the unit that writes it, in the step that does."""
        may_alias, stored = self._later.may_alias, group.stored
        for member in stored:
            out = member.out
            loads = [use for use in group.loads() if may_alias(use.buffer, out.buffer)]
            if any(use.key != out.key for use in loads) or any(may_alias(x, out.buffer) for x in group.captured()):
                return False
            if loads and any(other.is_reduction or other.shape != member.shape for other in stored):
                return False
        return True

    # Products

    def _join_product(self, group: Group, member: Member, readers: list[_Reader], reads: list[Value]) -> bool:
        """A product joins a lone map, which becomes its epilogue. Then a map may join as each operand's prologue."""
        out, target = member.out.buffer, group.last.out
        if any(self._later.may_alias(buffer, target.buffer) for buffer in reads):
            return False
        if group.product is None:
            is_overwritten = all(reader.inputs[position].key == target.key for reader, position in readers)
            is_lone_map = len(group.members) == 1 and group.last.is_map
            is_unseen = is_overwritten or self._is_private(out)
            can_fuse = is_lone_map and is_unseen and can_fuse_epilogue(member.op, group.last.op)
        else:
            (reader, position), *others = readers
            is_operand = reader is group.product and not others and member.is_map
            can_fuse = is_operand and self._is_private(out) and can_fuse_prologue(reader.op, position, member.op)
        if can_fuse:
            member.is_stored = False
            group.members.insert(0, member)
            for reader, position in readers:
                reader.producers[position] = member
        return can_fuse


def _add_columns(group: Group, reduction: Op, result_axes: Axes) -> Axes | None:
    """Make the reduced axes the group's columns. Returns the axes of the source, or None if they do not fit."""
    reduced = reduction.attrs["axes"]
    others = [axis for axis in range(group.rank) if axis not in result_axes]
    columns = tuple(others or range(group.rank, group.rank + len(reduced)))
    if len(columns) != len(reduced) or group.columns not in ((), columns) or group.last.op.name == "tensor_scan":
        return None
    axes = tuple(columns[reduced.index(at)] if at in reduced else axis for at, axis in enumerate(result_axes))
    order = [axis for axis in axes if axis is not None]
    # Otherwise the reduction and its consumer would want to walk memory in different directions.
    if others and not group.columns and order != sorted(order):
        return None
    group.rank, group.columns = len(order), columns
    return axes


def _has_regular_shapes(group: Group) -> bool:
    """Whether each member that is stored or reduces has a result for exactly the places that the kernel visits.

    They all have to agree on the rows. Each may have a length of its own along the columns, since it can get a pass.
    """
    if group.last.op.name == "tensor_scan":
        return group.stored == [group.last]
    rows = [group.last.shape.get(axis) for axis in group.rows]
    for member in group.members:
        if member.is_stored or not member.is_map:
            has_all_columns = all(axis in member.sizes for axis in group.columns)
            if [member.shape.get(axis) for axis in group.rows] != rows:
                return False
            if not (has_all_columns or group.is_per_row(member)):
                return False
    return True


def find_groups(block: Block, aliases: Aliases, machine: Machine, fuses_products: bool = True) -> list[Group]:
    """The groups of the block's own tensor ops, in order. An op that is in none is dead."""
    return _Grouper(block, aliases, machine, fuses_products).run()
