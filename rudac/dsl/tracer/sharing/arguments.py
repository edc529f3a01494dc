"""Taking a call's arguments apart: into what its trace depends on, and the values that a function can be passed."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from itertools import combinations
from typing import Protocol, TypeGuard, TypeVar

from rudac.dsl.state.fingerprints import fingerprint
from rudac.dsl.state.trace import current
from rudac.dsl.values import tensors
from rudac.dsl.values.comptime import is_run_time
from rudac.dsl.values.kinds import List, Shape, StructValue, TensorView, rebuild_if_changed
from rudac.dsl.values.sizes import representative
from rudac.dsl.values.specialise import Unshareable
from rudac.ir.core import Type, Value
from rudac.ir.dtypes import F32, F64, I32, I64, U32, U64, DType
from rudac.ir.transforms.constants import possible_constants
from rudac.targets.capabilities import Capability


class Role(Enum):
    """What a value is to the callee."""

    #: A scalar that its source can see. If it is a constant, the source may rely on that.
    SCALAR = auto()
    #: A tensor's offset, or a count of cubes. No trace depends on whether it is a constant.
    PLACE = auto()
    #: Any other part of a tensor. A constant one is always compiled in.
    LAYOUT = auto()


def _can_vary(constant: Value) -> bool:
    """Whether the host can pass a constant of this type to a kernel."""
    if constant.dtype is F64:
        return current().machine.has(Capability.FLOAT64)
    return constant.dtype in (I32, U32, I64, U64, F32)


def _has_items(value: object) -> TypeGuard[tuple[object, ...]]:
    return isinstance(value, tuple) and (type(value) in (tuple, List, Shape) or is_run_time(value))


class Inside:
    """Rebuilds a call's arguments as its function sees them. `values` stand for those of the call."""

    def __init__(self, values: Sequence[Value]) -> None:
        self.values = values
        self.structs: dict[int, StructValue] = {}
        self._origins: dict[Value, Value] = {}

    def origin(self, buffer: Value) -> Value:
        if buffer not in self._origins:
            self._origins[buffer] = tensors.new_origin()
        return self._origins[buffer]


class Part(Protocol):
    """The description of an argument, or of a part of one. Equal descriptions give equal traces."""

    def rebuild(self, inside: Inside, name: str) -> object: ...


@dataclass(frozen=True)
class _Comptime:
    key: Hashable
    #: It is held so that no other object takes an `id` that is in the key.
    value: object = field(compare=False)

    def rebuild(self, inside: Inside, name: str) -> object:
        return self.value


@dataclass(frozen=True)
class _Constant:
    key: Hashable
    value: Value = field(compare=False)

    def rebuild(self, inside: Inside, name: str) -> Value:
        return self.value


@dataclass(frozen=True)
class _Passed:
    position: int
    type: Type

    def rebuild(self, inside: Inside, name: str) -> Value:
        return inside.values[self.position]


_Operand = _Constant | _Passed


@dataclass(frozen=True)
class _Tensor:
    mutable: bool
    is_input: bool
    #: The buffer, `valid`, `is_scalar`, the offset and the sizes.
    parts: tuple[_Operand, ...]
    #: None is for the stride of C order, which the function then knows to be that.
    strides: tuple[_Operand | None, ...]

    def rebuild(self, inside: Inside, name: str) -> TensorView:
        """It is named after the parameter, since each call may give it another name."""
        buffer, valid, is_scalar, offset, *sizes = (part.rebuild(inside, name) for part in self.parts)
        pairs = zip(self.strides, tensors.dense_strides(tuple(sizes)), strict=True)
        strides = tuple(stride.rebuild(inside, name) if stride else dense for stride, dense in pairs)
        origin = inside.origin(buffer)
        return TensorView(
            name, buffer, self.mutable, valid, offset, tuple(sizes), strides, origin, is_scalar, self.is_input
        )


@dataclass(frozen=True)
class _Sequence:
    kind: type
    items: tuple[Part, ...]
    original: tuple[object, ...] = field(compare=False)

    def rebuild(self, inside: Inside, name: str) -> object:
        items = [item.rebuild(inside, f"{name}[{position}]") for position, item in enumerate(self.items)]
        return rebuild_if_changed(self.original, items)


