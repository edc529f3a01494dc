"""Attention's backward pass needs the logarithms of the softmax's sums, so its forward pass always saves those."""

import rudac.language as rd
from rudac.language import Comptime, Float, Tensor
from rudac.ops._attention import attention, attention_backward

Gradients = tuple[Tensor[Float] | None, ...]
OutAndLse = tuple[Tensor[Float], Tensor[Float]]


@rd.func
def _forward(
    q: Tensor[Float], k: Tensor[Float], v: Tensor[Float], *, return_lse: Comptime[bool], **options: object
) -> tuple[Tensor[Float] | OutAndLse, OutAndLse]:
    out, lse = attention(q, k, v, return_lse=True, **options)
    return ((out, lse) if return_lse else out), (out, lse)


@rd.func
def _through_lse(
    grad: Tensor[Float],
    q: Tensor[Float],
    k: Tensor[Float],
    lse: Tensor[Float],
    *,
    layout: Comptime[str],
    dropout: object,
    **options: object,
) -> tuple[Tensor[Float], ...]:
    """A score's gradient should be its weight times `grad`.

    The backward pass makes it the weight times dO . (v - out). So it is run with dO = 1, v = 0 and out = -grad.
    """
    out = -(grad if layout == "bhsd" else grad.swapaxes(1, 2))[..., None]
    v = rd.zeros((*k.shape[:3], 1), k.dtype)
    return attention_backward(rd.ones(out.shape, q.dtype), q, k, v, out, lse, layout=layout, **options)


@rd.func
def _backward(
    grad: Tensor[Float],
    *others: Tensor[Float] | None,
    saved: OutAndLse,
    needed: Comptime[tuple[str, ...]],
    layout: Comptime[str],
    **options: object,
) -> Gradients:
    """`others` are `q`, `k` and `v`, after the gradient of `lse` if that was returned."""
    q, k, v = others[-3:]
    assert q is not None and k is not None
    grad_lse = others[0] if len(others) > 3 else None
    out, lse = saved
    # These gradients cost a pass each.
    bias_grad, alibi_grad, sinks_grad = "bias" in needed, "alibi_slopes" in needed, "sinks" in needed
    found = attention_backward(
        grad,
        q,
        k,
        v,
        out,
        lse,
        layout=layout,
        bias_grad=bias_grad,
        alibi_grad=alibi_grad,
        sinks_grad=sinks_grad,
        **options,
    )
    if grad_lse is not None:
        more = _through_lse(
            grad_lse,
            q,
            k,
            lse,
            layout=layout,
            bias_grad=bias_grad,
            alibi_grad=alibi_grad,
            sinks_grad=sinks_grad,
            **options,
        )
        found = tuple(found[at] if at == 2 else found[at] + more[at] for at in rd.unroll(len(found)))
    dq, dk, dv, *asked_for = found
    dbias = asked_for[0] if bias_grad else None
    dslopes = asked_for[1 if bias_grad else 0] if alibi_grad else None
    return dq, dk, dv, dbias, dslopes, asked_for[-1] if sinks_grad else None


attention.defvjp(_backward, forward=_forward)
