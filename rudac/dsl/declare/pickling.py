"""Pickling what a decorator has made, where no name leads to it: a closure, say, or a function under another name."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pickle import PicklingError, UnpicklingError
from types import CellType, FunctionType, ModuleType
from typing import Protocol

from rudac.dsl.declare import bytecode, source

_METADATA = "__name__", "__qualname__", "__module__", "__doc__"


class _Qualified(Protocol):
    __qualname__: str


def is_named(value: _Qualified) -> bool:
    """Whether the object's module and qualified name lead to it, which is how pickle finds a function."""
    found: object = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


@dataclass
class _Call:
    """Unpickles as the result of a call."""

    function: Callable[..., object]
    args: tuple[object, ...]

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self.function, self.args


def portable(value: object) -> object:
    """What to pickle in the value's place. As for any function, the code is not saved, but found in its module."""
    if isinstance(value, ModuleType):
        return _Call(import_module, (value.__name__,))
    if not isinstance(value, FunctionType) or is_named(value):
        return value
    code = value.__code__
    module = value.__globals__.get("__name__")
    if getattr(sys.modules.get(str(module)), "__dict__", None) is not value.__globals__:
        raise PicklingError(f"cannot pickle '{value.__qualname__}', because its module '{module}' cannot be imported")
    cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
    closure = {name: portable(cell.cell_contents) for name, cell in cells}
    attributes = {name: getattr(value, name) for name in (*_METADATA, "__annotations__", "__kwdefaults__")}
    attributes |= {name: portable(held) for name, held in vars(value).items()}
    defaults = value.__defaults__ and tuple(map(portable, value.__defaults__))
    return _Call(_rebuild_function, (module, code.co_qualname, code.co_firstlineno, closure, defaults, attributes))


def _rebuild_function(
    module_name: str,
    name: str,
    line: int,
    closure: dict[str, object],
    defaults: tuple[object, ...] | None,
    attributes: dict[str, object],
) -> FunctionType:
    namespace = vars(import_module(module_name))
    filename = namespace.get("__file__") or ""
    text = "".join(source.versions(filename, namespace)[0])
    codes = [code for code in bytecode.compiled(text, filename, None) if code.co_qualname == name]
    if len(codes) > 1:
        codes = [code for code in codes if code.co_firstlineno == line]
    if len(codes) != 1 or set(codes[0].co_freevars) != closure.keys():
        raise UnpicklingError(f"cannot find the function '{name}' that was pickled in the module '{module_name}'")
    (code,) = codes
    cells = tuple(CellType(closure[variable]) for variable in code.co_freevars)
    function = FunctionType(code, namespace, None, defaults, cells)
    for attribute, value in attributes.items():
        setattr(function, attribute, value)
    return function
