"""What the drop-ins share: their checks, the gates that the originals have in their kernels, and the call of an op."""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from rudac import ArgumentError
from rudac.torch import ops
from rudac.torch._arguments import Arguments, number, optional_tensors, refuse, require, require_tensors, wide_type
from rudac.torch._custom_ops.gates import log_decay

#: The originals ignore every keyword that they do not know, which hides a misspelt one. These are the ones that callers
#: rely on that for: what transformers passes down to each layer, and the chunked rule's hints.
_IGNORED = frozenset(
    """cache_position cu_seq_lens_k is_causal max_length_k max_length_q num_items_in_batch output_attentions
    output_hidden_states output_router_logits position_ids return_dict seq_idx use_cache
    chunk_indices chunk_size cu_seqlens_cpu""".split()
)


def decay_in_kernel(
    g: Tensor, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None = None
) -> Tensor:
    """The log of the decay, as `use_gate_in_kernel` defines it."""
    optional_tensors(A_log=a_log, dt_bias=dt_bias)
    if a_log is None:
        require(lower_bound is not None, "'use_gate_in_kernel' needs 'A_log'")
    else:
        require(a_log.numel() == g.shape[2], "'A_log' must hold one number for each value head")
        a_log = a_log.flatten()
    if dt_bias is not None:
        require(dt_bias.numel() == math.prod(g.shape[2:]), "'dt_bias' must hold as many numbers as one token's 'g'")
        dt_bias = dt_bias.reshape(g.shape[2:])
    return log_decay(g, a_log, dt_bias, number(lower_bound, "lower_bound"))


def rate(beta: Tensor, in_kernel: bool, allow_neg_eigval: bool) -> Tensor:
    """`beta`, through the sigmoid that `use_beta_sigmoid_in_kernel` asks for."""
    if not in_kernel:
        require(not allow_neg_eigval, "'allow_neg_eigval' needs use_beta_sigmoid_in_kernel=True")
        return beta
    require_tensors(beta=beta)
    return ops.sigmoid_gate(beta.new_full(beta.shape, 2 if allow_neg_eigval else 1, dtype=wide_type(beta)), beta)


def _of_one_type(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The originals widen each of them as they load it."""
    require_tensors(4, q=q, k=k, v=v)
    if q.dtype == k.dtype == v.dtype or not all(x.is_floating_point() for x in (q, k, v)):
        return q, k, v
    dtype = torch.float64 if torch.float64 in (q.dtype, k.dtype, v.dtype) else torch.float32
    return q.to(dtype), k.to(dtype), v.to(dtype)


def pop_state_v_first(keywords: Arguments, state_v_first: bool) -> bool:
    """`state_v_first`, by either of its names."""
    if "transpose_state_layout" not in keywords:
        return state_v_first
    require(not state_v_first, "give 'state_v_first' or its old name 'transpose_state_layout', not both")
    if not torch.compiler.is_compiling():
        warnings.warn("'transpose_state_layout' is now called 'state_v_first'", DeprecationWarning, stacklevel=3)
    return bool(keywords.pop("transpose_state_layout"))


def check_keywords(keywords: Arguments) -> None:
    """Refuse the caller's remaining keywords, unless they are harmless."""
    refuse(head_first=keywords.pop("head_first", None))
    for name, value in keywords.items():
        if name not in _IGNORED and value is not None:
            raise ArgumentError(f"rudac does not support '{name}'")
    optional_tensors(chunk_indices=keywords.get("chunk_indices"))


def check_offsets_copy(cu_seqlens: Tensor | None, cu_seqlens_cpu: Tensor | None) -> None:
    if cu_seqlens is not None and cu_seqlens_cpu is not None:
        require_tensors(cu_seqlens=cu_seqlens, cu_seqlens_cpu=cu_seqlens_cpu)
        agree = torch.compiler.is_compiling() or cu_seqlens_cpu.tolist() == cu_seqlens.tolist()
        require(agree, "'cu_seqlens_cpu' must be a copy of 'cu_seqlens'")


def run(
    op: Callable[..., tuple[Tensor, Tensor]],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    initial_state: Tensor | None,
    output_final_state: bool,
    state_v_first: bool = False,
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
