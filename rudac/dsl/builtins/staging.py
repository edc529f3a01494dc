"""The builtins that say when something is decided: at compile time, or by the host before any kernel runs."""

from typing import TypeVar

from rudac.dsl.declare.annotations import as_declared
from rudac.dsl.state.trace import require_program
from rudac.dsl.tracer.containers import items
from rudac.dsl.tracer.operations import truth
from rudac.dsl.values import specialise, tensors
from rudac.dsl.values.comptime import all_to_python, as_text, evaluate, to_python
from rudac.errors import CompileError

T = TypeVar("T")


def comptime(value: T) -> T:
    """The value, which must be known at compile time."""
    return as_declared(to_python(value, "the argument of rd.comptime"))


def static(value: T) -> T:
    """A size or scalar argument as a comptime value. Each new value compiles again."""
    return as_declared(specialise.static(value))


def static_assert(condition: object, message: str = "rd.static_assert failed") -> None:
    """Raise `CompileError` unless the comptime condition holds."""
    if not to_python(truth(condition), "the condition of rd.static_assert"):
        raise CompileError(str(message))


def unroll(*bounds: int) -> tuple[int, ...]:
    """Like `range`, but the loop is unrolled and its variable is comptime."""
    return as_declared(items(evaluate(range, *all_to_python(bounds, "a bound of rd.unroll"))))


def require(condition: object, message: str) -> None:
    """In a program: raise `ArgumentError`, before any kernel runs, unless the condition holds."""
    require_program("rd.require")
    tensors.require(truth(condition), as_text(to_python(message, "the message")))
