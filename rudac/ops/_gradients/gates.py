"""The gates and the gated norm."""

import rudac.language as rd
from rudac.language import Comptime, Float, Tensor
from rudac.ops import _gates
from rudac.ops._norm import gated_rms_norm, gated_rms_norm_backward


@rd.func
def _sigmoid_backward(
    grad: Tensor[Float], x: Tensor[Float], gate: Tensor[Float], *, out: None, round_bf16: Comptime[bool]
) -> tuple[Tensor[Float], Tensor[Float]]:
    """As in a bf16 model, the gradient passes straight through the rounding."""
    return _gates.sigmoid_gate_backward(grad, x, gate)


@rd.func
def _split_backward(
    dq: Tensor[Float], dgate: Tensor[Float], packed: Tensor[Float], q_dim: int, group_dim: int | None
) -> Tensor[Float]:
    return _gates.split_q_gate_backward(dq, dgate, group_dim)


gated_rms_norm.defvjp(gated_rms_norm_backward)
_gates.softplus_gate.defvjp(_gates.softplus_gate_backward)
_gates.sigmoid_gate.defvjp(_sigmoid_backward)
_gates.split_q_gate.defvjp(_split_backward)
