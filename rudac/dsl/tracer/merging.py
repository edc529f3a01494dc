"""Where control flow joins: working out which parts of a variable become results of the branch or loop.

A *template* is the least description that covers a variable's values on all paths: what is the same on each is fixed,
and what differs is a `Slot`, which the branch or loop carries as one IR value. So `(n, x)` and `(n, y)` share one slot.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from types import MappingProxyType, MethodType

from rudac.dsl.declare.definitions import struct_info
from rudac.dsl.state.fingerprints import fingerprint
from rudac.dsl.state.trace import Cell, Cells, builder, current, in_program
from rudac.dsl.values import totals
from rudac.dsl.values.constants import is_constant_array, lift_array
from rudac.dsl.values.conversion import convert, retype
from rudac.dsl.values.kinds import (
    Receiver,
    RunTimeRange,
    RunTimeText,
    StructValue,
    TensorView,
    Unusable,
    describe,
    is_number,
    rebuild_if_changed,
)
from rudac.dsl.values.promotion import dtype_of, float_dtype, total_dtype
from rudac.dsl.values.shapes import broadcast
from rudac.ir.core import Type, Value, constant, serials
from rudac.ir.dtypes import BOOL, DType

#: A value with parts, each of which merges on its own.
Aggregate = tuple[object, ...] | TensorView | StructValue
_AGGREGATES = (tuple, TensorView, StructValue)


class _Dead:
    pass


#: The value of something that no path from here will read. As a template, it covers nothing yet.
DEAD = _Dead()


@dataclass(frozen=True)
class Slot:
    """A run-time value of this type."""

    type: Type
    #: Whether only literals have given it its type, which a typed value may then override.
    from_literals: bool = False


@dataclass(frozen=True)
class _Fixed:
    """The same value on every path."""

    key: Hashable
    value: object = field(compare=False)


@dataclass(frozen=True)
class _Composite:
    """An aggregate, with a template for each part."""

    structure: Hashable
    parts: tuple["Template", ...]
    #: The values that it covers.
    sources: tuple[Aggregate, ...] = field(compare=False)


Template = Slot | _Fixed | _Composite | Unusable | _Dead


# Aggregates


def _structure(value: Aggregate) -> Hashable:
    """What two aggregates must have in common to merge."""
    if isinstance(value, TensorView):
        # Only a program can choose between buffers.
        return None if in_program() else value.buffer, value.rank
    return value.cls if isinstance(value, StructValue) else (tuple, len(value))


def _field_cells(struct: StructValue) -> list[Cell]:
    return [(struct, field.name) for field in struct_info(struct.cls).fields]


def _parts(value: Aggregate, cells: Cells) -> tuple[object, ...]:
    if isinstance(value, TensorView):
        return value.buffer, value.origin, value.is_scalar, value.valid, value.offset, *value.sizes, *value.strides
    if isinstance(value, StructValue):
        return tuple(cells[cell] for cell in _field_cells(value))
    return value


def _enclosed(value: object) -> Iterable[object]:
    """The traced values inside an object. A join cannot take apart any of these but tuples and tensors."""
    if isinstance(value, tuple | TensorView):
        return _parts(value, {})
    if isinstance(value, RunTimeRange | slice):
        return value.start, value.stop, value.step
    if isinstance(value, RunTimeText):
        return value.values
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, Receiver):
        return vars(value).values()
    return value.values() if isinstance(value, MappingProxyType) else ()


def _assemble_tensor(sources: list[TensorView], parts: list[Value]) -> TensorView:
    buffer, origin, is_scalar, valid, offset, *layout = parts
    rank = sources[0].rank
    mutable = all(source.mutable for source in sources)
    return TensorView(
        # If it is read-only, errors have to name a source that is.
        name=next(source.name for source in sources if source.mutable == mutable),
        buffer=buffer,
        mutable=mutable,
        valid=valid,
        offset=offset,
        sizes=tuple(layout[:rank]),
        strides=tuple(layout[rank:]),
        origin=origin,
        is_scalar=is_scalar,
        is_input=all(source.is_input for source in sources),
    )


def _assemble(sources: tuple[Aggregate, ...], parts: list[object], holder: Cell | None) -> Aggregate:
    """The reverse of `_parts`. The sources are all of one kind."""
    first = sources[0]
    if isinstance(first, tuple):
        return rebuild_if_changed(first, parts)
    if isinstance(first, TensorView):
        tensors = [source for source in sources if isinstance(source, TensorView)]
        return _assemble_tensor(tensors, [part for part in parts if isinstance(part, Value)])
    is_frozen = any(isinstance(source, StructValue) and source.is_frozen for source in sources)
    copy = StructValue(first.cls, first.bindings, is_frozen, holder)
    current().cells.update(zip(_field_cells(copy), parts, strict=True))
    return copy


# Slots


def slot_for(number: object) -> Slot:
    if isinstance(number, Value):
        return Slot(number.type)
    return Slot(Type(dtype_of(number)), from_literals=True)


def _covering_dtype(a: Type, b: Type) -> DType | None:
    """One element type for both. If they differ, one has to be weak, or the type of a running total of the other."""
    if a.dtype is b.dtype:
        return a.dtype
    if a.dtype.is_float and b.dtype.is_float and (a.dtype.is_weak or b.dtype.is_weak):
        if a.memory and min(a.dtype.bits, b.dtype.bits) < 32:
            return None  # A weak buffer can only become f32 or f64.
        return float_dtype(Value(a), Value(b))
    for narrow, wide in ((a, b), (b, a)):
        if not a.memory and total_dtype(narrow.dtype) is wide.dtype:
            return wide.dtype
    return None


def _unify(old: Slot, new: Slot) -> Slot | None:
    """The slot that covers both, if there is one."""
    if old.type == new.type:
        return old
    if not old.from_literals and not new.from_literals:
        if old.type.shape != new.type.shape or old.type.memory != new.type.memory:
            return None
        dtype = _covering_dtype(old.type, new.type)
        return Slot(replace(old.type, dtype=dtype)) if dtype else None
    for literal, other in ((old, new), (new, old)):
        if not literal.from_literals:
            continue
        given, wanted = literal.type.dtype, other.type.dtype
        if given.is_float and wanted.is_float:
            dtype = float_dtype(Value(literal.type), Value(other.type))
            return Slot(replace(other.type, dtype=dtype), other.from_literals)
        if given is BOOL or wanted.is_float or (given.is_integer and wanted.is_integer):
            return other
    return None


# Finding a template


class _Conflict(Exception):
    """No template covers the values, so the variable is unusable after the join."""

    def __init__(self, result: Unusable) -> None:
        self.result = result


def _mismatch(old: object, new: object) -> _Conflict:
    """`old` is a value, or a template that has a sample of one."""
    if isinstance(old, _Fixed):
        old = old.value
    elif isinstance(old, Slot):
        old = Value(old.type)
    elif isinstance(old, _Composite):
        old = old.sources[0]
    if (
        isinstance(old, TensorView)
        and isinstance(new, TensorView)
        and old.buffer is not new.buffer
        and not in_program()
    ):
        remedy = "write the code once for each tensor, or choose between views of one tensor"
        return _Conflict(Unusable("is a different tensor on different paths", remedy))
    problem = f"is {describe(old)} on one path and {describe(new)} on another"
    return _Conflict(Unusable(problem, "a variable keeps one type across run-time branches and loops"))


def _fixed(value: object) -> _Fixed:
    return _Fixed(value.key if isinstance(value, Value) else fingerprint(totals.unmark(value)), value)


class Join:
    """The merging of paths through one region. Values made since it began are not visible after it."""

    def __init__(self) -> None:
        self._first_serial = next(serials)
        #: The fields of the structs that a path has started a template with, as that path left them.
        self._fields: Cells = {}
        self._copied: set[StructValue] = set()

    def is_outer(self, value: object) -> bool:
        """Whether the value is visible outside the region."""
        if isinstance(value, Value) and value.const is not None:
            return True
        return not isinstance(value, Value | StructValue) or value.serial < self._first_serial

    def _encloses_inner(self, value: object) -> bool:
        """Whether this is, or holds, something that is not visible outside the region."""
        if isinstance(value, Value | StructValue):
            return not self.is_outer(value)
        return any(map(self._encloses_inner, _enclosed(value)))

    def widen(self, template: Template, value: object, cells: Cells) -> Template:
        """The narrowest template that covers the old one and the value, whose path left `cells`. Start from `DEAD`."""
        try:
            return self._widen(template, value, cells)
        except _Conflict as conflict:
            return conflict.result

    def _widen(self, template: Template, value: object, cells: Cells) -> Template:
        for side in (template, value):
            if isinstance(side, Unusable):
                raise _Conflict(side)
        if value is DEAD:
            return template
        if template is DEAD and isinstance(value, StructValue):
            self._fields.update({(owner, name): held for (owner, name), held in cells.items() if owner is value})
        # Tuples and tensors have no identity, and always merge part by part.
        if not isinstance(value, tuple | TensorView) and self.is_outer(value):
            fixed = _fixed(value)
            if template is DEAD and self._encloses_inner(value):
                problem = f"is {describe(value)} that was made in a run-time branch or loop"
                raise _Conflict(Unusable(problem, "make it afterwards, from variables that the branch or loop sets"))
            if template is DEAD or template == fixed:
                return fixed
        # Paths that hold different arrays, or an array and a tensor, give a tensor.
        value = lift_array(value)
        if isinstance(template, _Fixed) and is_constant_array(template.value) and isinstance(value, TensorView):
            template = self._widen(DEAD, lift_array(template.value), cells)
        if isinstance(template, _Fixed) and isinstance(template.value, StructValue):
            # The paths hold different structs, so the join makes a copy.
            template = self._widen_parts(DEAD, template.value, cells | self._fields)
        if isinstance(value, _AGGREGATES):
            return self._widen_parts(template, value, cells)
        if template is DEAD:
            return slot_for(value)
        old = slot_for(template.value) if isinstance(template, _Fixed) and is_number(template.value) else template
        if isinstance(old, Slot) and is_number(value) and (unified := _unify(old, slot_for(value))):
            return unified
        raise _mismatch(template, value)

    def _widen_parts(self, template: Template, value: Aggregate, cells: Cells) -> _Composite:
        structure, parts = _structure(value), _parts(value, cells)
        if isinstance(value, TensorView) and not in_program() and not self.is_outer(value.buffer):
            raise _Conflict(Unusable("was allocated in a run-time branch or loop", "allocate it beforehand"))
        if template is DEAD:
            template = _Composite(structure, (DEAD,) * len(parts), sources=())
        if not isinstance(template, _Composite) or template.structure != structure:
            raise _mismatch(template, value)
        if isinstance(value, TensorView):
            for source in template.sources:
                if isinstance(source, TensorView) and not _covering_dtype(source.buffer.type, value.buffer.type):
                    raise _mismatch(source, value)
        if isinstance(value, StructValue):
            self._note_copy(value, cells)
        widened = tuple(self._widen(old, part, cells) for old, part in zip(template.parts, parts, strict=True))
        return _Composite(structure, widened, (*template.sources, value))

    def _note_copy(self, struct: StructValue, cells: Cells) -> None:
        """Freeze a struct that is copied, unless only this path can name it, and it leaves the path under one name."""
        is_private = not self.is_outer(struct) or struct.holder in cells
        if not is_private or struct in self._copied:
            struct.is_frozen = True
        self._copied.add(struct)


# Using a template


def slot_types(template: Template) -> list[Type]:
    if isinstance(template, _Composite):
        return [type for part in template.parts for type in slot_types(part)]
    return [template.type] if isinstance(template, Slot) else []


def slot_contents(template: Template, value: object, cells: Cells) -> list[object]:
    """What one path has in the place of each slot, before any conversion."""
    if value is DEAD or isinstance(template, Slot):
        return [value] * len(slot_types(template))
    if not isinstance(template, _Composite) or not isinstance(value := lift_array(value), _AGGREGATES):
        return []
    contents = []
    for part_template, part in zip(template.parts, _parts(value, cells), strict=True):
        contents += slot_contents(part_template, part, cells)
    return contents


def _operand(type: Type, content: object) -> Value:
    """For a dead value, anything of the right type will do."""
    if not type.memory:
        return broadcast(convert(0 if content is DEAD else content, type.dtype), type.shape)
    if isinstance(content, Value):
        return retype(content, type.dtype)
    return builder().value("alloc", [constant(0)], type)


def slot_operands(template: Template, value: object, cells: Cells) -> list[Value]:
    """What one path passes for the template's slots."""
    contents = slot_contents(template, value, cells)
    return [_operand(type, content) for type, content in zip(slot_types(template), contents, strict=True)]


def instantiate(template: Template, values: Iterator[Value], holder: Cell | None = None) -> object:
    """The value that the template stands for, given a value for each slot. `holder` is that of any struct in it."""
    if isinstance(template, Slot):
        return next(values)
    if isinstance(template, _Fixed):
        return template.value
    if isinstance(template, _Composite):
        return _assemble(template.sources, [instantiate(part, values, holder) for part in template.parts], holder)
    return template
