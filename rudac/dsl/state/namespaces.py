"""Reading the variables of modules and the members of classes, with a guard on each that could change."""

from collections.abc import Mapping
from types import FunctionType

from rudac.dsl.state.guards import MISSING
from rudac.dsl.state.trace import current

#: The packages whose modules are taken never to change, and so need no guards.
_FIXED_MODULES = ("rudac", "math", "numpy")
#: The same, for classes.
_FIXED_CLASSES = (*_FIXED_MODULES, "builtins", "typing")


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def read_global(namespace: Mapping[str, object], name: str) -> object:
    """A module's variable, or `MISSING`."""
    if _package(namespace.get("__name__")) in _FIXED_MODULES:
        return namespace.get(name, MISSING)
    return current().guards.read_name(namespace, name)


def read_member(cls: type, name: str) -> object:
    """What a class or one of its bases defines, or `MISSING`."""
    for base in cls.__mro__:
        if _package(base.__module__) in _FIXED_CLASSES:
            member = vars(base).get(name, MISSING)
        else:
            member = current().guards.read_name(vars(base), name, owner=base)
            if isinstance(member, FunctionType) and name != "__init__":
                # Tools that reload a module replace the code of its plain methods in place.
                current().guards.observe(getattr, member, "__code__")
        if member is not MISSING:
            return member
    return MISSING
