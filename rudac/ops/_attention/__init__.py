"""Flash attention. `calls` and `streaming` are the programs, and `forward` and `backward` hold their kernels."""

from rudac.ops._attention.calls import attention, attention_backward
from rudac.ops._attention.streaming import attention_backward_step, attention_finish, attention_start, attention_step

__all__ = [
    "attention",
    "attention_backward",
    "attention_backward_step",
    "attention_finish",
    "attention_start",
    "attention_step",
]
