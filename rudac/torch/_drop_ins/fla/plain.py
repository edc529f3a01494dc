"""DeltaNet, in which nothing decays."""

from torch import Tensor

from rudac.torch import ops
from rudac.torch._arguments import require_tensors
from rudac.torch._drop_ins.fla.arguments import check_keywords, check_offsets_copy, run


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, Tensor | None]:
    """`fla.ops.delta_rule.chunk_delta_rule`: `(out, final_state)`, on [batch, token, head, feature].

    `kwargs` takes `chunk_size`. `out` has the type of `q`.
    """
    check_keywords(kwargs)
    check_offsets_copy(cu_seqlens, cu_seqlens_cpu)
    out, final_state = run(
        ops.chunk_gated_delta_rule,
        q,
        k,
        v,
        g=None,
        beta=beta,
        scale=scale,
        normalize_qk=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        chunk_size=kwargs.get("chunk_size"),
        initial_state=initial_state,
        output_final_state=output_final_state,
    )
    return out.to(q.dtype), final_state


def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`fla.ops.delta_rule.fused_recurrent_delta_rule`. `out` has the type of `q`.

    Without `beta` the rate is 1. With a `beta` for each feature there is no gradient.
    """
    require_tensors(4, v=v)
    out, final_state = run(
        ops.gated_delta_rule,
        q,
        k,
        v,
        g=None,
        beta=v.new_ones(v.shape[:3]) if beta is None else beta,
        scale=scale,
        normalize_qk=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        initial_state=initial_state,
        output_final_state=output_final_state,
    )
    return out.to(q.dtype), final_state
