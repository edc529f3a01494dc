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


def _forward_fake(k: Tensor, v: Tensor, layout: str, cu_seqlens: Tensor | None, **_: object) -> tuple[Tensor, Tensor]:
    return empty_like(v), _empty_state(k, v, layout, cu_seqlens)


def _backward_fake(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, layout: str, cu_seqlens: Tensor | None, **_: object
) -> tuple[Tensor, ...]:
    return *each_empty_like(q, k, v, g, beta), _empty_state(k, v, layout, cu_seqlens)


def _gradients(backward: Backward, grad: Tensor | None, grad_state: Tensor | None) -> Gradients:
    arguments = dict(backward.arguments)
    gk, gv = arguments.pop("gk", None), arguments.pop("gv", None)
    is_by_feature = gk is not None or gv is not None or arguments["beta"].ndim == 4
    require(not is_by_feature, "the delta rule has no gradient with 'gk', 'gv' or a 'beta' for each feature")
    grad = or_zeros(grad, arguments["v"])
    found = torch.ops.rudac.gated_delta_rule_backward(grad, **arguments, grad_state=grad_state)
    return dict(zip(_DIFFERENTIABLE, found, strict=True))


define(ops.gated_delta_rule, results=2, fake=_forward_fake, last=("gk", "gv"), gradients=_gradients)
define(ops.chunk_gated_delta_rule, results=2, fake=_forward_fake, gradients=_gradients)
define(ops.gated_delta_rule_backward, results=len(_DIFFERENTIABLE), fake=_backward_fake, last=("grad_state",))
define(ops.gated_delta_rule_update, results=1, fake=lambda v, **_: empty_like(v))
