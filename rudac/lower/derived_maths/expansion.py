"""The pass that replaces each derived op by its formula."""

from rudac.ir.core import Program, Value
from rudac.ir.dtypes import accumulator
from rudac.ir.ops import DERIVED
from rudac.ir.rewriter import rewrite
from rudac.ir.transforms.broadcasting import Arithmetic
from rudac.lower.derived_maths import elementary, floats, gamma
from rudac.lower.derived_maths.terms import Term

FORMULAS = elementary.FORMULAS | floats.FORMULAS | gamma.FORMULAS


def expand_derived_maths(program: Program) -> None:
    """A 16-bit float goes through the formula as an f32, and is rounded once. Only `nextafter` needs its own type."""
    results: dict[Value, Value] = {}
    for op, rewriter in rewrite(program.body):
        op.args = [results.get(arg, arg) for arg in op.args]
        if op.name in DERIVED:
            emit, dtype = Arithmetic(rewriter), op.result.dtype
            working = dtype if op.name == "nextafter" else accumulator(dtype)
            terms = [Term(emit, arg).cast(working) for arg in op.args]
            results[op.result] = FORMULAS[op.name](*terms).cast(dtype).value
            rewriter.erase()
