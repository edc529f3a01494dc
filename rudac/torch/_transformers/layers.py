"""Which modules are given a `forward` that fuses: linear layers, norms, MLPs, and the blocks that hold attention."""

import inspect
from collections.abc import Collection
from functools import cache

import torch
from torch.nn import Module

from rudac.torch._custom_ops.registry import PLAIN_TENSORS
from rudac.torch._transformers import subclasses
from rudac.torch._transformers.fusion import modules, plans, watching, weights
from rudac.torch._transformers.fusion.tracing import tracer
from rudac.torch._transformers.fusion.tracing.recorder import Recorder
from rudac.torch._transformers.switching import runs_here


def fusing_class(kind: type[Module]) -> type[Module]:
    base: type = kind
    return _subclass(base)


@cache
def _subclass(kind: type[Module]) -> type[Module]:
    def forward(module: Module, *args: object, **kwargs: object) -> object:
        result = modules.call(module, kind.forward, args, kwargs)
        return kind.forward(module, *args, **kwargs) if result is plans.UNFUSED else result

    def convert(module: Module, *args: object, **kwargs: object) -> Module:
        modules.forget(module)
        return kind._apply(module, *args, **kwargs)

    def load(module: Module, *args: object, **kwargs: object) -> None:
        modules.forget(module)
        kind._load_from_state_dict(module, *args, **kwargs)

    forward.__signature__ = inspect.signature(kind.forward)  # type: ignore[attr-defined]
    members = {"forward": forward, "_apply": convert, "_load_from_state_dict": load}
    return subclasses.subclass(kind, fusing_class, members)


def _is_fusing(module: Module) -> bool:
    return fusing_class in subclasses.switches_of(type(module))


def _is_linear(module: Module) -> bool:
    """A subclass may compute anything, as those of quantisation libraries do."""
    from transformers.pytorch_utils import Conv1D

    kind = type(module).__base__ if _is_fusing(module) else type(module)
    return kind in (torch.nn.Linear, Conv1D)


def _is_norm(module: Module) -> bool:
    return "Norm" in type(module).__name__ and next(module.children(), None) is None


def _can_switch(module: Module) -> bool:
    """An instance's own `forward`, such as that of a device map, holds the function that it found."""
    tensors = list(module.parameters())
    is_plain = all(type(tensor) in PLAIN_TENSORS and tensor.is_floating_point() for tensor in tensors)
    if not (tensors and is_plain and runs_here(module)) or "forward" in vars(module):
        return False
    return watching.has_known_code(module)


def _can_trace(module: Module, features: int) -> bool:
    """Whether a call on one tensor can be recorded. It runs nothing."""
    if not watching.can_trace(module):
        return False
    tensors = [*module.parameters(), *module.buffers()]
    example = tensors[0].new_empty(2, 3, features)
    with torch.no_grad():
        return tracer.trace(module, type(module).forward, (example,), {}, Recorder(tensors, example.device))


def _is_made_of_known_parts(module: Module) -> bool:
    """Any other matrices, such as those of experts, are multiplied in ways that no trace records."""
    others = [inner for inner in module.modules() if not (_is_linear(inner) or isinstance(inner, torch.nn.Conv1d))]
    return all(tensor.squeeze().ndim < 2 for inner in others for tensor in inner.parameters(recurse=False))


def _kind(module: Module, mixers: Collection[Module]) -> str | None:
    from transformers.modeling_layers import GradientCheckpointingLayer

    if _is_linear(module):
        return "linear"
    if _is_norm(module):
        shape = next(module.parameters()).shape
        return "norm" if len(shape) == 1 and _can_trace(module, shape[0]) else None
    if not _is_made_of_known_parts(module):
        return None
    is_layer = isinstance(module, GradientCheckpointingLayer) and any(inner in mixers for inner in module.modules())
    if module in mixers or is_layer:
        return "block" if watching.can_trace(module) else None
    linears = list(filter(_is_linear, module.children()))
    if len(linears) > 1 and any(_can_trace(module, weights.matrix_shape(linear)[1]) for linear in linears[:2]):
        return "mlp"
    return None


def switch(model: Module, mixers: Collection[Module]) -> dict[str, list[str]]:
    """Switch the modules, and return their names by kind. `mixers` run rudac's attention or delta rule."""
    changes: dict[str, list[str]] = {"linear": [], "norm": [], "mlp": [], "block": []}
    found = [
        (name, module, kind)
        for name, module in model.named_modules()
        if not _is_fusing(module) and _can_switch(module) and (kind := _kind(module, mixers))
    ]
    for name, module, kind in found:
        module.__class__ = fusing_class(type(module))
        changes[kind].append(name)
    return changes


def quantize(model: Module, format: str) -> list[str]:
    """Quantise the switched linear layers anew, and return the names of those that had another format."""
    changed = []
    layers = {
        name: x for name, x in model.named_modules() if _is_fusing(x) and _is_linear(x) and weights.can_quantize(x)
    }
    for module in model.modules():
        modules.forget(module)
    for layer in layers.values():
        weights.forget(layer)
    for name, layer in layers.items():
        if vars(layer).get(weights.FORMAT) != format:
            setattr(layer, weights.FORMAT, format)
            changed.append(name)
        weights.matrix_of(layer)
    return changed
