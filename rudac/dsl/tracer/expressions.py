"""Expressions. `visit` sets the source location, and refuses every node that has no method here or in `statements`."""

import ast
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from rudac.dsl.state.trace import current
from rudac.dsl.tracer import calls, containers, control, naming, operations
from rudac.dsl.tracer.analyses.recurrences import dotted_name, recurrent_names
from rudac.dsl.tracer.attributes import get_attribute
from rudac.dsl.tracer.frames import Frame
from rudac.dsl.tracer.operations import negate, operate, truth
from rudac.dsl.tracer.tensor_dispatch import is_program_tensor
from rudac.dsl.values import accesses, totals
from rudac.dsl.values.comptime import all_to_python, evaluate, evaluate_operator, limit_items, to_python
from rudac.dsl.values.kinds import Condition, List, RunTimeText, Shape, StructValue, rank_error, usable
from rudac.errors import CompileError, Location
from rudac.ir.core import Value
from rudac.ir.dtypes import BOOL

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.LShift: "shl",
    ast.RShift: "shr",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.Invert: "not",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}

#: What errors call some of the nodes that are refused, and the remedy.
_UNSUPPORTED: dict[type[ast.AST], tuple[str, str | None]] = {
    ast.Lambda: ("lambda", "define an @rd.func outside this function"),
    ast.FunctionDef: ("a nested def", "define an @rd.func outside this function"),
    ast.Raise: ("raise", "use rd.static_assert, or rd.require in a program"),
    ast.Global: ("global", "a kernel changes only its Mut parameters"),
    ast.Nonlocal: ("nonlocal", "a kernel changes only its Mut parameters"),
    ast.Delete: ("del", None),
    ast.ImportFrom: ("import", "import at the top of the file"),
    ast.Import: ("import", "import at the top of the file"),
    ast.GeneratorExp: ("a generator that is not used up at once", "write a list comprehension"),
    ast.Starred: ("* in this place", None),
}

_MAY_MAKE_TENSORS = frozenset({ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.Subscript})

#: Traces some code, and returns its value.
Thunk = Callable[[], object]


class Assignment(NamedTuple):
    statement: ast.stmt
    outermost_loop: ast.stmt | None


def too_deep(location: Location | None) -> CompileError:
    return CompileError(
        "this code nests too deeply to compile",
        "split a long expression into statements, and write a long chain of branches or early returns as a loop",
        location,
    )


def _compare(operator: ast.cmpop, left: object, right: object) -> object:
    if isinstance(operator, ast.Is):
        return operations.identical(left, right)
    if isinstance(operator, ast.IsNot):
        return not operations.identical(left, right)
    if isinstance(operator, ast.In):
        return operations.contains(right, left)
    if isinstance(operator, ast.NotIn):
        return negate(operations.contains(right, left))
    return operate(OPERATORS[type(operator)], left, right)


def unpack(target: ast.expr, value: object, store: Callable[[ast.expr, object], None]) -> None:
    """Spread a value over a target that may be a tuple. `store` takes each innermost target and its value."""
    if not isinstance(target, ast.Tuple | ast.List):
        store(target, value)
        return
    items = list(containers.items(value))
    count = len(target.elts)
    for position, part in enumerate(target.elts):
        if isinstance(part, ast.Starred) and len(items) >= count - 1:
            starred = slice(position, position + len(items) - (count - 1))
            items[starred] = [tuple(items[starred])]
    if len(items) != count:
        if isinstance(value, Shape):
            raise rank_error(value.tensor, f"unpacking {count} sizes")
        raise CompileError(f"cannot unpack {len(items)} values into {count} names")
    for part, item in zip(target.elts, items, strict=True):
        unpack(part.value if isinstance(part, ast.Starred) else part, item, store)


