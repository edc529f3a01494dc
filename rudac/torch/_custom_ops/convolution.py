"""The custom ops of the causal convolution."""

import torch
from torch import Tensor

from rudac import ops
from rudac.torch._custom_ops.registry import Backward, Gradients, define
from rudac.torch._custom_ops.results import count_sequences, empty_like, or_zeros

#: The results of `causal_conv1d_backward` are the gradients of these.
_DIFFERENTIABLE = "x", "weight", "bias", "initial_state"


def _empty_state(x: Tensor, weight: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    return x.new_empty((count_sequences(x, cu_seqlens), weight.shape[1] - 1, x.shape[2]))


def _forward_fake(x: Tensor, weight: Tensor, cu_seqlens: Tensor | None, **_: object) -> tuple[Tensor, Tensor]:
    return empty_like(x), _empty_state(x, weight, cu_seqlens)


def _backward_fake(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, **_: object
) -> tuple[Tensor, ...]:
    dbias = (weight if bias is None else bias).new_empty(weight.shape[:1])
    return empty_like(x), empty_like(weight), dbias, _empty_state(x, weight, cu_seqlens)


def _gradients(backward: Backward, grad: Tensor | None, grad_state: Tensor | None) -> Gradients:
    grad = or_zeros(grad, backward.arguments["x"])
    found = torch.ops.rudac.causal_conv1d_backward(grad, **backward.arguments, grad_state=grad_state)
    return dict(zip(_DIFFERENTIABLE, found, strict=True))


define(ops.causal_conv1d, results=2, fake=_forward_fake, gradients=_gradients)
define(ops.causal_conv1d_backward, results=len(_DIFFERENTIABLE), fake=_backward_fake, last=("grad_state",))
define(ops.causal_conv1d_update, results=1, fake=lambda x, **_: empty_like(x))
