"""Tiles in shared memory, which is all 32-bit words so that tiles of any type can take turns in it."""

import math
from dataclasses import dataclass, replace
from typing import Any

from rudac.ir.core import Type, Value, buffer_type, constant, view_type
from rudac.ir.dtypes import BOOL, F32, U32, U64, UNSIGNED, DType
from rudac.lower.gpu.distribute.writer import TRUE, Index, Indices, Writer
from rudac.targets.machine import Machine


@dataclass(frozen=True)
class Shared:
    """`inner` is the contiguous axis. `extents` is the shape with the zeros that pad it. `words` is one copy's size.

    A `packed` tile has two 16-bit floats in a word.
    """

    writer: Writer
    view: Value
    dtype: DType
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    inner: int
    packed: bool
    words: int
    start: Index

    @classmethod
    def allocate(
        cls, writer: Writer, machine: Machine, tile: Type, inner: int, packed: bool = False, copies: int = 1
    ) -> "Shared":
        """A row is an odd number of accesses long, so that a column lies in all banks. CUDA's are 16 bytes."""
        width, block = (4, 16) if machine.has_matrix_units else (1, 1)
        extents = [-(-size // block) * block for size in tile.shape] if packed else list(tile.shape)
        extents[inner] += extents[inner] % 2 * packed
        per_word, wide = 1 + packed, 2 if tile.dtype.bits == 64 else 1
        width = width if extents[inner] // per_word >= width else 1
        stride = (-(-extents[inner] // (per_word * width)) | 1) * width * per_word
        strides = [1] * len(extents)
        for at in reversed(range(len(extents))):
            if at != inner:
                strides[at], stride = stride, stride * extents[at]
        words = -(-stride * wide // per_word // 4) * 4
        buffer = writer.builder.value("shared", [], buffer_type(U32), size=words * copies)
        operands = [buffer, TRUE, constant(0), constant(words * copies), constant(1)]
        view = writer.builder.value("view", operands, view_type(U32, 1))
        return cls(writer, view, tile.dtype, tuple(extents), tuple(strides), inner, packed, words, Index(writer))

    def copy(self, number: Index) -> "Shared":
        return replace(self, start=number * self.words)

    def word(self, indices: Indices) -> tuple[Index, Index]:
        """Where an element starts, and which half of that word it is in a packed tile."""
        place = sum((index * stride for index, stride in zip(indices, self.strides, strict=True)), Index(self.writer))
        place, half = divmod(place, 2) if self.packed else (place, Index(self.writer))
        return self.start + place * math.ceil(self.dtype.bits / 32), half

    def read(self, indices: Indices) -> Value:
        writer, dtype = self.writer, self.dtype
        place, half = self.word(tuple(map(Index.clamped, indices, self.extents)))

        def word(at: Index) -> Value:
            return writer.builder.value("read", [self.view, at.value], Type(U32), safe=True)

        bits = writer.apply("shr", word(place), writer.apply("cast", (half * 16).value, dtype=U32))
        if dtype.bits == 64:
            low, high = (writer.apply("cast", part, dtype=U64) for part in (bits, word(place + 1)))
            bits = writer.apply("or", low, writer.apply("shl", high, 32))
        if dtype is BOOL:
            return writer.apply("ne", bits, 0)
        return writer.apply("bitcast", writer.apply("cast", bits, dtype=UNSIGNED[dtype.bits]), dtype=dtype)

    def write(self, indices: Indices, words: list[Value], **attrs: Any) -> None:
        place = self.word(indices)[0]
        for at, word in enumerate(words):
            self.writer.builder.emit("write", [self.view, (place + at).value, word], safe=True, **attrs)


def to_words(writer: Writer, machine: Machine, *elements: Value) -> list[Value]:
    """One element, or a pair of 16-bit floats, as shared memory and the matrix units hold it."""
    dtype, makers = elements[0].dtype, [element.op for element in elements]
    sources = [op.args[0] for op in makers if op and op.name == "cast" and op.args[0].dtype is F32]
    if len(sources) == 2 and machine.has_matrix_units:
        return [writer.builder.shared("pack", sources, Type(U32), dtype=dtype.name)]
    bits = [x if dtype is BOOL else writer.apply("bitcast", x, dtype=UNSIGNED[dtype.bits]) for x in elements]
    bits += [writer.apply("shr", bits[0], 32)] if dtype.bits == 64 else []
    words = [writer.apply("cast", part, dtype=U32) for part in bits]
    return [writer.apply("or", words[0], writer.apply("shl", words[1], 16))] if len(elements) == 2 else words
