"""The arena of native host code. The runtime owns its memory and the plan's, and makes more of either when asked."""

from dataclasses import dataclass

from rudac.ir.dtypes import I64
from rudac.ir.native_host import PLAN_LISTS, Outcome
from rudac.lower.host.native.functions import is_going_well, load_field, store_field
from rudac.lower.host.planner import ADDRESS, NO_RECORD, RECORD, Holes, Planner
from rudac.lower.mlir.code import Code, Register, select
from rudac.lower.mlir.pointers import load_word, store_word

_HOLE_STARTS, _HOLE_SIZES, _PEAKS, _RECORDS = range(PLAN_LISTS)


@dataclass(frozen=True)
class _List:
    """Its first word is its length, and the items follow."""

    address: Register

    @classmethod
    def numbered(cls, code: Code, number: int) -> "_List":
        return cls(load_field(code, "lists") + load_field(code, "list_words") * (number * I64.itemsize))

    def _place(self, position: int | Register) -> Register:
        return self.address + (position + 1) * I64.itemsize

    def __getitem__(self, position: int | Register) -> Register:
        return load_word(self._place(position))

    def __setitem__(self, position: int | Register, value: int | Register) -> None:
        store_word(self._place(position), self.address.code.integer(value))

    def length(self) -> Register:
        return load_word(self.address)

    def resize(self, length: int | Register) -> None:
        store_word(self.address, self.address.code.integer(length))

    def append(self, value: Register) -> None:
        position = self.length()
        self.resize(position + 1)
        self[position] = value


class NativeArena(Planner):
    def _holes(self, code: Code) -> Holes:
        return Holes(_List.numbered(code, _HOLE_STARTS), _List.numbered(code, _HOLE_SIZES))

    def _peaks(self, code: Code) -> _List:
        return _List.numbered(code, _PEAKS)

    def _records(self, code: Code) -> _List:
        return _List.numbered(code, _RECORDS)

    def begin(self, code: Code) -> None:
        for number in range(PLAN_LISTS):
            _List.numbered(code, number).resize(0)
        store_field(code, "next_record", 0)

    def _reserve(self, code: Code, size: Register) -> list[Register]:
        def give_up() -> list[Register]:
            store_field(code, "outcome", int(Outcome.NEEDS_LONGER_LISTS))
            return [code.integer(NO_RECORD)]

        # A temporary makes at most two holes, so the records are the longest list.
        has_room = self._records(code).length() + len(RECORD) < load_field(code, "list_words")
        reserve = super()._reserve
        return code.if_else(has_room, lambda: reserve(code, size), give_up)

    def check_room(self, code: Code) -> None:
        """After the plan, ask for a larger arena if it needs one. No machine has room for a second segment."""
        peaks = self._peaks(code)
        with code.when(is_going_well(code) & (peaks.length() > 0)):
            needed = select(peaks.length() > 1, I64.max, peaks[0])
            store_field(code, "needed_bytes", needed)
            with code.when(needed > load_field(code, "arena_bytes")):
                store_field(code, "outcome", int(Outcome.NEEDS_LARGER_ARENA))

    def next_temporary(self, code: Code) -> Register:
        def body(code: Code) -> list[Register]:
            record = load_field(code, "next_record")
            store_field(code, "next_record", record + len(RECORD))
            return [load_field(code, "arena") + self._records(code)[record + ADDRESS]]

        (address,) = self._functions.call(code, "next_temporary", [], body)
        return address
