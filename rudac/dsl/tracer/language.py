"""What the tracer needs from the layers above it, stated as an interface.

Tracing is recursive: a statement makes a call, which traces statements, and a builtin may call a user's function.
The files stay in one order because each step back up goes through the `Language`, which `builtins.table` fills in.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

from rudac.dsl.state.trace import current
from rudac.dsl.tracer.frames import Frame
from rudac.dsl.values.kinds import Receiver, TensorView
from rudac.ir.core import Value

#: Python code that takes traced values, and emits the IR for its result.
Rule = Callable[..., object]


class TensorOps(Protocol):
    """What operators and subscripts do to whole tensors, in a program."""

    def map_elements(self, rule: Rule, operands: Sequence[object]) -> TensorView:
        """A new tensor of the results of a rule for scalars. The operands broadcast."""

    def map_into(self, target: TensorView, rule: Rule, operands: Sequence[object]) -> None:
        """The same, written in place, as if every operand had been read first."""

    def copy(self, x: TensorView) -> TensorView: ...

    def assign(self, target: TensorView, value: object) -> None: ...

    def gather(self, x: TensorView, key: object) -> TensorView:
        """`x[key]`, for a subscript that has tensors, arrays or lists of indices in it."""

    def matmul(self, left: object, right: object) -> TensorView: ...


@dataclass(frozen=True)
class Language:
    #: The rule for each builtin, by the `id` of the Python callable, since a callee need not be hashable.
    builtins: Mapping[int, Rule]
    #: The classes whose public members are the attributes of each kind of value.
    scalar_methods: Callable[[Value], Receiver]
    tile_methods: Callable[[Value], Receiver]
    kernel_tensor_methods: Callable[[TensorView], Receiver]
    program_tensor_methods: Callable[[TensorView], Receiver]
    tensor_ops: TensorOps
    #: Traces the body of a frame's function on these arguments, and returns its result.
    trace_body: Callable[[Frame, Mapping[str, object]], object]


active_language: ContextVar[Language] = ContextVar("language")


def language() -> Language:
    current()  # Outside a trace, this raises the error.
    return active_language.get()
