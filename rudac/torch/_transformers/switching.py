"""Which configs of a transformers model can name rudac as their attention, with the model's results unchanged.

The choice of attention is kept in a config, so the modules that share one switch together or not at all.
"""

import copy
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch

from rudac.torch._transformers import eager, model_code
from rudac.torch._transformers.convention import Convention, Implementation, Packing

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

#: Code that treats a model's implementation specially would take another path under our name, so such a model is left
#: alone, unless the code is in one of the classes below, where that path is known.
#: Under "eager", these may only sum in a wider type, as we do.
_SAME_RESULT = "GPT2Attention.", "DecisionTransformerGPT2Attention."
#: Unless under "sdpa", these drop queries, which moves the diagonal. So their causal masks cannot be left out.
_NEED_MASKS = "Gemma4TextModel.", "Gemma4UnifiedTextModel."
#: A model that has any of these flags set has no use for the attention weights.
_FUSED_ATTENTION_FLAGS = "_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn", "_supports_attention_backend"


@dataclass
class Part:
    """A config, and the modules that hold it."""

    config: "PreTrainedConfig"
    #: The models that those modules lie in, outermost first.
    models: list["PreTrainedModel"]
    #: By name, the modules that look their attention function up under the name in the config.
    attention: dict[str, torch.nn.Module] = field(default_factory=dict)
    #: For each implementation, the functions that they may find.
    functions: dict[str, set[object]] = field(default_factory=dict)
    special_cases: set[model_code.SpecialCase] = field(default_factory=set)
    switchable: bool = True


def configs_of(module: torch.nn.Module) -> dict[str, "PreTrainedConfig"]:
    from transformers import PreTrainedConfig

    return {name: value for name, value in vars(module).items() if isinstance(value, PreTrainedConfig)}


def with_sub_configs(config: "PreTrainedConfig") -> Iterator["PreTrainedConfig"]:
    yield config
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            yield from with_sub_configs(inner)


def all_configs(model: torch.nn.Module) -> list["PreTrainedConfig"]:
    """Each config that a module holds, and each config within those, once."""
    found = {}
    for module in model.modules():
        for config in configs_of(module).values():
            found.update({id(inner): inner for inner in with_sub_configs(config)})
    return list(found.values())


def runs_here(module: torch.nn.Module) -> bool:
    """Whether the ops can run on the module's device. Weights on the meta device are yet to be loaded."""
    return all(weight.device.type in ("cpu", "cuda", "meta") for weight in module.parameters())


def _enclosing_models(model: torch.nn.Module) -> dict[str, list["PreTrainedModel"]]:
    """For each module by name, the transformers models that it is or lies in, outermost first."""
    from transformers import PreTrainedModel

    enclosing: dict[str, list[PreTrainedModel]] = {}
    for name, module in model.named_modules():
        outer = enclosing[name.rpartition(".")[0]] if name else []
        enclosing[name] = [*outer, module] if isinstance(module, PreTrainedModel) else outer
    return enclosing


def _parts(model: torch.nn.Module) -> dict[int, Part]:
    """By the `id` of each one's config."""
    parts: dict[int, Part] = {}
    enclosing = _enclosing_models(model)
    for name, module in model.named_modules():
        for config in configs_of(module).values():
            part = parts.setdefault(id(config), Part(config, []))
            # A user's wrapper may hold the config of the model in it.
            part.models = part.models or enclosing[name]

    readings: dict[object, model_code.Reading] = {}
    for name, module in model.named_modules():
        # The modules of one class have the same code, unless one has a `forward` of its own.
        code = module if "forward" in vars(module) else type(module)
        if code not in readings:
            readings[code] = model_code.read(module)
        reading = readings[code]
        own_model = enclosing[name][-1] if enclosing[name] else None
        if reading.special_cases:
            # It may be reading the config of any module in it, or that of its model.
            holders = list(module.modules()) if own_model is None else [*module.modules(), own_model]
            for holder in holders:
                for config in configs_of(holder).values():
                    parts[id(config)].special_cases |= reading.special_cases
        if reading.functions and id(getattr(module, "config", None)) in parts:
            part = parts[id(module.config)]
            for implementation, functions in reading.functions.items():
                part.functions.setdefault(implementation, set()).update(functions)
            needs_no_weights = any(getattr(own_model, flag, False) for flag in _FUSED_ATTENTION_FLAGS)
            part.switchable &= needs_no_weights and runs_here(module)
            if reading.attends:
                part.attention[name] = module
    return parts


