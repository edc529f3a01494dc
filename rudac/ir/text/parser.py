"""Text to IR, through `grammar.lark`."""

import json
import re
from functools import cache
from typing import Any

from lark import Lark, LarkError, Token, Tree

from rudac.errors import CompileError
from rudac.ir.core import Block, Function, Op, Program, Type, Value, buffer_type, constant, view_type
from rudac.ir.dtypes import BOOL, DType, by_name
from rudac.ir.verify import verify

#: A node of the parse tree. The grammar says which of its children are tokens and which are nodes.
Node = Any


@cache
def _grammar() -> Lark:
    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr")


def _invalid(token: Token, problem: str) -> CompileError:
    return CompileError(f"invalid IR text: line {token.line}: {problem}")


def _integer(token: Token, allowed: range, what: str) -> int:
    if not re.fullmatch(r"-?\d{1,20}", token) or int(token) not in allowed:
        raise _invalid(token, f"{token[:40]} does not fit {what}")
    return int(token)


def _json(token: Token) -> object:
    """The value of an attribute, or a program's name."""
    try:
        value = json.loads(token)
    except ValueError:
        raise _invalid(token, f"cannot read {token[:40]} as a string, a number or a list") from None
    return tuple(value) if isinstance(value, list) else value


def _tile_type(dtype: DType, sizes: Token, lanes: Token | None) -> Type:
    shape = tuple(_integer(sizes.update(value=size), range(1 << 63), "a tile's size") for size in sizes.split("x"))
    if lanes is None:
        return Type(dtype, shape)
    return Type(dtype, shape, lanes=_integer(lanes, range(len(shape)), "the tile's axes"))


def _type(tree: Node) -> Type:
    name, *details = tree.children
    dtype = by_name(name)
    if tree.data == "tile":
        return _tile_type(dtype, *details)
    if tree.data == "view":
        (rank,) = details
        return view_type(dtype, _integer(rank, range(1 << 16), "a view's rank"))
    return buffer_type(dtype) if tree.data == "buffer" else Type(dtype)


def _constant(tree: Node) -> Value:
    name, literal = tree.children
    dtype = by_name(name)
    if dtype.is_integer:
        return constant(_integer(literal, range(dtype.min, dtype.max + 1), name), dtype)
    if (literal in ("true", "false")) != (dtype is BOOL):
        raise _invalid(literal, f"{literal[:40]} does not fit {dtype}")
    return constant(literal == "true" if dtype is BOOL else float(literal), dtype)


class _Reader:
    def __init__(self) -> None:
        self.values: dict[str, Value] = {}
        self.functions: dict[str, Function] = {}

    def function(self, tree: Node) -> None:
        symbol, name, body = tree.children
        if symbol in self.functions:
            raise _invalid(symbol, f"{symbol} is defined twice")
        self.functions[symbol] = Function(str(_json(name)), self.block(body))
        self.values.clear()

    def attribute(self, token: Token) -> object:
        if token.type != "FUNCTION":
            return _json(token)
        if token not in self.functions:
            raise _invalid(token, f"{token} is not defined")
        return self.functions[token]

    def define(self, name: Token, value: Value) -> Value:
        if self.values.setdefault(str(name), value) is not value:
            raise _invalid(name, f"{name} is defined twice")
        return value

    def operand(self, node: Node) -> Value:
        if isinstance(node, Tree):
            return _constant(node)
        if node not in self.values:
            raise _invalid(node, f"{node} is not defined")
        return self.values[node]

    def param(self, tree: Node) -> Value:
        name, type = tree.children
        return self.define(name, Value(_type(type)))

    def block(self, tree: Node) -> Block:
        params, *ops = tree.children
        return Block([self.param(param) for param in params.children], [self.op(op) for op in ops])

    def op(self, tree: Node) -> Op:
        results, name, operands, attributes, types, *regions = tree.children
        pairs = (attribute.children for attribute in attributes.children)
        attrs = {str(key): self.attribute(value) for key, value in pairs}
        if len(attrs) != len(attributes.children):
            raise _invalid(name, "an attribute is given twice")
        op = Op(
            str(name),
            [self.operand(node) for node in operands.children],
            [_type(node) for node in types.children],
            attrs,
            [self.block(region) for region in regions],
        )
        if len(results.children) != len(op.results):
            raise _invalid(name, "each result needs one type")
        for token, result in zip(results.children, op.results, strict=True):
            self.define(token, result)
        return op


def parse(text: str) -> Program:
    """Read and verify a program."""
    try:
        tree: Node = _grammar().parse(text)
        *functions, name, body = tree.children
        reader = _Reader()
        for function in functions:
            reader.function(function)
        program = Program(str(_json(name)), reader.block(body))
        verify(program)
    except LarkError as error:
        raise CompileError(f"invalid IR text: {error}") from None
    except RecursionError:
        raise CompileError("invalid IR text: its regions nest too deeply") from None
    return program
