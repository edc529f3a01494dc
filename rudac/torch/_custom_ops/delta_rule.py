"""The custom ops of the gated delta rule."""

import torch
from torch import Tensor

from rudac import ops
from rudac.torch._arguments import require, wide_type
from rudac.torch._custom_ops.registry import Backward, Gradients, define
from rudac.torch._custom_ops.results import count_sequences, each_empty_like, empty_like, or_zeros

#: The results of `gated_delta_rule_backward` are the gradients of these.
_DIFFERENTIABLE = "q", "k", "v", "g", "beta", "initial_state"


def _empty_state(k: Tensor, v: Tensor, layout: str, cu_seqlens: Tensor | None) -> Tensor:
    heads = v.shape[1 if layout == "bhsd" else 2]
    return v.new_empty((count_sequences(v, cu_seqlens), heads, k.shape[3], v.shape[3]), dtype=wide_type(v))


def _forward_fake(
    k: Tensor, v: Tensor, layout: str, cu_seqlens: Tensor | None, token_states: bool = False, **_: object
) -> tuple[Tensor, Tensor]:
    if token_states:
        return empty_like(v), v.new_empty((*v.shape[:3], k.shape[3], v.shape[3]), dtype=wide_type(v))
    return empty_like(v), _empty_state(k, v, layout, cu_seqlens)


def _backward_fake(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor, layout: str, cu_seqlens: Tensor | None, **_: object
) -> tuple[Tensor, ...]:
    return *each_empty_like(q, k, v, beta if g is None else g, beta), _empty_state(k, v, layout, cu_seqlens)


def _gradients(backward: Backward, grad: Tensor | None, grad_state: Tensor | None) -> Gradients:
    grad = or_zeros(grad, backward.arguments["v"])
    found = torch.ops.rudac.gated_delta_rule_backward(grad, **backward.arguments, grad_state=grad_state)
    return dict(zip(_DIFFERENTIABLE, found, strict=True))


def _recurrent_gradients(backward: Backward, grad: Tensor | None, grad_state: Tensor | None) -> Gradients:
    """The backward op takes one `g`, so `gk` is added to it."""
    arguments = dict(backward.arguments)
    g, gk, gv, token_states = arguments["g"], *map(arguments.pop, ("gk", "gv", "token_states"))
    is_by_value = gv is not None or arguments["beta"].ndim == 4
    require(not is_by_value, "the delta rule has no gradient with 'gv' or a 'beta' for each feature")
    require(not token_states or grad_state is None, "the states of 'token_states' have no gradient")
    if gk is not None:
        arguments["g"] = gk if g is None else gk.to(wide_type(arguments["v"])) + (g if g.ndim == 4 else g[..., None])
    found = _gradients(Backward(arguments, backward.needed), grad, grad_state)
    if gk is not None:
        found["gk"] = found["g"]
        if g is not None and g.ndim == 3:
            found["g"] = found["gk"].sum(3)
    return found


define(
    ops.gated_delta_rule,
    results=2,
    fake=_forward_fake,
    last=("gk", "gv", "token_states"),
    gradients=_recurrent_gradients,
)
define(ops.chunk_gated_delta_rule, results=2, fake=_forward_fake, gradients=_gradients)
define(ops.gated_delta_rule_backward, results=len(_DIFFERENTIABLE), fake=_backward_fake, last=("grad_state",))
define(ops.gated_delta_rule_update, results=1, fake=lambda v, **_: empty_like(v))
