"""The linear attention layer of Qwen3-Next and Qwen3.5.

Its `forward` finds the convolution and the delta rule among its module's globals, which all models share. A switched
layer runs a copy of that `forward` that sees ours instead, so the projections and the cache stay transformers' own.
"""

import inspect
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

from rudac.errors import ArgumentError
from rudac.torch import _fla, ops
from rudac.torch._arguments import require

_LAYERS = "Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet"
_SILU = "silu", "swish"


def _convolve(
    conv1d: Any, x: Tensor, cache: Any, layer: int, activation: str | None = None, state_idx: int = 0, **kwargs: Any
) -> Tensor:
    """`x`, the cache's state and the result are [batch, channel, token]."""
    tokens, weight, offsets = x.shape[2], conv1d.weight.squeeze(1), kwargs.get("cu_seq_lens_q")
    state = None if cache is None else cache.get_conv_state(layer, state_idx=state_idx)
    require(offsets is not None or kwargs.get("seq_idx") is None, "packed sequences need 'cu_seq_lens_q'")
    require(offsets is None or state is None, "packed sequences cannot continue from a cache")
    fused = "silu" if activation in _SILU else None
    steps = state is not None and tokens == 1 and state.dtype == x.dtype and not cache.is_recording_past(layer)
    if steps and not torch.is_grad_enabled():
        cache.increase_count(layer, state_idx)
        out = ops.causal_conv1d_update(x.mT, state.mT, weight, conv1d.bias, activation=fused)  # type: ignore[union-attr]
    else:
        if cache is not None:
            joined = cache.update_conv_state(x, layer, state_idx=state_idx, conv_kernel_size=weight.shape[1])
            x = x if state is None else joined
        out = ops.causal_conv1d(x.mT, weight, conv1d.bias, activation=fused, cu_seqlens=offsets)[0]
        out = out if state is None else out[:, -tokens:]
    if activation is not None and fused is None:
        from transformers.activations import ACT2FN

        out = ACT2FN[activation](out)
    return out.mT


def _delta_rule(rule: Any, q: Tensor, k: Tensor, v: Tensor, *, initial_state: Any = None, **kwargs: Any) -> Any:
    """`kwargs` also holds the keywords of the whole model's call, which are for other layers."""
    if initial_state is not None and torch.is_grad_enabled():
        # The cache is about to overwrite it, and the backward pass needs it.
        initial_state = initial_state.clone()
    names = "g", "beta", "output_final_state", "use_qk_l2norm_in_kernel", "cu_seqlens"
    return rule(q, k, v, initial_state=initial_state, **{name: kwargs[name] for name in names if name in kwargs})


_REPLACEMENTS = {
    "causal_conv1d_forward": _convolve,
    "torch_chunk_gated_delta_rule": partial(_delta_rule, _fla.chunk_gated_delta_rule),
    "torch_recurrent_gated_delta_rule": partial(_delta_rule, _fla.fused_recurrent_gated_delta_rule),
}
_FORWARDS: dict[type, Any] = {}


def _rebound(function: Any) -> Any:
    """A copy of a function, inside copies of its decorators, that sees the replacements."""
    scope, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        cells = tuple(CellType(_rebound(inner)) if cell.cell_contents is inner else cell for cell in cells)
    else:
        # Given the module's name, torch.compile would look the globals up in that module.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | _REPLACEMENTS
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _forward_of(kind: Any) -> Any:
    if kind not in _FORWARDS:
        if not _REPLACEMENTS.keys() <= set(inspect.unwrap(kind.forward).__code__.co_names):
            raise ArgumentError(
                f"this version of transformers has a {kind.__name__} that rudac does not know",
                "install the version that 'rudac[transformers]' asks for",
            )
        _FORWARDS[kind] = _rebound(kind.forward)
    return _FORWARDS[kind]


def _layer_forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _forward_of(type(layer))(layer, *args, **kwargs)


def _norm_forward(norm: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    return ops.gated_rms_norm(hidden_states, gate, norm.weight, eps=norm.variance_epsilon)


def _replace_forward(module: Any, forward: Any) -> bool:
    """Whether it changed anything. Unlike a closure, a partial follows its module through `deepcopy` and `pickle`."""
    # The hooks of a `device_map` have taken `forward`, and call this.
    slot = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
    if getattr(getattr(module, slot), "func", None) is forward:
        return False
    setattr(module, slot, partial(forward, module))
    return True


def find_layers(model: torch.nn.Module) -> dict[str, Any]:
    """It refuses a layer that it cannot switch, before anything has been changed."""
    layers = {name: module for name, module in model.named_modules() if type(module).__name__ in _LAYERS}
    for layer in layers.values():
        _forward_of(type(layer))
    return layers


def switch(layers: dict[str, Any]) -> dict[str, list[str]]:
    changes: dict[str, list[str]] = {"delta_rule": [], "convolution": [], "gated_norm": []}
    for name, layer in layers.items():
        if _replace_forward(layer, _layer_forward):
            changes["delta_rule"].append(name)
            changes["convolution"].append(f"{name}.conv1d".lstrip("."))
        if getattr(layer.norm, "activation", None) in _SILU and _replace_forward(layer.norm, _norm_forward):
            changes["gated_norm"].append(f"{name}.norm".lstrip("."))
    return changes
