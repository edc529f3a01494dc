"""What the ops' fake implementations and gradients share."""

from torch import Tensor


def empty_like(x: Tensor) -> Tensor:
    """Unlike `torch.empty_like`, it is contiguous whatever the strides of `x`, as the ops' results are."""
    return x.new_empty(x.shape)


def each_empty_like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(empty_like(x) for x in tensors)


def or_zeros(grad: Tensor | None, like: Tensor) -> Tensor:
    """The gradient of a result that was not used is None."""
    return like.new_zeros(like.shape) if grad is None else grad


def count_sequences(x: Tensor, cu_seqlens: Tensor | None) -> int:
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
