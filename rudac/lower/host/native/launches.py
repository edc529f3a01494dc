"""The launches of native host code. Each runs at once, on the calling thread and on its team."""

from collections.abc import Sequence
from functools import partial

from rudac.ir.dtypes import I32, I64, U32
from rudac.lower.dispatch import (
    CLAIM,
    CONTROL_WORDS,
    FAULT_DISTANCE,
    FAULT_RECORD_WORDS,
    NO_FAULT,
    SHOWN_VALUES,
    WORD_BYTES,
    Dispatch,
    Frame,
    KernelSymbol,
)
from rudac.lower.host.native.functions import NativeLibrary, load_field, store_field
from rudac.lower.mlir.code import Code, Register
from rudac.lower.mlir.pointers import call_address, load_word, stack_words, store_word
from rudac.lower.rounding import ceil_div

_CLOCK_MONOTONIC = 1


class Table:
    """The addresses of a module's kernels and constants, which are filled in when it is loaded."""

    def __init__(self) -> None:
        #: The position of each.
        self.entries: dict[KernelSymbol | bytes, int] = {}

    def load(self, code: Code, entry: KernelSymbol | bytes) -> Register:
        position = self.entries.setdefault(entry, len(self.entries))
        return load_word(load_field(code, "table") + position * I64.itemsize)


def _store_in_a_row(address: Register, words: Sequence[Register]) -> None:
    offset = 0
    for word in words:
        store_word(address + offset, word)
        offset += word.dtype.itemsize


class Launches:
    """Its `dispatch` ops refer to `dispatches` by number."""

    def __init__(self, library: NativeLibrary, table: Table, dispatches: Sequence[Dispatch]) -> None:
        self._library = library
        self._table = table
        self._dispatches = dispatches
        self.can_fault = any(dispatch.interface.can_fault for dispatch in dispatches)

    def begin(self, code: Code) -> None:
        """The record of a fault is on the stack, as the control blocks are, since their distance has only 32 bits."""
        record = stack_words(code, ceil_div(FAULT_RECORD_WORDS, 2))
        for position in 0, CLAIM:
            store_word(record + position * WORD_BYTES, code.constant(NO_FAULT, I32))
        store_field(code, "fault_record", record)

    def fault(self, code: Code) -> list[Register]:
        """The fault word, the site that has claimed the record, and that site's values."""
        record = load_field(code, "fault_record")
        sites = [load_word(record + position * WORD_BYTES, U32).resize(I64) for position in (0, CLAIM)]
        return sites + [load_word(record + low * WORD_BYTES) for low in range(SHOWN_VALUES, FAULT_RECORD_WORDS, 2)]

    def clear(self, code: Code, buffer: Register, size: Register) -> None:
        def body(code: Code, buffer: Register, size: Register) -> None:
            with code.when(size > 0):
                call_address(self._library.imported(code, "memset"), [buffer, code.integer(0), size])

        self._library.call(code, "clear", [buffer, size], body)

    def dispatch(self, code: Code, number: int, operands: list[Register]) -> None:
        self._library.call(code, f"dispatch{number}", operands, partial(self._dispatch, self._dispatches[number]))

    def _dispatch(self, dispatch: Dispatch, code: Code, name: Register, line: Register, *operands: Register) -> None:
        interface = dispatch.interface
        registers = dict(zip([*interface.scalars, *interface.buffers], operands, strict=True))
        frame = Frame.on_stack(code, interface)
        control = stack_words(code, interface.control_bytes // I64.itemsize)
        _store_in_a_row(frame.address, [*(registers[buffer] for buffer in interface.buffers), control])
        scalars = control + CONTROL_WORDS * WORD_BYTES if interface.spills else frame.constant_place(0)
        _store_in_a_row(scalars, interface.bits(registers.__getitem__))
        if interface.can_fault:
            store_word(control + FAULT_DISTANCE * WORD_BYTES, (control - load_field(code, "fault_record")).resize(I32))
        arguments = [self._table.load(code, dispatch.kernel), frame.address, registers[interface.cubes], name, line]
        self._library.call(code, "launch", arguments, self._launch)

    def _launch(
        self, code: Code, body: Register, frame: Register, cubes: Register, name: Register, line: Register
    ) -> None:
        """The numbers of its name and line are for profiles."""
        words = stack_words(code, 3)
        seat, file = load_field(code, "seat"), load_field(code, "profile_file")
        fork = partial(call_address, load_word(seat), [seat, body, frame, code.integer(0), cubes])

        def now() -> Register:
            call_address(self._library.imported(code, "clock_gettime"), [code.integer(_CLOCK_MONOTONIC), words])
            return load_word(words) * 10**9 + load_word(words + I64.itemsize)

        def fork_and_time() -> None:
            start = now()
            fork()
            _store_in_a_row(words, [name, line, now() - start])
            call_address(self._library.imported(code, "write"), [file, words, code.integer(3 * I64.itemsize)])

        with code.when(cubes > 0):
            code.if_else(file < 0, fork, fork_and_time)
