"""Running a module's `forward` on stand-ins."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from rudac.torch._arguments import Arguments, wide_type
from rudac.torch._custom_ops.registry import invoke
from rudac.torch._transformers.attention import attention_forward
from rudac.torch._transformers.fusion.graph import TensorValue, Value
from rudac.torch._transformers.fusion.sizes import Extent, Shape, Untraceable, give_up_unless
from rudac.torch._transformers.fusion.tracing import caches
from rudac.torch._transformers.fusion.tracing.recorder import Recorder
from rudac.torch._transformers.fusion.tracing.rules import RULES
from rudac.torch._transformers.fusion.tracing.stand_ins import (
    CONSTANTS,
    Opaque,
    Traced,
    tensor_value,
    unwrapped,
    wrapped,
)


def flatten(values: tuple[object, ...], leaves: list[object]) -> tuple[object, ...]:
    """What tells kinds of calls apart before any guard. All that is no constant is appended to `leaves`."""
    key: list[object] = []
    for value in values:
        kind = type(value)
        key.append(kind)
        if kind in CONSTANTS:
            key.append(value)
        elif type(value) is tuple:
            key.append(flatten(value, leaves))
        else:
            leaves.append(value)
    return tuple(key)


def _convolved(x: TensorValue, weight: TensorValue, **_: object) -> list[tuple[torch.dtype, Shape]]:
    batch, _tokens, channels = x.shape
    return [(x.dtype, x.shape), (x.dtype, (batch, Extent(weight.shape[1].static - 1), channels))]


def _recurred(k: TensorValue, v: TensorValue, layout: str, **options: object) -> list[tuple[torch.dtype, Shape]]:
    give_up_unless(layout == "bshd" and not options.get("token_states"))
    batch, _tokens, heads, features = v.shape
    return [(v.dtype, v.shape), (wide_type(v), (batch, heads, k.shape[3], features))]


#: The types and shapes of the results of rudac's own ops, which are steps.
_OP_RESULTS: dict[str, Callable[..., list[tuple[torch.dtype, Shape]]]] = {
    "causal_conv1d": _convolved,
    "causal_conv1d_update": lambda x, **_: [(x.dtype, x.shape)],
    "gated_rms_norm": lambda x, **_: [(x.dtype, x.shape)],
    "sigmoid_gated_rms_norm": lambda x, **_: [(x.dtype, x.shape)],
    "chunk_gated_delta_rule": _recurred,
    "gated_delta_rule": _recurred,
}


class _Tracer(TorchFunctionMode):
    def __init__(self, module: Module, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._effects = caches.Effects()
        self._names = {id(inner): name for name, inner in module.named_modules()}
        #: A plan is given its module in each call, as holding it would keep it alive.
        self._module = recorder.new_value()

    def stand_in(self, real: object) -> object:
        """The values are numbered in the order of `flatten`."""
        if type(real) in CONSTANTS:
            return real
        if type(real) is tuple:
            return tuple(map(self.stand_in, real))
        value = self._recorder.new_value()
        if isinstance(real, torch.Tensor):
            # The last axis of floats holds the features.
            return Traced(value, (real, real.ndim - real.is_floating_point()))
        if caches.is_cache(type(real)):
            return caches.stand_in(real, value, self._recorder, self._effects)
        return Opaque(value)

    def __torch_function__(
        self, func: object, types: object, args: tuple[object, ...] = (), kwargs: Arguments | None = None
    ) -> object:
        recorder = self._recorder
        arguments = [unwrapped(x, recorder, looks=True) for x in args]
        keywords = {name: unwrapped(x, recorder, looks=True) for name, x in (kwargs or {}).items()}
        if isinstance(func, torch._ops.OpOverload):
            names = [parameter.name for parameter in func._schema.arguments]
            return wrapped(self._call_op(func, dict(zip(names, arguments, strict=False)) | keywords), recorder)
        give_up_unless(func in RULES)
        return wrapped(RULES[func](recorder, *arguments, **keywords), recorder)

    def _call_op(self, op: "torch._ops.OpOverload", keywords: Arguments) -> Value | tuple[Value, ...]:
        namespace, _, name = op.name().partition("::")
        give_up_unless(namespace in ("rudac", "rudac_internal") and name in _OP_RESULTS)
        give_up_unless(keywords.get("cu_seqlens") is None)
        values = tuple(self._recorder.new_tensor(*result) for result in _OP_RESULTS[name](**keywords))
        results = values[0] if len(values) == 1 else values
        self._recorder.step(partial(invoke, name) if namespace == "rudac" else op, None, (), keywords, results)
        return results

    def attend(self, module: Module, *tensors: torch.Tensor, **keywords: object) -> tuple[Traced, Opaque]:
        recorder, effects = self._recorder, self._effects
        query, _, value, _ = tensors
        more_keywords = None
        if type(updated := keywords.pop(caches.UPDATED_KEYWORDS, None)) is Opaque:
            more_keywords = updated._value
            for name, given in effects.keywords.items():
                give_up_unless(keywords.pop(name) is given)
        with torch._C.DisableTorchFunction():
            q = tensor_value(query, recorder)
            if type(value) is Traced and value._value in effects.features:
                features = effects.features[value._value]
            else:
                features = tensor_value(value, recorder).shape[-1]
            arguments = [unwrapped(x, recorder) for x in tensors]
            keywords = {name: unwrapped(x, recorder) for name, x in keywords.items()}
        batch, heads, tokens, _ = q.shape
        out, weights = recorder.new_tensor(q.dtype, (batch, tokens, heads, features)), recorder.new_value()
        inner = recorder.new_value()
        children = "".join(f"._modules[{recorder.source.constant(x)}]" for x in self._path(module))
        recorder.trace.guards.append(f"v{inner.number} = v{self._module.number}{children}")
        recorder.step(attention_forward, None, (inner, *arguments), keywords, (out, weights), more_keywords)
        return Traced(out), Opaque(weights)

    def _path(self, module: Module) -> list[str]:
        name = self._names[id(module)]
        return name.split(".") if name else []


class _Current(threading.local):
    tracer: _Tracer | None = None


_current = _Current()


def traceable_attention(module: Module, query: torch.Tensor, *tensors: torch.Tensor, **keywords: object) -> object:
    """`attention_forward`, which in a trace is a step."""
    if type(query) is not Traced:
        return attention_forward(module, query, *tensors, **keywords)
    if _current.tracer is None:
        raise Untraceable
    # Some models pass the mask by name.
    mask = [keywords.pop("attention_mask")] if "attention_mask" in keywords else []
    return _current.tracer.attend(module, query, *tensors, *mask, **keywords)


@contextlib.contextmanager
def _unchanged(module: Module) -> Iterator[None]:
    """Code that sets an attribute cannot be left out of later calls, and must leave no stand-in behind."""
    tables = [table for inner in module.modules() for table in (vars(inner), inner._buffers, inner._parameters)]
    before = [dict(table) for table in tables]
    try:
        yield
    finally:
        is_unchanged = True
        for table, former in zip(tables, before, strict=True):
            if table.keys() != former.keys() or any(table[name] is not former[name] for name in former):
                is_unchanged = False
                table.clear()
                table.update(former)
    give_up_unless(is_unchanged)


def trace(
    module: Module,
    forward: Callable[..., object],
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    recorder: Recorder,
) -> bool:
    """Whether the whole call could be recorded. If not, the guards so far say for which calls that goes."""
    tracer = _current.tracer = _Tracer(module, recorder)
    try:
        stand_ins = [tracer.stand_in(x) for x in args]
        named = {name: tracer.stand_in(x) for name, x in kwargs.items()}
        with _unchanged(module), tracer:
            returned = forward(module, *stand_ins, **named)
        recorder.trace.returned = unwrapped(returned, recorder)
    except (Untraceable, Exception):
        # If the call itself is at fault, the module's own code is about to say so.
        return False
    finally:
        _current.tracer = None
    return True
