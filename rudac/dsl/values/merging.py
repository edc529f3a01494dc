"""Where control flow joins: working out which parts of a variable become results of the branch or loop.

A *template* is a value with a `Slot` in place of each part that differs between the paths.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rudac.dsl.state.context import Cell, builder, current, in_program
from rudac.dsl.state.fingerprints import fingerprint
from rudac.dsl.values import totals
from rudac.dsl.values import typing_rules as rules
from rudac.dsl.values.tensors import Memory
from rudac.errors import CompileError
from rudac.ir.core import Type, Value, constant, serials
from rudac.ir.dtypes import BOOL, DType

Cells = dict[Cell, Any]

#: The value of something that no path from here will read.
DEAD: Any = object()


@dataclass(eq=False, repr=False)
class Struct:
    """An instance of an `@rd.struct` class. Its fields are cells of the trace."""

    cls: Any
    bindings: dict[Any, Any]
    #: Set once a join has made it one of several copies: after that, a change could not reach every alias.
    sealed: bool = False
    #: For a copy that a join made of a function's result: the cell that alone holds it until the function ends.
    holder: Cell | None = None
    serial: int = field(default_factory=lambda: next(serials))

    def __repr__(self) -> str:
        return f"a {self.cls.__name__} struct"


@dataclass(frozen=True)
class Unusable:
    """Takes the place of a variable that has no single meaning here. Reading it is the error."""

    problem: str
    remedy: str


@dataclass(frozen=True)
class Slot:
    """A run-time value of this type. A `loose` slot has only been given its type by literals."""

    type: Type
    loose: bool = False


@dataclass(frozen=True)
class _Node:
    """A tuple, tensor or struct with slots in it. `sources` are the values that it stands for."""

    tag: Any
    parts: tuple[Any, ...]
    sources: tuple[Any, ...] = field(compare=False)


@dataclass(frozen=True)
class _Fixed:
    key: Any
    value: Any = field(compare=False)


class _Conflict(Exception):
    pass


def _open(value: Any, cells: Cells) -> _Node | None:
    if isinstance(value, tuple):
        return _Node((tuple, len(value)), tuple(value), (value,))
    if isinstance(value, Memory):
        # Only a program can choose between buffers.
        tag = (None if in_program() else value.buffer, len(value.sizes))
        parts = value.buffer, value.origin, value.is_scalar, value.valid, value.offset, *value.sizes, *value.strides
        return _Node(tag, parts, (value,))
    if isinstance(value, Struct):
        return _Node(value.cls, tuple(cells[value, item.name] for item in value.cls.__rudac_struct__.fields), (value,))
    return None


def _key(value: Any) -> Any:
    return value.key if isinstance(value, Value) else fingerprint(totals.unmarked(value))


def slot(value: Any) -> Slot:
    if isinstance(value, Value):
        return Slot(value.type)
    return Slot(Type(rules.dtype_of(value)), loose=True)


def _covering(a: Type, b: Type) -> DType | None:
    """The one type for two that differ, if one is weak, or is what a running total of the other has."""
    if a.dtype is b.dtype:
        return a.dtype
    if a.dtype.is_float and b.dtype.is_float and (a.dtype.is_weak or b.dtype.is_weak):
        dtype = rules.float_dtype(Value(a), Value(b))
        return None if a.memory and min(a.dtype.bits, b.dtype.bits) < 32 else dtype
    for narrow, wide in ((a, b), (b, a)):
        if not a.memory and rules.total_dtype(narrow.dtype) is wide.dtype:
            return wide.dtype
    return None


def _unify(old: Slot, new: Slot) -> Slot | None:
    if old.type == new.type:
        return old
    if not (old.loose or new.loose):
        is_alike = (old.type.shape, old.type.memory) == (new.type.shape, new.type.memory)
        dtype = _covering(old.type, new.type) if is_alike else None
        return Slot(replace(old.type, dtype=dtype)) if dtype else None
    for loose, other in ((old, new), (new, old)):
        kind, wanted = loose.type.dtype, other.type.dtype
        if loose.loose and kind.is_float and wanted.is_float:
            dtype = rules.float_dtype(Value(loose.type), Value(other.type))
            return Slot(replace(other.type, dtype=dtype), other.loose)
        if loose.loose and (wanted.is_float or kind is BOOL or (kind.is_integer and wanted.is_integer)):
            return other
    return None


class Join:
    """The merging of paths through one region. Values made since it began are not visible after it."""

    def __init__(self) -> None:
        self.start = next(serials)
        #: The fields of structs that a path has copied, as that path left them.
        self._cells: Cells = {}
        self._copied: set[Struct] = set()

    def is_outer(self, value: Any) -> bool:
        if isinstance(value, Value) and value.const is not None:
            return True
        return not isinstance(value, Value | Struct) or value.serial < self.start

    def widen(self, template: Any, value: Any, cells: Cells) -> Any:
        """The narrowest template that covers the old one and the value. Start from `DEAD`."""
        try:
            return self._widen(template, value, cells)
        except _Conflict as conflict:
            return conflict.args[0]

    def _widen(self, template: Any, value: Any, cells: Cells) -> Any:
        for side in (template, value):
            if isinstance(side, Unusable):
                raise _Conflict(side)
        if value is DEAD:
            return template
        if template is DEAD and isinstance(value, Struct):
            self._cells.update({cell: held for cell, held in cells.items() if cell[0] is value})
        is_whole = not isinstance(value, tuple | Memory) and self.is_outer(value)
        if is_whole and (template is DEAD or template == _Fixed(_key(value), None)):
            return _Fixed(_key(value), value)
        old = template.value if isinstance(template, _Fixed) else template
        if isinstance(old, Struct):
            template = self._copy(DEAD, old, cells | self._cells)
        if isinstance(value, tuple | Memory | Struct):
            return self._copy(template, value, cells)
        if template is DEAD:
            return slot(value)
        if rules.is_number(value) and (isinstance(old, Slot) or rules.is_number(old)):
            if unified := _unify(old if isinstance(old, Slot) else slot(old), slot(value)):
                return unified
        raise self._conflict(old, value)

    def _copy(self, template: Any, value: Any, cells: Cells) -> _Node:
        node = _open(value, cells)
        assert node is not None
        if isinstance(value, Memory) and not in_program() and not self.is_outer(value.buffer):
            raise _Conflict(Unusable("was allocated in a run-time branch or loop", "allocate it beforehand"))
        if template is not DEAD and not (isinstance(template, _Node) and template.tag == node.tag):
            raise self._conflict(getattr(template, "value", template), value)
        if isinstance(value, Memory) and template is not DEAD:
            for source in template.sources:
                if not _covering(source.buffer.type, value.buffer.type):
                    raise self._conflict(source, value)
        if isinstance(value, Struct):
            # A struct that only this path can name, and that leaves it under one name, has no alias to fall behind.
            is_private = not self.is_outer(value) or value.holder in cells
            value.sealed |= not is_private or value in self._copied
            self._copied.add(value)
        olds = [DEAD] * len(node.parts) if template is DEAD else template.parts
        parts = tuple(self._widen(old, new, cells) for old, new in zip(olds, node.parts, strict=True))
        return _Node(node.tag, parts, (value,) if template is DEAD else (*template.sources, value))

    @staticmethod
    def _conflict(old: Any, new: Any) -> _Conflict:
        sample = Value(old.type) if isinstance(old, Slot) else old.sources[0] if isinstance(old, _Node) else old
        if (
            isinstance(sample, Memory)
            and isinstance(new, Memory)
            and sample.buffer is not new.buffer
            and not in_program()
        ):
            remedy = "write the code once for each tensor, or choose between views of one tensor"
            return _Conflict(Unusable("is a different tensor on different paths", remedy))
        problem = f"is {rules.describe(sample)} on one path and {rules.describe(new)} on another"
        return _Conflict(Unusable(problem, "a variable keeps one type across run-time branches and loops"))


def slots(template: Any) -> list[Type]:
    if isinstance(template, _Node):
        return [type for part in template.parts for type in slots(part)]
    return [template.type] if isinstance(template, Slot) else []


def _placeholder(type: Type) -> Value:
    if type.memory:
        return builder().value("alloc", [constant(0)], type)
    return rules.broadcast(rules.convert(0, type.dtype), type.shape)


def leaves(template: Any, value: Any, cells: Cells) -> list[Any]:
    """What one path has in the place of each slot, before any conversion."""
    if value is DEAD or isinstance(template, Slot):
        return [value] * len(slots(template))
    node = _open(value, cells) if isinstance(template, _Node) else None
    if node is None:
        return []
    return [item for pair in zip(template.parts, node.parts, strict=True) for item in leaves(*pair, cells)]


def _operand(type: Type, leaf: Any) -> Value:
    if leaf is DEAD:
        return _placeholder(type)
    if type.memory:
        return rules.retyped(leaf, type.dtype)
    return rules.broadcast(rules.convert(leaf, type.dtype), type.shape)


def operands(template: Any, value: Any, cells: Cells) -> list[Value]:
    """What one path passes for the template's slots."""
    return [_operand(*pair) for pair in zip(slots(template), leaves(template, value, cells), strict=True)]


