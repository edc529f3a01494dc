"""Defining a custom op, giving it a gradient, and calling it. All that an op supplies takes its arguments by name."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from rudac.runtime.interop.torch_threads import following_torch
from rudac.torch._arguments import Arguments
from rudac.torch._custom_ops import score_mods
from rudac.torch._custom_ops.schemas import Parameter, parameters_of, schema_text

Results: TypeAlias = Tensor | tuple[Tensor, ...]
#: The gradients of an op's arguments, by name.
Gradients = dict[str, Tensor]

_KERNELS: dict[str, Callable[..., Results]] = {}
PLAIN_TENSORS = Tensor, torch.nn.Parameter


@dataclass(frozen=True)
class Backward:
    """What an op's gradient is computed from."""

    #: The forward call's, with the results that `saves` names.
    arguments: Arguments
    #: The names of the arguments that need a gradient.
    needed: frozenset[str]


def define(
    function: Callable[..., object],
    *,
    results: int,
    fake: Callable[..., Results],
    run: Callable[..., Results] | None = None,
    carried_as: Mapping[str, Sequence[Parameter]] | None = None,
    last: Sequence[str] = (),
    gradients: Callable[..., Gradients] | None = None,
    saves: Sequence[str] = (),
    reads_values: bool = False,
) -> None:
    """Register an op with the name and the parameters of `function`. `parameters_of` explains `carried_as` and `last`.

    The op calls `run`, or else `function` itself. `fake` makes empty results of the right shapes and types.
    `gradients` takes a `Backward` and then the gradient of each result, which is None for one that was not used. If it
    needs the results themselves, `saves` names them. An op that `reads_values` on the host is kept out of CUDA graphs.
    """
    name = function.__name__
    parameters = parameters_of(function, carried_as or {}, last)
    defaults = {parameter.name: parameter.default for parameter in parameters}
    implementation: Callable[..., Results] = run or function

    def by_name(values: tuple[object, ...]) -> Arguments:
        """The dispatcher leaves out the last arguments if they have their defaults."""
        return defaults | dict(zip(defaults, values, strict=False))

    def kernel(**arguments: object) -> Results:
        with following_torch():
            return implementation(**arguments)

    def dispatched(*values: object) -> Results:
        with torch.no_grad():
            return kernel(**by_name(values))

    _KERNELS[name] = kernel
    mutated = [parameter.name for parameter in parameters if parameter.is_mutated]
    schema = schema_text(parameters, results)
    # Before 2.8, torch takes no tags here.
    options = {"tags": (torch.Tag.cudagraph_unsafe,)} if reads_values and torch.__version__ >= "2.8" else {}
    op = torch.library.custom_op(f"rudac::{name}", dispatched, mutates_args=mutated, schema=schema, **options)
    op.register_fake(lambda *values: fake(**by_name(values)))
    if gradients is not None:
        _register_autograd(op, list(defaults), gradients, saves)


def _register_autograd(
    op: "torch.library.CustomOpDef", names: list[str], gradients: Callable[..., Gradients], saves: Sequence[str]
) -> None:
    def save(ctx: FunctionCtx, inputs: tuple[object, ...], output: Results) -> None:
        values: Arguments = dict(zip(names, inputs, strict=True))
        if saves:
            values.update(zip(saves, output, strict=True))
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        ctx.tensor_names = list(tensors)
        ctx.other_arguments = {name: value for name, value in values.items() if name not in tensors}
        ctx.save_for_backward(*tensors.values())
        ctx.set_materialize_grads(False)
        # Its key alone would not keep it alive for the backward pass.
        ctx.score_mod = score_mods.find(values.get("score_mod"))

    def backward(ctx: FunctionCtx, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = dict(zip(names, ctx.needs_input_grad, strict=False))
        arguments = ctx.other_arguments | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        found: Gradients = {}
        if any(grad is not None for grad in grads):
            needed = frozenset(name for name in needs if needs[name])
            found = gradients(Backward(arguments, needed), *grads)
        return tuple(found.get(name) if is_needed else None for name, is_needed in needs.items())

    op.register_autograd(backward, setup_context=save)


def _is_special(x: Tensor, records_gradients: bool) -> bool:
    return type(x) not in PLAIN_TENSORS or x.is_meta or (records_gradients and x.requires_grad)


def is_intercepted() -> bool:
    """Whether a mode, a function transform or `torch.jit.trace` takes each of torch's calls."""
    state = torch._C
    return (
        state._len_torch_dispatch_stack() > 0
        or state._is_torch_function_mode_enabled()
        or state._are_functorch_transforms_active()
        or state._is_tracing()
    )


def is_watched(values: Iterable[object]) -> bool:
    """Whether anything in torch might have a use for seeing a call."""
    if torch.compiler.is_compiling():
        return True
    records_gradients = torch.is_grad_enabled()
    for x in values:
        if x is not None and isinstance(x, Tensor) and _is_special(x, records_gradients):
            return True
    return is_intercepted() or torch._C._autograd._profiler_enabled()


def invoke(name: str, /, **arguments: object) -> Any:
    """Call an op with all of its arguments.

    The dispatcher takes as long as a step of decoding, so it is left out where it would do nothing.
    """
    if is_watched(arguments.values()):
        return getattr(torch.ops.rudac, name).default(**arguments)
    return _KERNELS[name](**arguments)
