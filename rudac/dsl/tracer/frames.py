"""The variables of one call, and the names that it reads from Python."""

import builtins
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from rudac.dsl.declare.definitions import Definition
from rudac.dsl.declare.hints import Bindings
from rudac.dsl.state.context import current
from rudac.dsl.state.guards import MISSING
from rudac.dsl.tracer.control import UNSET
from rudac.dsl.values.comptime import admit, run
from rudac.dsl.values.merging import Unusable, usable
from rudac.errors import CompileError, Location

_UNCHANGING = ("rudac", "math", "numpy")


def read_member(cls: type, name: str) -> Any:
    """What a class or one of its bases defines, or `MISSING`. It is checked again as a global is."""
    for base in cls.__mro__:
        is_fixed = base.__module__.partition(".")[0] in (*_UNCHANGING, "builtins", "typing")
        member = vars(base).get(name, MISSING) if is_fixed else current().guards.read_name(vars(base), name, base)
        if isinstance(member, FunctionType) and not is_fixed and name != "__init__":
            # Tools that reload a module replace the code of its plain methods in place.
            current().guards.observe(getattr, member, "__code__")
        if member is not MISSING:
            return member
    return MISSING


def _cell_contents(function: Any, at: int) -> Any:
    return function.__closure__[at].cell_contents


def read_global(namespace: dict[str, Any], name: str) -> Any:
    """A module's variable, or `MISSING`. It is checked again at each launch unless it belongs to a library."""
    if namespace.get("__name__", "").partition(".")[0] in _UNCHANGING:
        return namespace.get(name, MISSING)
    return current().guards.read_name(namespace, name)


def read_module(module: ModuleType, name: str) -> Any:
    value = read_global(vars(module), name)
    if value is MISSING and module.__name__ == "rudac":
        import difflib  # Only this error needs it.

        near = " or ".join(f"rd.{other}" for other in difflib.get_close_matches(name, module.__all__, cutoff=0.75))
        raise CompileError(
            f"rudac has no attribute '{name}'",
            f"did you mean {near}?" if near else "a reduction is a method, as in t.sum(), and abs is Python's own",
        )
    return run(lambda: current().guards.observe(getattr, module, name)) if value is MISSING else admit(value)


class Frame:
    """A frame's variables are cells of the trace. Names that start with `$` are the tracer's own."""

    def __init__(self, definition: Definition, bindings: Bindings, caller: Location | None) -> None:
        self.definition = definition
        self.bindings = bindings
        self.caller = caller
        code = definition.function.__code__
        self.locals = {*code.co_varnames, *code.co_cellvars}
        self._closure = code.co_freevars

    def __getitem__(self, name: str) -> Any:
        return current().cells.get((self, name), UNSET)

    def __setitem__(self, name: str, value: Any) -> None:
        current().cells[self, name] = value

    def unset(self) -> set[str]:
        """The variables that cannot be read here."""
        return {name for name in self.locals if isinstance(self[name], Unusable)}

    def close(self) -> None:
        cells = current().cells
        for cell in [cell for cell in cells if cell[0] is self]:
            del cells[cell]

    def read(self, name: str) -> Any:
        if name in self.locals:
            return usable(self[name], f"'{name}'")
        if name in self._closure:
            # A guard that held the cell would keep alive whatever owns the function.
            function, at = self.definition.function, self._closure.index(name)
            value = run(lambda: current().guards.observe(_cell_contents, function, at))
        else:
            value = read_global(self.definition.function.__globals__, name)
            value = admit(getattr(builtins, name, MISSING) if value is MISSING else value)
        if value is MISSING:
            raise CompileError(f"'{name}' is not defined")
        if isinstance(value, TypeVar) and value not in self.bindings:
            raise CompileError(f"the type variable '{name}' is not bound here", "use it in a parameter's annotation")
        return self.bindings[value] if isinstance(value, TypeVar) else value
