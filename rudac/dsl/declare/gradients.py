"""What `rd.grad` and `rd.vjp` make of a program."""

import inspect
from functools import cached_property

from rudac.dsl.declare.annotations import Integer, Tensor
from rudac.dsl.declare.definitions import Decorated, Definition, struct_info
from rudac.dsl.declare.hints import Hint, is_struct_class
from rudac.errors import ArgumentError, Location
from rudac.ir.dtypes import DType


def may_hold_floats(hint: Hint) -> bool:
    """Whether an argument can be a float tensor, or have one in it."""
    if hint.kind == "tensor":
        elements = getattr(hint.of, "__bound__", hint.of)
        return elements.is_float if isinstance(elements, DType) else elements is not Integer
    if hint.kind == "class" and isinstance(hint.of, type):
        return not is_struct_class(hint.of) or any(map(may_hold_floats, struct_info(hint.of).hints.values()))
    return any(map(may_hold_floats, hint.parts))


def _check_variables(primal: Definition, names: tuple[str, ...]) -> None:
    choices = ", ".join(f"'{name}'" for name, hint in primal.hints.items() if may_hold_floats(hint))
    remedy = f"name some of {choices}" if choices else None
    if not names or len(set(names)) < len(names):
        raise ArgumentError(f"a gradient is taken by one or more different parameters, not {names!r}", remedy)
    for name in names:
        if name not in primal.hints:
            raise ArgumentError(f"'{primal.name}' has no parameter {name!r}", remedy)
        if not may_hold_floats(primal.hints[name]):
            remedy = "to learn a number, pass it as a tensor without axes" if not primal.hints[name].parts else remedy
            raise ArgumentError(f"'{name}' of '{primal.name}' holds no float tensor, so it has no gradient", remedy)


def _seed_names(primal: Definition, count: int) -> tuple[str, ...]:
    names = ["grad"] if count == 1 else [f"grad{number}" for number in range(count)]
    while any(name in primal.signature.parameters for name in names):
        names = [f"{name}_" for name in names]
    return tuple(names)


class GradientDefinition(Definition):
    """A program with the parameters of `primal`, after one for the gradient of each of its first `results`.

    With no such parameters it is `rd.grad`. `variables` is one name, for one gradient, or a tuple of them.
    """

    def __init__(self, primal: Decorated, variables: str | tuple[str, ...], results: int, with_value: bool) -> None:
        original = primal._definition
        super().__init__(original.function, "program")
        self.primal = primal
        self.variables = (variables,) if isinstance(variables, str) else variables
        _check_variables(original, self.variables)
        self.returns_tuple = with_value or not isinstance(variables, str)
        self.with_value = with_value
        self.seeds = _seed_names(original, results)
        self.name = f"{'vjp' if results else 'grad'}_{original.name}"

        parameters = list(original.signature.parameters.values())
        kind = min(parameters[0].kind, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        seeds = [inspect.Parameter(name, kind, annotation=Tensor | None) for name in self.seeds]
        self.signature = inspect.Signature([*seeds, *parameters])

    @cached_property
    def hints(self) -> dict[str, Hint]:
        return dict.fromkeys(self.seeds, Hint("tensor", optional=True)) | self.primal._definition.hints

    @property
    def result_count(self) -> int:
        return len(self.variables) + (max(len(self.seeds), 1) if self.with_value else 0)

    def locate(self, parameter: str, caller: Location | None = None) -> Location:
        return self.location if parameter in self.seeds else self.primal._definition.locate(parameter, caller)
