"""A few rows times quantised weights on a GPU. Neighbouring units take a panel's rows, so they read adjacent words."""

import rudac.language as rd
from rudac.language import Float, Mut, Tensor
from rudac.ops._common.numerics import compute_type
from rudac.ops._linear.format import BLOCK, PANEL, Quantized, codes_per_word, level


@rd.launch(checked=False)
def multiply_row(x: Tensor[Float], w: Quantized, bias: Tensor[Float] | None, out: Mut[Tensor[Float]]) -> None:
    """A cube takes one row of x and one panel. Its units share out the blocks along Y."""
    compute, per_word = compute_type(x.dtype), codes_per_word(w.format)
    row, panel = rd.CUBE_POS_X, rd.CUBE_POS_Y
    lane, part = rd.UNIT_POS_X, rd.UNIT_POS_Y
    total = rd.cast(0, compute)
    for block in range(part, w.scales.shape[1], rd.CUBE_DIM_Y):
        block_sum = rd.cast(0, compute)
        for number in rd.unroll(BLOCK // per_word):
            word = w.words[panel, block * (BLOCK // per_word) + number, lane]
            for position in rd.unroll(per_word):
                value = rd.cast(x[row, block * BLOCK + number * per_word + position], compute)
                block_sum += value * level(word, position, w.format)
        total += block_sum * w.scales[panel, block, lane]

    partials = rd.shared((rd.CUBE_DIM_Y, PANEL), compute)
    partials[part, lane] = total
    rd.sync_cube()
    column = panel * PANEL + lane
    if part == 0 and column < out.shape[1]:
        total = sum([partials[number, lane] for number in rd.unroll(rd.CUBE_DIM_Y)])
        out[row, column] = total if bias is None else total + bias[column]
