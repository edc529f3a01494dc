"""The delta rule and its convolution. Their backward ops take the gradient of the final state by keyword."""

import rudac.language as rd
from rudac.language import Float, Tensor
from rudac.ops._convolution import causal_conv1d, causal_conv1d_backward
from rudac.ops._delta import chunk_gated_delta_rule, gated_delta_rule, gated_delta_rule_backward

Gradients = tuple[Tensor[Float], ...]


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
    *inputs: Tensor[Float],
    gk: Tensor[Float] | None,
    gv: Tensor[Float] | None,
    **options: object,
) -> Gradients:
    beta = inputs[-1]
    problem = "the delta rule has no gradient with 'gk', 'gv' or a 'beta' for each feature"
    rd.static_assert(gk is None and gv is None and beta.ndim < 4, problem)
    return gated_delta_rule_backward(grad, *inputs, grad_state=grad_state, **options)


causal_conv1d.defvjp(_convolution_backward)
chunk_gated_delta_rule.defvjp(_chunked_backward)
gated_delta_rule.defvjp(_recurrent_backward)
