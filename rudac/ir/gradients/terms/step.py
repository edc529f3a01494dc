"""What the rule for an op is given."""

from dataclasses import dataclass

from rudac.errors import CompileError
from rudac.ir.accessors import View
from rudac.ir.core import Op, Value
from rudac.ir.gradients.activity import Activity
from rudac.ir.gradients.arrays import Arrays
from rudac.ir.gradients.counts import Counts
from rudac.ir.gradients.forward import Term
from rudac.ir.gradients.saving import Saved
from rudac.ir.gradients.scalars import Scalars
from rudac.ir.gradients.shadows import Shadows
from rudac.targets.machine import Machine


@dataclass
class Step:
    """The backward pass, at one op of the forward pass. The methods take that op's values and views."""

    op: Op
    arrays: Arrays
    scalars: Scalars
    counts: Counts
    machine: Machine
    _activity: Activity
    _saved: Saved
    _shadows: Shadows

    def is_active(self, view: View) -> bool:
        """Whether an input needs a term."""
        return self._activity.is_active(view.buffer, self.op)

    def add(self, view: View, term: Term) -> None:
        if not view.buffer.dtype.is_float:
            raise self.refusal("a value that has been through rd.bitcast")
        self._shadows.add(view, term)

    def before(self, view: View) -> View:
        """What it held when the op began."""
        return self._saved.get(self.op, view)

    def tensor(self, view: View) -> View:
        """What it held when the op had ended."""
        return self._saved.get(self.op, view, is_after=True)

    def scalar(self, value: Value) -> Value:
        return self.scalars(value)

    def refusal(self, what: str) -> CompileError:
        remedy = "move it into an @rd.program, and give that a backward pass with @program.defvjp"
        return CompileError(f"{what} has no gradient", remedy, self.op.location)
