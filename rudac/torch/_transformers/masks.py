"""The mask function that transformers finds under the name "rudac"."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rudac.torch._arguments import Arguments
from rudac.torch._transformers.convention import UNCHECKED, convention_of
from rudac.torch._transformers.lazy import LazyTensor
from rudac.torch._transformers.patterns import pattern_of
from rudac.torch._transformers.visibility import Visibility, blind_queries, with_padding


class LazyMask(LazyTensor):
    """A mask of [batch, 1, query, key]: booleans under "sdpa", and floats to add to the scores under "eager"."""

    visibility: Visibility
    #: The same, as options of `ops.attention`. Every layer uses them.
    options: Arguments
    #: Booleans [batch, query] for the queries that see no key, cut after the last such query. None if there is none.
    blind: Tensor | None

    def __new__(
        cls, visibility: Visibility, blind: np.ndarray, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> "LazyMask":
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.visibility = visibility
        mask.options = visibility.options(shape, device)
        queries = np.flatnonzero(blind.any(0))
        mask.blind = torch.tensor(blind[:, : queries[-1] + 1], device=device) if len(queries) else None
        return mask

    def compute(self) -> Tensor:
        visible = self.visibility.dense(tuple(self.shape), self.device)
        if self.dtype == torch.bool:
            return visible
        hidden = torch.full(self.shape, torch.finfo(self.dtype).min, dtype=self.dtype, device=self.device)
        return hidden.masked_fill_(visible, 0)


def _every_key(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return torch.ones_like(key, dtype=torch.bool)


def _can_be_read(arguments: Arguments, device: torch.device) -> bool:
    """Whether the padding and the offsets have values here, and torch is not recording what is done with them."""
    from transformers.utils.import_utils import is_tracing

    padding = arguments.get("attention_mask")
    if is_tracing(padding) or torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return False
    # A static cache keeps its length on its device, so that decoding never waits for a GPU.
    is_static = isinstance(arguments.get("q_offset"), Tensor) and arguments["q_length"] == 1
    return device.type == "cpu" or (device.type != "meta" and not is_static)


def _pattern(arguments: Arguments, shape: tuple[int, ...]) -> Visibility | None:
    """What the mask says apart from its padding, if a `Visibility` can say it."""
    from transformers.masking_utils import causal_mask_function

    batch, _, queries, keys = shape
    padding = arguments.get("attention_mask")
    pattern = pattern_of(arguments.get("mask_function", causal_mask_function))
    if pattern is None or 0 in shape or not (padding is None or (padding.ndim == 2 and padding.dtype == torch.bool)):
        return None
    q_offset, k_offset = int(arguments.get("q_offset", 0)), int(arguments.get("kv_offset", 0))
    if pattern.documents is not None:
        is_whole = padding is None and q_offset == k_offset == 0 and queries == keys
        return pattern if is_whole and pattern.documents.shape == (batch, keys) else None
    return replace(pattern, diagonal=q_offset - k_offset)


def attention_mask(*, config: object = None, **others: object) -> Tensor | None:
    """The mask in the convention of the model that has this config. It is None wherever it was None before."""
    from transformers import masking_utils

    arguments: Arguments = others | {"config": config}
    convention = convention_of(config)
    is_additive = convention.eager is not None or convention is UNCHECKED
    if is_additive or not convention.implicit_masks:
        arguments["allow_is_causal_skip"] = False
    device = torch.device(arguments.get("device", "cpu"))
    if not _can_be_read(arguments, device):
        return (masking_utils.eager_mask if is_additive else masking_utils.sdpa_mask)(**arguments)

    shape = arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]
    dtype = arguments.get("dtype", torch.float32) if is_additive else torch.bool
    pattern = _pattern(arguments, shape)
    if pattern is None:
        visible = masking_utils.sdpa_mask(**arguments)
        if visible is None or not is_additive:
            return visible
        blind = visible.any(3).logical_not()[:, 0].cpu().numpy()
        return LazyMask(Visibility(mask=visible), blind, shape, dtype, device)

    # Without its pattern, the mask is one row of keys that is broadcast to the queries.
    padding = masking_utils.sdpa_mask(**arguments | {"mask_function": _every_key, "use_vmap": False})
    if padding is None:
        return None
    is_real, queries = padding[:, 0, 0].cpu().numpy(), shape[2]
    visibility = with_padding(pattern, is_real, queries, device)
    return LazyMask(visibility, blind_queries(pattern, is_real, queries), shape, dtype, device)
