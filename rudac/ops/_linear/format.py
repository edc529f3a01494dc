"""Quantised weights. The numbers are those of GGUF's Q8_0 and Q4_0, and the layout is our own.

Each row of a matrix is cut into blocks of 32 weights. A block has an f16 scale, and a weight a code of 8 or 4 bits:

    weight = scale (code - 2^(bits - 1))

The codes of neighbouring weights of a row share a 32-bit word, the first in the lowest bits. Rows are grouped into
panels of 32, and a panel's rows lie side by side. So a vector of words has a row in each lane, and a product reads a
panel from start to end, and never sums across lanes.
"""

import rudac.language as rd
from rudac.language import Comptime, Tensor, f16, i32
from rudac.ops._common.types import ScalarOrTile

#: The weights that share a scale.
BLOCK = 32
#: The rows that lie side by side. The last panel is padded with zeros.
PANEL = 32
WORD_BITS = 32
CODE_BITS = {"q8_0": 8, "q4_0": 4}


@rd.struct
class Quantized:
    """A matrix of `shape` in a `format`, as `quantize` makes it."""

    #: Of shape (panels, words of a row, 32).
    words: Tensor[i32]
    #: Of shape (panels, blocks of a row, 32).
    scales: Tensor[f16]
    shape: tuple[int, int]
    format: Comptime[str]


@rd.func
def check_format(format: Comptime[str]) -> None:
    rd.require(format in CODE_BITS, f"'format' must be 'q8_0' or 'q4_0', not {format!r}")


@rd.func
def code_bits(format: Comptime[str]) -> Comptime[int]:
    return CODE_BITS[format]


@rd.func
def codes_per_word(format: Comptime[str]) -> Comptime[int]:
    return WORD_BITS // code_bits(format)


@rd.func
def zero_code(format: Comptime[str]) -> Comptime[int]:
    """The code of a weight of 0."""
    return 1 << (code_bits(format) - 1)


@rd.func
def level(words: ScalarOrTile, position: ScalarOrTile, format: Comptime[str]) -> ScalarOrTile:
    """The weight at this position of a word, in units of its scale."""
    bits = code_bits(format)
    return ((words >> (position * bits)) & ((1 << bits) - 1)) - zero_code(format)


@rd.func
def check_quantized(w: Quantized) -> None:
    check_format(w.format)
    rows, depth = w.shape
    rd.require(rows >= 0 and depth >= 0 and depth % BLOCK == 0, "'w.shape' is not that of a quantised matrix")
    panels, words = rd.cdiv(rows, PANEL), depth // codes_per_word(w.format)
    rd.require(w.words.ndim == 3 and w.words.shape == (panels, words, PANEL), "'w.words' does not fit 'w.shape'")
    blocks = depth // BLOCK
    rd.require(w.scales.ndim == 3 and w.scales.shape == (panels, blocks, PANEL), "'w.scales' does not fit 'w.shape'")
