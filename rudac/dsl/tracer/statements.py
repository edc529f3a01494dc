"""Statements. The IR has no jumps, so `break`, `continue` and `return` set flags that guard what follows.

`$skip` passes over the rest of the trip or function, `$stop` also ends the loop, and `$returned` ends every loop.
"""

import ast
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rudac.dsl.declare import binding
from rudac.dsl.state.context import Cell, current, program_builder
from rudac.dsl.tracer import control, lost_changes, objects
from rudac.dsl.tracer.control import UNSET
from rudac.dsl.tracer.expressions import OPERATORS, Expressions, unpack
from rudac.dsl.tracer.frames import Frame
from rudac.dsl.values import tensors, tiles, totals
from rudac.dsl.values import typing_rules as rules
from rudac.dsl.values.comptime import Range, to_python
from rudac.dsl.values.merging import DEAD, Cells, Unusable, usable
from rudac.dsl.values.operators import apply, ceil_div, select
from rudac.dsl.values.typing_rules import known
from rudac.errors import CompileError
from rudac.ir import dtypes
from rudac.ir.core import Value, constant

MAX_STATEMENTS = 100_000

#: Reads and writes the target of an assignment, whose subexpressions have been evaluated once.
Place = tuple[Callable[[], Any], Callable[[Any], None]]


@dataclass
class _Loop:
    """`trips` counts those that are unrolled. For each kind of jump, it has the variables that were unset at one."""

    node: ast.For | ast.While
    trips: int = 0
    breaks: bool = False
    unset_at_break: set[str] = field(default_factory=set)
    unset_at_continue: set[str] = field(default_factory=set)


def _limit_statements(count: int) -> None:
    if count > MAX_STATEMENTS:
        raise CompileError(
            f"inlining and unrolling come to more than {MAX_STATEMENTS} statements", "loop with range instead"
        )


def _assigned(node: ast.stmt) -> list[str]:
    return [part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]


def _certain_trips(loops: list[_Loop]) -> int:
    """How often the innermost body is sure to be traced. A loop counts if each trip reaches the same inner loops."""
    trips, inner, bounds = 1, None, list[ast.AST]()
    for loop in reversed(loops):
        node, names = loop.node, {part.id for part in bounds if isinstance(part, ast.Name)}
        jumps = any(isinstance(part, ast.Break | ast.Continue | ast.Return) for part in ast.walk(node))
        is_plain = not any(isinstance(part, ast.Attribute | ast.Call | ast.Subscript) for part in bounds)
        is_steady = is_plain and names.isdisjoint(_assigned(node)) and (inner is None or inner in node.body)
        if jumps or not (is_steady and isinstance(node, ast.For) and loop.trips):
            break
        trips, inner, sources = trips * loop.trips, node, [node.iter]
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func).rpartition(".")[2] == "unroll":
            sources = node.iter.args
        bounds += [part for source in sources for part in ast.walk(source)]
    return trips


