"""The split of the projection that makes queries and gates together."""

from typing import TypeVar

import rudac.language as rd
from rudac.language import Tensor
from rudac.ops._common.types import View
from rudac.ops._gates.elementwise import map_elements

T = TypeVar("T")


@rd.func
def identity(x: object) -> tuple[object]:
    return (x,)


@rd.func
def count_groups(q_dim: int, gate_dim: int, group_dim: int | None) -> int:
    if group_dim is None:
        return 1
    rd.require(group_dim > 0 and q_dim % max(group_dim, 1) == 0, "'group_dim' must be positive, and divide the queries")
    groups = max(q_dim // max(group_dim, 1), 1)
    rd.require(gate_dim % groups == 0, "the gates must divide evenly among the groups that 'group_dim' makes")
    return groups


@rd.func
def grouped(x: View, groups: int) -> View:
    """`x` with its last axis cut into [group, feature]."""
    return x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)


@rd.program
def split_q_gate(packed: Tensor[T], q_dim: int, group_dim: int | None = None) -> tuple[Tensor[T], Tensor[T]]:
    """`(q, gate)` from rows that hold, for each group, `group_dim` queries and then that group's gates.

    A row has `q_dim` queries in all, and the rest are gates. Without `group_dim` there is one group.
    """
    rd.require(packed.ndim > 0, "'packed' must have at least 1 axis")
    gate_dim = packed.shape[-1] - q_dim
    rd.require(q_dim > 0 and gate_dim > 0, "'q_dim' must be positive, and less than the last axis of 'packed'")
    groups = count_groups(q_dim, gate_dim, group_dim)
    q, gate = [rd.empty((*packed.shape[:-1], size), packed.dtype, clear=False) for size in (q_dim, gate_dim)]
    map_elements(identity, (grouped(q, groups),), (grouped(packed, groups)[..., : q_dim // groups],))
    map_elements(identity, (grouped(gate, groups),), (grouped(packed, groups)[..., q_dim // groups :],))
    return q, gate


@rd.program
def split_q_gate_backward(dq: Tensor[T], dgate: Tensor[T], group_dim: int | None = None) -> Tensor[T]:
    """The gradient of `packed`, which is the inverse of `split_q_gate`."""
    rd.require(dq.ndim > 0, "'dq' must have at least 1 axis")
    agree = dgate.ndim == dq.ndim and dgate.shape[:-1] == dq.shape[:-1]
    rd.require(agree, "'dgate' must have the shape of 'dq', but for its last axis")
    q_dim, gate_dim = dq.shape[-1], dgate.shape[-1]
    rd.require(q_dim > 0 and gate_dim > 0, "the last axes of 'dq' and 'dgate' must not be empty")
    groups = count_groups(q_dim, gate_dim, group_dim)
    packed = rd.empty((*dq.shape[:-1], q_dim + gate_dim), dq.dtype, clear=False)
    map_elements(identity, (grouped(packed, groups)[..., : q_dim // groups],), (grouped(dq, groups),))
    map_elements(identity, (grouped(packed, groups)[..., q_dim // groups :],), (grouped(dgate, groups),))
    return packed
