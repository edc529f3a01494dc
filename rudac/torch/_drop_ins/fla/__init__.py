"""The delta rules of flash-linear-attention: without a decay, with one for each head, and with one for each channel."""

from rudac.torch._drop_ins.fla.gated import (
    chunk_gated_delta_rule,
    chunk_gdn,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn,
)
from rudac.torch._drop_ins.fla.kda import chunk_kda, fused_recurrent_kda
from rudac.torch._drop_ins.fla.plain import chunk_delta_rule, fused_recurrent_delta_rule

__all__ = [
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_kda",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_kda",
]
