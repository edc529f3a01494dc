"""Uniformity analysis: how each value of a unit kernel varies between units, and which units branch together."""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from rudac.errors import CompileError
from rudac.ir import arithmetic
from rudac.ir.accessors import Access, Branch, Launch, Loop, carried, launches
from rudac.ir.arithmetic import Array
from rudac.ir.core import Block, Op, Program, Value
from rudac.ir.dtypes import I64
from rudac.ir.ops import BARRIERS, ELEMENTWISE

_NO_OFFSETS = np.zeros((), np.int64)
#: The ops on i64 through which a form's offsets can be followed.
_AFFINE = ("add", "sub", "mul", "shl", "and", "mod", "floordiv", "shr")


class Scope(IntEnum):
    """The largest group of units in which something is certain to be the same. A greater scope varies more."""

    CONSTANT = 0
    CUBE = 1
    PLANE = 2
    UNIT = 3


@dataclass(frozen=True, eq=False)
class Form:
    """A value as `base + offsets[unit]`, where the offsets are known and the base is not.

    The base is uniform in `scope`, and is a multiple of `multiple`, a power of two. In the constant scope both the base
    and `multiple` are 0. Only an i64 has both a base and offsets. One number may stand for the offsets of all units.
    """

    scope: Scope
    offsets: Array = field(default_factory=lambda: _NO_OFFSETS)
    multiple: int = 1

    @property
    def is_number(self) -> bool:
        """Whether it is one known number, in all units."""
        return self.scope is Scope.CONSTANT and not np.ndim(self.offsets)


class Control(NamedTuple):
    """The scope in which units agree on reaching some code, and the loop or branch that makes it no wider."""

    scope: Scope
    cause: Op

    def within(self, op: Op, scope: Scope) -> "Control":
        """The control inside a loop or a branch whose decisions are uniform in `scope`."""
        return Control(scope, op) if scope > self.scope else self


def _known(values: Array) -> Form:
    return Form(Scope.CONSTANT, values, 0)


def _common_multiple(*numbers: int) -> int:
    """What divides them all, and still divides their sums and products after these wrap: a power of two."""
    return math.gcd(*numbers, 1 << 32)


def _shifts(forms: list[Form]) -> list[int] | None:
    """How far each form's offsets lie from the first's, if that is the same in all units."""
    # The difference may wrap, of which the operator warns for scalars.
    differences = [np.unique(np.subtract(form.offsets, forms[0].offsets)) for form in forms]
    if any(len(difference) > 1 for difference in differences):
        return None
    return [int(difference[0]) for difference in differences]


