"""Statements.

The IR has no jumps, so `break`, `continue` and `return` set flags, and the code that follows them is guarded by those.
The flags are variables of the frame, so that they merge across branches and loops as any others do.
"""

import ast
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from rudac.dsl.declare import binding
from rudac.dsl.state.trace import Cell, Cells, current
from rudac.dsl.tracer import containers, control
from rudac.dsl.tracer.analyses import lost_changes
from rudac.dsl.tracer.analyses.loops import assigned_names, certain_trips
from rudac.dsl.tracer.attributes import get_attribute, set_attribute
from rudac.dsl.tracer.expressions import OPERATORS, Assignment, ExpressionTracer, Thunk, unpack
from rudac.dsl.tracer.frames import RESULT, Frame
from rudac.dsl.tracer.merging import DEAD
from rudac.dsl.tracer.operations import negate, operate, operate_in_place
from rudac.dsl.tracer.tensor_dispatch import is_program_tensor
from rudac.dsl.values import tensors, tiles, totals
from rudac.dsl.values.comptime import as_text, to_python
from rudac.dsl.values.conversion import as_index, coerce, convert
from rudac.dsl.values.kinds import (
    FALSE,
    UNSET,
    Condition,
    RunTimeRange,
    Unusable,
    as_condition,
    as_number,
    is_number,
    is_tile,
    unwrap_constant,
    usable,
)
from rudac.dsl.values.operators import apply, ceil_div, select
from rudac.errors import CompileError
from rudac.ir import dtypes
from rudac.ir.core import Value, constant
from rudac.ir.dtypes import I64, accumulator

MAX_STATEMENTS = 100_000

#: The flag that passes over the rest of the trip, or of the function. Every jump sets it.
_SKIP = "$skip"
#: The flag that also ends the innermost loop. `break` and `return` set it.
_STOP = "$stop"
#: The flag that ends every loop. `return` sets it.
_RETURNED = "$returned"


class _Target(NamedTuple):
    """The target of an assignment, whose subexpressions have been evaluated once."""

    read: Thunk
    write: Callable[[object], None]


@dataclass
class _Loop:
    node: ast.For | ast.While
    #: How many trips it has, if it is unrolled.
    trips: int = 0
    has_break: bool = False
    #: The variables that were unusable at a `break`, and at a `continue`.
    unset_at_break: set[str] = field(default_factory=set)
    unset_at_continue: set[str] = field(default_factory=set)


def _limit_statements(count: int) -> None:
    if count > MAX_STATEMENTS:
        raise CompileError(
            f"inlining and unrolling come to more than {MAX_STATEMENTS} statements", "loop with range instead"
        )


def _refuse_temporary(value: object) -> None:
    raise CompileError("cannot assign into a tile that has no name", "put the tile in a variable first")


def trace_body(frame: Frame, arguments: Mapping[str, object]) -> object:
    """Trace the frame's function on these arguments, and return its result."""
    for name, value in arguments.items():
        frame[name] = value
    frame[RESULT] = DEAD
    tracer = StatementTracer(frame)
    tracer.set_flags()
    tracer.block(frame.definition.source.tree.body)
    tracer.unless_skipped(partial(tracer.return_value, None))
    return usable(frame[RESULT], f"the result of '{frame.definition.name}'")


