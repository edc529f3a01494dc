"""The mask function that transformers finds under the name "rudac"."""

from collections.abc import Callable
from typing import SupportsIndex

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rudac.torch._transformers.convention import UNCHECKED, convention_of


class AdditiveMask(Tensor):
    """The mask of "eager". Attention needs no floats, so they are made only if the model's code uses them."""

    #: The keys that each query sees, or None for a causal mask.
    visible: Tensor | None
    floats: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(
        cls, visible: Tensor | None, shape: tuple[object, ...], dtype: torch.dtype, device: torch.device
    ) -> "AdditiveMask":
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.visible = visible
        mask.floats = None
        return mask

    def materialise(self) -> Tensor:
        if self.floats is None:
            hidden = torch.full(self.shape, torch.finfo(self.dtype).min, dtype=self.dtype, device=self.device)
            queries, keys = self.shape[2:]
            if self.visible is None:
                # A single query comes after all the keys, and so sees them all.
                self.floats = hidden.triu_(keys if queries == 1 else 1)
            else:
                self.floats = hidden.masked_fill_(self.visible, 0)
        return self.floats

    # These reach for the elements without going through an op.
    def tolist(self) -> list[object]:
        return self.materialise().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.materialise().numpy(force=force)

    def data_ptr(self) -> int:
        return self.materialise().data_ptr()

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.materialise().clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return self.materialise().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(
        cls,
        op: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        plain_args, plain_kwargs = tree_map_only(cls, cls.materialise, (args, kwargs or {}))
        return op(*plain_args, **plain_kwargs)


def attention_mask(*, config: object = None, **arguments: object) -> Tensor | None:
    """The mask in the convention of the model that has this config."""
    from transformers import masking_utils

    convention = convention_of(config)
    if convention.eager is None and convention is not UNCHECKED:
        if not convention.implicit_masks:
            arguments["allow_is_causal_skip"] = False
        return masking_utils.sdpa_mask(config=config, **arguments)
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return masking_utils.eager_mask(config=config, **arguments)

    is_causal = arguments.get("mask_function") is masking_utils.causal_mask_function
    may_skip_causal = is_causal and arguments.get("allow_is_causal_skip", True)
    visible = masking_utils.sdpa_mask(config=config, **arguments | {"allow_is_causal_skip": may_skip_causal})
    if visible is None and not may_skip_causal:
        return None
    shape = arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]
    mask = AdditiveMask(visible, shape, arguments.get("dtype", torch.float32), arguments.get("device", "cpu"))
    # Under "eager", a query that sees no key weighs them all alike, which only the floats can say.
    every_query_sees_a_key = visible is None or (not visible.is_meta and visible.any(3).all())
    return mask if every_query_sees_a_key else mask.materialise()
