"""Code without 64-bit integers. IREE's own emulation of them has no division and no loops."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rudac.errors import DeviceError
from rudac.ir.dtypes import I64, U32, U64, DType
from rudac.lower.gpu.int64 import pairs
from rudac.lower.gpu.int64.pairs import Pair
from rudac.lower.gpu.spirv import SpirvCode
from rudac.lower.mlir.code import Register

_PAIR = "vector<2xi32>"


class PairedCode(SpirvCode):
    """A register of 64 bits is a vector of two words. A driver drops the high words that only lead to an address."""

    def __init__(self, flush_denormals: bool = False) -> None:
        super().__init__(flush_denormals)
        #: The words that each vector was made of, by its name.
        self._words: dict[str, Pair] = {}

    def _retyped(self, register: Register) -> Register:
        if register.dtype in (I64, U64):
            register.type = _PAIR
        return register

    def fresh(self, dtype: DType, lanes: int = 0) -> Register:
        return self._retyped(super().fresh(dtype, lanes))

    def constant(self, number: float | Sequence[float], dtype: DType, lanes: int = 0) -> Register:
        if dtype not in (I64, U64) or isinstance(number, Sequence):
            return super().constant(number, dtype, lanes)
        vector = super().constant([int(number) % 2**32, (int(number) >> 32) % 2**32], U32)
        self._words[vector.name] = pairs.constant(vector, int(number))
        return self._retyped(Register(self, vector.name, dtype))

    def _split(self, register: Register) -> Pair:
        if register.name in self._words:
            return self._words[register.name]
        return Pair(*(self.value(f"vector.extract {register}[{word}] : i32 from {_PAIR}", U32) for word in (0, 1)))

    def _join(self, pair: Pair, dtype: DType) -> Register:
        vector = self.value(f"vector.from_elements {pair.low}, {pair.high} : {_PAIR}", dtype)
        self._words[vector.name] = pair
        return vector

    def operation(self, name: str, operands: Sequence[Register], types: str, dtype: DType, lanes: int = 0) -> Register:
        if not {dtype, *(operand.dtype for operand in operands)} & {I64, U64}:
            return super().operation(name, operands, types, dtype, lanes)
        with self.charged_once():
            result = self._on_pairs(name, operands, dtype)
            return self._join(result, dtype) if isinstance(result, Pair) else result

    def _on_pairs(self, name: str, operands: Sequence[Register], dtype: DType) -> Pair | Register:
        first, *others = operands
        if name in pairs.ARITHMETIC:
            return pairs.ARITHMETIC[name](*map(self._split, operands))
        if name in pairs.COMPARISONS:
            return pairs.COMPARISONS[name](*map(self._split, operands))
        if name == "arith.select":
            return pairs.choose(first, *map(self._split, others))
        if first.type == _PAIR and dtype in (I64, U64) and name in ("arith.bitcast", "arith.trunci"):
            return self._retyped(Register(self, first.name, dtype))
        if name in ("arith.extsi", "arith.extui"):
            return pairs.extend(first, is_signed=name == "arith.extsi")
        if name == "arith.trunci":
            return self._split(first).low.resize(dtype)
        if name in ("arith.sitofp", "arith.uitofp"):
            return pairs.to_f32(self._split(first), is_signed=name == "arith.sitofp")
        if name in ("arith.fptosi", "arith.fptoui"):
            return pairs.from_f32(first)
        raise DeviceError(
            f"{name} on 64 bits needs shaderInt64", "use 32-bit types, or compile for a device that has it"
        )

    def to_index(self, number: int | Register) -> str:
        """An index has 32 bits, which is why no tensor has more than 2 GiB."""
        if isinstance(number, int):
            return super().to_index(number)
        return self.handle(f"arith.index_cast {self._split(number).low} : i32 to index")

    def from_index(self, text: str) -> Register:
        return self.value(f"arith.index_castui {self.handle(text)} : index to i32", U32).resize(I64)

    @contextmanager
    def for_loop(
        self,
        start: int | Register,
        stop: int | Register,
        step: int = 1,
        state: list[Register] | None = None,
        attributes: str = "",
    ) -> Iterator[Register]:
        """`scf.for` cannot count in a vector."""
        carried = [] if state is None else state
        first = self.integer(start)
        whole = [first < self.integer(stop), first, *carried]
        with self.while_loop(whole):
            _, index, *carried[:] = whole
            yield index
            following = index + step
            whole[:] = following < self.integer(stop), following, *carried
        _, _, *carried[:] = whole
