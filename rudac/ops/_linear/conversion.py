"""Between floats and quantised weights. For each block, in f32:

    Q8_0:  d = max |w| / 127                          code = 128 + round(w (1 / d)), with halves away from 0
    Q4_0:  d = (the first w of the largest |w|) / -8  code = min(trunc(w (1 / d) + 8.5), 15)

1 / d counts as 0 where d is 0. The scale is d, rounded to f16.
"""

import rudac.language as rd
from rudac.language import Comptime, Float, Integer, Mut, Tensor, Tile, f16, f32, i32
from rudac.ops._linear.format import BLOCK, PANEL, Quantized, code_bits, codes_per_word, level


@rd.func
def divided(weights: Tile[f32], d: Tile[f32]) -> Tile[f32]:
    """Clipping keeps the product from fusing with a later sum, which would round it differently."""
    return rd.clip(rd.where(d == 0, 0.0, weights * (1 / d)), -128.0, 128.0)


@rd.func
def encode_q8_0(weights: Tile[f32]) -> tuple[Tile[f32], Tile[i32]]:
    d = abs(weights).max(axis=0) / 127
    exact = divided(weights, d)
    whole = exact.astype(i32)
    return d, 128 + rd.clip(whole + (2 * (exact - whole)).astype(i32), -127, 127)


@rd.func
def encode_q4_0(weights: Tile[f32]) -> tuple[Tile[f32], Tile[i32]]:
    is_largest = rd.arange(BLOCK)[:, None] == abs(weights).argmax(axis=0)
    d = rd.where(is_largest, weights, 0.0).sum(axis=0) / -8
    return d, rd.clip((divided(weights, d) + 8.5).astype(i32), 0, 15)


@rd.launch
def encode(w: Tensor[Float], words: Mut[Tensor[i32]], scales: Mut[Tensor[f16]], format: Comptime[str]) -> None:
    """A cube takes one block of each row of a panel."""
    block, panel = rd.CUBE_POS_X, rd.CUBE_POS_Y
    weights = w.load((panel * PANEL, block * BLOCK), (PANEL, BLOCK)).T.astype(f32)
    d, codes = encode_q8_0(weights) if format == "q8_0" else encode_q4_0(weights)
    per_word = codes_per_word(format)
    shifts = rd.arange(per_word).astype(i32)[:, None] * code_bits(format)
    packed = (codes.reshape(BLOCK // per_word, per_word, PANEL) << shifts).sum(axis=1)
    words[panel].store((block * len(packed), 0), packed.astype(i32))
    scales[panel, block].store(0, d)


@rd.func
def decode_rows(w: Quantized, rows: Tensor[Integer]) -> Tensor[f32]:
    """The rows of these numbers, which are neither negative nor past the end."""
    panels, lanes, per_word = rows // PANEL, rows % PANEL, codes_per_word(w.format)
    words = w.words[panels, :, lanes].reshape(*rows.shape, w.scales.shape[1], BLOCK // per_word, 1)
    levels = level(words, rd.arange(per_word).astype(i32), w.format)
    weights = levels.astype(f32) * w.scales[panels, :, lanes][..., None, None].astype(f32)
    return weights.reshape(*rows.shape, w.shape[1])