class StatementTracer(ExpressionTracer):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        #: The loops around the statement being traced, outermost first.
        self.loops: list[_Loop] = []

    def block(self, nodes: list[ast.stmt]) -> None:
        trace = current()
        for position, node in enumerate(nodes):
            if self._flag(_SKIP) is not False:
                self.unless_skipped(partial(self.block, nodes[position:]))
                return
            trace.statement_count += 1
            _limit_statements(trace.statement_count)
            self.visit(node)

    # Flags and branches

    def _flag(self, name: str) -> Condition:
        return as_condition(as_number(self.frame[name]))

    def set_flags(self, skip: object = False, stop: object = False, returned: object = False) -> None:
        self.frame[_SKIP] = skip
        self.frame[_STOP] = stop
        self.frame[_RETURNED] = returned

    def _is_dead(self, cells: Cells, cell: Cell) -> bool:
        """Whether nothing can read this cell after the branch, on the path that left `cells`."""
        owner, name = cell
        if owner is not self.frame:
            return False
        returned = unwrap_constant(cells[owner, _RETURNED])
        if name.startswith("$"):
            return name == RESULT and returned is False
        has_jumped = unwrap_constant(cells[owner, _SKIP]) is True
        return returned is True or (has_jumped and isinstance(cells.get(cell, UNSET), Unusable))

    def _branch(self, flag: Condition, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        if isinstance(flag, Value):
            control.branch(flag, then, otherwise, self._is_dead)
        elif flag:
            then()
        else:
            otherwise()

    def unless_skipped(self, body: Callable[[], None]) -> None:
        """Trace code that runs only if no jump has been taken. Each arm states what it knows of the flags."""

        def skipped() -> None:
            if self.loops:
                self.frame[_SKIP] = True
            else:
                # Outside a loop, the only jump is a return.
                self.set_flags(skip=True, stop=True, returned=True)

        def reached() -> None:
            self.set_flags()
            body()

        self._branch(self._flag(_SKIP), skipped, reached)

    def visit_If(self, node: ast.If) -> None:
        self._branch(self.condition(node.test), partial(self.block, node.body), partial(self.block, node.orelse))

    # Assignment

    def _target(self, node: ast.expr) -> _Target:
        if isinstance(node, ast.Name):
            return _Target(partial(self.visit, node), partial(self.frame.assign, node.id))
        if isinstance(node, ast.Attribute):
            owner = self.visit(node.value)
            return _Target(partial(get_attribute, owner, node.attr), partial(set_attribute, owner, node.attr))
        if isinstance(node, ast.Subscript):
            return self._item_target(node)
        return _Target(partial(self.visit, node), _refuse_temporary)

    def _item_target(self, node: ast.Subscript) -> _Target:
        container = self._target(node.value)
        owner = container.read()
        key = self.visit(node.slice)

        def write(value: object) -> None:
            if not is_tile(owner):
                containers.set_item(owner, key, value)
                return
            # A method called on the right of `+=` may have changed a field since it was read.
            tile = tiles.as_tile(container.read(), "assignment") if isinstance(node.value, ast.Attribute) else owner
            # A tile is a value: changing an item gives its variable a new tile.
            container.write(tiles.with_item(tile, key, value))

        return _Target(partial(containers.get_item, owner, key), write)

    def _assign(self, target: ast.expr, value: object) -> None:
        unpack(target, value, lambda part, item: self._target(part).write(item))

    def _right_side(self, statement: ast.stmt, evaluate: Thunk) -> object:
        self.assignment = Assignment(statement, self.loops[0].node if self.loops else None)
        try:
            return totals.unmark(evaluate())
        finally:
            self.assignment = None

    def visit_Assign(self, node: ast.Assign) -> None:
        is_unpacked = all(isinstance(target, ast.Tuple | ast.List) for target in node.targets)
        value = self._right_side(node, partial(self.consume if is_unpacked else self.visit, node.value))
        for target in node.targets:
            self._assign(target, value)
        self._warn_if_lost(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is None:
            return
        value = self._right_side(node, partial(self.visit, node.value))
        if is_number(value) and isinstance(node.annotation, ast.Name | ast.Attribute):
            if dtype := dtypes.lookup(self.visit(node.annotation)):
                value = coerce(value, dtype, "this variable")
        self._assign(node.target, value)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        target = self._target(node.target)
        left = target.read()
        right = self._right_side(node, partial(self.visit, node.value))
        if isinstance(left, Value) and left.dtype is I64 and isinstance(right, Value) and right.dtype.is_float:
            # This is a count that goes on as a running total of floats.
            right = convert(right, accumulator(right.dtype))
        if is_number(left) and not isinstance(node.target, ast.Subscript):
            left = totals.mark(left)
        target.write(totals.unmark(self._updated(OPERATORS[type(node.op)], left, right)))
        self._warn_if_lost(node)

    def _updated(self, name: str, left: object, right: object) -> object:
        if not is_program_tensor(left) or left.sizes:
            return operate_in_place(name, left, right)
        # As in NumPy, a scalar is replaced, and a tensor without axes changes in place.
        # Which of the two this is may depend on the path taken.
        array = replace(left, is_scalar=FALSE)

        def in_place() -> object:
            tensors.require_mutable(array)
            return operate_in_place(name, array, right)

        return self.choose(as_condition(left.is_scalar), partial(operate, name, left, right), in_place)

    def _warn_if_lost(self, node: ast.stmt) -> None:
        source = self.frame.definition.source
        name = lost_changes.changed_in_place(node)
        if name and is_tile(self.frame[name.id]) and node in lost_changes.find(source.tree):
            lost_changes.warn(name.id, source.locate(node, None))

    # Simple statements

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Pass(self, node: ast.Pass) -> None:
        pass

    def visit_Assert(self, node: ast.Assert) -> None:
        flag = self.condition(node.test)
        if flag is True:
            return
        message = to_python(self.visit(node.msg), "a message") if node.msg else f"'{ast.unparse(node.test)}' is false"
        if flag is False:
            raise CompileError(str(message))
        tensors.assert_that(flag, as_text(message))

    # Jumps

    def return_value(self, value: object) -> None:
        self.frame[RESULT] = value
        self.set_flags(skip=True, stop=True, returned=True)

    def visit_Return(self, node: ast.Return) -> None:
        value = self.visit(node.value) if node.value else None
        self.return_value(binding.conform_result(value, self.frame.definition.result_hint, self.frame.bindings))

    def _break(self) -> None:
        loop = self.loops[-1]
        loop.has_break = True
        loop.unset_at_break |= self.frame.unusable_names()
        self.set_flags(skip=True, stop=True)

    def visit_Break(self, node: ast.Break) -> None:
        self._break()

    def visit_Continue(self, node: ast.Continue) -> None:
        self.loops[-1].unset_at_continue |= self.frame.unusable_names()
        self.set_flags(skip=True)

    def _unset(self, names: set[str]) -> None:
        """A join passes over what was unset on a path that jumped, so it is unset again where that path lands."""
        for name in names:
            self.frame[name] = UNSET
        names.clear()

    # Loops

    @contextmanager
    def _inside_loop(self, node: ast.For | ast.While) -> Iterator[_Loop]:
        if node.orelse:
            raise CompileError("a loop cannot have an else clause", "set a flag before the break, and test it after")
        self.loops.append(_Loop(node))
        try:
            yield self.loops[-1]
        finally:
            self.loops.pop()
        returned = self.frame[_RETURNED]
        self.set_flags(skip=returned, stop=returned, returned=returned)

    def _run_time_loop(
        self, node: ast.stmt, bounds: list[Value], body: Callable[[Value], None], outputs: Callable[[], set[str]] = set
    ) -> bool:
        """Returns whether the loop can stop early. `outputs` gives the variables that it is certain to set."""
        stop: Condition = False

        def trip(index: Value) -> Condition:
            nonlocal stop
            self.set_flags()
            body(index)
            stop = self._flag(_STOP)
            self.set_flags(returned=self.frame[_RETURNED])
            return negate(stop)

        assigned: list[Cell] = [(self.frame, name) for name in assigned_names(node)]
        control.loop(bounds, trip, assigned, lambda: {(self.frame, name) for name in outputs()})
        return stop is not False

    def _range_loop(self, node: ast.For, span: RunTimeRange | range) -> None:
        start, stop, step = (as_index(bound, "a range's bound") for bound in (span.start, span.stop, span.step))
        # The IR's loops go up by a constant step. Any other loop counts its trips.
        is_direct = step.const is not None and step.const > 0
        if is_direct:
            bounds = [start, stop, step]
        else:
            trips = ceil_div(apply("sub", stop, start), select(apply("eq", step, 0), 1, step))
            bounds = [constant(0), select(apply("eq", step, 0), 0, trips), constant(1)]

        def body(index: Value) -> None:
            self._assign(node.target, index if is_direct else apply("add", start, apply("mul", index, step)))
            self.block(node.body)

        self._run_time_loop(node, bounds, body)

    def _unrolled_loop(self, node: ast.For, items: tuple[object, ...], loop: _Loop) -> None:
        def trip(item: object) -> None:
            self._assign(node.target, item)
            self.block(node.body)
            self.frame[_SKIP] = self.frame[_STOP]
            self._unset(loop.unset_at_continue)

        loop.trips = len(items)
        # Counting statements up to the limit would take many seconds, so a nest that is sure to pass it is refused now.
        most_trips = math.prod(outer.trips or 1 for outer in self.loops)
        if items and most_trips * len(node.body) > MAX_STATEMENTS:
            _limit_statements(certain_trips([(outer.node, outer.trips) for outer in self.loops]) * len(node.body))
        for item in items:
            self.unless_skipped(partial(trip, item))
        self._unset(loop.unset_at_break)

    def visit_For(self, node: ast.For) -> None:
        source = self.visit(node.iter)
        if isinstance(source, RunTimeRange | range):
            with self._inside_loop(node):
                self._range_loop(node, source)
        else:
            items = containers.items(source)
            with self._inside_loop(node) as loop:
                self._unrolled_loop(node, items, loop)

    def visit_While(self, node: ast.While) -> None:
        def body(index: Value) -> None:
            self._branch(self.condition(node.test), partial(self.block, node.body), self._break)

        with self._inside_loop(node) as loop:
            unset_before = self.frame.unusable_names()

            def outputs() -> set[str]:
                return unset_before - loop.unset_at_break if loop.has_break else set()

            if not self._run_time_loop(node, [constant(0), constant(I64.max), constant(1)], body, outputs):
                raise CompileError("this loop never ends", "give it a break, or a condition that its body changes")
            if not loop.has_break:
                # Only a return can have ended it.
                self.frame[_RETURNED] = True