def fill(template: Any, values: Iterator[Value], holder: Cell | None = None) -> Any:
    """The value that the template stands for, given a value for each slot."""
    if isinstance(template, Slot):
        return next(values)
    if not isinstance(template, _Node):
        return template.value if isinstance(template, _Fixed) else template
    sample, parts = template.sources[0], [fill(part, values, holder) for part in template.parts]
    if isinstance(sample, tuple):
        unchanged = all(new is old for new, old in zip(parts, sample, strict=True))
        return sample if unchanged else getattr(sample, "_make", tuple)(parts)
    if isinstance(sample, Memory):
        buffer, origin, is_scalar, valid, offset, *layout = parts
        rank, mutable = len(sample.sizes), all(source.mutable for source in template.sources)
        name = next(source.name for source in template.sources if source.mutable == mutable)
        sizes, strides = tuple(layout[:rank]), tuple(layout[rank:])
        is_input = all(source.is_input for source in template.sources)
        return Memory(name, buffer, mutable, valid, offset, sizes, strides, origin, is_scalar, is_input)
    copy = Struct(sample.cls, sample.bindings, any(source.sealed for source in template.sources), holder)
    fields = sample.cls.__rudac_struct__.fields
    current().cells.update({(copy, item.name): part for item, part in zip(fields, parts, strict=True)})
    return copy


def usable(value: Any, name: str) -> Any:
    if isinstance(value, Unusable):
        raise CompileError(f"{name} {value.problem}", value.remedy)
    return value