@dataclass(frozen=True)
class _Struct:
    number: int
    cls: type
    is_frozen: bool
    bindings: frozenset[tuple[TypeVar, DType]]
    #: A struct that has been described already has none.
    fields: tuple[tuple[str, Part], ...]

    def rebuild(self, inside: Inside, name: str) -> StructValue:
        struct = inside.structs.setdefault(self.number, StructValue(self.cls, dict(self.bindings), self.is_frozen))
        for field_name, part in self.fields:
            current().cells[struct, field_name] = part.rebuild(inside, f"{name}.{field_name}")
        return struct


class Arguments:
    """Calls with equal `parts` differ only in their `values`. A run-time value that is passed twice is listed once."""

    def __init__(self, given: Mapping[str, object]) -> None:
        self.values: list[Value] = []
        self.roles: list[Role] = []
        self.tensors: list[TensorView] = []
        self._positions: dict[Hashable, int] = {}
        self._structs: dict[StructValue, int] = {}
        self.parts = {name: self._describe(value) for name, value in given.items()}

    @cached_property
    def _fields(self) -> Mapping[object, dict[str, object]]:
        fields: defaultdict[object, dict[str, object]] = defaultdict(dict)
        for (owner, name), held in current().cells.items():
            fields[owner][name] = held
        return fields

    def _passed(self, key: Hashable, value: Value, role: Role) -> _Passed:
        if key not in self._positions:
            self._positions[key] = len(self.values)
            self.values.append(value)
            self.roles.append(role)
        return _Passed(self._positions[key], value.type)

    def add_place(self, value: Value, owner: Hashable) -> _Passed:
        return self._passed((owner, value.key), value, Role.PLACE)

    def _operand(self, value: Value, role: Role) -> _Operand:
        if value.const is not None:
            if role is Role.SCALAR and _can_vary(value):
                # Equal constants are listed apart, since they need not be equal in the next call.
                return self._passed(len(self.values), value, role)
            return _Constant(value.key, value)
        # The uses of a weak value decide its type, and those of a choice between literals are checked for each.
        if value.dtype.is_weak or (role is Role.SCALAR and possible_constants(value)):
            raise Unshareable
        return self._passed(value, value, role)

    def _describe_tensor(self, tensor: TensorView) -> _Tensor:
        self.tensors.append(tensor)
        # A temporary keeps the sizes that it was made with, by which fusion knows it.
        sizes = tensor.sizes if tensor.buffer.defined_by("alloc") else map(representative, tensor.sizes)
        parts = [self._operand(value, Role.LAYOUT) for value in (tensor.buffer, tensor.valid, tensor.is_scalar)]
        parts.append(self.add_place(tensor.offset, owner=tensor.buffer))
        parts += [self._operand(size, Role.LAYOUT) for size in sizes]
        pairs = zip(tensor.strides, tensors.dense_strides(tensor.sizes), strict=True)
        strides = [None if stride.key == dense.key else self._operand(stride, Role.LAYOUT) for stride, dense in pairs]
        return _Tensor(tensor.mutable, tensor.is_input, tuple(parts), tuple(strides))

    def _describe_struct(self, struct: StructValue) -> _Struct:
        held = {} if struct in self._structs else self._fields[struct]
        number = self._structs.setdefault(struct, len(self._structs))
        fields = tuple((name, self._describe(value)) for name, value in held.items())
        return _Struct(number, struct.cls, struct.is_frozen, frozenset(struct.bindings.items()), fields)

    def _describe(self, value: object) -> Part:
        if isinstance(value, Value):
            return self._operand(value, Role.SCALAR)
        if isinstance(value, TensorView):
            return self._describe_tensor(value)
        if isinstance(value, StructValue):
            return self._describe_struct(value)
        if _has_items(value):
            return _Sequence(type(value), tuple(map(self._describe, value)), value)
        if is_run_time(value):
            raise Unshareable
        return _Comptime(fingerprint(value), value)

    @property
    def may_alias(self) -> bool:
        """Whether a `Mut` tensor may lie in the buffer of another, although their buffers are different values."""
        pairs = combinations(self.tensors, 2) if any(x.origin.const is None for x in self.tensors) else ()
        return any(
            (a.mutable or b.mutable) and a.buffer is not b.buffer and tensors.may_share_buffer(a, b) for a, b in pairs
        )
