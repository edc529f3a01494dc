"""Masks that hold no elements.

transformers calls the `interface` with a mask function and the batch's padding. `patterns` recognises the function and
`padding` adds the rest. That gives a `Visibility`, which a `LazyMask` carries through the model to attention.
"""

from rudac.torch._transformers.masks.interface import LazyMask, attention_mask
from rudac.torch._transformers.masks.visibility import Visibility

__all__ = ["LazyMask", "Visibility", "attention_mask"]
