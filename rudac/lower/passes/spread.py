"""How each value of a unit kernel varies between units, and whether units reach their barriers together."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from rudac.errors import CompileError
from rudac.ir import arithmetic
from rudac.ir.core import Block, Op, Program, Value
from rudac.ir.dtypes import I64
from rudac.ir.ops import ELEMENTWISE, view_of

_ZERO = np.int64(0)
_AFFINE = ("add", "sub", "mul", "shl", "and", "mod", "floordiv", "shr")


class Level(IntEnum):
    """The largest group of units in which something is certain to be the same."""

    CONSTANT = 0
    CUBE = 1
    PLANE = 2
    UNIT = 3


@dataclass(frozen=True, eq=False)
class Spread:
    """A value is a base plus `table[unit]`. The base is a multiple of `multiple`, and is 0 at the constant level.

    Only an i64 has both a base and a table. `multiple` is a power of two, or 0 at the constant level.
    """

    level: Level
    table: Any = _ZERO
    multiple: int = 1


def _is_constant(spread: Spread) -> bool:
    return spread.level is Level.CONSTANT and not np.ndim(spread.table)


def _multiple(*numbers: int) -> int:
    """What divides them all, and still divides their sums and products after these wrap: a power of two."""
    return math.gcd(*numbers, 1 << 32)


class Spreads:
    def __init__(self, launch: Op) -> None:
        self.width = launch.attrs["plane_dim"]
        self.planes = -(-launch.attrs["units"] // self.width)
        self._known: dict[Value, Spread] = {}
        #: For each barrier and plane operation, the level at which units agree on reaching it, and the op to blame.
        self.reached: dict[Op, tuple[Level, Op]] = {}
        self._exits: dict[Op, Level] = {}
        self._block(launch.regions[0], (Level.CUBE, launch))

    def __getitem__(self, value: Value) -> Spread:
        if value.const is not None:
            return Spread(Level.CONSTANT, value.dtype(value.const), 0)
        return self._known.get(value, Spread(Level.CUBE))

    def _rows(self, spread: Spread) -> Any:
        return np.broadcast_to(spread.table, self.planes * self.width).reshape(self.planes, self.width)

    def _scope(self, spread: Spread) -> Level:
        bits = self._rows(spread).view(f"u{spread.table.itemsize}")
        table = Level.CUBE if (bits == bits[0, 0]).all() else Level.PLANE if (bits == bits[:, :1]).all() else Level.UNIT
        level = max(spread.level, table)
        return Level.CUBE if level is Level.PLANE and self.planes == 1 else level

    def level(self, *values: Value) -> Level:
        return max((self._scope(self[value]) for value in values), default=Level.CUBE)

    def exit_level(self, loop: Op) -> Level:
        """The level at which units leave a loop together."""
        return self._exits[loop]

    def pattern(self, value: Value) -> list[int] | None:
        """What each lane holds more than lane 0, if that is always the same."""
        if self.level(value) < Level.UNIT:
            return [0] * self.width
        if self[value].level is Level.UNIT or value.dtype is not I64:
            return None
        rows = self._rows(self[value]) - self._rows(self[value])[:, :1]
        return rows[0].tolist() if (rows == rows[0]).all() else None

    def lanes(self, value: Value) -> list[Any] | None:
        """What each lane holds, if that is known, and the same in every plane."""
        rows = self._rows(self[value])
        return rows[0].tolist() if self[value].level is Level.CONSTANT and (rows == rows[0]).all() else None

    def _join(self, value: Value, level: Level, *spreads: Spread) -> bool:
        """Widen what is known of a value that takes one of several, chosen at `level`. Returns whether that changed."""
        old = self._known.get(value)
        spreads = (old, *spreads) if old else spreads
        # The difference may wrap, of which the operator warns for scalars.
        gaps = [np.unique(np.subtract(x.table, spreads[0].table)) for x in spreads] if value.dtype is I64 else [[0, 1]]
        if level < Level.UNIT and all(len(gap) == 1 for gap in gaps):
            multiple = _multiple(*(spread.multiple for spread in spreads), *(int(gap[0]) for gap in gaps))
            new = Spread(max(level, *(spread.level for spread in spreads)), spreads[0].table, multiple)
        else:
            new = Spread(max(level, *map(self._scope, spreads)))
        self._known[value] = new
        return not old or (old.level, old.multiple) != (new.level, new.multiple) or bool(np.any(old.table != new.table))

    def _affine(self, name: str, a: Spread, b: Spread) -> Spread | None:
        a, b = (b, a) if name in ("mul", "and") and _is_constant(a) else (a, b)
        level, table = max(a.level, b.level), arithmetic.evaluate(name, [a.table, b.table], I64)
        if name in ("add", "sub"):
            return Spread(level, table, math.gcd(a.multiple, b.multiple))
        if not _is_constant(b) or (name in ("shl", "shr") and not 0 <= b.table < 63):
            return None
        number = 1 << int(b.table) if name in ("shl", "shr") else int(b.table)
        if name in ("mul", "shl"):
            return Spread(level, table, _multiple(a.multiple * number))
        if name == "and":
            if -a.multiple <= number < 0:
                return Spread(level, table, a.multiple)
            return Spread(Level.CONSTANT, table, 0) if 0 <= number < a.multiple else None
        if number <= 0 or a.multiple % number:
            return None
        # A quotient keeps no table: the sum may wrap in some units and not in others.
        return Spread(Level.CONSTANT, table, 0) if name == "mod" else Spread(self._scope(Spread(level, table)))

    def _less(self, a: Spread, limit: Spread) -> Level:
        """The level of `a < limit`. Units agree if they lie in one aligned block, and the limit is not inside one."""
        if a.level is limit.level is Level.CONSTANT:
            return self._scope(Spread(Level.CONSTANT, a.table < limit.table))
        block = _multiple(a.multiple, limit.multiple, *np.unique(limit.table).tolist())
        return max(self._scope(Spread(a.level, a.table // block)), self._scope(limit))

    def _result(self, op: Op) -> Spread:
        spreads = [self[arg] for arg in op.args]
        if op.name == "unit_pos":
            return Spread(Level.CONSTANT, np.arange(self.planes * self.width), 0)
        if op.name in ELEMENTWISE and all(spread.level is Level.CONSTANT for spread in spreads):
            return Spread(Level.CONSTANT, arithmetic.evaluate(op.name, [s.table for s in spreads], op.result.dtype), 0)
        if op.name in _AFFINE and op.result.dtype is I64 and (affine := self._affine(op.name, *spreads)):
            return affine
        if op.name in ("lt", "le") and op.args[0].dtype is I64:
            return Spread(self._less(*(spreads if op.name == "lt" else spreads[::-1])))
        if op.name == "shuffle":
            return Spread(min(self.level(op.args[0]), max(Level.PLANE, self.level(op.args[1]))))
        source = view_of(op.args[0]).buffer.op if op.name == "read" else None
        is_own = op.name == "atomic" or (source is not None and source.name == "local")
        return Spread(Level.UNIT if is_own else self.level(*op.args))

    def _block(self, block: Block, control: tuple[Level, Op]) -> None:
        for op in block.ops:
            if op.name in ("sync_cube", "sync_plane"):
                self.reached[op] = control
            elif op.name == "if":
                level = self.level(op.args[0])
                for region in op.regions:
                    self._block(region, (level, op) if level > control[0] else control)
                for at, result in enumerate(op.results):
                    self._known.pop(result, None)
                    self._join(result, level, *(self[region.yields[at]] for region in op.regions))
            elif op.name == "for":
                self._loop(op, control)
            elif op.results:
                self._known[op.result] = self._result(op)

    def _loop(self, op: Op, control: tuple[Level, Op]) -> None:
        """The units that are still in a loop have all made as many trips, so only its results show who left early."""
        (body,), start, (stop, step) = op.regions, self[op.args[0]], op.args[1:3]
        index, *params = body.params
        self._known[index] = Spread(max(start.level, Level.CUBE), start.table, _multiple(start.multiple, step.const))
        # If one lane's index stands for the others', it can count for all that agree on passing the end.
        ends = self._less(self[index], self[stop]) if self.pattern(index) else self.level(index, stop)
        for param, first in zip(params, op.args[3:], strict=True):
            self._join(param, Level.CUBE, self[first])
        changed = True
        while changed:
            level = max(self._exits.get(op, Level.CUBE), ends)
            self._block(body, (level, op) if level > control[0] else control)
            self._exits[op] = max(level, self.level(body.yields[0]))
            changes = [self._join(p, Level.CUBE, self[y]) for p, y in zip(params, body.yields[1:], strict=True)]
            changed = any(changes) or self._exits[op] > level
        for result, param in zip(op.results, params, strict=True):
            self._known.pop(result, None)
            self._join(result, level, self[param])


def refuse_divergence(program: Program) -> None:
    """On a device, a barrier that only some units reach hangs or gives wrong numbers."""
    for launch in program.launches():
        for op, (level, cause) in Spreads(launch).reached.items() if "units" in launch.attrs else ():
            what, group = ("barrier", Level.CUBE) if op.name == "sync_cube" else ("plane operation", Level.PLANE)
            if level > group:
                line = f" at line {cause.location.line}" if cause.location else ""
                raise CompileError(
                    f"a divergent {what}: units of one {group.name.lower()} may disagree on the"
                    f" {'loop' if cause.name == 'for' else 'branch'}{line}, and all of them have to get here",
                    "move it out of the branch or loop, and before any return or break that only some units take",
                    op.location,
                )