class ExpressionTracer:
    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        #: The assignment whose right side is being traced.
        self.assignment: Assignment | None = None
        self._comprehension_variables: ChainMap[str, object] = ChainMap()

    def visit(self, node: ast.expr | ast.stmt) -> object:
        if type(node) is ast.Constant:
            return node.value
        builder = current().builder
        outer_location = builder.location
        builder.location = self.frame.definition.source.locate(node, self.frame.caller)
        try:
            method = getattr(self, f"visit_{type(node).__name__}", None)
            if method is None:
                what, remedy = _UNSUPPORTED.get(type(node), (f"'{type(node).__name__.lower()}'", None))
                raise CompileError(f"{what} is not supported in a kernel or program", remedy)
            if type(node) not in _MAY_MAKE_TENSORS:
                return method(node)
            first_buffer = current().buffer_count + 1
            return naming.after_expression(method(node), builder.location, first_buffer)
        except CompileError as error:
            error.location = error.location or builder.location
            raise
        except RecursionError:
            raise too_deep(builder.location) from None
        finally:
            builder.location = outer_location

    def consume(self, node: ast.expr) -> object:
        """An expression that is used up at once. Only here does a generator mean the same as its elements."""
        return self.visit_ListComp(node) if isinstance(node, ast.GeneratorExp) else self.visit(node)

    # Names, attributes and subscripts

    def _mark_if_total(self, node: ast.expr, value: object) -> object:
        if self.assignment and totals.can_mark(value) and dotted_name(node) in recurrent_names(*self.assignment):
            return totals.mark(value)
        return value

    def visit_Name(self, node: ast.Name) -> object:
        variables = self._comprehension_variables
        # Looking in a `ChainMap` is slow, and it is mostly empty.
        if any(variables.maps) and node.id in variables:
            return variables[node.id]
        value = self.frame.read(node.id)
        return self._mark_if_total(node, value) if node.id in self.frame.locals else value

    def visit_NamedExpr(self, node: ast.NamedExpr) -> object:
        value = self.visit(node.value)
        self.frame.assign(node.target.id, value)
        return value

    def visit_Attribute(self, node: ast.Attribute) -> object:
        owner = self.visit(node.value)
        value = get_attribute(owner, node.attr)
        return self._mark_if_total(node, value) if isinstance(owner, StructValue) else value

    def visit_Subscript(self, node: ast.Subscript) -> object:
        return containers.get_item(self.visit(node.value), self.visit(node.slice))

    def visit_Slice(self, node: ast.Slice) -> slice:
        return slice(*(self.visit(part) if part else None for part in (node.lower, node.upper, node.step)))

    # Containers and strings

    def _sequence(self, nodes: Sequence[ast.expr], visit: Callable[[ast.expr], object]) -> tuple[object, ...]:
        values: list[object] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += containers.items(self.consume(node.value))
                limit_items(len(values))
            else:
                values.append(visit(node))
        return tuple(values)

    def visit_Tuple(self, node: ast.Tuple) -> tuple[object, ...]:
        return self._sequence(node.elts, self.visit)

    def visit_List(self, node: ast.List) -> List:
        return List(self._sequence(node.elts, self.visit))

    def visit_Set(self, node: ast.Set) -> object:
        return evaluate(frozenset, all_to_python(self._sequence(node.elts, self.visit), "a set's element"))

    def visit_Dict(self, node: ast.Dict) -> object:
        if None in node.keys:
            raise CompileError("** in a dict is not supported in a kernel or program")
        entries = [
            (self.visit(key), self.visit(value)) for key, value in zip(node.keys, node.values, strict=True) if key
        ]
        return evaluate(dict, [to_python(entry, "a dict's entry", "use a tuple or a struct") for entry in entries])

    def visit_JoinedStr(self, node: ast.JoinedStr) -> str | RunTimeText:
        parts = [part if isinstance(part, RunTimeText) else str(part) for part in map(self.visit, node.values)]
        strings = [part.template if isinstance(part, RunTimeText) else part for part in parts]
        limit_items(sum(map(len, strings)))
        return RunTimeText.join(parts) if any(isinstance(part, RunTimeText) for part in parts) else "".join(strings)

    def visit_FormattedValue(self, node: ast.FormattedValue) -> object:
        value = self.visit(node.value)
        conversion = f"!{chr(node.conversion)}" if node.conversion > 0 else ""
        specification = to_python(self.visit(node.format_spec), "a format") if node.format_spec else ""
        field = f"{{{conversion}:{specification}}}"
        if isinstance(value, Value) and value.const is None:
            # A format that does not suit the type is refused now, on a sample.
            evaluate(field.format, np.zeros(value.shape, value.dtype.numpy)[()])
            return RunTimeText(field, (value,))
        if is_program_tensor(value):
            evaluate(field.format, np.zeros((1,) * value.rank, value.dtype.alone.numpy)[()])
            return RunTimeText(field, (accesses.readable(value),))
        return evaluate_operator(field.format, to_python(value, "a formatted value"))

    # Operators

    def visit_UnaryOp(self, node: ast.UnaryOp) -> object:
        if isinstance(node.op, ast.Not):
            return negate(self.condition(node.operand))
        return operate(OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_BinOp(self, node: ast.BinOp) -> object:
        return operate(OPERATORS[type(node.op)], self.visit(node.left), self.visit(node.right))

    def visit_Compare(self, node: ast.Compare) -> object:
        def chain(left: object, position: int) -> object:
            right = self.visit(node.comparators[position])
            result = _compare(node.ops[position], left, right)
            if position + 1 == len(node.ops):
                return result
            return self.choose(truth(result), lambda: chain(right, position + 1), lambda: False)

        return chain(self.visit(node.left), 0)

    # Conditional expressions

    def choose(self, flag: Condition, then: Thunk, otherwise: Thunk) -> object:
        """The value of one arm. Only the chosen arm runs."""
        if isinstance(flag, bool):
            return then() if flag else otherwise()
        temporary = f"${flag.serial}"

        def assign(arm: Thunk) -> None:
            self.frame[temporary] = arm()

        control.branch(flag, partial(assign, then), partial(assign, otherwise))
        return usable(current().cells.pop((self.frame, temporary)), "this expression")

    def condition(self, node: ast.expr) -> Condition:
        """An expression of which only the truth matters, so the operands of `and` and `or` may differ in type."""
        if isinstance(node, ast.BoolOp):
            return truth(self._short_circuit(node.op, node.values, self.condition))
        return truth(self.visit(node))

    def _short_circuit(
        self, operator: ast.boolop, nodes: list[ast.expr], visit: Callable[[ast.expr], object]
    ) -> object:
        first = visit(nodes[0])
        if len(nodes) == 1:
            return first
        flag = truth(first)
        # Where a boolean decides the result, it is known to be true, or false.
        is_boolean = isinstance(first, Value) and first.dtype is BOOL
        rest = partial(self._short_circuit, operator, nodes[1:], visit)
        if isinstance(operator, ast.Or):
            return self.choose(flag, lambda: True if is_boolean else first, rest)
        return self.choose(flag, rest, lambda: False if is_boolean else first)

    def visit_BoolOp(self, node: ast.BoolOp) -> object:
        return self._short_circuit(node.op, node.values, self.visit)

    def visit_IfExp(self, node: ast.IfExp) -> object:
        return self.choose(self.condition(node.test), partial(self.visit, node.body), partial(self.visit, node.orelse))

    # Calls

    def _keywords(self, nodes: list[ast.keyword]) -> dict[str, object]:
        keywords: dict[str, object] = {}
        for node in nodes:
            value = self.visit(node.value)
            if node.arg:
                given = {node.arg: value}
            elif isinstance(value, MappingProxyType):
                given = dict(value)
            else:
                raise CompileError("** needs a dict")
            if keywords.keys() & given.keys():
                raise CompileError("a keyword is given twice")
            keywords.update(given)
        return keywords

    def visit_Call(self, node: ast.Call) -> object:
        callee = self.visit(node.func)
        if (callee is any or callee is all) and len(node.args) == 1 and not node.keywords:
            if isinstance(node.args[0], ast.GeneratorExp):
                return self._any_or_all(node.args[0], is_any=callee is any)
        return calls.call(callee, self._sequence(node.args, self.consume), self._keywords(node.keywords))

    # Comprehensions, which are unrolled

    @contextmanager
    def _comprehension_scope(self) -> Iterator[None]:
        outer = self._comprehension_variables
        self._comprehension_variables = outer.new_child()
        try:
            yield
        finally:
            self._comprehension_variables = outer

    def _bind_comprehension_variable(self, target: ast.expr, value: object) -> None:
        if not isinstance(target, ast.Name):
            raise CompileError("a comprehension's target must be a name")
        self._comprehension_variables[target.id] = value

    def _trips(self, clauses: list[ast.comprehension]) -> Iterator[None]:
        """Binds the variables of the clauses for each element in turn."""
        if not clauses:
            yield
            return
        clause, *inner = clauses
        items = containers.items(self.consume(clause.iter))
        current().item_count += len(items)
        limit_items(current().item_count, "the comprehensions of one kernel or program")
        for item in items:
            unpack(clause.target, item, self._bind_comprehension_variable)
            if all(to_python(self.condition(test), "a comprehension's condition") for test in clause.ifs):
                yield from self._trips(inner)

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> List:
        with self._comprehension_scope():
            return List(self.visit(node.elt) for _ in self._trips(node.generators))

    def _any_or_all(self, node: ast.GeneratorExp, is_any: bool) -> Condition:
        """As in Python, no element is evaluated after one that decides the result."""
        result: Condition = not is_any
        element = partial(self.condition, node.elt)
        with self._comprehension_scope():
            for _ in self._trips(node.generators):
                if is_any:
                    result = truth(self.choose(result, lambda: True, element))
                else:
                    result = truth(self.choose(result, element, lambda: False))
        return result