class Uniformity:
    """The analysis of one unit kernel. Index it with a value to get that value's `Form`."""

    def __init__(self, launch: Launch) -> None:
        assert launch.units is not None
        self.plane_dim = launch.plane_dim
        self.planes = -(-launch.units // launch.plane_dim)
        #: The control under which each barrier is reached.
        self.barriers: dict[Op, Control] = {}
        self._forms: dict[Value, Form] = {}
        self._exits: dict[Op, Scope] = {}
        self._visit_block(launch.body, Control(Scope.CUBE, launch.op))

    def __getitem__(self, value: Value) -> Form:
        if value.const is not None:
            return _known(value.dtype(value.const))
        # What the kernel does not define comes from the host.
        return self._forms.get(value) or Form(Scope.CUBE)

    def scope(self, *values: Value) -> Scope:
        """The scope in which all the values are uniform. It is never `CONSTANT`."""
        return max((self._scope_of(self[value]) for value in values), default=Scope.CUBE)

    def exit_scope(self, loop: Op) -> Scope:
        """The scope in which units leave a loop together."""
        return self._exits[loop]

    def lane_offsets(self, value: Value) -> list[int] | None:
        """What each lane holds more than lane 0, if that is always the same."""
        if self.scope(value) < Scope.UNIT:
            return [0] * self.plane_dim
        form = self[value]
        if form.scope is Scope.UNIT or value.dtype is not I64:
            return None
        planes = self._by_plane(form)
        offsets = planes - planes[:, :1]
        return offsets[0].tolist() if (offsets == offsets[0]).all() else None

    def lane_values(self, value: Value) -> list[int] | None:
        """What each lane holds of an integer or a boolean, if that is known, and the same in every plane."""
        form = self[value]
        planes = self._by_plane(form)
        return planes[0].tolist() if form.scope is Scope.CONSTANT and (planes == planes[0]).all() else None

    def _by_plane(self, form: Form) -> Array:
        """The offsets, with a row for each plane."""
        return np.broadcast_to(form.offsets, self.planes * self.plane_dim).reshape(self.planes, self.plane_dim)

    def _scope_of(self, form: Form) -> Scope:
        """The scope in which both the base and the offsets are uniform."""
        scope = max(form.scope, self._scope_of_offsets(form))
        return Scope.CUBE if scope is Scope.PLANE and self.planes == 1 else scope

    def _scope_of_offsets(self, form: Form) -> Scope:
        if form.offsets.size == 1:
            return Scope.CUBE
        # Bits are compared, so that a NaN equals itself and the two zeros differ.
        bits = self._by_plane(form).view(f"u{form.offsets.itemsize}")
        if (bits == bits[0, 0]).all():
            return Scope.CUBE
        return Scope.PLANE if (bits == bits[:, :1]).all() else Scope.UNIT

    # The form of an op's result

    def _result(self, op: Op) -> Form:
        forms = [self[arg] for arg in op.args]
        if op.name == "unit_pos":
            return _known(np.arange(self.planes * self.plane_dim))
        if op.name in ELEMENTWISE and all(form.scope is Scope.CONSTANT for form in forms):
            return _known(arithmetic.evaluate(op.name, [form.offsets for form in forms], op.result.dtype))
        if op.name in _AFFINE and op.result.dtype is I64 and (form := self._affine(op.name, *forms)):
            return form
        if op.name in ("lt", "le") and op.args[0].dtype is I64:
            # a <= b is the opposite of b < a.
            left, right = forms
            return Form(self._less_than(left, right) if op.name == "lt" else self._less_than(right, left))
        if op.name == "shuffle":
            value, lane = op.args
            return Form(min(self.scope(value), max(Scope.PLANE, self.scope(lane))))
        if op.name == "atomic" or (op.name == "read" and Access(op).buffer.defined_by("local")):
            return Form(Scope.UNIT)
        return Form(self.scope(*op.args))

    def _affine(self, name: str, a: Form, b: Form) -> Form | None:
        """The result of one of `_AFFINE`, or None if it is only as uniform as its operands."""
        if name in ("mul", "and") and a.is_number:
            a, b = b, a
        scope = max(a.scope, b.scope)
        offsets = arithmetic.evaluate(name, [a.offsets, b.offsets], I64)
        if name in ("add", "sub"):
            return Form(scope, offsets, math.gcd(a.multiple, b.multiple))
        if not b.is_number:
            return None
        number = int(b.offsets)
        if name in ("shl", "shr"):
            if not 0 <= number < 63:
                return None
            number = 1 << number
        if name in ("mul", "shl"):
            return Form(scope, offsets, _common_multiple(a.multiple * number))
        if name == "and":
            keeps_base = -a.multiple <= number < 0
            drops_base = 0 <= number < a.multiple
            if keeps_base:
                return Form(scope, offsets, a.multiple)
            return _known(offsets) if drops_base else None
        if number <= 0 or a.multiple % number:
            return None
        if name == "mod":
            return _known(offsets)
        # A quotient keeps no offsets: the sum may wrap in some units and not in others.
        return Form(self._scope_of(Form(scope, offsets)))

    def _less_than(self, a: Form, limit: Form) -> Scope:
        """The scope of `a < limit`. Units agree if they lie in one aligned block, and the limit is not inside one."""
        if a.scope is Scope.CONSTANT and limit.scope is Scope.CONSTANT:
            return self._scope_of(_known(a.offsets < limit.offsets))
        block = _common_multiple(a.multiple, limit.multiple, *np.unique(limit.offsets).tolist())
        return max(self._scope_of(Form(a.scope, a.offsets // block)), self._scope_of(limit))

    # Control flow

    def _merge(self, value: Value, choice: Scope, forms: list[Form]) -> Form:
        """The form of a value that is one of several. The choice among them is uniform in `choice`."""
        shifts = _shifts(forms) if value.dtype is I64 and choice < Scope.UNIT else None
        if shifts is None:
            return Form(max(choice, *map(self._scope_of, forms)))
        multiple = _common_multiple(*(form.multiple for form in forms), *shifts)
        return Form(max(choice, *(form.scope for form in forms)), forms[0].offsets, multiple)

    def _widen(self, param: Value, source: Value) -> bool:
        """Let a loop's parameter also take the value of `source`. Returns whether its form changed."""
        old = self._forms.get(param)
        new = self._merge(param, Scope.CUBE, [old, self[source]] if old else [self[source]])
        self._forms[param] = new
        if old is None:
            return True
        return (old.scope, old.multiple) != (new.scope, new.multiple) or bool(np.any(old.offsets != new.offsets))

    def _visit_block(self, block: Block, control: Control) -> None:
        for op in block.ops:
            if op.name in BARRIERS:
                self.barriers[op] = control
            elif op.name == "if":
                self._visit_branch(Branch(op), control)
            elif op.name == "for":
                self._visit_loop(Loop(op), control)
            elif op.results:
                self._forms.update(dict.fromkeys(op.results, self._result(op)))

    def _visit_branch(self, branch: Branch, control: Control) -> None:
        scope = self.scope(branch.condition)
        for arm in (branch.then, branch.otherwise):
            self._visit_block(arm, control.within(branch.op, scope))
        for item in carried(branch.op):
            self._forms[item.result] = self._merge(item.result, scope, [self[source] for source in item.sources])

    def _visit_loop(self, loop: Loop, control: Control) -> None:
        """Visits the body until nothing changes.

        The units that are still in a loop have all made as many trips, so only its results show who left early.
        """
        start = self[loop.start]
        index = Form(max(start.scope, Scope.CUBE), start.offsets, _common_multiple(start.multiple, loop.step.const))
        self._forms[loop.index] = index
        # If one lane's index stands for the others', it can count for all that agree on passing the end.
        if self.lane_offsets(loop.index):
            end_scope = self._less_than(index, self[loop.stop])
        else:
            end_scope = self.scope(loop.index, loop.stop)
        for param, init in zip(loop.params, loop.inits, strict=True):
            self._widen(param, init)
        changed = True
        while changed:
            scope = max(self._exits.get(loop.op, Scope.CUBE), end_scope)
            self._visit_block(loop.body, control.within(loop.op, scope))
            self._exits[loop.op] = max(scope, self.scope(loop.condition))
            widened = [self._widen(param, update) for param, update in zip(loop.params, loop.updates, strict=True)]
            changed = any(widened) or self._exits[loop.op] > scope
        for result, param in zip(loop.results, loop.params, strict=True):
            self._forms[result] = self._merge(result, scope, [self[param]])


def _divergence(barrier: Op, group: Scope, cause: Op) -> CompileError:
    what = "barrier" if group is Scope.CUBE else "plane operation"
    construct = "loop" if cause.name == "for" else "branch"
    line = f" at line {cause.location.line}" if cause.location else ""
    return CompileError(
        f"a divergent {what}: units of one {group.name.lower()} may disagree on the {construct}{line},"
        " and all of them have to get here",
        "move it out of the branch or loop, and before any return or break that only some units take",
        barrier.location,
    )


def refuse_divergence(program: Program) -> None:
    """On a device, a barrier that only some units reach hangs or gives wrong numbers."""
    for launch in launches(program):
        if launch.units is None:
            continue
        for barrier, control in Uniformity(launch).barriers.items():
            group = Scope.CUBE if barrier.name == "sync_cube" else Scope.PLANE
            if control.scope > group:
                raise _divergence(barrier, group, control.cause)
