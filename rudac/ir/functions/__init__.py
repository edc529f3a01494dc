"""Moving host code into functions, and back out of them."""

from rudac.ir.functions.inlining import inline_calls, inline_for_fusion, simplify_calls
from rudac.ir.functions.outlining import Outliner

__all__ = ["Outliner", "inline_calls", "inline_for_fusion", "simplify_calls"]
