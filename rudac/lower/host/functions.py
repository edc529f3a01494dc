"""Defining and calling the functions of host code."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rudac.ir.dtypes import DType
from rudac.lower.mlir.code import Code, Register, declared, types_of
from rudac.lower.mlir.syntax import braces, commas, quoted

#: Once two targets' functions are inlined, IREE merges their like blocks, and its jumps corrupt what they differ in.
NEVER_INLINE = "inlining_policy = #util.inline.never"


class Function(NamedTuple):
    parameters: list[Register]
    body: Code
    results: list[Register]

    def definition(self, name: str, *attributes: str) -> str:
        """It is public, because IREE crashes on a private function that returns one value twice."""
        header = f"util.func public @{quoted(name)}({declared(self.parameters)}) -> ({types_of(self.results)})"
        ending = f"util.return {commas(self.results)} : {types_of(self.results)}" if self.results else "util.return"
        return braces(f"{header} attributes {{{commas([NEVER_INLINE, *attributes])}}}", str(self.body), ending)


def call(code: Code, name: str, arguments: Sequence[Register], result_types: Iterable[DType] = ()) -> list[Register]:
    results = [code.fresh(dtype) for dtype in result_types]
    function_type = f"({types_of(arguments)}) -> ({types_of(results)})"
    code.emit(f"util.call @{quoted(name)}({commas(arguments)}) : {function_type}", results)
    return results
