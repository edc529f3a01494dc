"""Plain Triton kernels to time ours against. Triton picks the instructions, so on sm_90 they use `wgmma`."""

import math

import torch
import triton
import triton.language as tl


@triton.jit
def _attention(q, k, v, out, length, heads, scale, size: tl.constexpr, causal: tl.constexpr):
    start = (tl.num_programs(0) - 1 - tl.program_id(0)) * 128
    origin = (tl.program_id(2).to(tl.int64) * length * heads + tl.program_id(1)) * size + tl.arange(0, size)[None, :]
    rows = start + tl.arange(0, 128)
    queries = tl.load(q + origin + rows[:, None] * heads * size)
    peak, total = tl.full((128,), -float("inf"), tl.float32), tl.zeros((128,), tl.float32)
    values = tl.zeros((128, size), tl.float32)
    for is_edge in tl.static_range(2 if causal else 1):
        for first in range(start if is_edge else 0, start + 128 * is_edge if causal else length, 64):
            keys = first + tl.arange(0, 64)
            places = origin + keys[:, None] * heads * size
            scores = tl.dot(queries, tl.trans(tl.load(k + places))) * scale
            if is_edge:
                scores = tl.where(keys[None, :] <= rows[:, None], scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * decay + tl.sum(weights, 1)
            values = tl.dot(weights.to(queries.dtype), tl.load(v + places), values * decay[:, None])
    tl.store(out + origin + rows[:, None] * heads * size, values / total[:, None])


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    """Tensors are dense [batch, token, head, feature], and the length is a multiple of 128."""
    (batch, length, heads, size), out = q.shape, torch.empty_like(q)
    scale = math.log2(math.e) / math.sqrt(size)
    _attention[length // 128, heads, batch](q, k, v, out, length, heads, scale, size, causal, num_warps=8, num_stages=3)
    return out
