"""Whether a trace can stand for a module's code, and all that it then rests on."""

import itertools
import operator
import sys
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from types import FunctionType

import torch
from torch.nn import Module

from rudac.runtime.calls.watch import Watch
from rudac.torch._bytecode import names_used
from rudac.torch._transformers import model_code
from rudac.torch._transformers.fusion import weights
from rudac.torch._transformers.switching import configs_of

#: Anybody else's code might count its calls, or read what no guard covers. transformers' decorators are in `kernels`.
_KNOWN_PACKAGES = {"torch", "transformers", "kernels", "rudac", *sys.stdlib_module_names}
_SHAPE_TYPE_AND_DEVICE = operator.attrgetter("shape", "dtype", "device")
_FORWARD = operator.attrgetter("forward")


def _is_known(function: FunctionType) -> bool:
    """`__module__` would not do, as a wrapper copies it."""
    scope = function.__globals__
    return str(scope.get("__package__") or scope.get("__name__")).partition(".")[0] in _KNOWN_PACKAGES


def _functions(module: Module) -> set[FunctionType]:
    """The Python that the class's `forward` may run, short of child modules."""
    functions = model_code.reached([type(module).forward], module)
    # `kernels` makes a module of a global function, such as the one that rotates.
    named = [function.__globals__.get(name) for function in functions for name in names_used(function.__code__)]
    return functions | model_code.reached([x.forward for x in named if isinstance(x, Module)], module)


def has_known_code(module: Module) -> bool:
    is_python = isinstance(type(module).forward, FunctionType)
    return is_python and all(map(_is_known, _functions(module)))


def _intercepts_calls(module: Module) -> bool:
    """Whether calling the module does more than its class's `forward`."""
    is_wrapped = "forward" in vars(module) or module._compiled_call_impl is not None
    return bool(is_wrapped or module._forward_hooks or module._forward_pre_hooks)


def can_trace(module: Module) -> bool:
    """Whether a plan may leave out the calls of all the modules within this one."""
    children = list(module.modules())[1:]
    return not any(map(_intercepts_calls, children)) and all(map(has_known_code, module.modules()))


def _mapped(function: Callable[..., Hashable], items: Iterable[object]) -> list[Hashable]:
    return list(map(function, items))


def _watch_globals(functions: Iterable[FunctionType], watch: Watch) -> None:
    """Other libraries patch transformers by replacing the functions in a model's file."""
    named: dict[int, tuple[dict[str, object], set[str]]] = {}
    for function in functions:
        scope = function.__globals__
        if ".models." in str(scope.get("__name__")):
            names = {name for name in names_used(function.__code__) if callable(scope.get(name))}
            named.setdefault(id(scope), (scope, set()))[1].update(names)
    for scope, names in named.values():
        if names:
            watch.add_result(partial(operator.itemgetter(*names), scope))


def watch(module: Module, quantized: list[torch.Tensor]) -> Watch:
    """All but the module's own attributes. It is kept among those, and holding them would make a cycle."""
    found = Watch()
    children = list(module.modules())[1:]
    configs = {id(config): config for inner in (module, *children) for config in configs_of(inner).values()}
    tables = [vars(config) for config in configs.values()]
    for inner in module, *children:
        tables += filter(None, (inner._modules, inner._parameters, inner._buffers))
    for inner in children:
        tables += [vars(inner), inner._forward_hooks, inner._forward_pre_hooks]
    for table in tables:
        found.add_container(table.values())
    tensors = [*module.parameters(), *module.buffers()]
    found.add_result(partial(_mapped, _SHAPE_TYPE_AND_DEVICE, tensors))
    if quantized:
        found.add_result(partial(_mapped, weights.revision, quantized))
    if children:
        found.add_result(partial(_mapped, type, children))
    bases = {base for inner in (module, *children) for base in type(inner).__mro__ if "forward" in vars(base)}
    found.add_result(partial(_mapped, _FORWARD, bases))
    _watch_globals(itertools.chain.from_iterable(map(_functions, module.modules())), found)
    return found
