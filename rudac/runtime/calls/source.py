"""Writing a function in Python. No name or text of a user's enters its source: each is a constant."""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any


@lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    module = compile(text, "<rudac>", "exec")
    return next(constant for constant in module.co_consts if isinstance(constant, CodeType))


class Source:
    """`names` are its globals."""

    def __init__(self, **names: object) -> None:
        # `rd.profile` passes over the frames of rudac's own modules.
        self._globals: dict[str, object] = {"__name__": __name__, **names}
        self._lines: list[str] = []

    def constant(self, value: object) -> str:
        name = f"c{len(self._globals)}"
        self._globals[name] = value
        return name

    def add(self, *lines: str) -> None:
        self._lines += lines

    def function(self, parameters: str) -> FunctionType:
        text = "\n    ".join([f"def call{parameters}:", *self._lines])
        return FunctionType(_compiled(text), self._globals)

    def function_like(self, name: str, parameters: Sequence[inspect.Parameter]) -> Callable[..., Any]:
        """A function with these parameters, which the lines know as v0, v1 and so on."""
        stand_ins = [inspect.Parameter(f"v{at}", parameter.kind) for at, parameter in enumerate(parameters)]
        function = self.function(str(inspect.Signature(stand_ins)))
        code = function.__code__
        names = (
            *(parameter.name for parameter in parameters),
            *(f".{name}" for name in code.co_varnames[len(parameters) :]),
        )
        function.__code__ = code.replace(co_varnames=names)
        function.__qualname__ = name
        defaulted = [parameter for parameter in parameters if parameter.default is not parameter.empty]
        by_keyword = [parameter for parameter in defaulted if parameter.kind is parameter.KEYWORD_ONLY]
        function.__defaults__ = tuple(parameter.default for parameter in defaulted[: len(defaulted) - len(by_keyword)])
        function.__kwdefaults__ = {parameter.name: parameter.default for parameter in by_keyword}
        return function
