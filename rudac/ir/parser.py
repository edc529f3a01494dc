"""Text to IR, through `grammar.lark`."""

import json
from functools import cache
from typing import Any

from lark import Lark, LarkError, Token, Tree

from rudac.errors import CompileError
from rudac.ir.core import Block, Op, Program, Type, Value, buffer_type, constant, view_type
from rudac.ir.dtypes import BOOL, by_name
from rudac.ir.verify import verify


@cache
def _grammar() -> Lark:
    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr")


def _type(tree: Tree[Any]) -> Type:
    dtype, *details = tree.children
    if tree.data == "tile":
        shape, lanes = details
        return Type(
            by_name(str(dtype)), tuple(map(int, str(shape).split("x"))), lanes=int(str(lanes)) if lanes else None
        )
    if tree.data == "view":
        return view_type(by_name(str(dtype)), int(str(details[0])))
    return buffer_type(by_name(str(dtype))) if tree.data == "buffer" else Type(by_name(str(dtype)))


def _constant(name: str, literal: str) -> Value:
    dtype = by_name(name)
    number = {"true": 1, "false": 0}[literal] if dtype is BOOL else float(literal) if dtype.is_float else int(literal)
    if not dtype.is_float and not dtype.min <= number <= dtype.max:
        raise ValueError(f"{literal} does not fit {dtype}")
    return constant(number, dtype)


class _Reader:
    def __init__(self) -> None:
        self.values: dict[str, Value] = {}

    def define(self, name: Token, value: Value) -> Value:
        if self.values.setdefault(str(name), value) is not value:
            raise ValueError(f"line {name.line}: {name} is defined twice")
        return value

    def operand(self, node: Any) -> Value:
        if isinstance(node, Tree):
            return _constant(*map(str, node.children))
        if node not in self.values:
            raise ValueError(f"line {node.line}: {node} is not defined")
        return self.values[node]

    def block(self, tree: Any) -> Block:
        params, *ops = tree.children
        values = [self.define(param.children[0], Value(_type(param.children[1]))) for param in params.children]
        return Block(values, [self.op(op) for op in ops])

    def op(self, tree: Any) -> Op:
        results, name, operands, attributes, types, *regions = tree.children
        attrs = {str(node.children[0]): json.loads(node.children[1]) for node in attributes.children}
        op = Op(
            str(name),
            [self.operand(node) for node in operands.children],
            [_type(node) for node in types.children],
            {key: tuple(value) if isinstance(value, list) else value for key, value in attrs.items()},
            [self.block(region) for region in regions],
        )
        if len(results.children) != len(op.results):
            raise ValueError(f"line {name.line}: each result needs one type")
        for token, result in zip(results.children, op.results, strict=True):
            self.define(token, result)
        return op


def parse(text: str) -> Program:
    """Read and verify a program."""
    try:
        name, body = _grammar().parse(text).children
        program = Program(json.loads(str(name)), _Reader().block(body))
    except (LarkError, KeyError, ValueError) as error:
        raise CompileError(f"invalid IR text: {error}") from None
    verify(program)
    return program
