"""The delta rule and its convolution. Their backward ops take the gradient of the final state by keyword."""

import rudac.language as rd
from rudac.language import Comptime, Float, Tensor
from rudac.ops._common.numerics import compute_type
from rudac.ops._convolution import causal_conv1d, causal_conv1d_backward
from rudac.ops._delta import chunk_gated_delta_rule, gated_delta_rule, gated_delta_rule_backward

Gradients = tuple[Tensor[Float] | None, ...]


@rd.func
def _convolution_backward(
    grad: Tensor[Float], grad_state: Tensor[Float] | None, *inputs: object, **options: object
) -> Gradients:
    return causal_conv1d_backward(grad, *inputs, grad_state=grad_state, **options)


@rd.func
def _chunked_backward(
    grad: Tensor[Float], grad_state: Tensor[Float] | None, *inputs: object, **options: object
) -> Gradients:
    return gated_delta_rule_backward(grad, *inputs, grad_state=grad_state, **options)


@rd.func
def _recurrent_backward(
    grad: Tensor[Float],
    grad_state: Tensor[Float] | None,
    q: Tensor[Float],
    k: Tensor[Float],
    v: Tensor[Float],
    g: Tensor[Float] | None,
    beta: Tensor[Float],
    *,
    gk: Tensor[Float] | None,
    gv: Tensor[Float] | None,
    token_states: Comptime[bool],
    **options: object,
) -> Gradients:
    """The backward op takes one `g`, so `gk` is added to it."""
    problem = "the delta rule has no gradient with 'gv' or a 'beta' for each feature"
    rd.static_assert(gv is None and beta.ndim < 4, problem)
    rd.static_assert(not token_states or grad_state is None, "the states of 'token_states' have no gradient")
    if gk is None:
        return gated_delta_rule_backward(grad, q, k, v, g, beta, grad_state=grad_state, **options)
    total = gk if g is None else gk.astype(compute_type(v.dtype)) + (g if g.ndim == 4 else g[..., None])
    dq, dk, dv, dgk, dbeta, dstate = gated_delta_rule_backward(
        grad, q, k, v, total, beta, grad_state=grad_state, **options
    )
    dg = dgk.sum(axis=3) if g is not None and g.ndim == 3 else dgk
    return dq, dk, dv, dg, dbeta, dstate, dgk


causal_conv1d.defvjp(_convolution_backward)
chunk_gated_delta_rule.defvjp(_chunked_backward)
gated_delta_rule.defvjp(_recurrent_backward)
