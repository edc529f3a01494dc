"""The `forward` of a switched module, which finds or makes the plan for a call."""

import operator
from collections.abc import Callable, Hashable, Mapping

import torch
from torch.autograd import forward_ad
from torch.nn import Module
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from rudac.torch._custom_ops.registry import is_intercepted
from rudac.torch._transformers.fusion import plans, watching, weights
from rudac.torch._transformers.fusion.tracing import tracer
from rudac.torch._transformers.fusion.tracing.recorder import MISS, Recorder

#: Past so many kinds of calls, a module's further ones are not traced.
_MAX_PLANS = 32
#: The attribute in which a module has its `_Holder`.
_HOLDER = "_rudac_plans"


class _Plans:
    """Those of one module, for as long as nothing in it changes. They hold its weights, but not the module."""

    def __init__(self, module: Module, forward: Callable[..., object]) -> None:
        self._forward = forward
        self._tensors = [*module.parameters(), *module.buffers()]
        devices = {tensor.device for tensor in self._tensors}
        self._device = devices.pop() if devices else torch.device("meta")
        runs_here = not devices and self._device.type in ("cpu", "cuda")
        self._can_trace = runs_here and watching.can_trace(module)
        matrices = filter(None, map(weights.matrix_of, module.modules())) if self._can_trace else ()
        self._matrices = {id(matrix.floats): matrix for matrix in matrices}
        self._attributes = _attributes(module)
        self._watch = watching.watch(module, [matrix.floats for matrix in self._matrices.values()])
        self._plans: dict[Hashable, list[Callable[..., object]]] = {}

    def are_current(self, module: Module) -> bool:
        now, before = _attributes(module), self._attributes
        return len(now) == len(before) and all(map(operator.is_, now, before)) and self._watch.is_unchanged()

    def run(self, module: Module, args: tuple[object, ...], kwargs: Mapping[str, object]) -> object:
        if not self._can_trace or self._is_diverted():
            return plans.UNFUSED
        leaves: list[object] = []
        key = tracer.flatten((*args, *kwargs.values()), leaves), *kwargs
        for plan in self._plans.get(key, ()):
            if (result := plan(module, *leaves)) is not MISS:
                return result
        if sum(map(len, list(self._plans.values()))) >= _MAX_PLANS:
            return plans.UNFUSED
        recorder = Recorder(self._tensors, self._device)
        is_whole = tracer.trace(module, self._forward, args, kwargs, recorder)
        plan = plans.write(recorder, len(leaves), is_whole, self._matrices)
        self._plans.setdefault(key, []).append(plan)
        result = plan(module, *leaves)
        return plans.UNFUSED if result is MISS else result

    def _is_diverted(self) -> bool:
        """Autocast changes what torch's functions mean, and no race can be timed while a graph is captured."""
        kind = self._device.type
        return torch.is_autocast_enabled(kind) or (kind == "cuda" and torch.cuda.is_current_stream_capturing())


class _Holder:
    """A copy or a pickle of it is empty."""

    plans: _Plans | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return _Holder, ()


def _attributes(module: Module) -> list[object]:
    return [value for value in vars(module).values() if type(value) is not _Holder]


def _is_observed() -> bool:
    """Whether something in torch has to see each of the model's own calls. A trace in progress is one such."""
    return bool(
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or is_intercepted()
        or _global_forward_hooks
        or _global_forward_pre_hooks
    )


def call(
    module: Module, forward: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> object:
    """The result of `forward`, or `UNFUSED` if that has to run itself."""
    if _is_observed():
        return plans.UNFUSED
    holder = vars(module).get(_HOLDER) or vars(module).setdefault(_HOLDER, _Holder())
    own = holder.plans
    if own is None or not own.are_current(module):
        own = holder.plans = _Plans(module, forward)
    return own.run(module, args, kwargs)


def forget(module: Module) -> None:
    """Let go of the memory of weights that are about to be replaced."""
    if _HOLDER in vars(module):
        vars(module)[_HOLDER].plans = None
