"""Many rows times quantised weights on a GPU. A cube decodes a tile of weights once for all its rows."""

import rudac.language as rd
from rudac.language import Float, Mut, Tensor, bf16, f16, i32
from rudac.ops._common.numerics import compute_type
from rudac.ops._linear.format import BLOCK, PANEL, Quantized, codes_per_word, level

#: A cube takes so many rows of x, and so many panels.
TILE_ROWS, TILE_PANELS = 64, 2


@rd.launch
def multiply_tiles(x: Tensor[Float], w: Quantized, bias: Tensor[Float] | None, out: Mut[Tensor[Float]]) -> None:
    compute, per_word, width = compute_type(x.dtype), codes_per_word(w.format), TILE_PANELS * PANEL
    first, top = rd.CUBE_POS_X * TILE_PANELS, rd.CUBE_POS_Y * TILE_ROWS
    positions = rd.arange(per_word).astype(i32)[:, None]
    totals = rd.zeros((TILE_ROWS, width), compute)
    for block in range(w.scales.shape[1]):
        inputs = x.load((top, block * BLOCK), (TILE_ROWS, BLOCK))
        words = w.words.load((first, block * (BLOCK // per_word), 0), (TILE_PANELS, BLOCK // per_word, PANEL))
        scales = w.scales[:, block].load((first, 0), (TILE_PANELS, PANEL)).reshape(width).astype(compute)
        levels = level(words.swapaxes(0, 1).reshape(-1, 1, width), positions, w.format).reshape(BLOCK, width)
        if rd.MATRIX_UNITS and x.dtype in (f16, bf16):
            # A level is exact in 16 bits, and a weight is not.
            totals += (inputs @ levels.astype(x.dtype)) * scales
        else:
            totals += inputs.astype(compute) @ (levels.astype(compute) * scales)
    if bias is not None:
        totals += bias.load(first * PANEL, width).astype(compute)
    out.store((top, first * PANEL), totals)
