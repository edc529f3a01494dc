"""Linear layers, with weights that are floats or quantised: out = x w^T + bias."""

from collections.abc import Callable
from typing import Any

import numpy as np

import rudac.language as rd
from rudac.language import Comptime, Float, Integer, Tensor, f16, f32, i32, i64
from rudac.ops._common.numerics import compute_type
from rudac.ops._common.shapes import as_rows
from rudac.ops._linear.conversion import decode_rows, encode
from rudac.ops._linear.format import BLOCK, PANEL, Quantized, check_format, check_quantized, codes_per_word
from rudac.ops._linear.schedule import multiply_on_cpu, multiply_on_gpu

__all__ = ["Quantized", "dequantize", "linear", "quantize"]


@rd.program
def linear(x: Tensor[Float], w: Tensor[Float] | Quantized, bias: Tensor[Float] | None = None) -> Tensor[Float]:
    """x @ w.T + bias, of the type of `x`, which may have any leading axes."""
    rd.require(x.ndim > 0, "'x' must have at least 1 axis")
    rd.require(len(w.shape) == 2, "'w' must have 2 axes")
    features, depth = w.shape
    rd.require(x.shape[-1] == depth, "the last axis of 'x' must be as long as a row of 'w'")
    if bias is not None:
        rd.require(bias.ndim == 1 and len(bias) == features, "'bias' must have one element for each row of 'w'")
    if isinstance(w, Quantized):
        check_quantized(w)
        out = rd.empty((*x.shape[:-1], features), x.dtype, clear=False)
        # Only the interpreter can be a CPU whose vectors are wider than a panel.
        multiply = multiply_on_gpu if rd.ON_GPU or rd.PLANE_DIM > PANEL else multiply_on_cpu
        multiply(as_rows(x), w, bias, as_rows(out))
        return out
    compute = compute_type(x.dtype, w.dtype)
    products = (x if x.dtype == compute else x.astype(compute)) @ w.T
    sums = products if bias is None else products + bias
    return sums if sums.dtype == x.dtype else sums.astype(x.dtype)


def _as_struct(run: Callable[..., Any], w: Any, format: str, **options: object) -> Quantized:
    words, scales = run(w, format, **options)
    rows, depth = w.shape
    return Quantized(words, scales, (rows, depth), format)


@rd.program(wrapper=_as_struct)
def quantize(w: Tensor[Float], format: Comptime[str]) -> Quantized:
    """A matrix in GGUF's format "q8_0" or "q4_0". Its rows must be whole blocks of 32 weights."""
    check_format(format)
    rd.require(w.ndim == 2, "'w' must have 2 axes")
    rows, depth = w.shape
    rd.require(depth % BLOCK == 0, f"the length of a row of 'w' must be a multiple of {BLOCK}")
    panels, blocks = rd.cdiv(rows, PANEL), depth // BLOCK
    words = rd.empty((panels, depth // codes_per_word(format), PANEL), i32, clear=False)
    scales = rd.empty((panels, blocks, PANEL), f16, clear=False)
    encode(w, words, scales, format, cubes=(blocks, panels))
    return Quantized(words, scales, (rows, depth), format)


@rd.program
def dequantize(w: Quantized, rows: Tensor[Integer] | None = None) -> Tensor[f32]:
    """The matrix in f32, which holds its weights exactly, or only `matrix[rows]`."""
    check_quantized(w)
    count = w.shape[0]
    if rows is None:
        return decode_rows(w, rd.arange(count))
    # Indexing this checks the rows. The words would let through those that pad the last panel.
    zeros = rd.broadcast_to(np.zeros(1, np.int64), (count,))
    numbers = rows.astype(i64)
    return decode_rows(w, zeros[rows] + rd.where(numbers < 0, numbers + count, numbers))
