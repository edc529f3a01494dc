"""Checks on arguments, and the forms in which the dispatcher can carry them."""

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from rudac import ArgumentError

#: Keyword arguments on their way to a function. Each name has a type of its own.
Arguments = dict[str, Any]
Number = TypeVar("Number", bound=float | None)

#: The number of 64-bit integers.
_RANGE = 1 << 64


def require(condition: object, message: str) -> None:
    if not condition:
        raise ArgumentError(message)


def require_tensors(axes: int | None = None, /, **tensors: Tensor) -> None:
    """Each must be a dense tensor, with this number of axes if one is given."""
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise ArgumentError(f"'{name}' must be a torch tensor, not {type(x).__name__}")
        if x.is_nested or x.layout != torch.strided:
            raise ArgumentError(f"'{name}' must be a dense tensor, not a nested or sparse one")
        # A custom op would drop the tangent, and so give a derivative of 0.
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
            raise ArgumentError(f"'{name}' has a tangent, but rudac does not support forward-mode differentiation")
        if axes is not None and x.ndim != axes:
            raise ArgumentError(f"'{name}' must have {axes} axes, but it has {x.ndim}")


def optional_tensors(**tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None:
            require_tensors(**{name: x})


def refuse(**arguments: object) -> None:
    """These are not supported, so each must have been left out."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ArgumentError(f"rudac does not support '{name}'")


def wide_type(x: Tensor) -> torch.dtype:
    """The type in which the ops sum such a tensor's elements."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def autocast(*tensors: Tensor) -> list[Tensor]:
    """What torch's own attention does to its inputs under `torch.autocast`."""
    kind = tensors[0].device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return list(tensors)
    dtype = torch.get_autocast_dtype(kind)
    return [x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors]


def integer(value: SupportsIndex, name: str) -> int:
    if isinstance(value, int | torch.SymInt):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"'{name}' must be an integer, not {value!r}") from None


def number(value: Number | Tensor, name: str) -> Number:
    """A tensor of one element stands for its number, unless that would lose a gradient."""
    if not isinstance(value, Tensor):
        return value
    require_tensors(**{name: value})
    require(value.numel() == 1, f"'{name}' must be a number, not a tensor of {value.numel()} elements")
    if value.requires_grad and torch.is_grad_enabled():
        remedy = "detach it, or to learn it, apply it to the tensors yourself"
        raise ArgumentError(f"'{name}' needs a gradient, but is taken as a plain number", remedy)
    return value.item()


def window_sides(window: Sequence[int | None] | Tensor, name: str) -> tuple[int | None, int | None]:
    if isinstance(window, Tensor | np.ndarray):
        window = window.tolist()
    require(isinstance(window, tuple | list) and len(window) == 2, f"'{name}' must be a pair, (left, right)")
    left, right = [None if side is None else integer(side, name) for side in window]
    return left, right


def signed(word: int, name: str) -> int:
    """The dispatcher's integers are signed, so the upper half of the 64-bit range wraps."""
    word = integer(word, name)
    require(0 <= word < _RANGE, f"'{name}' must be between 0 and 2**64 - 1")
    return word - _RANGE if word >= _RANGE // 2 else word


def unsigned(word: int) -> int:
    return word % _RANGE


def dropout_seed(dropout: float, seed: int | None, device: torch.device) -> Tensor | None:
    """It is a tensor, so that a compiled graph draws a new one in each call, and its backward pass finds the same."""
    if seed is not None:
        return torch.tensor(signed(seed, "seed"), dtype=torch.int64, device=device)
    return torch.randint(_RANGE // 2 - 1, (), dtype=torch.int64, device=device) if dropout else None
