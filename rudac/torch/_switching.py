"""Which configs of a transformers model can name rudac as their attention, with the model's results unchanged.

The choice of attention is kept in a config, so the modules that share one switch together or not at all.
"""

import copy
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

import torch

from rudac.torch import _eager, _model_code
from rudac.torch._model_attention import Convention, Implementation

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

#: Code that treats a model's implementation specially would take another path under our name, so such a model is left
#: alone. In these classes that path is known. Under "eager" the first two may only sum in a wider type, as we do.
#: Unless under "sdpa" the others drop queries, which moves the diagonal, and so they need their masks made.
_SAME_RESULT = "GPT2Attention.", "DecisionTransformerGPT2Attention."
_NEED_MASKS = "Gemma4TextModel.", "Gemma4UnifiedTextModel."
_FUSED = "_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn", "_supports_attention_backend"


@dataclass
class Part:
    """A config, and the modules that hold it."""

    config: "PreTrainedConfig"
    #: The models that those modules lie in, outermost first.
    models: list["PreTrainedModel"]
    #: Those that look their attention function up under the name in the config.
    attention: dict[str, torch.nn.Module] = field(default_factory=dict)
    functions: dict[str, set[object]] = field(default_factory=dict)
    special_cases: set[tuple[str, str]] = field(default_factory=set)
    switchable: bool = True


def _configs(module: torch.nn.Module) -> dict[str, "PreTrainedConfig"]:
    from transformers import PreTrainedConfig

    return {name: value for name, value in vars(module).items() if isinstance(value, PreTrainedConfig)}


def with_sub_configs(config: "PreTrainedConfig") -> Iterator["PreTrainedConfig"]:
    yield config
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            yield from with_sub_configs(inner)


def all_configs(model: torch.nn.Module) -> list["PreTrainedConfig"]:
    held = {id(config): config for module in model.modules() for config in _configs(module).values()}
    return list({id(inner): inner for config in held.values() for inner in with_sub_configs(config)}.values())


def runs_here(module: torch.nn.Module) -> bool:
    """Weights on the meta device are yet to be loaded."""
    return all(weight.device.type in ("cpu", "cuda", "meta") for weight in module.parameters())


def _parts(model: torch.nn.Module) -> dict[int, Part]:
    from transformers import PreTrainedModel

    parts: dict[int, Part] = {}
    around: dict[str, list[PreTrainedModel]] = {}
    modules = dict(model.named_modules())
    for name, module in modules.items():
        outer = around[name.rpartition(".")[0]] if name else []
        around[name] = [*outer, module] if isinstance(module, PreTrainedModel) else outer
        for config in _configs(module).values():
            part = parts.setdefault(id(config), Part(config, []))
            # A user's wrapper may hold the config of the model in it.
            part.models = part.models or around[name]

    readings: dict[object, _model_code.Reading] = {}
    for name, module in modules.items():
        code = module if "forward" in vars(module) else type(module)
        if code not in readings:
            readings[code] = _model_code.read(module)
        reading = readings[code]
        if reading.special_cases:
            # It may be reading the config of any module in it, or that of its model.
            for holder in [*module.modules(), *around[name][-1:]]:
                for config in _configs(holder).values():
                    parts[id(config)].special_cases |= reading.special_cases
        if reading.functions and id(getattr(module, "config", None)) in parts:
            part = parts[id(module.config)]
            for implementation, functions in reading.functions.items():
                part.functions.setdefault(implementation, set()).update(functions)
            # A model that can run any of these has no use for the attention weights.
            fused = any(getattr(owner, flag, False) for owner in around[name][-1:] for flag in _FUSED)
            part.switchable &= fused and runs_here(module)
            if reading.attends:
                part.attention[name] = module
    return parts


def _takes_text(model: torch.nn.Module) -> bool:
    forwards = (vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind))
    return any("input_ids" in inspect.signature(forward).parameters for forward in forwards)


def _packed(part: Part) -> Literal["none", "causal", "all"]:
    """A model's offsets count its text. Beside causal attention, the other kind is over something else."""
    config = part.models[0].config
    is_text = type(part.config) is type(config.get_text_config()) and _takes_text(part.models[-1])
    if config.is_encoder_decoder or not is_text:
        return "none"
    causal = any(getattr(module, "is_causal", True) for module in part.attention.values())
    return "causal" if causal else "all"


def _convention(part: Part, former: str) -> Convention | None:
    """What gives the results of the implementation `former`. None if the part must be left alone."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    special = [function for name, function in part.special_cases if name == former]
    if (
        not part.switchable
        or len(part.functions.get(former, ())) != 1
        or not all(function.startswith(_SAME_RESULT + _NEED_MASKS) for function in special)
        or any(config.output_attentions for config in [part.config, *(model.config for model in part.models)])
    ):
        return None
    (function,) = part.functions[former]
    if function is sdpa_attention_forward and former == "sdpa":
        implicit_masks = not any(function.startswith(_NEED_MASKS) for function in special)
        # "sdpa" ignores sinks, and refuses a soft cap.
        return Convention(None, frozenset({"scaling", "position_bias", "softcap"}), _packed(part), implicit_masks)
    if former == "eager" and callable(function) and (options := _eager.score_options(function)) is not None:
        return Convention(function, options, _packed(part), adds_booleans=True)
    return None


@dataclass
class Plan:
    """The new implementation for each config, by its `id`, and the names of the modules that will then run rudac."""

    implementations: dict[int, Implementation]
    attention: list[str]


def plan(model: torch.nn.Module, kept: frozenset[int] = frozenset(), by_name: bool = False) -> Plan:
    """It changes nothing. `kept` are the configs to leave alone. A model loaded `by_name` has no former results."""
    parts = _parts(model)
    conventions: dict[int, Convention] = {}
    for key, part in parts.items():
        if key in kept or not part.attention:
            continue
        convention = _convention(part, part.config._attn_implementation)
        if by_name and (convention := convention or _convention(part, "eager")):
            convention = replace(convention, adds_booleans=False)
        if convention:
            conventions[key] = convention
    attention = {name for key in conventions for name in parts[key].attention}
    # A model that only holds switched parts is switched with them, as it may make their masks.
    for key, convention in list(conventions.items()):
        former = parts[key].config._attn_implementation
        for outer in (parts[id(owner.config)] for owner in parts[key].models):
            plain = outer.switchable and not outer.functions and not outer.special_cases
            if plain and outer.config._attn_implementation == former and id(outer.config) not in kept:
                conventions.setdefault(id(outer.config), convention)
    implementations = {key: Implementation(convention) for key, convention in conventions.items()}
    return Plan(implementations, [name for name, _ in model.named_modules() if name in attention])


def apply(model: torch.nn.Module, planned: Plan, copy_configs: bool) -> None:
    """Models that were built from one config share it, so with `copy_configs` this one gets copies."""
    if not planned.implementations:
        return
    held = [(module, name, config) for module in model.modules() for name, config in _configs(module).items()]
    configs = [config for _, _, config in held]
    for (module, name, config), own in zip(held, copy.deepcopy(configs) if copy_configs else configs, strict=True):
        if id(config) in planned.implementations:
            # The public setter would also set the configs within this one.
            own._attn_implementation_internal = planned.implementations[id(config)]
        setattr(module, name, own)
