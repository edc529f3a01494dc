"""The custom ops in `torch.ops.rudac`: for each a schema, the shapes of its results, and its gradient.

Importing a module of ops registers them.
"""

from rudac.torch._custom_ops import attention, convolution, delta_rule, gates, kvcache  # noqa: F401
from rudac.torch._custom_ops.packing import packed_labels, sequence_lengths
from rudac.torch._custom_ops.registry import invoke, is_watched

__all__ = ["invoke", "is_watched", "packed_labels", "sequence_lengths"]
