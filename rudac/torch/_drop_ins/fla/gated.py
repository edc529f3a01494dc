"""Gated DeltaNet, which has a decay for each head."""

from torch import Tensor

from rudac.torch import ops
from rudac.torch._arguments import optional_tensors, refuse, require_tensors
from rudac.torch._drop_ins.fla.arguments import (
    check_keywords,
    check_offsets_copy,
    decay_in_kernel,
    pop_state_v_first,
    rate,
    run,
)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    **kwargs: object,
) -> tuple[Tensor, Tensor | None]:
    """`fla.ops.gated_delta_rule.chunk_gated_delta_rule`: `(out, final_state)`, on [batch, token, head, feature].

    `kwargs` takes `use_gate_in_kernel`, `A_log`, `dt_bias` and `chunk_size`. `chunk_indices` is not needed, and
    `cp_context` is refused. `out` has the type of `q`.
    """
    refuse(cp_context=cp_context)
    optional_tensors(chunk_indices=chunk_indices)
    require_tensors(3, g=g)
    check_offsets_copy(cu_seqlens, cu_seqlens_cpu)
    a_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    if kwargs.pop("use_gate_in_kernel", False):
        g = decay_in_kernel(g, a_log, dt_bias)
    state_v_first = pop_state_v_first(kwargs, state_v_first)
    check_keywords(kwargs)
    out, final_state = run(
        ops.chunk_gated_delta_rule,
        q,
        k,
        v,
        g=g,
        beta=rate(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        scale=scale,
        normalize_qk=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        chunk_size=kwargs.get("chunk_size"),
        initial_state=initial_state,
        output_final_state=output_final_state,
        state_v_first=state_v_first,
    )
    return out.to(q.dtype), final_state


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, Tensor | None]:
    """`fla.ops.gated_delta_rule.fused_recurrent_gated_delta_rule`, which here has a gradient too.

    Without `g` nothing decays, and without `beta` the rate is 1. With `gv` or a `beta` for each feature there is no
    gradient.
    """
    require_tensors(4, v=v)
    state_v_first = pop_state_v_first(kwargs, state_v_first)
    check_keywords(kwargs)
    if g is not None or use_gate_in_kernel:
        require_tensors(3, g=g)
    if use_gate_in_kernel:
        g = decay_in_kernel(g, A_log, dt_bias)
    if beta is None:
        beta = v.new_ones(v.shape[:3])
    out, final_state = run(
        ops.gated_delta_rule,
        q,
        k,
        v,
        g=g,
        beta=rate(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        gk=gk,
        gv=gv,
        scale=scale,
        normalize_qk=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        initial_state=initial_state,
        output_final_state=output_final_state,
        state_v_first=state_v_first,
    )
    return out.to(v.dtype), final_state


chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule
