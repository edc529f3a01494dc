"""Switching transformers models to rudac's ops. transformers itself is imported on demand.

`registration` has the entry points. `switching` decides which attention layers can switch, from what `model_code` and
`eager` find out about them, and they then call `attention` and `masks`. `qwen` switches the linear attention layers.
"""

import sys

from rudac.torch._transformers import convention, qwen
from rudac.torch._transformers.registration import accelerate, register_transformers, registered

__all__ = ["accelerate", "register_transformers", "registered"]

# A pickle names the functions and classes that rebuild it by their modules. Saved models have these names in them,
# and also that of `registered` in this package.
sys.modules["rudac.torch._model_attention"] = convention
sys.modules["rudac.torch._qwen"] = qwen
