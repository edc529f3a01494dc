"""How wide a plane is in a CPU's kernel."""

from rudac.lower.tensor.groups import Group
from rudac.targets.machine import Machine

#: A plane takes several registers, so that a core has independent instructions while others wait for their operands.
_REGISTERS = 4
_MAX_LANES = 32
#: Code that costs more, which only one large function of the user's can, would take too long to compile that wide.
_MAX_WIDENED_COST = 1000


def cpu_plane_dim(group: Group, machine: Machine) -> int:
    if group.cost > _MAX_WIDENED_COST:
        return machine.plane_dim
    uses = [use for member in group.members for use in (member.out, *member.inputs)]
    has_wide_type = any(use.buffer.dtype.bits == 64 for use in uses)
    return min(machine.plane_dim * _REGISTERS // (2 if has_wide_type else 1), _MAX_LANES)
