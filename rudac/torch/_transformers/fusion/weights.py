"""Quantised copies of the weights of linear layers. A copy lives as long as its floats, and follows their changes."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from rudac import ops
from rudac.ops._linear.format import BLOCK, PANEL
from rudac.runtime.interop.torch_threads import following_torch
from rudac.torch._custom_ops.registry import PLAIN_TENSORS
from rudac.torch._transformers.fusion.tracing.recorder import FLOATS

#: The attribute in which a layer has its format. It goes along when the layer is copied or pickled.
FORMAT = "_rudac_format"

#: For a tensor and a format, the `revision` that was quantised, and the result.
_copies: WeakIdKeyDictionary = WeakIdKeyDictionary()


class Matrix(NamedTuple):
    floats: torch.Tensor
    #: Whether the floats are [input feature, output feature], as in GPT-2.
    is_transposed: bool
    quantized: ops.Quantized


def _is_transposed(layer: Module) -> bool:
    return not isinstance(layer, torch.nn.Linear)


def matrix_shape(layer: Module) -> tuple[int, int]:
    """The numbers of output and input features."""
    rows, columns = layer.weight.shape
    return (columns, rows) if _is_transposed(layer) else (rows, columns)


def can_quantize(layer: Module) -> bool:
    """A matrix of fewer rows than a panel, such as a gate's, would lose accuracy and gain nothing."""
    weight = layer._parameters.get("weight")
    if type(weight) not in PLAIN_TENSORS or weight.dtype not in FLOATS or weight.ndim != 2:
        return False
    rows, depth = matrix_shape(layer)
    return rows >= PANEL and depth > 0 and depth % BLOCK == 0


def revision(weight: torch.Tensor) -> Hashable:
    """It changes with the elements, as far as torch keeps count."""
    return weight.data_ptr(), weight.stride(), weight.dtype, None if weight.is_inference() else weight._version


def forget(layer: Module) -> None:
    _copies.pop(layer.weight, None)


def matrix_of(layer: Module) -> Matrix | None:
    """None for a layer that is not quantised."""
    if FORMAT not in vars(layer) or not can_quantize(layer) or layer.weight.is_meta:
        return None
    weight, is_transposed = layer.weight, _is_transposed(layer)
    copies = _copies.setdefault(weight, {})
    key = vars(layer)[FORMAT], is_transposed
    if key not in copies or copies[key][0] != revision(weight):
        floats = weight.detach()
        with following_torch():
            copies[key] = revision(weight), ops.quantize(floats.T if is_transposed else floats, key[0])
    return Matrix(weight, is_transposed, copies[key][1])
