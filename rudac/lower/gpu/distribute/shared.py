"""Tiles in shared memory, which is all 32-bit words so that tiles of any type can take turns in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rudac.ir.accessors import View
from rudac.ir.core import Type, Value, buffer_type, constant, view_type
from rudac.ir.dtypes import BF16, BOOL, F16, F32, U32, U64, UNSIGNED, DType
from rudac.ir.ops import COPY_BYTES
from rudac.lower.dispatch import WORD_BYTES
from rudac.lower.gpu.distribute.builder import TRUE, ScopedBuilder
from rudac.lower.gpu.distribute.indices import Index, Indices, clamp
from rudac.lower.gpu.narrow import matrix_shape
from rudac.lower.rounding import ceil_div, round_up
from rudac.targets.capabilities import Capability
from rudac.targets.machine import Machine

#: The words in the widest access: one row of an `ldmatrix`, or one `copy_async`.
_VECTOR_WORDS = COPY_BYTES // WORD_BYTES
#: `ldmatrix` reads blocks of so many rows and columns, so a tile of 16-bit floats is padded to them.
_LDMATRIX_BLOCK = 16


def has_vector_rows(machine: Machine) -> bool:
    """Whether the rows of shared tiles are aligned for the widest access."""
    return machine.has(Capability.LDMATRIX) or bool(machine.matrix_shapes)


def elements_per_word(dtype: DType) -> int:
    """In a packed tile. Only numbers of 8 and 16 bits share words."""
    return 32 // dtype.bits if dtype.bits in (8, 16) else 1


def _block_size(machine: Machine, dtype: DType) -> int:
    """What the sides of a packed matrix are padded to, so that the matrix units can read it in whole blocks."""
    if shape := matrix_shape(machine, dtype):
        return max(shape.rows, shape.columns, shape.depth)
    return _LDMATRIX_BLOCK if dtype in (F16, BF16) and machine.has(Capability.LDMATRIX) else 1


def _words_per_element(dtype: DType) -> int:
    return 2 if dtype.bits == 64 else 1


@dataclass(frozen=True)
class SharedTile:
    builder: ScopedBuilder
    #: A view of the words of all its stages. Only a software pipeline has more than one.
    view: Value
    dtype: DType
    #: The shape, with the zeros that pad it.
    extents: tuple[int, ...]
    #: In elements.
    strides: tuple[int, ...]
    #: The contiguous axis.
    inner_axis: int
    #: Whether each word has several elements.
    packed: bool
    words_per_stage: int
    #: The first word of this stage.
    start: Index

    @classmethod
    def allocate(
        cls,
        builder: ScopedBuilder,
        machine: Machine,
        tile: Type,
        inner_axis: int,
        packed: bool = False,
        stages: int = 1,
    ) -> "SharedTile":
        per_word = elements_per_word(tile.dtype) if packed else 1
        block = _block_size(machine, tile.dtype) if packed and len(tile.shape) == 2 else 1
        extents = [round_up(size, block) for size in tile.shape]
        extents[inner_axis] = round_up(extents[inner_axis], per_word)

        row_words = extents[inner_axis] // per_word
        access_words = _VECTOR_WORDS if has_vector_rows(machine) and row_words >= _VECTOR_WORDS else 1
        # A row is an odd number of accesses long, so that a column lies in all banks.
        accesses_per_row = ceil_div(row_words, access_words) | 1
        elements = accesses_per_row * access_words * per_word
        strides = [1] * len(extents)
        for axis in reversed(range(len(extents))):
            if axis != inner_axis:
                strides[axis] = elements
                elements *= extents[axis]

        words = round_up(elements * _words_per_element(tile.dtype) // per_word, _VECTOR_WORDS)
        buffer = builder.ir.value("shared", [], buffer_type(U32), size=words * stages)
        whole = View(buffer, TRUE, offset=constant(0), sizes=[constant(words * stages)], strides=[constant(1)])
        view = builder.ir.value("view", whole.operands, view_type(U32, 1))
        return cls(builder, view, tile.dtype, tuple(extents), tuple(strides), inner_axis, packed, words, Index(builder))

    def stage(self, number: Index) -> "SharedTile":
        return replace(self, start=number * self.words_per_stage)

    def _locate(self, indices: Indices) -> tuple[Index, Index]:
        """The word at which an element starts, and which part of that word it is in a packed tile."""
        position = part = Index(self.builder)
        for index, stride in zip(indices, self.strides, strict=True):
            position += index * stride
        if self.packed:
            position, part = divmod(position, elements_per_word(self.dtype))
        return self.start + position * _words_per_element(self.dtype), part

    def word_of(self, indices: Indices) -> Index:
        word, _ = self._locate(indices)
        return word

    def read(self, indices: Indices) -> Value:
        """An element. Indices that are out of range give the nearest one."""
        apply, dtype = self.builder.apply, self.dtype
        word, part = self._locate(clamp(indices, self.extents))
        bits = apply("shr", self._read_word(word), apply("cast", (part * dtype.bits).value, dtype=U32))
        if dtype.bits == 64:
            low, high = [apply("cast", part, dtype=U64) for part in (bits, self._read_word(word + 1))]
            bits = apply("or", low, apply("shl", high, 32))
        if dtype is BOOL:
            return apply("ne", bits, 0)
        return apply("bitcast", apply("cast", bits, dtype=UNSIGNED[dtype.bits]), dtype=dtype)

    def _read_word(self, word: Index) -> Value:
        return self.builder.ir.value("read", [self.view, word.value], Type(U32), in_bounds=True)

    def write(self, indices: Indices, words: list[Value], write_group: int, asynchronous: bool = False) -> None:
        """Write what `to_words` gives."""
        first = self.word_of(indices)
        for number, word in enumerate(words):
            operands = [self.view, (first + number).value, word]
            self.builder.ir.emit("write", operands, in_bounds=True, write_group=write_group, asynchronous=asynchronous)


def to_words(builder: ScopedBuilder, element: Value) -> list[Value]:
    """One element as shared memory holds it. One of 64 bits takes two words, the low one first."""
    dtype = element.dtype
    bits = element if dtype is BOOL else builder.apply("bitcast", element, dtype=UNSIGNED[dtype.bits])
    parts = [bits, builder.apply("shr", bits, 32)] if dtype.bits == 64 else [bits]
    return [builder.apply("cast", part, dtype=U32) for part in parts]


def pack_word(builder: ScopedBuilder, elements: Sequence[Value]) -> Value:
    """As many elements as fill a word, with the first in its lowest bits."""
    word = constant(0, U32)
    for number, element in enumerate(elements):
        (bits,) = to_words(builder, element)
        word = builder.apply("or", word, builder.apply("shl", bits, number * element.dtype.bits))
    return word


def pack_pair(builder: ScopedBuilder, machine: Machine, low: Value, high: Value) -> Value:
    """Like `pack_word` for two elements. Floats that were rounded from f32 may take only one instruction."""
    casts = [element.defined_by("cast") for element in (low, high)]
    unrounded = [cast.args[0] for cast in casts if cast and cast.args[0].dtype is F32]
    if len(unrounded) == 2 and low.dtype.is_float and machine.has(Capability.PACKED_CONVERSION):
        return builder.ir.shared("pack", unrounded, Type(U32), dtype=low.dtype.name)
    return pack_word(builder, [low, high])
