"""rudac's ops in PyTorch: with autograd, as drop-ins, inside transformers models, and across machines."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError("rudac.torch needs torch: pip install 'rudac[torch]'", name="torch") from _error

from rudac.torch import ops
from rudac.torch._custom_ops.programs import op
from rudac.torch._drop_ins.fla import (
    chunk_delta_rule,
    chunk_gated_delta_rule,
    chunk_gdn,
    chunk_kda,
    fused_recurrent_delta_rule,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn,
    fused_recurrent_kda,
)
from rudac.torch._drop_ins.flash import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from rudac.torch._drop_ins.sdpa import scaled_dot_product_attention
from rudac.torch._ring.attention import ring_attention
from rudac.torch._transformers import accelerate, register_transformers

__all__ = [
    "accelerate",
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_kda",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_kda",
    "op",
    "ops",
    "register_transformers",
    "ring_attention",
    "scaled_dot_product_attention",
]
