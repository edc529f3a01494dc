"""`torch.compile` puts off a function's changes to Python objects until its graph has run. Kernels would miss them."""

import gc
import inspect
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from rudac.dsl.definitions import Decorated

_LIBRARIES = "rudac", "torch", "numpy", "math", "builtins"


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(part) for part in code.co_consts if isinstance(part, CodeType)))


def _is_library(name: Any) -> bool:
    return str(name).partition(".")[0] in _LIBRARIES


def _leads_to(value: Any, names: set[str]) -> list[Any]:
    """What code that has the value can reach in one step, by these names. A function adds its own to them."""
    if isinstance(value, Decorated):
        return [value._definition.function]
    if isinstance(value, FunctionType) and not _is_library(value.__module__):
        names |= (own := _names_in(value.__code__))
        return [*map(value.__globals__.get, own), value.__closure__, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, CellType):
        # Unlike `cell_contents`, this takes an empty cell.
        return gc.get_referents(value)
    if isinstance(value, MethodType | staticmethod | classmethod):
        return [value.__func__, getattr(value, "__self__", None)]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, dict | list | tuple):
        return [*(value.values() if isinstance(value, dict) else value)]
    if isinstance(value, int | float | str | None) or (isinstance(value, ModuleType) and _is_library(value.__name__)):
        return []
    # A module keeps its children apart from its other attributes.
    children = value._modules if isinstance(value, torch.nn.Module) else {}
    return [inspect.getattr_static(value, name, children.get(name)) for name in names]


def _readable(function: Any) -> tuple[set[str], dict[int, Any]]:
    """The names that a function and its callees use, and by `id` the objects that those lead to."""
    names, objects = set[str](), {id(function): function}
    while True:
        before = len(names), len(objects)
        objects |= {id(found): found for value in objects.values() for found in _leads_to(value, names)}
        if (len(names), len(objects)) == before:
            return names, objects


def has_deferred_changes(function: Any) -> bool:
    """Whether the code that is being compiled has changed, so far, something that the function may read."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    effects = InstructionTranslator.current_tx().output.side_effects
    changed = {address: held for address, held in effects.id_to_variable.items() if effects.is_modified(held)}
    if not changed:
        return False
    names, objects = _readable(function)
    for address, held in changed.items():
        is_container = isinstance(objects.get(address), CellType | dict | list | set)
        # Only an object that existed before has a source. A global is an attribute of a stand-in.
        if is_container or (held.source and not names.isdisjoint(effects.store_attr_mutations.get(held, ()))):
            return True
    return False


# What `torch.compiler.assume_constant_result` sets, without the seconds that it takes to import the compiler.
has_deferred_changes._dynamo_marked_constant = True  # type: ignore[attr-defined]
