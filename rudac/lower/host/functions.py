"""Defining and calling the functions of host code, and the globals that they share."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from rudac.ir.dtypes import DType
from rudac.lower.host.virtual_machine import HostCode, VmList
from rudac.lower.mlir.code import Code, Register, declared, types_of
from rudac.lower.mlir.syntax import braces, commas, quoted, type_name
from rudac.targets.machine import Machine

#: Once two targets' functions are inlined, IREE merges their like blocks, and its jumps corrupt what they differ in.
_NEVER_INLINE = "inlining_policy = #util.inline.never"

#: Writes a function's body. It takes the code and then each parameter, and returns the results if there are any.
Body = Callable[..., Sequence[Register] | None]


class VmFunction(NamedTuple):
    parameters: list[Register]
    body: Code
    results: list[Register]

    @classmethod
    def write(cls, parameter_types: Iterable[DType], body: Body) -> "VmFunction":
        code = HostCode()
        parameters = [code.fresh(dtype) for dtype in parameter_types]
        return cls(parameters, code, list(body(code, *parameters) or ()))

    def definition(self, name: str, *attributes: str) -> str:
        """It is public, because IREE crashes on a private function that returns one value twice."""
        header = f"util.func public @{quoted(name)}({declared(self.parameters)}) -> ({types_of(self.results)})"
        ending = f"util.return {commas(self.results)} : {types_of(self.results)}" if self.results else "util.return"
        return braces(f"{header} attributes {{{commas([_NEVER_INLINE, *attributes])}}}", str(self.body), ending)


def call(code: Code, name: str, arguments: Sequence[Register], result_types: Iterable[DType] = ()) -> list[Register]:
    results = [code.fresh(dtype) for dtype in result_types]
    function_type = f"({types_of(arguments)}) -> ({types_of(results)})"
    code.emit(f"util.call @{quoted(name)}({commas(arguments)}) : {function_type}", results)
    return results


def name_for_target(name: str, machine: Machine) -> str:
    return f"{name}${machine.driver}"


class Functions(Protocol):
    def call(self, code: Code, name: str, arguments: Sequence[Register], body: Body) -> list[Register]:
        """Call the function of that name, which `body` writes if this is its first call."""


class Library:
    """The functions and globals that a module's entry points use. Each is written when it is first needed.

    IREE's time for a function grows with the square of its branches. So what branches is written once, here, and the
    program's own code is mostly arithmetic and calls. A module runs one call at a time, so globals can hold its state.
    """

    def __init__(self) -> None:
        #: The size of the code, in the units of `budget`.
        self.size = 0
        self._globals: dict[str, str] = {}
        self._imports: dict[str, str] = {}
        self._functions: dict[str, VmFunction] = {}

    def call(self, code: Code, name: str, arguments: Sequence[Register], body: Body) -> list[Register]:
        """A name always stands for one function. A dot keeps it apart from those of the entry points."""
        name = f"rudac.{name}"
        if name not in self._functions:
            self._functions[name] = VmFunction.write([argument.dtype for argument in arguments], body)
            self.size += self._functions[name].body.size
        return call(code, name, arguments, [result.dtype for result in self._functions[name].results])

    def call_import(self, code: Code, name: str, arguments: Sequence[Register], fallback: Body) -> list[Register]:
        """Call "module.function". If the runner has no such module, the `fallback` runs in its place."""
        substitute = VmFunction.write([argument.dtype for argument in arguments], fallback)
        substitute_name = f"__without.{name}"
        self._functions[substitute_name] = substitute
        header = f"util.func private @{quoted(name)}({declared(substitute.parameters)})"
        attribute = f"vm.fallback = @{quoted(substitute_name)}"
        self._imports[name] = f"{header} -> ({types_of(substitute.results)}) attributes {{{attribute}}}"
        return call(code, name, arguments, [result.dtype for result in substitute.results])

    def load(self, code: Code, name: str, dtype: DType, create: Callable[[Code], Register]) -> Register:
        """A global, whose value is created as the module is loaded."""
        typed = f"@{quoted(f'rudac.{name}')} : {type_name(dtype)}"
        if name not in self._globals:
            initialiser = HostCode()
            initialiser.emit(f"util.global.store {create(initialiser)}, {typed}")
            definition = braces("util.initializer", str(initialiser), "util.return")
            self._globals[name] = f"util.global private {typed}\n{definition}"
        return code.value(f"util.global.load {typed}", dtype)

    def load_list(self, code: Code, name: str, dtype: DType, length: int = 0) -> VmList:
        """A list that lasts as long as the module."""
        register = self.load(
            code, name, VmList.type_of(dtype), lambda code: VmList.create(code, dtype, length).register
        )
        return VmList(register, dtype)

    def __str__(self) -> str:
        functions = (function.definition(name) for name, function in self._functions.items())
        return "\n".join([*self._imports.values(), *self._globals.values(), *functions])
