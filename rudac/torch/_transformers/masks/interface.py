"""The mask function that transformers finds under the name "rudac"."""

import torch
from torch import Tensor

from rudac.torch._arguments import Arguments
from rudac.torch._transformers.convention import UNCHECKED, convention_of
from rudac.torch._transformers.lazy import LazyTensor
from rudac.torch._transformers.masks.padding import HIDDEN, REAL, blind_queries, cut_after_last, rows_of, with_padding
from rudac.torch._transformers.masks.patterns import pattern_of
from rudac.torch._transformers.masks.visibility import Visibility


class LazyMask(LazyTensor):
    """A mask of [batch, 1, query, key]: booleans under "sdpa", and floats to add to the scores under "eager"."""

    visibility: Visibility
    #: The same, as options of `ops.attention`. Every layer uses them.
    options: Arguments
    #: Booleans [batch, query] for the queries that see no key, cut after the last such query. None if there is none.
    blind: Tensor | None

    def __new__(
        cls,
        visibility: Visibility,
        blind: Tensor | None,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "LazyMask":
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.visibility = visibility
        mask.options = visibility.options(shape, device)
        mask.blind = blind
        return mask

    def compute(self) -> Tensor:
        visible = self.visibility.dense(tuple(self.shape), self.device)
        if self.dtype == torch.bool:
            return visible
        hidden = torch.full(self.shape, torch.finfo(self.dtype).min, dtype=self.dtype, device=self.device)
        return hidden.masked_fill_(visible, 0)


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
    is_usual = padding is None or (padding.ndim == 2 and padding.dtype == torch.bool and padding.shape[0] == batch)
    if pattern is None or 0 in shape or not is_usual:
        return None
    q_offset, k_offset = int(arguments.get("q_offset", 0)), int(arguments.get("kv_offset", 0))
    if pattern.documents is not None:
        is_whole = padding is None and q_offset == k_offset == 0 and queries == keys
        return pattern if is_whole and pattern.documents.shape == (batch, keys) else None
    return pattern._replace(diagonal=q_offset - k_offset) if k_offset >= 0 else None


def _is_left_out(arguments: Arguments, whole_rows: list[bytes], rows: list[bytes]) -> bool:
    """Whether transformers would give None. `rows` are the part of the padding's `whole_rows` that has keys."""
    queries, keys = arguments["q_length"], arguments["kv_length"]
    if arguments.get("local_size") is not None and keys >= arguments["local_size"]:
        return False
    if arguments.get("allow_is_bidirectional_skip") and not any(HIDDEN in row for row in whole_rows):
        return True
    if not arguments.get("allow_is_causal_skip", True):
        return False
    if queries in (1, keys) and not any(HIDDEN in row for row in rows):
        return True
    # The first tokens of a static cache, whose other keys a causal mask hides.
    filled = (REAL * queries).ljust(keys, HIDDEN)[:keys]
    has_no_padding = arguments.get("attention_mask") is None or all(row == filled for row in rows)
    return has_no_padding and int(arguments.get("q_offset", 0)) == 0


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
        return LazyMask(Visibility(mask=visible), cut_after_last(~visible.any(3)[:, 0]), shape, dtype, device)

    batch, _, queries, keys = shape
    first = int(arguments.get("kv_offset", 0))
    whole_rows = rows_of(arguments.get("attention_mask"), batch, first + keys)
    rows = [row[first : first + keys] for row in whole_rows]
    if _is_left_out(arguments, whole_rows, rows):
        return None
    visibility = with_padding(pattern, rows, queries, device)
    return LazyMask(visibility, blind_queries(pattern, rows, queries, device), shape, dtype, device)
