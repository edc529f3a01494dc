"""Which keys each query sees, said without a tensor of queries by keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from rudac.torch._arguments import Arguments


class Visibility(NamedTuple):
    """A query sees the keys that every field allows. Key j is at position j, and query i at `diagonal + i`.

    The fields have the meaning of the options of `ops.attention`, and one that would hide nothing is left out. For a
    single query, `causal` and `window` have been folded into the others.
    """

    causal: bool = False
    window: tuple[int | None, int | None] = (None, None)
    diagonal: int = 0
    #: [batch]. A row's keys lie from its start to before its length.
    k_starts: Tensor | None = None
    k_lengths: Tensor | None = None
    #: [batch, token], where the queries are the keys.
    documents: Tensor | None = None
    #: Booleans [batch, 1, 1 or query, key], for padding with holes, and for patterns that no other field can say.
    mask: Tensor | None = None

    def reach(self) -> tuple[int | None, int | None]:
        """How far a query sees to its left and to its right."""
        return (self.window[0], 0) if self.causal else self.window

    def options(self, shape: tuple[int, ...], device: torch.device) -> Arguments:
        """The options of `ops.attention`, for a mask of this shape."""
        batch, _, queries, keys = shape
        tensors = {"k_starts": self.k_starts, "k_lengths": self.k_lengths, "mask": self.mask}
        tensors |= {"q_documents": self.documents, "k_documents": self.documents}
        options: Arguments = {name: x for name, x in tensors.items() if x is not None}
        if self.reach() == (None, None):
            return options
        options |= {"causal": self.causal, "window": self.window}
        if self.diagonal == 0:
            return options | {"align": "top_left"}
        if self.diagonal == keys - queries and self.k_lengths is None:
            return options | {"align": "bottom_right"}
        positions = torch.arange(self.diagonal, self.diagonal + queries, device=device)
        return options | {"q_positions": positions.expand(batch, -1)}

    def dense(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """Booleans [batch, 1, query, key]."""
        visible = torch.ones(shape, dtype=torch.bool, device=device)
        left, right = self.reach()
        if left is not None:
            visible.triu_(self.diagonal - left)
        if right is not None:
            visible.tril_(self.diagonal + right)
        key = torch.arange(shape[3], device=device)
        if self.k_starts is not None:
            visible &= key >= self.k_starts[:, None, None, None]
        if self.k_lengths is not None:
            visible &= key < self.k_lengths[:, None, None, None]
        if self.documents is not None:
            visible &= self.documents[:, None, :, None] == self.documents[:, None, None, :]
        return visible if self.mask is None else visible & self.mask
