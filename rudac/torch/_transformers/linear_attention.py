"""The linear attention layers of hybrids such as Qwen3.5, OLMo hybrid and Kimi Linear.

A layer's `forward` finds the convolution and the delta rule among its module's globals, which all models share. A
switched layer gets a subclass with a copy of that `forward` that sees ours instead, so the projections and the cache
stay transformers' own.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType, MethodType
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from rudac.torch import ops
from rudac.torch._arguments import require
from rudac.torch._custom_ops.gates import sigmoid_gated_rms_norm
from rudac.torch._drop_ins import fla
from rudac.torch._transformers import subclasses
from rudac.torch._transformers.switching import runs_here

if TYPE_CHECKING:
    from transformers import Cache

#: The classes of the layers, each with that of its gated norm.
_LAYERS = {
    "BailingHybridDeltaAttention": "BailingHybridRMSNormGated",
    "Glm5NextTextLinearAttention": "Glm5NextTextRMSNormGated",
    "KimiLinearDeltaAttention": "KimiLinearRMSNormGated",
    "LaraMiniGatedDeltaNet": "LaraMiniRMSNormGated",
    "OlmoHybridGatedDeltaNet": "OlmoHybridRMSNormGated",
    "Qwen3NextGatedDeltaNet": "Qwen3NextRMSNormGated",
    "Qwen3_5GatedDeltaNet": "Qwen3_5RMSNormGated",
    "Qwen3_5MoeGatedDeltaNet": "Qwen3_5MoeRMSNormGated",
    "Qwen4ExpTextGatedDeltaNet": "Qwen4ExpTextRMSNormGated",
    "Qwen4MoeTextGatedDeltaNet": "Qwen4MoeTextRMSNormGated",
    "Qwen4TextGatedDeltaNet": "Qwen4TextRMSNormGated",
}
_SILU = "silu", "swish"


class Switch(NamedTuple):
    module: Module
    new_class: type[Module]


def _can_update_in_place(x: Tensor, state: Tensor, cache: "Cache", layer: int) -> bool:
    is_one_step = x.shape[2] == 1 and state.dtype == x.dtype
    return is_one_step and not cache.is_recording_past(layer) and not torch.is_grad_enabled()


def _convolve(
    conv1d: torch.nn.Conv1d,
    x: Tensor,
    cache: "Cache | None",
    layer: int,
    activation: str | None = None,
    state_idx: int = 0,
    **kwargs: object,
) -> Tensor:
    """`x`, the cache's state and the result are [batch, channel, token]."""
    tokens = x.shape[2]
    weight = conv1d.weight.squeeze(1)
    offsets = kwargs.get("cu_seq_lens_q")
    state = None if cache is None else cache.get_conv_state(layer, state_idx=state_idx)
    require(offsets is None or state is None, "packed sequences cannot continue from a cache")
    fused = "silu" if activation in _SILU else None
    if cache is not None and state is not None and _can_update_in_place(x, state, cache, layer):
        cache.increase_count(layer, state_idx)
        out = ops.causal_conv1d_update(x.mT, state.mT, weight, conv1d.bias, activation=fused)
    else:
        if cache is not None:
            # With a state, the convolution runs over its tokens too, and their results are dropped.
            joined = cache.update_conv_state(x, layer, state_idx=state_idx, conv_kernel_size=weight.shape[1])
            if state is not None:
                x = joined
        out, _ = ops.causal_conv1d(x.mT, weight, conv1d.bias, activation=fused, cu_seqlens=offsets)
        if state is not None:
            out = out[:, -tokens:]
    if activation is not None and fused is None:
        from transformers.activations import ACT2FN

        out = ACT2FN[activation](out)
    return out.mT


def _delta_rule(
    rule: Callable[..., tuple[Tensor | None, ...]],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    initial_state: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor | None, ...]:
    """`kwargs` also holds the keywords of the whole model's call, which are for other layers."""
    if initial_state is not None and torch.is_grad_enabled():
        # The cache is about to overwrite it, and the backward pass needs it.
        initial_state = initial_state.clone()
    names = "g", "beta", "output_final_state", "use_qk_l2norm_in_kernel"
    # Kimi's layer passes the offsets on under the model's name for them.
    offsets = kwargs.get("cu_seqlens", kwargs.get("cu_seq_lens_q"))
    options = {name: kwargs[name] for name in names if name in kwargs}
    return rule(q, k, v, initial_state=initial_state, cu_seqlens=offsets, **options)


