"""Kimi Delta Attention, which has a decay for each channel of the keys."""

from itertools import pairwise

import torch
from torch import Tensor

from rudac import ArgumentError
from rudac.torch import ops
from rudac.torch._arguments import Arguments, refuse, require, require_tensors
from rudac.torch._drop_ins.fla.arguments import (
    check_keywords,
    check_offsets_copy,
    decay_in_kernel,
    pop_state_v_first,
    rate,
    run,
)


def _chunk_states(tokens: dict[str, Tensor], chunk_size: int, options: Arguments) -> Tensor:
    """The state at the start of each chunk, as [batch, chunk, ...]. Packed sequences' chunks follow one another.

    The op's own chunks are shorter, and it keeps no states. So it is called again, for each of these in turn.
    """
    k, v = tokens["k"], tokens["v"]
    offsets, initial, is_v_first = options["cu_seqlens"], options["initial_state"], options["state_v_first"]
    ends = [0, k.shape[1]] if offsets is None else offsets.tolist()
    starts = [range(start, stop, chunk_size) for start, stop in pairwise(ends)]
    sizes = (v.shape[3], k.shape[3]) if is_v_first else (k.shape[3], v.shape[3])
    states = k.new_zeros((len(k), sum(map(len, starts)), v.shape[2], *sizes))
    slots = iter(states.unbind(1))
    for sequence, chunks in enumerate(starts):
        state = initial if initial is None or offsets is None else initial[sequence, None]
        for start in chunks:
            if start > chunks.start:
                previous = {name: x[:, start - chunk_size : start] for name, x in tokens.items()}
                continuing: Arguments = options | {
                    "initial_state": state,
                    "output_final_state": True,
                    "cu_seqlens": None,
                }
                _, state = run(ops.chunk_gated_delta_rule, **previous, **continuing)
            slot = next(slots)
            if state is not None:
                slot.copy_(state)
    return states


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    **kwargs: object,
) -> tuple[Tensor, Tensor | None] | tuple[Tensor, Tensor | None, Tensor]:
    """`fla.ops.kda.chunk_kda`: `(out, final_state)`, on [batch, token, head, feature]. `out` has the type of `q`.

    `kwargs` takes `A_log`, `dt_bias` and `chunk_size`. `safe_gate` and `disable_recompute` choose among the original's
    kernels, and change nothing here. `cp_context` is refused. `return_intermediate_states` adds a third result: the
    state at the start of each chunk, in the type of `k`.
    """
    refuse(cp_context=cp_context)
    require_tensors(4, g=g)
    a_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    chunk_size = kwargs.pop("chunk_size", 64)
    if not isinstance(chunk_size, int) or chunk_size < 1:
        raise ArgumentError(f"'chunk_size' must be a positive integer, not {chunk_size!r}")
    options: Arguments = {
        "scale": scale,
        "normalize_qk": use_qk_l2norm_in_kernel,
        "cu_seqlens": cu_seqlens,
        "initial_state": initial_state,
        "output_final_state": output_final_state,
        "state_v_first": pop_state_v_first(kwargs, state_v_first),
    }
    check_keywords(kwargs)
    check_offsets_copy(cu_seqlens, cu_seqlens_cpu)
    if return_intermediate_states:
        require(not torch.is_grad_enabled(), "'return_intermediate_states' is only for inference mode")
    if use_gate_in_kernel:
        require(not safe_gate or lower_bound is not None, "'safe_gate' needs a 'lower_bound'")
        g = decay_in_kernel(g, a_log, dt_bias, lower_bound)
    tokens = {"q": q, "k": k, "v": v, "g": g, "beta": rate(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval)}
    out, final_state = run(ops.chunk_gated_delta_rule, **tokens, **options)
    if return_intermediate_states:
        return out.to(q.dtype), final_state, _chunk_states(tokens, chunk_size, options)
    return out.to(q.dtype), final_state


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, Tensor | None]:
    """`fla.ops.kda.fused_recurrent_kda`, which here has a gradient too, unless there is a `beta` for each feature.

    `out` has the type of `v`.
    """
    require_tensors(4, g=g)
    state_v_first = pop_state_v_first(kwargs, state_v_first)
    check_keywords(kwargs)
    out, final_state = run(
        ops.gated_delta_rule,
        q,
        k,
        v,
        g=decay_in_kernel(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else g,
        beta=rate(beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        scale=scale,
        normalize_qk=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        initial_state=initial_state,
        output_final_state=output_final_state,
        state_v_first=state_v_first,
    )
    return out.to(v.dtype), final_state
