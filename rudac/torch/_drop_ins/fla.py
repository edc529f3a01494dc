"""The gated delta rule of flash-linear-attention."""

from collections.abc import Callable

import torch
from torch import Tensor

from rudac import ArgumentError
from rudac.torch import ops
from rudac.torch._arguments import Arguments, optional_tensors, refuse, require, require_tensors, wide_type

#: The originals ignore every keyword that they do not know, which hides a misspelt one. These are the ones that callers
#: rely on that for: what transformers passes down to each layer, and the chunked rule's hints.
_IGNORED = frozenset(
    """cache_position cu_seq_lens_k is_causal max_length_k max_length_q num_items_in_batch output_attentions
    output_hidden_states output_router_logits position_ids return_dict seq_idx use_cache
    chunk_indices chunk_size cu_seqlens_cpu""".split()
)


def _gate_in_kernel(g: Tensor, a_log: Tensor, dt_bias: Tensor | None) -> Tensor:
    """The log of the decay, as `use_gate_in_kernel` defines it: -exp(A_log) * softplus(g + dt_bias)."""
    require_tensors(3, g=g)
    require_tensors(A_log=a_log)
    optional_tensors(dt_bias=dt_bias)
    fits = all(x is None or x.numel() == g.shape[2] for x in (a_log, dt_bias))
    require(fits, "'A_log' and 'dt_bias' must hold one number for each value head")
    g = g.to(wide_type(g))
    steps = torch.nn.functional.softplus(g if dt_bias is None else g + dt_bias.flatten())
    return -a_log.flatten().to(g.dtype).exp() * steps


def _rate(beta: Tensor, in_kernel: bool, allow_neg_eigval: bool) -> Tensor:
    """`beta`, through the sigmoid that `use_beta_sigmoid_in_kernel` asks for."""
    if not in_kernel:
        require(not allow_neg_eigval, "'allow_neg_eigval' needs use_beta_sigmoid_in_kernel=True")
        return beta
    require_tensors(beta=beta)
    return beta.to(wide_type(beta)).sigmoid() * (2 if allow_neg_eigval else 1)


def _of_one_type(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The originals widen each of them as they load it."""
    require_tensors(4, q=q, k=k, v=v)
    if q.dtype == k.dtype == v.dtype or not all(x.is_floating_point() for x in (q, k, v)):
        return q, k, v
    dtype = torch.float64 if torch.float64 in (q.dtype, k.dtype, v.dtype) else torch.float32
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _check_keywords(keywords: Arguments, state_v_first: bool) -> bool:
    """Refuse the caller's remaining keywords, unless they are harmless. Returns `state_v_first`, by either name."""
    refuse(head_first=keywords.pop("head_first", None))
    if "transpose_state_layout" in keywords:
        require(not state_v_first, "give 'state_v_first' or its old name 'transpose_state_layout', not both")
        state_v_first = keywords.pop("transpose_state_layout")
    for name, value in keywords.items():
        if name not in _IGNORED and value is not None:
            raise ArgumentError(f"rudac does not support '{name}'")
    optional_tensors(chunk_indices=keywords.get("chunk_indices"))
    return state_v_first


def _run(
    op: Callable[..., tuple[Tensor, Tensor]],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    initial_state: Tensor | None,
    output_final_state: bool,
    state_v_first: bool,
    **options: object,
) -> tuple[Tensor, Tensor | None]:
    """Call an op with the types that it needs, and with the state in its layout, which has the keys first."""
    q, k, v = _of_one_type(q, k, v)
    if initial_state is not None:
        require_tensors(4, initial_state=initial_state)
        if initial_state.is_floating_point():
            initial_state = initial_state.to(wide_type(v))
        if state_v_first:
            initial_state = initial_state.mT
    out, final_state = op(q, k, v, initial_state=initial_state, **options)
    if not output_final_state:
        return out, None
    return out, final_state.mT.contiguous() if state_v_first else final_state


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
    if cu_seqlens is not None and cu_seqlens_cpu is not None:
        require_tensors(cu_seqlens=cu_seqlens, cu_seqlens_cpu=cu_seqlens_cpu)
        agree = torch.compiler.is_compiling() or cu_seqlens_cpu.tolist() == cu_seqlens.tolist()
        require(agree, "'cu_seqlens_cpu' must be a copy of 'cu_seqlens'")
    a_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    if kwargs.pop("use_gate_in_kernel", False):
        g = _gate_in_kernel(g, a_log, dt_bias)
    out, final_state = _run(
        ops.chunk_gated_delta_rule,
        q,
        k,
        v,
        g=g,
        beta=_rate(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        scale=scale,
        normalize_qk=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        chunk_size=kwargs.get("chunk_size"),
        initial_state=initial_state,
        output_final_state=output_final_state,
        state_v_first=_check_keywords(kwargs, state_v_first),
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

    Without `g` nothing decays, and without `beta` the rate is 1. With `gk`, `gv` or a `beta` for each feature there
    is no gradient.
    """
    require_tensors(4, v=v)
    if use_gate_in_kernel:
        g = _gate_in_kernel(g, A_log, dt_bias)
    if g is None:
        g = v.new_zeros(v.shape[:3], dtype=wide_type(v))
    if beta is None:
        beta = v.new_ones(v.shape[:3])
    out, final_state = _run(
        ops.gated_delta_rule,
        q,
        k,
        v,
        g=g,
        beta=_rate(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        gk=gk,
        gv=gv,
        scale=scale,
        normalize_qk=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        initial_state=initial_state,
        output_final_state=output_final_state,
        state_v_first=_check_keywords(kwargs, state_v_first),
    )
    return out.to(v.dtype), final_state
