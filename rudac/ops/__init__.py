"""Library ops. Each is a program in the public language, so `rd.compile` exports it and other programs can call it."""

from rudac.ops import _gradients  # noqa: F401
from rudac.ops._attention import (
    append_to_cache,
    attention,
    attention_backward,
    attention_backward_step,
    attention_finish,
    attention_start,
    attention_step,
)
from rudac.ops._convolution import causal_conv1d, causal_conv1d_backward, causal_conv1d_update
from rudac.ops._delta import (
    chunk_gated_delta_rule,
    gated_delta_rule,
    gated_delta_rule_backward,
    gated_delta_rule_update,
)
from rudac.ops._gates import (
    sigmoid_gate,
    sigmoid_gate_backward,
    softplus_gate,
    softplus_gate_backward,
    split_q_gate,
    split_q_gate_backward,
)
from rudac.ops._linear import Quantized, dequantize, linear, quantize
from rudac.ops._norm import gated_rms_norm, gated_rms_norm_backward, rms_norm
from rudac.ops._rope import rope

__all__ = [
    "Quantized",
    "append_to_cache",
    "attention",
    "attention_backward",
    "attention_backward_step",
    "attention_finish",
    "attention_start",
    "attention_step",
    "causal_conv1d",
    "causal_conv1d_backward",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "dequantize",
    "gated_delta_rule",
    "gated_delta_rule_backward",
    "gated_delta_rule_update",
    "gated_rms_norm",
    "gated_rms_norm_backward",
    "linear",
    "quantize",
    "rms_norm",
    "rope",
    "sigmoid_gate",
    "sigmoid_gate_backward",
    "softplus_gate",
    "softplus_gate_backward",
    "split_q_gate",
    "split_q_gate_backward",
]
