"""Switching transformers models to rudac's ops. transformers itself is imported on demand.

`registration` has the entry points. `switching` decides which attention layers can switch, from what `model_code` and
`eager` find out about them, and they then call `attention` and `masks`. `linear_attention` switches those layers.
"""

from rudac.torch._transformers.registration import accelerate, register_transformers

__all__ = ["accelerate", "register_transformers"]
