"""The variables of one call, and the names that it reads from Python."""

import builtins
from typing import TypeVar

from rudac.dsl.declare.definitions import Definition
from rudac.dsl.state.guards import MISSING
from rudac.dsl.state.log import Place
from rudac.dsl.state.namespaces import closure_contents, read_global
from rudac.dsl.state.trace import current
from rudac.dsl.tracer import naming
from rudac.dsl.values.comptime import evaluate_guarded, from_python
from rudac.dsl.values.kinds import UNSET, Bindings, Unusable, usable
from rudac.errors import CompileError, Location

#: The variable that holds a function's result. The tracer's own variables start with `$`, so no user can name one.
RESULT = "$return"


class Frame:
    """One inlined call. Its variables are cells of the trace."""

    def __init__(self, definition: Definition, bindings: Bindings, caller: Location | None) -> None:
        current().guards.log.add_lookup(Place.DEFINITION, definition)
        self.definition = definition
        self.bindings = bindings
        self.caller = caller
        code = definition.function.__code__
        self.locals = {*code.co_varnames, *code.co_cellvars}
        self._closure_names = code.co_freevars

    def __getitem__(self, name: str) -> object:
        return current().cells.get((self, name), UNSET)

    def __setitem__(self, name: str, value: object) -> None:
        current().cells[self, name] = value

    def assign(self, name: str, value: object) -> None:
        """Set a variable as the source does. Errors then call a tensor by that name."""
        self[name] = naming.after_variable(value, name, self.definition.function.__code__.co_filename)

    def unusable_names(self) -> set[str]:
        """The variables that cannot be read here."""
        return {name for name in self.locals if isinstance(self[name], Unusable)}

    def close(self) -> None:
        cells = current().cells
        for name in [name for owner, name in cells if owner is self]:
            del cells[self, name]

    def read(self, name: str) -> object:
        """Look a name up as Python does: in the locals, the closure, the globals and then the builtins."""
        if name in self.locals:
            return usable(self[name], f"'{name}'")
        function = self.definition.function
        if name in self._closure_names:
            value = evaluate_guarded(closure_contents, function, name)
        else:
            value = read_global(function.__globals__, name)
            value = from_python(getattr(builtins, name, MISSING) if value is MISSING else value)
        if value is MISSING:
            known = [*self.locals, *self._closure_names, *function.__globals__]
            raise CompileError(f"'{name}' is not defined", naming.suggestion(name, known))
        if not isinstance(value, TypeVar):
            return value
        if value not in self.bindings:
            raise CompileError(f"the type variable '{name}' is not bound here", "use it in a parameter's annotation")
        return self.bindings[value]
