"""Makes a function of each group of tensor ops. Equal groups share one, so their kernels are compiled once.

Fusing makes groups differ: a few kinds of op, in no pattern, give hundreds. If a program's distinct groups would take
too long to compile, only those that repay it best stay fused, and the ops of the others are shared one by one.
"""

from collections import defaultdict

from rudac.ir.accessors import Call, bodies, host_ops, view_of
from rudac.ir.builder import Builder
from rudac.ir.core import Function, Op, Program, Value
from rudac.ir.functions import Outliner
from rudac.ir.ops import TENSOR_OPS
from rudac.ir.rewriter import rewrite_host
from rudac.lower.tensor.fusion.passes import merge_maps, replace_groups
from rudac.lower.tensor.groups import Group, dense_strides, start_group
from rudac.targets.machine import Machine

#: About how many instructions the kernels of a group have, over all its schedules, by the op that decides those.
_SIZES = {"tensor_matmul": 11_000, "tensor_reduce": 2_500, "tensor_scan": 700, "tensor_map": 600}
#: They double with so much of a group's `cost`.
_DOUBLING_COST = 150
#: A program is fused in full if its distinct groups come to no more than this.
_MAX_SIZE = 90_000
#: Otherwise no product is fused. The other groups still are, if they come to no more than this.
_MAX_SIZE_WITHOUT_PRODUCTS = 60_000
#: Failing that too, the groups that stay fused may come to this.
_MAX_FUSED_SIZE = 20_000

#: For each function, its calls and the group that each stands for.
_Uses = dict[Function, dict[Op, Group]]


def _private_buffers(group: Group) -> list[Value]:
    in_memory = group.buffers()
    written = dict.fromkeys(member.out.buffer for member in group.members)
    return [buffer for buffer in written if buffer not in in_memory and buffer.defined_by("alloc")]


def _self_contained(group: Group) -> list[Op]:
    """Copies of the group's ops, and of what shows which temporaries are its own and which views are dense."""
    ops = []
    copies: dict[Value, Value] = {}

    def copy(value: Value) -> None:
        if value.op is not None and value not in copies:
            ops.append(value.op.clone(copies))

    views = [view for member in group.members for view in member.op.args]
    sizes = {size for view in views for size in view_of(view).sizes}
    for view in views:
        for stride in dense_strides(view_of(view)):
            if stride not in sizes:
                copy(stride)
    for value in (*_private_buffers(group), *views):
        copy(value)
    return [*ops, *(member.op.clone(copies) for member in group.members)]


def _outline(outliner: Outliner, builder: Builder, group: Group) -> Op:
    return outliner.outline(builder, group.name, _self_contained(group), lift_floats=True)


def _outline_groups(outliner: Outliner, fusing: list[Program], machine: Machine, fuses_products: bool) -> _Uses:
    uses: _Uses = defaultdict(dict)

    def outline(builder: Builder, group: Group) -> None:
        call = _outline(outliner, builder, group)
        uses[Call(call).callee][call] = group

    for body in fusing:
        replace_groups(body, machine, outline, fuses_products)
    return uses


def _size(calls: dict[Op, Group]) -> float:
    group = next(iter(calls.values()))
    return max(_SIZES[member.op.name] for member in group.members) * (1 + group.cost / _DOUBLING_COST)


def _launches_saved(calls: dict[Op, Group]) -> int:
    return sum(len(group.members) - 1 for group in calls.values())


def _least_worthwhile(uses: _Uses) -> dict[Op, Group]:
    """The fused groups for which there is no room, by their calls."""
    room: float = _MAX_FUSED_SIZE
    left_out = {}
    fused = filter(_launches_saved, uses.values())
    for calls in sorted(fused, key=lambda calls: _size(calls) / _launches_saved(calls)):
        if _size(calls) <= room:
            room -= _size(calls)
        else:
            left_out.update(calls)
    return left_out


def _fuse_sparingly(fusing: list[Program], machine: Machine) -> None:
    """A product has the most code, and gains the least, so it is never fused."""
    outliner = Outliner()
    uses = _outline_groups(outliner, fusing, machine, fuses_products=False)
    others = [calls for calls in uses.values() if not any(group.product for group in calls.values())]
    if sum(map(_size, others)) <= _MAX_SIZE_WITHOUT_PRODUCTS:
        return
    left_out = _least_worthwhile(uses)
    for body in fusing:
        for op, rewriter in rewrite_host(body):
            if op in left_out:
                rewriter.erase()
                for member in left_out[op].members:
                    rewriter.location = member.op.location
                    _outline(outliner, rewriter, start_group(member.op, position=0))


def _copy_of_ops(body: Program) -> list[Op]:
    copies: dict[Value, Value] = {}
    return [op.clone(copies) for op in body.body.ops]


def fuse_and_share(program: Program, machine: Machine) -> None:
    fusing = [body for body in bodies(program) if any(op.name in TENSOR_OPS for op in host_ops(body.body))]
    originals = list(map(_copy_of_ops, fusing))
    for body in fusing:
        merge_maps(body, machine)
    uses = _outline_groups(Outliner(), fusing, machine, fuses_products=True)
    if sum(map(_size, uses.values())) > _MAX_SIZE:
        for body, ops in zip(fusing, originals, strict=True):
            body.body.ops = ops
        _fuse_sparingly(fusing, machine)
