"""What a transformers module does with the name of its attention implementation, read from its code.

It reads bytecode, as a class from a notebook has no source.
"""

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from types import FunctionType, MethodType
from typing import NamedTuple

import torch

from rudac.torch._bytecode import names_used

_SETTING = "_attn_implementation"
_IMPLEMENTATIONS = "eager", "sdpa"
#: Base classes from these modules are the same in every model, and are not read.
_FRAMEWORK = "torch.", "transformers.modeling_utils", "transformers.generation.", "transformers.integrations."


class SpecialCase(NamedTuple):
    """A function that tests for one implementation by name."""

    implementation: str
    #: Its qualified name.
    function: str


@dataclass
class Reading:
    """What one module's code does."""

    #: Under "eager" and "sdpa", what the module may call for its attention. Empty if it looks no function up.
    functions: dict[str, set[object]] = field(default_factory=dict)
    #: Whether `forward` leads to such a call.
    attends: bool = False
    special_cases: set[SpecialCase] = field(default_factory=set)


def _globals(function: FunctionType) -> list[object]:
    return [function.__globals__[name] for name in names_used(function.__code__) if name in function.__globals__]


def _own_classes(module: torch.nn.Module) -> list[type]:
    return [kind for kind in type(module).__mro__ if not kind.__module__.startswith(_FRAMEWORK)]


def _callees(function: FunctionType, module: torch.nn.Module) -> Iterator[object]:
    """What the names in a function may stand for, if it is a method of `module` or a wrapper around one."""
    yield from _globals(function)
    yield from function.__defaults__ or ()
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    classes = _own_classes(module)
    for name in names_used(function.__code__):
        yield vars(module).get(name)
        methods = [vars(kind)[name] for kind in classes if name in vars(kind)]
        # A method that names itself calls the one that it overrides.
        if name == function.__name__:
            yield from methods
        elif methods:
            yield methods[0]


def reached(roots: list[object], module: torch.nn.Module) -> set[FunctionType]:
    """The Python functions that a call of one of `roots` may run, short of those of child modules."""
    found: set[FunctionType] = set()
    pending = list(roots)
    while pending:
        value = pending.pop()
        if isinstance(value, MethodType | staticmethod):
            pending.append(value.__func__)
        elif isinstance(value, partial):
            pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, FunctionType) and value not in found:
            found.add(value)
            pending += _callees(value, module)
    return found


def _special_cases(function: FunctionType) -> set[str]:
    """The implementations that a function names, other than as an index, or that its global tables name."""
    values = _globals(function)
    for load, use in pairwise(dis.get_instructions(function)):
        if load.opname == "LOAD_CONST" and not use.opname.startswith("BINARY"):
            values.append(load.argval)
    items: list[object] = []
    for value in values:
        items += value if isinstance(value, tuple | list | set | frozenset | dict) else [value]
    return {item for item in items if isinstance(item, str) and item in _IMPLEMENTATIONS}


def _attention_functions(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Each implementation, with what the function would find for it in transformers' registry. None if unknown."""
    from transformers import AttentionInterface

    names = names_used(function.__code__)
    values = _globals(function)
    # `getattr` finds nothing in a registry, so a model that uses it always runs its own function.
    if "config" not in names or ("getattr" in names and "get_interface" not in names):
        return
    own = [x for x in values if isinstance(x, FunctionType) and x.__name__.endswith("attention_forward")]
    for registry in values:
        if isinstance(registry, AttentionInterface):
            yield "sdpa", registry["sdpa"]
            yield "eager", registry.get("eager", own[0] if len(own) == 1 else None)


def read(module: torch.nn.Module) -> Reading:
    from transformers import PreTrainedModel

    # Class methods, and overrides of the base class's methods, set a model up and have already run.
    members = [member for kind in _own_classes(module) for member in vars(kind).items()]
    methods = [value for name, value in members if name == "forward" or not hasattr(PreTrainedModel, name)]
    forward = reached([module.forward], module)
    reading = Reading()
    for function in forward | reached(methods, module):
        if _SETTING in names_used(function.__code__):
            reading.special_cases |= {SpecialCase(name, function.__qualname__) for name in _special_cases(function)}
            for name, attention in _attention_functions(function):
                reading.functions.setdefault(name, set()).add(attention)
                reading.attends |= function in forward
    return reading
