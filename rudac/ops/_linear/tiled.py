"""Many rows times quantised weights. A cube decodes a tile of weights once, and multiplies all its rows by that."""

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor, Tile, bf16, f16, i32
from rudac.ops._common.numerics import compute_type
from rudac.ops._linear.format import BLOCK, PANEL, Quantized, codes_per_word, level


@rd.func
def load_levels(w: Quantized, panel: int, block: int, blocks: Comptime[int]) -> Tile[i32]:
    """Of shape (blocks, 32 weights, the panel's rows)."""
    per_word = codes_per_word(w.format)
    per_block = BLOCK // per_word
    words = w.words[panel].load((block * per_block, 0), (blocks * per_block, PANEL))
    positions = rd.arange(per_word).astype(i32)[:, None]
    return level(words[:, None], positions, w.format).reshape(blocks, BLOCK, PANEL)


@rd.launch(flush_denormals=True)
def multiply_tiles(
    x: Tensor[Float],
    w: Quantized,
    bias: Tensor[Float] | None,
    out: Mut[Tensor[Float]],
    height: Comptime[int],
    blocks: Comptime[int],
) -> None:
    """A cube takes `height` rows of x and one panel, `blocks` blocks at a time."""
    compute = compute_type(x.dtype)
    panel, top = rd.CUBE_POS_X, rd.CUBE_POS_Y * height
    totals = rd.zeros((height, PANEL), compute)
    for block in range(0, w.scales.shape[1], blocks):
        inputs = x.load((top, block * BLOCK), (height, blocks * BLOCK))
        levels = load_levels(w, panel, block, blocks)
        scales = w.scales[panel].load((block, 0), (blocks, PANEL)).astype(compute)
        if rd.MATRIX_UNITS and x.dtype in (f16, bf16) and blocks == 1:
            # A level is exact in 16 bits, and a weight is not.
            totals += (inputs @ levels[0].astype(x.dtype)) * scales
        else:
            weights = levels.astype(compute) * scales[:, None]
            totals += inputs.astype(compute) @ weights.reshape(blocks * BLOCK, PANEL)
    if bias is not None:
        totals += bias.load(panel * PANEL, PANEL).astype(compute)
    out.store((top, panel * PANEL), totals)
