"""Expressions. `visit` sets the source location, and refuses every node that has no method here."""

import ast
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import numpy as np

from rudac.dsl.state.context import current
from rudac.dsl.tracer import calls, control, objects
from rudac.dsl.tracer.frames import Frame
from rudac.dsl.values import tensors, totals
from rudac.dsl.values.comptime import Text, consult, is_run_time, limit_items, run, to_python
from rudac.dsl.values.merging import Struct, usable
from rudac.dsl.values.typing_rules import List
from rudac.errors import CompileError, Location
from rudac.ir.core import Value
from rudac.ir.dtypes import BOOL

OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "shl", ast.RShift: "shr"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.Invert: "not", ast.USub: "neg", ast.UAdd: "pos"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}

_UNSUPPORTED: dict[type, tuple[str, str | None]] = {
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


def too_deep(location: Location | None) -> CompileError:
    return CompileError(
        "this code nests too deeply to compile",
        "split a long expression into statements, and write a long chain of branches or early returns as a loop",
        location,
    )


def _compare(operator: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(operator, ast.Is | ast.IsNot):
        return objects.identical(left, right) == isinstance(operator, ast.Is)
    if isinstance(operator, ast.In | ast.NotIn):
        found = objects.contains(right, left)
        return found if isinstance(operator, ast.In) else objects.negate(found)
    return objects.operate(OPERATORS[type(operator)], left, right)


def unpack(target: ast.expr, value: Any, store: Callable[[Any, Any], None]) -> None:
    """Spread a value over a target that may be a tuple. `store` takes each innermost target and its value."""
    if not isinstance(target, ast.Tuple | ast.List):
        return store(target, value)
    parts, count = objects.items(value), len(target.elts)
    star = next((at for at, part in enumerate(target.elts) if isinstance(part, ast.Starred)), None)
    if star is not None and len(parts) >= count - 1:
        rest = len(parts) - (count - star - 1)
        parts = (*parts[:star], parts[star:rest], *parts[rest:])
    if len(parts) != count:
        if isinstance(value, tensors.Shape):
            raise tensors.rank_error(value.memory, f"unpacking {count} sizes")
        raise CompileError(f"cannot unpack {len(parts)} values into {count} names")
    for part, item in zip(target.elts, parts, strict=True):
        unpack(part.value if isinstance(part, ast.Starred) else part, item, store)


class Expressions:
    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self._comprehension: ChainMap[str, Any] = ChainMap()
        #: The assignment whose right side is being traced, and the outermost loop around it.
        self._assignment: tuple[ast.stmt, ast.stmt | None] | None = None

    def visit(self, node: ast.expr | ast.stmt) -> Any:
        if type(node) is ast.Constant:
            return node.value
        builder = current().builder
        outer, builder.location = builder.location, self.frame.definition.source.locate(node, self.frame.caller)
        try:
            method = getattr(self, f"visit_{type(node).__name__}", None)
            if method is None:
                what, remedy = _UNSUPPORTED.get(type(node), (f"'{type(node).__name__.lower()}'", None))
                raise CompileError(f"{what} is not supported in a kernel or program", remedy)
            return method(node)
        except CompileError as error:
            error.location = error.location or builder.location
            raise
        except RecursionError:
            raise too_deep(builder.location) from None
        finally:
            builder.location = outer

    def choose(self, flag: bool | Value, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        """The value of one arm. Only the chosen arm runs."""
        if isinstance(flag, bool):
            return yes() if flag else no()
        frame, name = self.frame, f"${flag.serial}"
        control.branch(
            flag, lambda: frame.__setitem__(name, yes()), lambda: frame.__setitem__(name, no()), lambda *_: False
        )
        return usable(current().cells.pop((frame, name)), "this expression")

    def condition(self, node: ast.expr) -> bool | Value:
        """An expression of which only the truth matters, so the operands of `and` and `or` may differ in type."""
        if isinstance(node, ast.BoolOp):
            return objects.truth(self._short_circuit(node.op, node.values, self.condition))
        return objects.truth(self.visit(node))

    def _short_circuit(self, operator: ast.boolop, nodes: list[ast.expr], evaluate: Callable[[ast.expr], Any]) -> Any:
        first = evaluate(nodes[0])
        if len(nodes) == 1:
            return first
        flag, is_or = objects.truth(first), isinstance(operator, ast.Or)
        decided = is_or if isinstance(first, Value) and first.dtype is BOOL else first
        arms = [lambda: self._short_circuit(operator, nodes[1:], evaluate), lambda: decided]
        return self.choose(flag, *(arms[::-1] if is_or else arms))

    def consume(self, node: ast.expr) -> Any:
        """An expression that is used up at once. Only here does a generator mean the same as its elements."""
        return self.visit_ListComp(node) if isinstance(node, ast.GeneratorExp) else self.visit(node)

    def _sequence(self, nodes: Sequence[ast.expr], of_call: bool = False) -> tuple[Any, ...]:
        values: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += objects.items(self.consume(node.value))
                limit_items(len(values))
            else:
                values.append(self.consume(node) if of_call else self.visit(node))
        return tuple(values)

    def _marked_if_total(self, node: ast.expr, value: Any) -> Any:
        if self._assignment and totals.can_start(value) and totals.place(node) in totals.fed_back(*self._assignment):
            return totals.marked(value)
        return value

    def visit_Name(self, node: ast.Name) -> Any:
        if any(self._comprehension.maps) and node.id in self._comprehension:
            return self._comprehension[node.id]
        value = self.frame.read(node.id)
        return self._marked_if_total(node, value) if node.id in self.frame.locals else value

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.frame[node.target.id] = value = self.visit(node.value)
        return value

    def visit_Tuple(self, node: ast.Tuple) -> Any:
        return self._sequence(node.elts)

    def visit_List(self, node: ast.List) -> Any:
        return List(self._sequence(node.elts))

    def visit_Set(self, node: ast.Set) -> Any:
        return run(lambda: frozenset(to_python(self._sequence(node.elts), "a set's element")))

    def visit_Dict(self, node: ast.Dict) -> Any:
        if None in node.keys:
            raise CompileError("** in a dict is not supported in a kernel or program")
        pairs = [self._sequence([key, value]) for key, value in zip(node.keys, node.values, strict=True) if key]
        return run(lambda: dict(to_python(pair, "a dict's entry", "use a tuple or a struct") for pair in pairs))

    def visit_JoinedStr(self, node: ast.JoinedStr) -> Any:
        parts = self._sequence(node.values)
        limit_items(sum(len(part if isinstance(part, str) else part.template) for part in parts))
        return Text.join(parts) if is_run_time(parts) else "".join(parts)

    def visit_FormattedValue(self, node: ast.FormattedValue) -> Any:
        value = self.visit(node.value)
        conversion = f"!{chr(node.conversion)}" if node.conversion > 0 else ""
        specification = to_python(self.visit(node.format_spec), "a format") if node.format_spec else ""
        field = f"{{{conversion}:{specification}}}"
        if isinstance(value, Value) and value.const is None:
            run(lambda: field.format(np.zeros(value.shape, value.dtype.numpy)[()]))
            return Text(field, (value,))
        return consult(field.format, to_python(value, "a formatted value"))

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.visit(node.value)
        value = objects.get_attribute(owner, node.attr)
        return self._marked_if_total(node, value) if isinstance(owner, Struct) else value

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        return objects.get_item(self.visit(node.value), self.visit(node.slice))

    def visit_Slice(self, node: ast.Slice) -> Any:
        return slice(*(part and self.visit(part) for part in (node.lower, node.upper, node.step)))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return objects.negate(self.condition(node.operand))
        return objects.operate(OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return objects.operate(OPERATORS[type(node.op)], self.visit(node.left), self.visit(node.right))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._short_circuit(node.op, node.values, self.visit)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return self.choose(self.condition(node.test), lambda: self.visit(node.body), lambda: self.visit(node.orelse))

    def visit_Compare(self, node: ast.Compare) -> Any:
        def chain(left: Any, at: int) -> Any:
            right = self.visit(node.comparators[at])
            result = _compare(node.ops[at], left, right)
            if at + 1 == len(node.ops):
                return result
            return self.choose(objects.truth(result), lambda: chain(right, at + 1), lambda: False)

        return chain(self.visit(node.left), 0)

    def visit_Call(self, node: ast.Call) -> Any:
        callee = self.visit(node.func)
        if (callee is any or callee is all) and len(node.args) == 1 and not node.keywords:
            if isinstance(node.args[0], ast.GeneratorExp):
                return self._search(node.args[0], decisive=callee is any)
        args, kwargs = self._sequence(node.args, of_call=True), dict[str, Any]()
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            if not keyword.arg and not isinstance(value, MappingProxyType):
                raise CompileError("** needs a dict")
            given = {keyword.arg: value} if keyword.arg else value
            if kwargs.keys() & given.keys():
                raise CompileError("a keyword is given twice")
            kwargs.update(given)
        return calls.call(callee, args, kwargs)

    @contextmanager
    def _trips(self, generators: list[ast.comprehension]) -> Iterator[Iterator[None]]:
        """A comprehension's scope, and an iterator that binds its variables for each element in turn."""

        def store(target: ast.expr, value: Any) -> None:
            if not isinstance(target, ast.Name):
                raise CompileError("a comprehension's target must be a name")
            self._comprehension[target.id] = value

        def trips(clauses: list[ast.comprehension]) -> Iterator[None]:
            if not clauses:
                yield
                return
            items = objects.items(self.consume(clauses[0].iter))
            current().items += len(items)
            limit_items(current().items, "the comprehensions of one kernel or program")
            for item in items:
                unpack(clauses[0].target, item, store)
                if all(to_python(self.condition(test), "a comprehension's condition") for test in clauses[0].ifs):
                    yield from trips(clauses[1:])

        outer, self._comprehension = self._comprehension, self._comprehension.new_child()
        try:
            yield trips(generators)
        finally:
            self._comprehension = outer

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        with self._trips(node.generators) as trips:
            return List(self.visit(node.elt) for _ in trips)

    def _search(self, node: ast.GeneratorExp, decisive: bool) -> bool | Value:
        """`any` or `all` of a generator: no element is evaluated after one whose truth is `decisive`."""
        result: bool | Value = not decisive
        arms = [lambda: decisive, lambda: self.condition(node.elt)]
        with self._trips(node.generators) as trips:
            for _ in trips:
                result = objects.truth(self.choose(result, *(arms if decisive else arms[::-1])))
        return result
