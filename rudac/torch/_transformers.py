"""`attn_implementation="rudac"`, and switching a model that is already loaded. transformers is imported on demand."""

import copy
import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor

from rudac.errors import ArgumentError
from rudac.torch import _qwen, ops
from rudac.torch._arguments import refuse, require
from rudac.torch._flash import packed_labels
from rudac.torch._sdpa import broadcast

NAME = "rudac"
#: A model passes all its own keywords down to its attention, and most are for other layers. These would change it.
_UNSUPPORTED = "output_attentions", "head_mask", "sinks", "indices", "block_indices", "block_table"


def _documents(q: Tensor, k: Tensor, cu_seq_lens_q: Any, cu_seq_lens_k: Any) -> dict[str, Any]:
    require(q.shape[0] == 1, "packed sequences must lie in a batch of one row")
    cu_seq_lens_k = cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k
    q_documents, q_positions = packed_labels(cu_seq_lens_q, q.shape[2], None, "cu_seq_lens_q", q.device)
    k_documents, k_positions = packed_labels(cu_seq_lens_k, k.shape[2], None, "cu_seq_lens_k", q.device)
    documents = {"q_documents": q_documents[None], "k_documents": k_documents[None]}
    return documents | {"q_positions": q_positions[None], "k_positions": k_positions[None]}


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """It takes [batch, head, token, feature], and gives [batch, token, head, feature]."""
    refuse(**{name: kwargs[name] for name in _UNSUPPORTED if name in kwargs})
    (q, k, v), _ = broadcast(query, key, value, grouped=True)
    options: dict[str, Any] = {"scale": scaling, "dropout": dropout, "softcap": softcap, "bias": position_bias}
    if attention_mask is None:
        # The mask is left out only if the queries start where the keys do, or if one query comes after them all.
        if getattr(module, "is_causal", True) if is_causal is None else is_causal:
            options.update(causal=True, align="bottom_right" if q.shape[2] == 1 else "top_left")
            if sliding_window is not None and k.shape[2] > sliding_window:
                options["window"] = sliding_window - 1, None
    elif attention_mask.dtype == torch.bool:
        options["mask"] = attention_mask
    else:
        options["bias"] = attention_mask if position_bias is None else attention_mask + position_bias
    if kwargs.get("cu_seq_lens_q") is not None:
        options.update(_documents(q, k, kwargs["cu_seq_lens_q"], kwargs.get("cu_seq_lens_k")))
    out, lse = ops.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options, return_lse=True)
    if s_aux is not None:
        # A sink is one more score for each head, whose value is 0.
        out = out * (lse - s_aux.reshape(-1, 1)).sigmoid().transpose(1, 2)[..., None].to(out.dtype)
    return out, None


def _takes_our_masks(model_class: Any) -> bool:
    """A model with attention of its own would add a boolean mask to its scores, and say nothing."""
    delegates = model_class._can_set_attn_implementation()
    return delegates and (model_class._supports_sdpa or model_class._supports_flex_attn)


@cache
def _is_unsupported(config_class: type) -> bool:
    source = config_class.__module__.replace(".configuration_", ".modeling_")
    members = vars(sys.modules[source]).values() if source in sys.modules else ()
    base = sys.modules["transformers"].PreTrainedModel
    models = [x for x in members if isinstance(x, type) and issubclass(x, base) and x.__module__ == source]
    return bool(models) and not any(map(_takes_our_masks, models))


def attention_mask(*args: Any, config: Any = None, **kwargs: Any) -> Tensor | None:
    """The masks of "sdpa", which every model knows how to handle. Blocks that they hide wholly are skipped."""
    from transformers.masking_utils import sdpa_mask

    if not torch.compiler.is_compiling() and _is_unsupported(type(config)):  # type: ignore[arg-type]
        raise ArgumentError(
            f"'{config.model_type}' models compute attention in their own way, which rudac cannot replace",
            "load this model with another attn_implementation",
        )
    if getattr(config, "model_type", "").startswith("gemma4"):
        # Unless the implementation is named "sdpa", its last layers drop queries, which moves the diagonal.
        kwargs["allow_is_causal_skip"] = False
    return sdpa_mask(*args, config=config, **kwargs)


def register_transformers() -> None:
    """Make `attn_implementation="rudac"` available to every transformers model. It changes none by itself."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ModuleNotFoundError as error:
        message = "this needs transformers: pip install 'rudac[transformers]'"
        raise ModuleNotFoundError(message, name="transformers") from error
    AttentionInterface.register(NAME, attention_forward)
    # Without this, transformers would pass no mask at all, and padding would be attended to.
    AttentionMaskInterface.register(NAME, attention_mask)


def _own_configs(model: torch.nn.Module) -> None:
    """Models that were built from one config share it, and it is where the choice of attention is kept."""
    from transformers import PreTrainedConfig

    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                setattr(module, name, copy.deepcopy(value, copies))


def _switch_attention(model: torch.nn.Module) -> list[str]:
    from transformers import PreTrainedModel

    def is_switched(module: Any) -> bool:
        return getattr(getattr(module, "config", None), "_attn_implementation", None) == NAME

    modules = dict(model.named_modules())
    before = {name for name, module in modules.items() if is_switched(module)}
    parts = [x for x in modules.values() if isinstance(x, PreTrainedModel)]
    # Parts that share a config must switch together.
    barred = {id(part.config) for part in parts if not _takes_our_masks(type(part))}
    parts = [part for part in parts if id(part.config) not in barred and not is_switched(part)]
    if parts:
        _own_configs(model)
        kept = [(x.config, x.config._attn_implementation) for x in modules.values() if isinstance(x, PreTrainedModel)]
        for part in parts:
            part.set_attn_implementation(NAME)
        for config, implementation in kept:
            if not any(config is part.config for part in parts):
                config._attn_implementation_internal = implementation
    switched = [name for name, module in modules.items() if name not in before and is_switched(module)]
    return [name for name in switched if "Attention" in type(modules[name]).__name__] or switched


def accelerate(model: torch.nn.Module) -> dict[str, list[str]]:
    """Switch this one model to rudac's ops, in place, for training and generation. Its weights stay as they are.

    It returns the names of the modules that it changed, under "attention", "delta_rule", "convolution" and
    "gated_norm". A kind with no change is left out, so a second call returns an empty dict.
    """
    require(isinstance(model, torch.nn.Module), f"'model' must be a torch module, not {type(model).__name__}")
    register_transformers()
    layers = _qwen.find_layers(model)
    changes = {"attention": _switch_attention(model), **_qwen.switch(layers)}
    return {kind: names for kind, names in changes.items() if names}
