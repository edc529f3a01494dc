"""The stand-in for transformers' caches. What the code reads from one becomes a guard, and what it changes a step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from rudac.torch._transformers.fusion.graph import Value, expression, values_in
from rudac.torch._transformers.fusion.sizes import Extent, give_up_unless
from rudac.torch._transformers.fusion.tracing.recorder import Recorder
from rudac.torch._transformers.fusion.tracing.stand_ins import CONSTANTS, Opaque, Traced, tensor_value, unwrapped

#: Methods that change nothing. No step changes the answers of the first kind.
_SETTINGS = "is_recording_past", "get_recurrent_states_to_keep"
_QUERIES = "get", "get_conv_state", "get_recurrent_state", "has_previous_state"
_CHANGES = "update_conv_state", "update_recurrent_state", "increase_count"
#: `update` may add to the layer's keywords, which then go to attention. This one stands for the real dict.
UPDATED_KEYWORDS = "rudac_updated_keywords"


def is_cache(kind: type) -> bool:
    return kind.__module__.startswith("transformers.") and kind.__name__.endswith("Cache")


@dataclass
class Effects:
    """What the steps so far may have done."""

    #: The path from an argument to each part of a cache that may have changed.
    changed: list[tuple[object, ...]] = field(default_factory=list)
    #: For each value that `update` gave, the size of its last axis.
    features: dict[Value, Extent] = field(default_factory=dict)
    #: The keywords that `update` was last given, by name.
    keywords: dict[str, object] = field(default_factory=dict)


@dataclass
class _Part:
    """A cache, or something in one. Guards run before any step, so a part that a step may have changed is not read."""

    real: Any
    value: Value
    path: tuple[object, ...]
    recorder: Recorder
    effects: Effects

    def read(self, access: str, name: object, find: Callable[[], object], first_static: int = -1) -> object:
        """`access` is the Python expression that a guard reads it by, and `find` does the same now."""
        recorder, constant = self.recorder, self.recorder.source.constant
        if name not in _SETTINGS:
            give_up_unless(not any(self.path[: len(path)] == path for path in self.effects.changed))
        value = recorder.new_value()
        variable = f"v{value.number}"
        recorder.trace.guards += [f"try: {variable} = {access}", "except (LookupError, AttributeError): return MISS"]
        found = find()
        recorder.guard(f"type({variable}) is {constant(type(found))}")
        if type(found) in CONSTANTS or (type(found) is int and name in _SETTINGS):
            recorder.guard(f"{variable} == {constant(found)}")
            return found
        if isinstance(found, torch.Tensor):
            with torch._C.DisableTorchFunction():
                return Traced(value, (found, first_static % max(found.ndim, 1)))
        return CacheStandIn(_Part(found, value, (*self.path, name), recorder, self.effects))

    def attribute(self, name: str) -> object:
        if name == "update":
            return self.update
        if name in _CHANGES:
            return partial(self.change, name)
        if name in _SETTINGS + _QUERIES:
            return partial(self.query, name)
        access = f"getattr(v{self.value.number}, {self.recorder.source.constant(name)})"
        return self.read(access, name, partial(getattr, self.real, name))

    def query(self, method: str, /, *args: object, **kwargs: object) -> object:
        given = unwrapped((args, kwargs), self.recorder, looks=True)
        give_up_unless(not any(values_in(given)))
        constant = self.recorder.source.constant
        call = f"v{self.value.number}.{method}(*{expression(args, constant)}, **{expression(kwargs, constant)})"
        # Only the batch of a state can change.
        return self.read(call, method, lambda: getattr(self.real, method)(*args, **kwargs), first_static=1)

    def change(self, method: str, /, *args: object, **kwargs: object) -> Opaque:
        result = self.recorder.new_value()
        self._step(method, args, kwargs, result)
        return Opaque(result)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: object, **kwargs: object) -> tuple[Traced, ...]:
        """Its results can only go to attention."""
        recorder = self.recorder
        results = recorder.new_value(), recorder.new_value()
        with torch._C.DisableTorchFunction():
            self.effects.features[results[1]] = tensor_value(values, recorder).shape[-1]
        if type(keywords := kwargs.get("kwargs")) is dict:
            real = recorder.new_value()
            self.effects.keywords = dict(keywords)
            recorder.step(dict, None, (), {name: unwrapped(x, recorder) for name, x in keywords.items()}, real)
            kwargs["kwargs"] = keywords[UPDATED_KEYWORDS] = Opaque(real)
        self._step("update", (keys, values, *args), kwargs, results)
        return tuple(map(Traced, results))

    def _step(
        self, method: str, args: tuple[object, ...], kwargs: dict[str, object], results: Value | tuple[Value, ...]
    ) -> None:
        recorder = self.recorder
        self.effects.changed.append(self.path)
        with torch._C.DisableTorchFunction():
            arguments = tuple(unwrapped(x, recorder) for x in args)
            keywords = {name: unwrapped(x, recorder) for name, x in kwargs.items()}
        recorder.step(self.value, method, arguments, keywords, results)


class CacheStandIn(Opaque):
    def __init__(self, part: _Part) -> None:
        super().__init__(part.value)
        vars(self)["_part"] = part

    _part: _Part
    __class__ = property(lambda self: type(self._part.real))

    def __getattr__(self, name: str) -> object:  # type: ignore[override]
        return self._part.attribute(name)

    def __bool__(self) -> bool:  # type: ignore[override]
        part = self._part
        return bool(part.read(f"bool(v{part.value.number})", "__bool__", partial(bool, part.real)))

    def __getitem__(self, index: int) -> object:
        part = self._part
        give_up_unless(type(index) is int)
        return part.read(f"v{part.value.number}[{index}]", index, lambda: part.real[index])

    def __setitem__(self, index: int, item: object) -> None:
        self._part.change("__setitem__", index, item)


def stand_in(cache: object, value: Value, recorder: Recorder, effects: Effects) -> CacheStandIn:
    return CacheStandIn(_Part(cache, value, (value.number,), recorder, effects))