class Statements(Expressions):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self.loops: list[_Loop] = []

    def function(self, arguments: dict[str, Any]) -> Any:
        definition = self.frame.definition
        for name, value in {**arguments, "$return": DEAD}.items():
            self.frame[name] = value
        self._flags(False, False, False)
        self.block(definition.source.tree.body)
        self._unless_skipped(lambda: self._return(None))
        return usable(self.frame["$return"], f"the result of '{definition.name}'")

    def block(self, nodes: list[ast.stmt]) -> None:
        trace = current()
        for at, node in enumerate(nodes):
            if known(self.frame["$skip"]) is not False:
                return self._unless_skipped(partial(self.block, nodes[at:]))
            trace.statements += 1
            _limit_statements(trace.statements)
            self.visit(node)

    def _flags(self, skip: Any, stop: Any, returned: Any) -> None:
        self.frame["$skip"], self.frame["$stop"], self.frame["$returned"] = skip, stop, returned

    def _is_dead(self, cells: Cells, cell: Cell) -> bool:
        owner, name = cell
        if owner is not self.frame:
            return False
        returned = known(cells[owner, "$returned"])
        if name.startswith("$"):
            return name == "$return" and returned is False
        return returned is True or (
            known(cells[owner, "$skip"]) is True and isinstance(cells.get(cell, UNSET), Unusable)
        )

    def _branch(self, flag: bool | Value, yes: Callable[[], None], no: Callable[[], None]) -> None:
        if isinstance(flag, bool):
            return yes() if flag else no()
        control.branch(flag, yes, no, self._is_dead)

    def _unless_skipped(self, body: Callable[[], None]) -> None:
        def skipped() -> None:
            self._flags(True, *((self.frame["$stop"], self.frame["$returned"]) if self.loops else (True, True)))

        def reached() -> None:
            self._flags(False, False, False)
            body()

        self._branch(known(self.frame["$skip"]), skipped, reached)

    # Assignment

    def _place(self, target: ast.expr) -> Place:
        if isinstance(target, ast.Name):
            return partial(self.visit, target), partial(self.frame.__setitem__, target.id)
        if isinstance(target, ast.Attribute):
            owner = self.visit(target.value)
            return partial(objects.get_attribute, owner, target.attr), partial(
                objects.set_attribute, owner, target.attr
            )
        if not isinstance(target, ast.Subscript):
            return partial(self.visit, target), self._refuse_temporary
        read, write = self._place(target.value)
        owner, key = read(), self.visit(target.slice)

        def store(value: Any) -> None:
            # A tile is a value: changing an item gives its variable a new tile.
            if rules.is_tile(owner):
                # A method called on the right of `+=` may have changed the field since it was read.
                write(tiles.with_item(read() if isinstance(target.value, ast.Attribute) else owner, key, value))
            else:
                objects.set_item(owner, key, value)

        return partial(objects.get_item, owner, key), store

    @staticmethod
    def _refuse_temporary(value: Any) -> None:
        raise CompileError("cannot assign into a tile that has no name", "put the tile in a variable first")

    def _assign(self, target: ast.expr, value: Any) -> None:
        unpack(target, value, lambda part, item: self._place(part)[1](item))

    def _right_side(self, node: ast.stmt, evaluate: Callable[[], Any]) -> Any:
        self._assignment = node, self.loops[0].node if self.loops else None
        try:
            return totals.unmarked(evaluate())
        finally:
            self._assignment = None

    def visit_Assign(self, node: ast.Assign) -> None:
        unpacked = all(isinstance(target, ast.Tuple | ast.List) for target in node.targets)
        value = self._right_side(node, partial(self.consume if unpacked else self.visit, node.value))
        for target in node.targets:
            self._assign(target, value)
        self._warn_if_lost(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            value = self._right_side(node, partial(self.visit, node.value))
            if rules.is_number(value) and isinstance(node.annotation, ast.Name | ast.Attribute):
                dtype = dtypes.lookup(self.visit(node.annotation))
                value = rules.assign(value, dtype, "this variable") if dtype else value
            self._assign(node.target, value)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        read, write = self._place(node.target)
        left, right = read(), self._right_side(node, partial(self.visit, node.value))
        if isinstance(left, Value) and left.dtype is dtypes.I64 and isinstance(right, Value) and right.dtype.is_float:
            # A count that goes on as a total of floats.
            right = rules.convert(right, dtypes.accumulator(right.dtype))
        if rules.is_number(left) and not isinstance(node.target, ast.Subscript):
            left = totals.marked(left)
        write(totals.unmarked(self._update(OPERATORS[type(node.op)], left, right)))
        self._warn_if_lost(node)

    def _update(self, name: str, left: Any, right: Any) -> Any:
        """As in NumPy, a scalar is replaced, and a tensor without axes changes in place."""
        if not objects.has_tensors(left) or left.sizes:
            return objects.update(name, left, right)

        def in_place() -> Any:
            tensor = replace(left, is_scalar=tensors.FALSE)
            tensor.require_mutable()
            return objects.update(name, tensor, right)

        return self.choose(known(left.is_scalar), lambda: objects.operate(name, left, right), in_place)

    def _warn_if_lost(self, node: ast.stmt) -> None:
        source = self.frame.definition.source
        if (name := lost_changes.changed(node)) and rules.is_tile(self.frame[name.id]):
            if node in lost_changes.find(source.tree):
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
        program_builder("assert on a run-time value")
        tensors.require(flag, str(message))

    def _return(self, value: Any) -> None:
        self.frame["$return"] = value
        self._flags(True, True, True)

    def visit_Return(self, node: ast.Return) -> None:
        value, hint = node.value and self.visit(node.value), self.frame.definition.result_hint
        self._return(binding.result(value, hint, self.frame.bindings))

    def visit_If(self, node: ast.If) -> None:
        self._branch(self.condition(node.test), partial(self.block, node.body), partial(self.block, node.orelse))

    # Loops

    def visit_Break(self, node: ast.AST | None = None) -> None:
        self.loops[-1].breaks = True
        self.loops[-1].unset_at_break |= self.frame.unset()
        self._flags(True, True, False)

    def visit_Continue(self, node: ast.Continue) -> None:
        self.loops[-1].unset_at_continue |= self.frame.unset()
        self._flags(True, False, False)

    def _forget(self, names: set[str]) -> None:
        """A join passes over what was unset on a path that jumped, so it is unset again where that path lands."""
        for name in names:
            self.frame[name] = UNSET
        names.clear()

    def _loop(self, node: ast.For | ast.While, run: Callable[[_Loop], None]) -> None:
        if node.orelse:
            raise CompileError("a loop cannot have an else clause", "set a flag before the break, and test it after")
        self.loops.append(loop := _Loop(node))
        try:
            run(loop)
        finally:
            self.loops.pop()
        returned = self.frame["$returned"]
        self._flags(returned, returned, returned)

    def _repeat(
        self, node: ast.stmt, bounds: list[Value], body: Callable[[Value], None], outputs: Callable[[], set[str]] = set
    ) -> Any:
        """A run-time loop. Returns whether its last trace could stop early."""
        stops = []

        def trip(index: Value) -> Any:
            self._flags(False, False, False)
            body(index)
            stops.append(known(self.frame["$stop"]))
            self._flags(False, False, self.frame["$returned"])
            return objects.negate(stops[-1])

        assigned = [(self.frame, name) for name in _assigned(node)]
        control.loop(bounds, trip, assigned, lambda: [(self.frame, name) for name in outputs()])
        return stops[-1] is not False

    def _unroll(self, node: ast.For, items: tuple[Any, ...], loop: _Loop) -> None:
        def trip(item: Any) -> None:
            self._assign(node.target, item)
            self.block(node.body)
            self.frame["$skip"] = self.frame["$stop"]
            self._forget(loop.unset_at_continue)

        # Counting up to the limit would take many seconds.
        loop.trips = len(items)
        if math.prod(outer.trips or 1 for outer in self.loops) * len(node.body) > MAX_STATEMENTS and items:
            _limit_statements(_certain_trips(self.loops) * len(node.body))
        for item in items:
            self._unless_skipped(partial(trip, item))
        self._forget(loop.unset_at_break)

    def _count(self, node: ast.For, span: Range | range, loop: _Loop) -> None:
        start, stop, step = (rules.index(bound, "a range's bound") for bound in (span.start, span.stop, span.step))
        direct = step.const is not None and step.const > 0
        if direct:
            bounds = [start, stop, step]
        else:
            trips = ceil_div(apply("sub", stop, start), select(apply("eq", step, 0), 1, step))
            bounds = [constant(0), select(apply("eq", step, 0), 0, trips), constant(1)]

        def body(index: Value) -> None:
            self._assign(node.target, index if direct else apply("add", start, apply("mul", index, step)))
            self.block(node.body)

        self._repeat(node, bounds, body)

    def visit_For(self, node: ast.For) -> None:
        source = self.visit(node.iter)
        if isinstance(source, Range | range):
            self._loop(node, partial(self._count, node, source))
        else:
            self._loop(node, partial(self._unroll, node, objects.items(source)))

    def visit_While(self, node: ast.While) -> None:
        def body(index: Value) -> None:
            self._branch(self.condition(node.test), partial(self.block, node.body), self.visit_Break)

        def run(loop: _Loop) -> None:
            unset = self.frame.unset()
            bounds = [constant(0), constant(dtypes.I64.max), constant(1)]
            if not self._repeat(node, bounds, body, lambda: unset - loop.unset_at_break if loop.breaks else set()):
                raise CompileError("this loop never ends", "give it a break, or a condition that its body changes")
            if not loop.breaks:
                self.frame["$returned"] = True

        self._loop(node, run)
