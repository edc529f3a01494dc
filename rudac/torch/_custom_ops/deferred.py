"""Finding out whether a `score_mod` would read a stale value under `torch.compile`.

The compiler defers a function's changes to Python objects until its graph has run. A kernel in that graph would then
be compiled with the old values.
"""

import gc
import inspect
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import TypeVar

import torch

from rudac.dsl.declare.definitions import Decorated
from rudac.torch._bytecode import names_used

F = TypeVar("F", bound=Callable[..., object])

#: Their code reads nothing that a user changes.
_LIBRARIES = "rudac", "torch", "numpy", "math", "builtins"


def mark_constant(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _leads_to(value: object, names: set[str]) -> list[object]:
    """The objects one step from `value`, for code that uses these `names`. A function adds those that it uses."""
    if isinstance(value, Decorated):
        return [value._definition.function]
    if isinstance(value, FunctionType) and not _is_library(value.__module__):
        own_names = names_used(value.__code__)
        names |= own_names
        read_globals = [value.__globals__.get(name) for name in own_names]
        return [*read_globals, value.__closure__, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, CellType):
        # Unlike `cell_contents`, this takes an empty cell.
        return gc.get_referents(value)
    if isinstance(value, MethodType | staticmethod | classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, int | float | str | None) or (isinstance(value, ModuleType) and _is_library(value.__name__)):
        return []
    # A module keeps its children apart from its other attributes.
    children = value._modules if isinstance(value, torch.nn.Module) else {}
    return [inspect.getattr_static(value, name, children.get(name)) for name in names]


def _readable(function: object) -> tuple[set[str], dict[int, object]]:
    """The names that a function and its callees use, and by `id` the objects that those lead to."""
    names: set[str] = set()
    objects = {id(function): function}
    while True:
        before = len(names), len(objects)
        objects |= {id(found): found for value in objects.values() for found in _leads_to(value, names)}
        if (len(names), len(objects)) == before:
            return names, objects


@mark_constant
def has_deferred_changes(function: object) -> bool:
    """Whether the code that is being compiled has changed, so far, something that the function may read."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    effects = InstructionTranslator.current_tx().output.side_effects
    changed = {address: tracked for address, tracked in effects.id_to_variable.items() if effects.is_modified(tracked)}
    if not changed:
        return False
    names, objects = _readable(function)
    for address, tracked in changed.items():
        if isinstance(objects.get(address), CellType | dict | list | set):
            return True
        # Only an object that existed before has a source. A global counts as an attribute of a stand-in for its module.
        if tracked.source and not names.isdisjoint(effects.store_attr_mutations.get(tracked, ())):
            return True
    return False
