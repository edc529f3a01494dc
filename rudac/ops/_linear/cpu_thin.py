"""A few rows times quantised weights on a CPU, at the speed of memory. For each block:

    sum of x weight = scale (sum of x code - zero sum of x)

A code is not shifted out of its word. It is masked where it lies, which gives the code times a power of two, and x has
been divided by that power. So a vector of weights takes a mask, a conversion and a multiply-add.
"""

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor, f32, i32
from rudac.ops._common.numerics import compute_type
from rudac.ops._linear.format import BLOCK, PANEL, Quantized, code_bits, codes_per_word, zero_code

#: A word is taken in halves, so that the masks are few enough to stay in registers.
HALF_BITS = 16
#: So many blocks of x are prepared at a time.
STAGED_BLOCKS = 64
#: A cube takes at least so many weights, or one panel.
CUBE_WEIGHTS = 1 << 14


@rd.func
def stage(x: Tensor[Float], inputs: Mut[Tensor[Float]], offsets: Mut[Tensor[Float]], format: Comptime[str]) -> None:
    """Fill `inputs` with x over the powers of two, and `offsets` with -zero times the sum of each block."""
    shift = i32(rd.UNIT_POS) * code_bits(format) % HALF_BITS
    factor = 1 / f32(1 << shift)
    for block in range(len(x) // BLOCK):
        places = [block * BLOCK + first + rd.UNIT_POS for first in rd.unroll(0, BLOCK, rd.CUBE_DIM)]
        values = [rd.cast(x[place], inputs.dtype) for place in places]
        for place, value in zip(places, values):
            inputs[place] = value * factor
        total = rd.plane_sum(sum(values))
        if rd.UNIT_POS == 0:
            offsets[block] = -zero_code(format) * total


@rd.launch(checked=False, flush_denormals=True)
def multiply(
    x: Tensor[Float], w: Quantized, bias: Tensor[Float] | None, out: Mut[Tensor[Float]], height: Comptime[int]
) -> None:
    """A cube is one plane, and takes `height` rows of x and one panel."""
    compute, bits, per_word = compute_type(x.dtype), code_bits(w.format), codes_per_word(w.format)
    vectors = PANEL // rd.CUBE_DIM
    top, panel = rd.CUBE_POS_X * height, rd.CUBE_POS_Y
    inputs = rd.shared((height, STAGED_BLOCKS * BLOCK), compute)
    offsets = rd.shared((height, STAGED_BLOCKS), compute)
    totals, sums = rd.local((height, vectors), compute), rd.local((height, vectors), compute)
    slots = [(row, vector) for row in rd.unroll(height) for vector in rd.unroll(vectors)]
    for slot in slots:
        totals[slot] = 0
    blocks = w.scales.shape[1]
    for first in range(0, blocks, STAGED_BLOCKS):
        count = min(STAGED_BLOCKS, blocks - first)
        for row in range(height):
            stage(
                x[min(top + row, len(x) - 1), first * BLOCK : (first + count) * BLOCK],
                inputs[row],
                offsets[row],
                w.format,
            )
        rd.sync_plane()
        for block in range(count):
            for row, vector in slots:
                sums[row, vector] = offsets[row, block]
            for word in range(block * (BLOCK // per_word), (block + 1) * (BLOCK // per_word)):
                words = [
                    w.words[panel, first * (BLOCK // per_word) + word, vector * rd.CUBE_DIM + rd.UNIT_POS]
                    for vector in rd.unroll(vectors)
                ]
                for position in rd.unroll(per_word):
                    half, shift = divmod(position * bits, HALF_BITS)
                    for vector in rd.unroll(vectors):
                        code = rd.cast((words[vector] >> half * HALF_BITS) & (((1 << bits) - 1) << shift), compute)
                        for row in rd.unroll(height):
                            sums[row, vector] = rd.fma(inputs[row, word * per_word + position], code, sums[row, vector])
            for row, vector in slots:
                scale = rd.cast(w.scales[panel, first + block, vector * rd.CUBE_DIM + rd.UNIT_POS], compute)
                totals[row, vector] = rd.fma(scale, sums[row, vector], totals[row, vector])
        rd.sync_plane()
    for row, vector in slots:
        column = panel * PANEL + vector * rd.CUBE_DIM + rd.UNIT_POS
        if top + row < len(x) and column < out.shape[1]:
            out[top + row, column] = totals[row, vector] if bias is None else totals[row, vector] + bias[column]