#: A layer calls all the functions of one of these: it has a decay for each head, or for each channel.
_REPLACEMENTS = (
    {
        "causal_conv1d_forward": _convolve,
        "torch_chunk_gated_delta_rule": partial(_delta_rule, fla.chunk_gated_delta_rule),
        "torch_recurrent_gated_delta_rule": partial(_delta_rule, fla.fused_recurrent_gated_delta_rule),
    },
    {
        "causal_conv1d_forward": _convolve,
        "chunk_kimi_delta_attention": partial(_delta_rule, fla.chunk_kda),
        "recurrent_kimi_delta_attention": partial(_delta_rule, fla.fused_recurrent_kda),
    },
)


def _rebound(function: FunctionType) -> FunctionType | None:
    """A copy of a function, inside copies of its decorators, that sees the replacements. None if it would not."""
    scope = function.__globals__
    cells = function.__closure__ or ()
    if inner := getattr(function, "__wrapped__", None):
        # A decorator's wrapper finds the function that it wraps in its closure.
        rebound = _rebound(inner) if any(cell.cell_contents is inner for cell in cells) else None
        if rebound is None:
            return None
        cells = tuple(CellType(rebound) if cell.cell_contents is inner else cell for cell in cells)
    elif called := [names for names in _REPLACEMENTS if names.keys() <= set(function.__code__.co_names)]:
        # Given the module's name, torch.compile would look the globals up in that module.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | called[0]
    else:
        return None
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _norm_forward(norm: Module, hidden_states: Tensor, gate: Tensor) -> Tensor:
    if norm.activation == "sigmoid":
        return sigmoid_gated_rms_norm(hidden_states, gate, norm.weight, norm.variance_epsilon)
    return ops.gated_rms_norm(hidden_states, gate, norm.weight, eps=norm.variance_epsilon)


def _switched_class(kind: type[Module]) -> type[Module] | None:
    """A subclass of a layer's or a norm's class, made anew only if that has been given another `forward`."""
    base: type = kind
    return _subclass(base, kind.forward)


@cache
def _subclass(kind: type, forward: object) -> type[Module] | None:
    if not isinstance(forward, FunctionType):
        return None
    ours: object = None
    if kind.__name__ in _LAYERS:
        ours = _rebound(forward)
    elif forward.__code__.co_filename == inspect.getfile(kind):
        ours = _norm_forward
    if ours is None:  # Another library has patched the class.
        return None
    return subclasses.subclass(kind, _switched_class, {"forward": ours})


def _new_class(module: Module) -> type[Module] | None:
    kind: type[Module] = type(module)
    if not kind.__module__.startswith("transformers.") or not runs_here(module):
        return None
    # The hooks of a `device_map` have taken `forward`, and call `_old_forward`. Any other wrapper holds on to the
    # function that it found, and would never call ours.
    called = module._old_forward if hasattr(module, "_hf_hook") else module.forward
    return _switched_class(kind) if called == MethodType(kind.forward, module) else None


def plan(model: Module) -> dict[str, Switch]:
    """The modules that can be switched, by name. It changes nothing."""
    found = {}
    for name, layer in model.named_modules():
        if type(layer).__name__ in _LAYERS:
            found[name] = layer
            for attribute, norm in layer.named_children():
                if type(norm).__name__ == _LAYERS[type(layer).__name__] and norm.activation in (*_SILU, "sigmoid"):
                    found[f"{name}.{attribute}".lstrip(".")] = norm
    return {name: Switch(module, kind) for name, module in found.items() if (kind := _new_class(module))}


def apply(planned: dict[str, Switch]) -> dict[str, list[str]]:
    """Switch the modules, and return their names for each kind of op."""
    changes: dict[str, list[str]] = {"delta_rule": [], "convolution": [], "gated_norm": []}
    for name, (module, kind) in planned.items():
        module.__class__ = kind
        if hasattr(module, "_hf_hook"):
            module._old_forward = MethodType(kind.forward, module)
        elif "forward" in vars(module):  # A wrapper that was taken off has left the plain method there.
            del module.forward
        if kind.__name__ in _LAYERS:
            changes["delta_rule"].append(name)
            changes["convolution"].append(f"{name}.conv1d".lstrip("."))
        else:
            changes["gated_norm"].append(name)
    return changes
