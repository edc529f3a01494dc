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
#: So many blocks of x are staged at a time.
STAGED_BLOCKS = 64
#: Multiply-adds wait for each other unless they go into so many sums in turn. More would spill on AVX2.
MIN_SUMS = 4
#: The arithmetic leaves a core too few reads in flight, so words and scales are asked for 3 KiB and 512 bytes ahead.
WORDS_AHEAD, BLOCKS_AHEAD = 24, 8
#: The words in a cache line.
LINE_WORDS = 16


@rd.func
def stage(x: Tensor[Float], inputs: Mut[Tensor[Float]], offsets: Mut[Tensor[Float]], format: Comptime[str]) -> None:
    """Fill `inputs` with x over the powers of two, and `offsets` with -zero times the sum of each block."""
    for block in range(len(x) // BLOCK):
        total = rd.cast(0, inputs.dtype)
        for first in rd.unroll(0, BLOCK, rd.CUBE_DIM):
            value = rd.cast(x[block * BLOCK + first + rd.UNIT_POS], inputs.dtype)
            shift = i32(first + rd.UNIT_POS) * code_bits(format) % HALF_BITS
            inputs[block * BLOCK + first + rd.UNIT_POS] = value * (1 / f32(1 << shift))
            total += value
        total = rd.plane_sum(total)
        if rd.UNIT_POS == 0:
            offsets[block] = -zero_code(format) * total


@rd.func
def add_words(
    words: Tensor[i32], word: int, inputs: Tensor[Float], sums: Mut[Tensor[Float]], format: Comptime[str]
) -> None:
    """Add the products of a word from each row of a panel to `sums[turn, row of x, vector]`."""
    turns, height, vectors = sums.shape
    bits = code_bits(format)
    for column in rd.unroll(0, PANEL, LINE_WORDS):
        rd.prefetch(words, (word + WORDS_AHEAD, column))
    packed = [words[word, vector * rd.CUBE_DIM + rd.UNIT_POS] for vector in rd.unroll(vectors)]
    for position in rd.unroll(codes_per_word(format)):
        shift = position * bits % HALF_BITS
        for vector in rd.unroll(vectors):
            half = packed[vector] >> (position * bits - shift)
            code = rd.cast(half & (((1 << bits) - 1) << shift), sums.dtype)
            for row in rd.unroll(height):
                slot = position % turns, row, vector
                sums[slot] = rd.fma(inputs[row, word * codes_per_word(format) + position], code, sums[slot])


@rd.launch(checked=False, flush_denormals=True)
def multiply_rows(
    x: Tensor[Float], w: Quantized, bias: Tensor[Float] | None, out: Mut[Tensor[Float]], height: Comptime[int]
) -> None:
    """A cube is one plane. It takes `height` rows of x, and one panel."""
    compute, per_word = compute_type(x.dtype), codes_per_word(w.format)
    top, panel = rd.CUBE_POS_X * height, rd.CUBE_POS_Y
    vectors = PANEL // rd.CUBE_DIM
    turns = rd.cdiv(MIN_SUMS, height * vectors)
    inputs = rd.shared((height, STAGED_BLOCKS * BLOCK), compute)
    offsets = rd.shared((height, STAGED_BLOCKS), compute)
    totals, sums = rd.local((height, vectors), compute), rd.local((turns, height, vectors), compute)
    slots = [(row, vector) for row in rd.unroll(height) for vector in rd.unroll(vectors)]
    for slot in slots:
        totals[slot] = 0

    for first in range(0, w.scales.shape[1], STAGED_BLOCKS):
        scales = w.scales[panel, first : first + STAGED_BLOCKS]
        words = w.words[panel, first * (BLOCK // per_word) :]
        for row in range(height):
            part = x[min(top + row, len(x) - 1), first * BLOCK : (first + STAGED_BLOCKS) * BLOCK]
            stage(part, inputs[row], offsets[row], w.format)
        rd.sync_plane()
        for block in range(len(scales)):
            rd.prefetch(scales, (block + BLOCKS_AHEAD, 0))
            for row, vector in slots:
                for turn in rd.unroll(turns):
                    sums[turn, row, vector] = offsets[row, block] if turn == 0 else 0
            for number in range(BLOCK // per_word):
                word = block * (BLOCK // per_word) + number
                add_words(words, word, inputs, sums, w.format)
            for row, vector in slots:
                block_sum = sum([sums[turn, row, vector] for turn in rd.unroll(1, turns)], sums[0, row, vector])
                totals[row, vector] += block_sum * scales[block, vector * rd.CUBE_DIM + rd.UNIT_POS]
        rd.sync_plane()

    for row, vector in slots:
        column = panel * PANEL + vector * rd.CUBE_DIM + rd.UNIT_POS
        if top + row < len(x) and column < out.shape[1]:
            out[top + row, column] = totals[row, vector] if bias is None else totals[row, vector] + bias[column]
