"""What one of transformers' mask functions means. They are closures, so each is known by its code."""

from collections.abc import Callable
from types import FunctionType

import torch

from rudac.torch._arguments import Arguments
from rudac.torch._transformers.masks.visibility import Visibility


def _made_by(function: object, factory: Callable[..., object]) -> Arguments | None:
    """The variables that a closure holds, if this factory made it."""
    if not (isinstance(function, FunctionType) and any(function.__code__ is x for x in factory.__code__.co_consts)):
        return None
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    return dict(zip(function.__code__.co_freevars, values, strict=True))


def _windowed(overlay: object, inner: Visibility) -> Visibility | None:
    from transformers import masking_utils

    if inner.window != (None, None):
        return None
    if held := _made_by(overlay, masking_utils.sliding_window_overlay):
        size = held["sliding_window"]
        return inner._replace(window=(size - 1, None)) if type(size) is int and size > 0 else None
    if held := _made_by(overlay, masking_utils.sliding_window_bidirectional_overlay):
        size = held["sliding_window"]
        return inner._replace(window=(size, size)) if type(size) is int and size >= 0 else None
    return None


def _packed(remapped: object, separated: object) -> Visibility | None:
    """A pattern on the tokens' positions, within sequences that lie end to end."""
    from transformers import masking_utils

    positioned = _made_by(remapped, masking_utils.remap_positions_for_packed_sequence)
    packing = _made_by(separated, masking_utils.packed_sequence_mask_function)
    if positioned is None or packing is None:
        return None
    inner = pattern_of(positioned["mask_function"])
    documents = masking_utils.find_packed_sequence_indices(positioned["position_ids"])
    # In those documents positions rise by one, so two tokens are as far apart as their indices.
    if inner is None or inner.documents is not None or documents is None:
        return None
    return inner._replace(documents=documents) if torch.equal(documents, packing["packed_sequence_mask"]) else None


def pattern_of(function: object) -> Visibility | None:
    """None if it is anything but causal or bidirectional attention, with or without a window and packing."""
    from transformers import masking_utils

    if function is masking_utils.causal_mask_function:
        return Visibility(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return Visibility()
    joined = _made_by(function, masking_utils.and_masks)
    if joined is None or len(joined["mask_functions"]) != 2:
        return None
    first, second = joined["mask_functions"]
    inner = pattern_of(second)
    return _packed(first, second) if inner is None else _windowed(first, inner)
