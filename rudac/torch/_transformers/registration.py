"""`attn_implementation="rudac"`, and switching a model that is already loaded."""

import copyreg
from collections.abc import Callable
from functools import cache, wraps
from typing import TYPE_CHECKING

import torch

from rudac import ArgumentError
from rudac.ops._linear.format import CODE_BITS
from rudac.torch._arguments import require
from rudac.torch._transformers import layers, linear_attention, switching
from rudac.torch._transformers.batching import register_batching
from rudac.torch._transformers.convention import NAME, Convention, Implementation
from rudac.torch._transformers.fusion.tracing.tracer import traceable_attention
from rudac.torch._transformers.masks import attention_mask

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


def _switch_by_name(model: "PreTrainedModel", kept: frozenset[int]) -> None:
    """Switch a model that asked for "rudac", but for the configs whose `id` is in `kept`."""
    planned = switching.plan(model, kept, by_name=True)
    if not planned.attention and all(config._attn_implementation != NAME for config in switching.all_configs(model)):
        raise ArgumentError(
            f"rudac cannot replace the attention of this '{model.config.model_type}' model",
            "load it with another attn_implementation",
        )
    switching.apply(model, planned, copy_configs=False)


def _switch_if_pending(model: "PreTrainedModel", *_: object) -> None:
    """Switch a model that asked for "rudac" while it was being built. It also serves as a forward hook."""
    if "_rudac_pending" in vars(model):
        kept, hook = model._rudac_pending
        _switch_by_name(model, kept)
        hook.remove()
        del model._rudac_pending


def _deferring(init: Callable[..., None]) -> Callable[..., None]:
    """A model that asks for rudac is built with its default attention, as only then can its modules be examined."""

    @wraps(init)
    def wrapper(model: "PreTrainedModel", config: "PreTrainedConfig", *args: object, **kwargs: object) -> None:
        if getattr(config, "_attn_implementation", None) != NAME:
            init(model, config, *args, **kwargs)
            return
        kept = set()
        for inner in switching.with_sub_configs(config):
            name = inner._attn_implementation
            if name == NAME:
                was_eager = isinstance(name, Implementation) and name.convention.eager is not None
                inner._attn_implementation_internal = "eager" if was_eager else None
            else:
                kept.add(id(inner))
        init(model, config, *args, **kwargs)
        # The hook is for a model that never calls `post_init`.
        model._rudac_pending = frozenset(kept), model.register_forward_pre_hook(_switch_if_pending)

    return wrapper


def _switching_once_built(post_init: Callable[..., None]) -> Callable[..., None]:
    @wraps(post_init)
    def wrapper(model: "PreTrainedModel") -> None:
        post_init(model)
        _switch_if_pending(model)

    return wrapper


def _switching_when_set(set_implementation: Callable[..., None]) -> Callable[..., None]:
    """Where a config is set to "rudac", put back what it had, and switch from there if that is safe."""

    @wraps(set_implementation)
    def wrapper(model: "PreTrainedModel", *args: object, **kwargs: object) -> None:
        configs = switching.all_configs(model)
        before = [config._attn_implementation for config in configs]
        set_implementation(model, *args, **kwargs)
        asking = set()
        for config, former in zip(configs, before, strict=True):
            if config._attn_implementation == NAME:
                config._attn_implementation_internal = former
                if former != NAME:
                    asking.add(id(config))
        if asking:
            _switch_by_name(model, frozenset(map(id, configs)) - asking)

    return wrapper


@cache
def register_transformers() -> None:
    """Make `attn_implementation="rudac"` available to every transformers model. It changes none by itself."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    except ModuleNotFoundError as error:
        message = "this needs transformers: pip install 'rudac[transformers]'"
        raise ModuleNotFoundError(message, name="transformers") from error
    AttentionInterface.register(NAME, traceable_attention)
    # Without this, transformers would pass no mask at all, and padding would be attended to.
    AttentionMaskInterface.register(NAME, attention_mask)
    # transformers lets any model take any registered name, and has no hook through which to decline one.
    PreTrainedModel.__init__ = _deferring(PreTrainedModel.__init__)
    PreTrainedModel.post_init = _switching_once_built(PreTrainedModel.post_init)
    PreTrainedModel.set_attn_implementation = _switching_when_set(PreTrainedModel.set_attn_implementation)
    register_batching()


def registered(convention: Convention) -> Implementation:
    """What unpickles an implementation, in a process that may not know the name yet."""
    register_transformers()
    return Implementation(convention)


copyreg.pickle(Implementation, lambda name: (registered, (name.convention,)))


def accelerate(model: torch.nn.Module, weights: str | None = None) -> dict[str, list[str]]:
    """Switch this one model to rudac's ops, in place, for training and generation. Its weights stay as they are.

    With `weights="q8_0"` or `"q4_0"`, calls that record no gradient read quantised copies of the linear layers.

    It returns the names of the modules that it changed, under "attention", "delta_rule", "convolution", "gated_norm",
    "linear", "norm", "mlp", "block" and "quantized". A kind with no change is left out, so a second call returns an
    empty dict. A part whose results might change is left alone.
    """
    require(isinstance(model, torch.nn.Module), f"'model' must be a torch module, not {type(model).__name__}")
    require(weights in (None, *CODE_BITS), f"'weights' must be None, 'q8_0' or 'q4_0', not {weights!r}")
    register_transformers()
    planned = switching.plan(model)
    recurrent = linear_attention.plan(model)
    switching.apply(model, planned, copy_configs=True)
    changes = {"attention": planned.attention, **linear_attention.apply(recurrent)}
    mixers = switching.attending(model) | set(map(model.get_submodule, changes["delta_rule"]))
    changes |= layers.switch(model, mixers)
    if weights is not None:
        changes["quantized"] = layers.quantize(model, weights)
    return {kind: names for kind, names in changes.items() if names}
