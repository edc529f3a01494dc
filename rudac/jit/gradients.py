"""`rd.grad` and `rd.vjp`."""

from collections.abc import Callable, Sequence

from rudac.dsl.declare.gradients import GradientDefinition
from rudac.errors import ArgumentError
from rudac.jit.kernel import Compiled, Kernel


class _Gradient(Kernel):
    __slots__ = ("_request",)

    def __init__(self, primal: Kernel, variables: str | tuple[str, ...], results: int, with_value: bool) -> None:
        super().__init__(primal._definition.function, "program")
        self._request = primal, variables, results, with_value
        self._definition = GradientDefinition(primal, variables, results, with_value)
        self.__name__ = self.__qualname__ = self._definition.name
        self.__doc__ = f"The gradients of '{primal._definition.name}' by {variables!r}."
        self.__signature__ = self._definition.signature

    def __reduce__(self) -> tuple[object, ...]:
        return _gradient, self._request


def _gradient(primal: Kernel, variables: str | tuple[str, ...], results: int, with_value: bool) -> Kernel:
    request = variables, results, with_value
    if request not in primal._gradients:
        primal._gradients[request] = _Gradient(primal, *request)
    return primal._gradients[request]


def _as_program(function: object, caller: str) -> Kernel:
    if not isinstance(function, Kernel) or function._definition.role != "program":
        remedy = "call it from an @rd.program that returns its results" if callable(function) else None
        raise ArgumentError(f"{caller} takes an @rd.program or an op, not {function!r}", remedy)
    return function


def _as_variables(names: object) -> str | tuple[str, ...]:
    if isinstance(names, str):
        return names
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"a gradient is taken by a parameter's name, or by a tuple of names, not {names!r}")
    return tuple(names)


def grad(program: Callable[..., object], names: str | Sequence[str], *, with_value: bool = False) -> Compiled:
    """A program with the same parameters, which returns the gradients of the one-element result by those named.

    One name gives one gradient, and a tuple of names a tuple. With `with_value`, the result itself comes before them.
    """
    return _gradient(_as_program(program, "rd.grad"), _as_variables(names), 0, bool(with_value))


def vjp(
    program: Callable[..., object], names: str | Sequence[str], *, with_value: bool = False, results: int | None = None
) -> Compiled:
    """Like `grad`, for results of any shape. It takes the gradient of each, or None for zeros, before the parameters.

    `results` is how many tensors the program returns, if its annotation and its `return` statements do not tell.
    """
    primal = _as_program(program, "rd.vjp")
    count = primal._definition.result_count if results is None else results
    if not isinstance(count, int) or count < 1:
        raise ArgumentError(f"rd.vjp needs one or more results, and '{primal._definition.name}' has {count!r}")
    return _gradient(primal, _as_variables(names), count, bool(with_value))