def attending(model: torch.nn.Module) -> set[torch.nn.Module]:
    """The modules that call rudac's attention."""
    switched = [part for part in _parts(model).values() if isinstance(part.config._attn_implementation, Implementation)]
    return {module for part in switched for module in part.attention.values()}


def _takes_text(model: torch.nn.Module) -> bool:
    forwards = (vars(kind)["forward"] for kind in type(model).__mro__ if "forward" in vars(kind))
    return any("input_ids" in inspect.signature(forward).parameters for forward in forwards)


def _packing(part: Part) -> Packing:
    """A model's offsets count its text. If it has causal attention, any that is not causal is over something else."""
    config = part.models[0].config
    is_text = type(part.config) is type(config.get_text_config()) and _takes_text(part.models[-1])
    if config.is_encoder_decoder or not is_text:
        return "none"
    causal = any(getattr(module, "is_causal", True) for module in part.attention.values())
    return "causal" if causal else "all"


def _convention(part: Part, former: str) -> Convention | None:
    """What gives the results of the implementation `former`. None if the part must be left alone."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    special = [case.function for case in part.special_cases if case.implementation == former]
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
        return Convention(None, frozenset({"scaling", "position_bias", "softcap"}), _packing(part), implicit_masks)
    if former == "eager" and callable(function):
        options = eager.score_options(function)
        if options is not None:
            return Convention(function, options, _packing(part), adds_booleans=True)
    return None


@dataclass
class Plan:
    """The new implementation for each config, by its `id`, and the names of the modules that will then run rudac."""

    implementations: dict[int, Implementation]
    attention: list[str]


def plan(model: torch.nn.Module, kept: frozenset[int] = frozenset(), by_name: bool = False) -> Plan:
    """Decide what to switch, and change nothing. `kept` has the `id` of each config to leave alone.

    A model that asked for rudac `by_name` has no former results to keep, so it may also take the convention of "eager".
    """
    parts = _parts(model)
    conventions: dict[int, Convention] = {}
    for key, part in parts.items():
        if key in kept or not part.attention:
            continue
        convention = _convention(part, part.config._attn_implementation)
        if by_name and convention is None:
            convention = _convention(part, "eager")
        if convention is not None:
            conventions[key] = replace(convention, adds_booleans=False) if by_name else convention
    attention = {name for key in conventions for name in parts[key].attention}
    # A model that only holds switched parts is switched with them, as it may make their masks.
    for key, convention in list(conventions.items()):
        former = parts[key].config._attn_implementation
        for owner in parts[key].models:
            outer = parts[id(owner.config)]
            only_holds = outer.switchable and not outer.functions and not outer.special_cases
            if only_holds and outer.config._attn_implementation == former and id(outer.config) not in kept:
                conventions.setdefault(id(outer.config), convention)
    implementations = {key: Implementation(convention) for key, convention in conventions.items()}
    return Plan(implementations, [name for name, _ in model.named_modules() if name in attention])


def apply(model: torch.nn.Module, planned: Plan, copy_configs: bool) -> None:
    """Models that were built from one config share it, so with `copy_configs` this one gets copies."""
    if not planned.implementations:
        return
    held = [(module, name, config) for module in model.modules() for name, config in configs_of(module).items()]
    configs = [config for _, _, config in held]
    # They are copied together, so that the modules that shared a config still do.
    new_configs = copy.deepcopy(configs) if copy_configs else configs
    for (module, name, config), own in zip(held, new_configs, strict=True):
        if id(config) in planned.implementations:
            # The public setter would also set the configs within this one.
            own._attn_implementation_internal = planned.implementations[id(config)]
        setattr(module, name, own)
