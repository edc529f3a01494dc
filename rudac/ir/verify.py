"""Checks a program against the table of ops, and checks the scoping of its values."""

from rudac.errors import CompileError
from rudac.ir.accessors import Launch, calls
from rudac.ir.core import Block, Function, Op, Program, Value
from rudac.ir.ops import OPS, Attribute, Level, OpDef

_LEVEL_NAMES = {Level.HOST: "program", Level.TILE: "kernel", Level.UNIT: "unit kernel", Level.ELEMENT: "tensor_map"}
_TYPE_NAMES = {
    bool: "true or false",
    int: "an integer",
    str: "a string",
    tuple: "a list of integers",
    Function: "a function",
}


def _has_type(value: object, expected: type) -> bool:
    if expected is tuple:
        return isinstance(value, tuple) and all(_has_type(item, int) for item in value)
    # To Python, a bool is an int.
    return isinstance(value, expected) and isinstance(value, bool) == (expected is bool)


def _value_problem(value: object, attribute: Attribute) -> str | None:
    if not _has_type(value, attribute.type):
        return f"needs {_TYPE_NAMES[attribute.type]} for '{attribute.name}', not {value!r}"
    if attribute.choices and value not in attribute.choices:
        return f"needs one of {attribute.choices} for '{attribute.name}', not {value!r}"
    return None


def _attribute_problem(op: Op, definition: OpDef) -> str | None:
    if not op.attrs and not definition.attributes:
        return None
    declared = {attribute.name: attribute for attribute in definition.attributes}
    for name, value in op.attrs.items():
        if name not in declared:
            return f"has no attribute '{name}'"
        if problem := _value_problem(value, declared[name]):
            return problem
    for attribute in definition.attributes:
        if attribute.required and attribute.name not in op.attrs:
            return f"needs the attribute '{attribute.name}'"
    return None


def _type_problem(op: Op, definition: OpDef) -> str | None:
    is_empty = any(result.type.is_tile and min(result.shape) <= 0 for result in op.results)
    try:
        if not is_empty and definition.rule(op):
            return None
    except (IndexError, ValueError):
        pass
    operands = ", ".join(str(value.type) for value in op.args)
    results = ", ".join(str(value.type) for value in op.results)
    return f"cannot take ({operands}) with {op.attrs} and give ({results})"


def _problem(op: Op, level: Level, visible: set[Value]) -> str | None:
    definition = OPS.get(op.name)
    if definition is None or level not in definition.level:
        return f"is not an op of a {_LEVEL_NAMES[level]}"
    if any(arg.const is None and arg not in visible for arg in op.args):
        return "uses a value that is not in scope"
    if len(op.regions) != definition.regions:
        return f"takes {definition.regions} region(s), not {len(op.regions)}"
    if level is not Level.HOST and op.regions and any(result.type.memory for result in op.results):
        return "cannot carry a buffer in a kernel"
    return _attribute_problem(op, definition) or _type_problem(op, definition)


def _level_inside(op: Op, level: Level) -> Level:
    if op.name == "tensor_map":
        return Level.ELEMENT
    if op.name != "launch":
        return level
    return Level.TILE if Launch(op).units is None else Level.UNIT


def _verify_block(block: Block, level: Level, visible: set[Value]) -> None:
    """`visible` has the values that are in scope. It is as it was when this returns."""
    if not block.ops or [op for op in block.ops if op.name == "yield"] != [block.terminator]:
        raise CompileError("invalid IR: a block must end with its only yield")
    visible.update(block.params)
    for op in block.ops:
        for region in op.regions:
            _verify_block(region, _level_inside(op, level), visible)
        if problem := _problem(op, level, visible):
            raise CompileError(f"invalid IR: '{op.name}' {problem}", location=op.location)
        visible.update(op.results)
    visible.difference_update(block.params, *(op.results for op in block.ops))


def _verify_body(body: Program) -> None:
    _verify_block(body.body, Level.HOST, set())
    if not all(param.type.is_scalar or param.type.is_buffer for param in body.body.params):
        raise CompileError("invalid IR: a program takes only scalars and buffers")
    if isinstance(body, Function):
        if not all(value.type.is_scalar for value in body.body.yields):
            raise CompileError("invalid IR: a function yields only scalars")
    elif not all(value.type.is_view for value in body.body.yields):
        raise CompileError("invalid IR: a program yields only views")


def verify(program: Program) -> None:
    """Raise `CompileError` unless the program and the functions that it reaches are valid."""
    pending = [program]
    seen = {program}
    for body in pending:
        _verify_body(body)
        for call in calls(body):
            if call.callee not in seen:
                seen.add(call.callee)
                pending.append(call.callee)
