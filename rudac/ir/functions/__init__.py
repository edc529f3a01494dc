"""Moving host code into functions, and back out of them."""

from rudac.ir.functions.inlining import copy_program, inline_calls, inline_for_fusion, simplify_calls
from rudac.ir.functions.outlining import Outliner

__all__ = ["Outliner", "copy_program", "inline_calls", "inline_for_fusion", "simplify_calls"]
