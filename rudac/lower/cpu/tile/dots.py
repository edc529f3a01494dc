"""Dot instructions, and the words that they take: 32 bits with the elements of two or four steps of a depth."""

from rudac.ir.dtypes import U32, UNSIGNED, DType
from rudac.lower.mlir.arithmetic import decode, encode
from rudac.lower.mlir.code import Register, fma, types_of
from rudac.lower.mlir.syntax import commas, type_name
from rudac.targets.cpus import Cpu


def _reinterpret(vector: Register, dtype: DType) -> Register:
    """The same bits, as more or fewer lanes of another type."""
    lanes = vector.lanes * vector.dtype.bits // dtype.bits
    return vector.code.value(f"llvm.bitcast {vector} : {vector.type} to {type_name(dtype, lanes)}", dtype, lanes)


def _bits(elements: Register, dtype: DType) -> Register:
    return encode(elements, dtype, UNSIGNED[dtype.bits])


def _interleave(vectors: list[Register]) -> Register:
    if len(vectors) == 1:
        return vectors[0]
    even, odd = _interleave(vectors[::2]), _interleave(vectors[1::2])
    return even.shuffle([lane + side for lane in range(even.lanes) for side in (0, even.lanes)], odd)


def words_along(vector: Register, dtype: DType) -> Register:
    """The words of a vector that runs along the depth."""
    return _reinterpret(_bits(vector, dtype), U32)


def words_across(steps: list[Register], dtype: DType) -> Register:
    """A word for each lane, from a register for each step of the depth. Scalars give a scalar.

    Steps that are missing at the end count as 0.
    """
    parts = [_bits(step, dtype) for step in steps]
    if lanes := max(part.lanes for part in parts):
        parts += [parts[0].code.constant(0, parts[0].dtype)] * (U32.bits // dtype.bits - len(parts))
        return _reinterpret(_interleave([part.broadcast(lanes) for part in parts]), U32)
    # LLVM makes one load of this, if the elements are neighbours in memory.
    word = parts[0].resize(U32)
    for position, part in enumerate(parts[1:], start=1):
        word |= part.resize(U32) << position * dtype.bits
    return word


def add_product(cpu: Cpu, left: Register, right: Register, sums: Register) -> Register:
    """One step of a product without a dot instruction."""
    return fma(left, right, sums) if cpu.has_fma else left * right + sums


def add_dot_products(cpu: Cpu, words: list[Register], dtypes: list[DType], sums: Register) -> Register:
    """Add to each sum the products of the elements in its lane of two vectors of words. Integers wrap."""
    names = tuple(dtype.name for dtype in dtypes)
    instruction = next(found for found in cpu.dot_instructions if found.operands in (names, names[::-1]))
    if instruction.operands != names:
        words, dtypes = words[::-1], dtypes[::-1]
    if instruction.lanes == sums.lanes:
        elements = list(map(_reinterpret, words, dtypes))
        for intrinsic in filter(None, (instruction.intrinsic, instruction.odd_intrinsic)):
            operands = [sums, *elements]
            call = f'llvm.call_intrinsic "{intrinsic}"({commas(operands)})'
            sums = sums.code.value(f"{call} : ({types_of(operands)}) -> {sums.type}", sums.dtype, sums.lanes)
        return sums
    left, right = (
        decode(_reinterpret(word, UNSIGNED[dtype.bits]), dtype).resize(sums.dtype)
        for word, dtype in zip(words, dtypes, strict=True)
    )
    steps = left.lanes // sums.lanes
    picks = [range(step, left.lanes, steps) for step in range(steps)]
    if sums.dtype.is_float:
        for lanes in picks:
            sums = fma(left.shuffle(lanes), right.shuffle(lanes), sums)
        return sums
    products = left * right
    first, *others = map(products.shuffle, picks)
    return sums + sum(others, start=first)
