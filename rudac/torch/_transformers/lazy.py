"""Tensors whose elements attention does not need, and which are made only if the model's own code uses them."""

from typing import SupportsIndex

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class LazyTensor(Tensor):
    """To torch it is an ordinary tensor. A subclass says how to `compute` it."""

    #: None until something has used them. From then on they may have been changed, so only they can be trusted.
    elements: Tensor | None = None

    __torch_function__ = torch._C._disabled_torch_function_impl

    def compute(self) -> Tensor:
        raise NotImplementedError

    def materialise(self) -> Tensor:
        if self.elements is None:
            self.elements = self.compute()
        return self.elements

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
        op: "torch._ops.OpOverload",
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        # In inference mode `to` comes here even if it has nothing to do.
        if op.overloadpacket is torch.ops.aten.to:
            return op.decompose(*args, **kwargs or {})
        plain_args, plain_kwargs = tree_map_only(LazyTensor, LazyTensor.materialise, (args, kwargs or {}))
        return op(*plain_args, **plain_kwargs)


def materialised(x: Tensor) -> Tensor:
    return x.materialise() if isinstance(x, LazyTensor) else x
