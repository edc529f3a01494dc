"""Many rows times quantised weights on a CPU. A cube decodes a panel once, and multiplies all its rows by that."""

import rudac.language as rd
from rudac.language import Float, Mut, Tensor
from rudac.ops._linear.format import BLOCK, PANEL, Quantized, codes_per_word, level

#: The sums of so many rows and vectors stay in registers. So many vectors of a panel are a strip.
ROWS, VECTORS = 6, 2
#: The most rows of a cube.
HEIGHT = 32 * ROWS
#: So many blocks are decoded at a time.
STAGED_BLOCKS = 24
#: The steps along the depth in a trip of the inner loop.
UNROLL = 4


@rd.func
def decode(w: Quantized, panel: int, first: int, count: int, weights: Mut[Tensor[Float]]) -> None:
    """Fill `weights[strip, depth, vector, lane]` from `count` blocks."""
    per_word, vectors = codes_per_word(w.format), weights.shape[2]
    for number in range(count * (BLOCK // per_word)):
        for vector in rd.unroll(PANEL // rd.CUBE_DIM):
            column = vector * rd.CUBE_DIM + rd.UNIT_POS
            word = w.words[panel, first * (BLOCK // per_word) + number, column]
            scale = rd.cast(w.scales[panel, first + number // (BLOCK // per_word), column], weights.dtype)
            for position in rd.unroll(per_word):
                place = vector // vectors, number * per_word + position, vector % vectors, rd.UNIT_POS
                weights[place] = scale * level(word, position, w.format)


@rd.func
def add_products(x: Tensor[Float], top: int, weights: Tensor[Float], totals: Mut[Tensor[Float]]) -> None:
    """totals += x[top : top + ROWS] @ weights, for a strip. Rows past the end repeat the last."""
    rows = [x[min(top + row, len(x) - 1)] for row in rd.unroll(ROWS)]
    vectors = weights.shape[1]
    slots = [(row, vector) for row in rd.unroll(ROWS) for vector in rd.unroll(vectors)]
    sums = rd.local((ROWS, vectors), totals.dtype)
    for row, vector in slots:
        sums[row, vector] = totals[row, vector * rd.CUBE_DIM + rd.UNIT_POS]
    for first in range(0, x.shape[1], UNROLL):
        for step in rd.unroll(UNROLL):
            for row, vector in slots:
                weight = weights[first + step, vector, rd.UNIT_POS]
                sums[row, vector] = rd.fma(rows[row][first + step], weight, sums[row, vector])
    for row, vector in slots:
        totals[row, vector * rd.CUBE_DIM + rd.UNIT_POS] = sums[row, vector]


@rd.launch(checked=False, flush_denormals=True)
def multiply_panels(
    x: Tensor[Float], w: Quantized, bias: Tensor[Float] | None, out: Mut[Tensor[Float]], height: int
) -> None:
    """A cube is one plane. It takes `height` rows of x, which has the type of the sums, and one panel."""
    panel, start = rd.CUBE_POS_X, rd.CUBE_POS_Y * height
    x, out = x[start : start + height], out[start : start + height]
    vectors = min(VECTORS, PANEL // rd.CUBE_DIM)
    strips = PANEL // (vectors * rd.CUBE_DIM)
    weights = rd.shared((strips, STAGED_BLOCKS * BLOCK, vectors, rd.CUBE_DIM), x.dtype)
    totals = rd.shared((HEIGHT, PANEL), x.dtype)
    for row in range(rd.cdiv(len(x), ROWS) * ROWS):
        for left in rd.unroll(0, PANEL, rd.CUBE_DIM):
            totals[row, left + rd.UNIT_POS] = 0

    blocks = w.scales.shape[1]
    for first in range(0, blocks, STAGED_BLOCKS):
        decode(w, panel, first, min(STAGED_BLOCKS, blocks - first), weights)
        part = x[:, first * BLOCK : (first + STAGED_BLOCKS) * BLOCK]
        for top in range(0, len(x), ROWS):
            for strip in range(strips):
                add_products(part, top, weights[strip], totals[top:, strip * vectors * rd.CUBE_DIM :])

    for left in range(0, PANEL, rd.CUBE_DIM):
        column = panel * PANEL + left + rd.UNIT_POS
        if column < out.shape[1]:
            for row in range(len(x)):
                total = totals[row, left + rd.UNIT_POS]
                out[row, column] = total if bias is None else total + bias[column]
