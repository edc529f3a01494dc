"""An artifact as a Python function."""

from collections.abc import Mapping, Sequence
from typing import Any

from rudac.errors import ArgumentError
from rudac.runtime.artifacts import structure
from rudac.runtime.calls.direct import Run
from rudac.runtime.calls.watch import Watch
from rudac.runtime.interop import torch_compile
from rudac.runtime.interop.arrays import operand
from rudac.runtime.launcher import Launcher


class Loaded:
    """A loaded artifact. It takes the run-time arguments of the original, by position or by name.

    Those are tuples and structs where the original had them, or else all that is inside those, one by one.
    """

    def __init__(
        self, launcher: Launcher, bound: Mapping[str, object] | None = None, grid: tuple[object, object] | None = None
    ) -> None:
        """`grid` has the `cubes` and the `elements` that are bound."""
        self.signature = launcher.signature
        self._launcher = launcher
        self._bound = dict(bound or {})
        self._grid = grid
        self._parts = {part.name: part for part in self.signature.structure if part.kind != "parameter"}
        taken = structure.leaves(self._parts, self._bound).keys()
        self._free = [parameter for parameter in self.signature.parameters if parameter.name not in taken]
        self._flat_names = [parameter.name for parameter in self._free]
        #: The names of the other arguments, if any of them is a tuple or a struct.
        self._nested_names: list[str] = []
        if self._parts.keys() - self._bound.keys():
            self._nested_names = [part.name for part in self.signature.structure if part.name not in self._bound]
        self._state = self._start()

    def _start(self) -> tuple[Watch, Run]:
        watch = Watch()
        values = structure.leaves(self._parts, self._bound, watch)
        fixed = {
            at: values[parameter.name] if parameter.shape is None else operand(values[parameter.name], parameter.name)
            for at, parameter in enumerate(self.signature.parameters)
            if parameter.name in values
        }
        watch.add_operands(list(fixed.values()))
        return watch, self._launcher.bind(fixed)

    def _names_for(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[str]:
        is_nested = self._nested_names and any(map(structure.has_parts, (*args, *kwargs.values())))
        return self._nested_names if is_nested else self._flat_names

    def _wrong_arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> ArgumentError:
        given = ", ".join([f"{len(args)} by position", *map(repr, kwargs)])
        return ArgumentError(f"{self!r} needs each of its arguments once, but was given {given}")

    def _with_bound_grid(self, cubes: object, elements: object) -> tuple[object, object] | None:
        if cubes is None and elements is None:
            return self._grid
        if self._grid:
            raise ArgumentError(f"the grid of '{self.signature.name}' is already bound")
        return cubes, elements

    def __call__(self, /, *args: object, cubes: object = None, elements: object = None, **kwargs: object) -> Any:
        if torch_compile.is_compiling():
            return torch_compile.outside_graph(self.__call__, *args, cubes=cubes, elements=elements, **kwargs)
        names = self._names_for(args, kwargs)
        if kwargs or len(args) != len(names):
            by_name = names[len(args) :]
            if len(args) > len(names) or kwargs.keys() != set(by_name):
                raise self._wrong_arguments(args, kwargs)
            args = *args, *[kwargs[name] for name in by_name]
        if names is self._nested_names:
            values = structure.leaves(self._parts, dict(zip(names, args, strict=True)))
            if len(values) != len(self._free):
                raise ArgumentError(f"a part of a struct of '{self.signature.name}' is bound, so give the rest by name")
            args = tuple(values.values())
        operands = [
            value if parameter.shape is None else operand(value, parameter.name)
            for parameter, value in zip(self._free, args, strict=True)
        ]
        if self._grid:
            cubes, elements = self._with_bound_grid(cubes, elements) or self._grid
        watch, run = self._state
        if not watch.is_unchanged():
            watch, run = self._state = self._start()
        return run(operands, cubes, elements)

    def bind(self, /, *args: object, cubes: object = None, elements: object = None, **kwargs: object) -> "Loaded":
        """A function that takes the other arguments. These are checked and imported once, and kept alive."""
        names = self._names_for(args, kwargs)
        if len(args) > len(names) or not kwargs.keys() <= set(names[len(args) :]):
            raise self._wrong_arguments(args, kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        return Loaded(self._launcher, self._bound | given, self._with_bound_grid(cubes, elements))

    def __repr__(self) -> str:
        return f"{self.signature.name}({', '.join(self._nested_names or self._flat_names)})"
