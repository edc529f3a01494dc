"""Reading the variables of modules and closures and the members of classes, with a guard on each that could change."""

from types import FunctionType

from rudac.dsl.state.guards import MISSING, Guards, Namespace
from rudac.dsl.state.log import Place
from rudac.dsl.state.trace import current

#: The packages whose modules are taken never to change in one process, and so need no guards.
_FIXED_MODULES = ("rudac", "math", "numpy")
#: The same, for classes.
_FIXED_CLASSES = (*_FIXED_MODULES, "builtins", "typing")


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def guarded_global(guards: Guards, namespace: Namespace, name: str) -> object:
    if package_of(namespace.get("__name__")) in _FIXED_MODULES:
        return namespace.get(name, MISSING)
    return guards.read_name(namespace, name)


def guarded_member(guards: Guards, cls: type, name: str) -> object:
    """What the class itself defines, or `MISSING`."""
    if package_of(cls.__module__) in _FIXED_CLASSES:
        return vars(cls).get(name, MISSING)
    member = guards.read_name(vars(cls), name, owner=cls)
    if isinstance(member, FunctionType) and name != "__init__":
        # Tools that reload a module replace the code of its plain methods in place.
        guards.read_code(member)
    return member


def read_global(namespace: Namespace, name: str) -> object:
    """A module's variable, or `MISSING`."""
    guards = current().guards
    guards.log.add_lookup(Place.GLOBAL, namespace, name)
    return guarded_global(guards, namespace, name)


def read_member(cls: type, name: str) -> object:
    """What a class or one of its bases defines, or `MISSING`."""
    guards = current().guards
    for base in cls.__mro__:
        guards.log.add_lookup(Place.MEMBER, base, name)
        if (member := guarded_member(guards, base, name)) is not MISSING:
            return member
    return MISSING


def closure_contents(function: FunctionType, name: str) -> object:
    """A guard calls this on the function. One that held the cell would keep alive whatever owns the function."""
    assert function.__closure__
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
