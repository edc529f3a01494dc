"""The custom ops of the gates and of the gated norm."""

from collections.abc import Callable

import torch
from torch import Tensor

from rudac import ops
from rudac.ops._gates import fused
from rudac.torch._custom_ops.programs import op
from rudac.torch._custom_ops.registry import Backward, Gradients, define
from rudac.torch._custom_ops.results import empty_like, or_zeros


def _define_gate(forward_op: Callable[..., object], backward_op: Callable[..., object], tensors: list[str]) -> None:
    """An op whose result is like `x`, and whose backward op gives the gradient of each of its `tensors`."""

    def gradients(backward: Backward, grad: Tensor) -> Gradients:
        # As in a bf16 model, the gradient passes straight through the rounding.
        arguments = {name: value for name, value in backward.arguments.items() if name != "round_bf16"}
        found = getattr(torch.ops.rudac, backward_op.__name__)(grad, **arguments)
        return dict(zip(tensors, found, strict=True))

    def backward_fake(**arguments: Tensor) -> tuple[Tensor, ...]:
        return tuple(empty_like(arguments[name]) for name in tensors)

    # With autograd, the result is always a new tensor, so there is no `out`.
    define(forward_op, results=1, fake=lambda x, **_: empty_like(x), carried_as={"out": []}, gradients=gradients)
    define(backward_op, results=len(tensors), fake=backward_fake)


_define_gate(ops.sigmoid_gate, ops.sigmoid_gate_backward, ["x", "gate"])
_define_gate(ops.softplus_gate, ops.softplus_gate_backward, ["x", "gate"])
_define_gate(ops.gated_rms_norm, ops.gated_rms_norm_backward, ["x", "gate", "weight"])


def _split_fake(packed: Tensor, q_dim: int, **_: object) -> tuple[Tensor, Tensor]:
    *rows, width = packed.shape
    return packed.new_empty((*rows, q_dim)), packed.new_empty((*rows, width - q_dim))


def _split_backward_fake(dq: Tensor, dgate: Tensor, **_: object) -> Tensor:
    return dq.new_empty((*dq.shape[:-1], dq.shape[-1] + dgate.shape[-1]))


def _split_gradients(backward: Backward, dq: Tensor | None, dgate: Tensor | None) -> Gradients:
    packed, q_dim = backward.arguments["packed"], backward.arguments["q_dim"]
    dq = or_zeros(dq, packed[..., :q_dim])
    dgate = or_zeros(dgate, packed[..., q_dim:])
    return {"packed": torch.ops.rudac.split_q_gate_backward(dq, dgate, backward.arguments["group_dim"])}


define(ops.split_q_gate, results=2, fake=_split_fake, gradients=_split_gradients)
define(ops.split_q_gate_backward, results=1, fake=_split_backward_fake)

# These serve the drop-ins and the switched models, and are not public.
log_decay = op(fused.log_decay, name="rudac_internal::log_decay")
sigmoid_gated_rms_norm = op(fused.sigmoid_gated_rms_norm, name="rudac_internal::sigmoid_gated_rms_norm")
