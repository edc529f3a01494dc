"""The functions of native host code, and the state that each of them is handed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rudac.ir.dtypes import I64
from rudac.ir.native_host import HostState, Outcome
from rudac.lower.host.functions import Body
from rudac.lower.mlir.code import Code, Register, declared, types_of
from rudac.lower.mlir.pointers import load_word, store_word
from rudac.lower.mlir.syntax import braces, commas, quoted


class NativeCode(Code):
    """A function whose first parameter is the address of the `HostState`."""

    def __init__(self) -> None:
        super().__init__()
        self.state = self.fresh(I64)

    @contextmanager
    def while_loop(self, state: list[Register]) -> Iterator[None]:
        """A failure does not unwind. The code goes on, and launches nothing, and each loop ends after its next trip."""
        with super().while_loop(state):
            yield
            state[0] &= is_going_well(self)


def field_address(code: Code, name: str) -> Register:
    assert isinstance(code, NativeCode)
    return code.state + getattr(HostState, name).offset


def load_field(code: Code, name: str) -> Register:
    return load_word(field_address(code, name))


def store_field(code: Code, name: str, value: int | Register) -> None:
    store_word(field_address(code, name), code.integer(value))


def is_going_well(code: Code) -> Register:
    return load_field(code, "outcome").equals(int(Outcome.DONE))


class NativeLibrary:
    """Each function is written when it is first needed."""

    def __init__(self) -> None:
        #: The size of the code, in the units of `budget`.
        self.size = 0
        #: The names of the C functions that it calls, in the order of the state's `imports`.
        self.imports: list[str] = []
        self._functions: dict[str, tuple[list[Register], NativeCode, list[Register]]] = {}

    def define(self, name: str, like: Sequence[Register], body: Body) -> list[Register]:
        """Write a function that takes the state, and then values like these. Returns registers like its results."""
        if name not in self._functions:
            code = NativeCode()
            parameters = code.fresh_like(like)
            self._functions[name] = parameters, code, list(body(code, *parameters) or ())
            self.size += code.size
        _, _, results = self._functions[name]
        return results

    def call(self, code: Code, name: str, arguments: Sequence[Register], body: Body) -> list[Register]:
        assert isinstance(code, NativeCode)
        results = code.fresh_like(self.define(name, arguments, body))
        operands = [code.state, *arguments]
        function_type = f"({types_of(operands)}) -> ({types_of(results)})"
        code.emit(f"func.call @{quoted(name)}({commas(operands)}) : {function_type}", results)
        return results

    def imported(self, code: Code, name: str) -> Register:
        """The address of a function of the C library."""
        if name not in self.imports:
            self.imports.append(name)
        return load_word(load_field(code, "imports") + self.imports.index(name) * I64.itemsize)

    def definitions(self, attribute: str) -> list[str]:
        """LLVM does not optimise them. That would take long, and they are a small part of any call's time."""
        definitions = []
        for name, (parameters, code, results) in self._functions.items():
            header = (
                f"func.func private @{quoted(name)}({declared([code.state, *parameters])}) -> ({types_of(results)})"
            )
            attributes = f"{attribute}, no_inline, llvm.no_inline, llvm.optimize_none"
            ending = f"return {commas(results)} : {types_of(results)}" if results else "return"
            definitions.append(braces(f"{header} attributes {{{attributes}}}", str(code), ending))
        return definitions
