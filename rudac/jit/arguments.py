"""From a call's Python arguments to what is run, what is cached, and what is traced."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from rudac.dsl import binding, hints
from rudac.dsl.definitions import Definition
from rudac.dsl.entry import Input, Record
from rudac.dsl.fingerprints import fingerprint
from rudac.dsl.hints import Hint
from rudac.errors import ArgumentError, CompileError
from rudac.ir import dtypes
from rudac.ir.core import constant
from rudac.ir.dtypes import DType
from rudac.ir.signature import Parameter
from rudac.runtime.operands import Layout, operand
from rudac.runtime.scalars import scalar


@dataclass(frozen=True)
class Spec:
    """A tensor for `rd.compile`. An integer is a fixed size and a name a run-time one; equal names are equal sizes."""

    shape: tuple[int | str, ...]
    dtype: Any

    def __post_init__(self) -> None:
        sizes = tuple(self.shape) if isinstance(self.shape, tuple | list) else (self.shape,)
        if not all(isinstance(size, str) or (isinstance(size, int | np.integer) and size >= 0) for size in sizes):
            raise ArgumentError(f"a Spec's shape holds sizes and names, not {self.shape!r}")
        if dtypes.lookup(self.dtype) is None:
            raise ArgumentError(f"a Spec's dtype is a type such as rd.f32, not {self.dtype!r}")
        object.__setattr__(self, "shape", tuple(size if isinstance(size, str) else int(size) for size in sizes))
        object.__setattr__(self, "dtype", dtypes.lookup(self.dtype))


def binder(definition: Definition) -> Callable[..., tuple[Any, ...]]:
    """A function with the same parameters that returns them in order: ten times as fast as `Signature.bind`."""
    signature, function = definition.signature, definition.function
    bare = [p.replace(annotation=p.empty, default=p.empty) for p in signature.parameters.values()]
    names = "".join(f"{parameter.name}, " for parameter in bare)
    bind = eval(f"lambda {str(inspect.Signature(bare))[1:-1]}: ({names})")
    bind.__defaults__, bind.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    bind.__qualname__ = definition.name
    return bind


def _members(value: Any, hint: Hint, name: str) -> list[tuple[Any, Hint, str]] | None:
    """The parts of a tuple or a struct that may hold run-time values."""
    if hint.kind == "tuple":
        if not isinstance(value, tuple | list) or len(value) != len(hint.parts):
            raise ArgumentError(f"'{name}' must be a tuple of {len(hint.parts)}")
        return [(item, hint.parts[at], f"{name}[{at}]") for at, item in enumerate(value)]
    info = None if hint.kind == "comptime" or isinstance(value, type) else getattr(value, "__rudac_struct__", None)
    return info and [(getattr(value, field), part, path) for field, part, path in info.members(name)]


def _hidden(struct: Any) -> tuple[str, ...]:
    """The instance's attributes that are not fields, and that hide a method or a variable of its class."""
    fields = struct.__rudac_struct__.hints
    return tuple(name for name in vars(struct) if name not in fields and hasattr(type(struct), name))


def comptime_parts(value: Any, hint: Hint, name: str) -> list[Any]:
    """The parts of an argument whose fingerprints `flatten` adds to the key."""
    if hint.kind in ("tensor", "scalar") or value is None:
        return []
    if (members := _members(value, hint, name)) is None:
        return [value]
    return [part for member in members for part in comptime_parts(*member)]


def _seen(layout: Layout, hint: Hint) -> Layout:
    """The layout that the code is compiled for. What one stride cannot flatten arrives as a dense copy."""
    if not hint.flat:
        return layout
    return layout.flat or Layout(layout.dtype, layout.stored, (layout.count,), (layout.dtype.itemsize,), layout.device)


def flatten(value: Any, hint: Hint, name: str, key: list[Any], operands: list[Any]) -> None:
    """Add an argument's run-time parts to `operands`, and whatever else decides the code to `key`."""
    kind = hint.kind
    if value is None and hint.optional:
        key.append(None)
    elif kind == "tensor":
        operands.append(tensor := operand(value, name))
        key.append((_seen(tensor[0], hint) if hint.flat else tensor[0]).key)
    elif kind == "scalar":
        operands.append(value)
        key.append(kind if isinstance(hint.of, DType) else str(getattr(value, "dtype", type(value))))
    elif kind == "comptime" or (members := _members(value, hint, name)) is None:
        key.append(fingerprint(value))
    else:
        key.append(type(value))
        if kind != "tuple" and len(value.__dict__) > len(members):
            key.append(_hidden(value))
        for member in members:
            flatten(*member, key, operands)


class Describer:
    """Builds the arguments of a trace. Ahead of time, examples are static and only types stay scalar arguments."""

    def __init__(self, ahead_of_time: bool) -> None:
        self.ahead_of_time = ahead_of_time
        self.bindings: hints.Bindings = {}
        self.peers: dict[Any, list[Any]] = {}

    def describe(self, definition: Definition, values: tuple[Any, ...]) -> dict[str, Any]:
        given = [(value, hint, name) for value, (name, hint) in zip(values, definition.hints.items(), strict=True)]
        for argument in given:
            self._survey(*argument)
        return {argument[2]: self._argument(*argument) for argument in given}

    def _survey(self, value: Any, hint: Hint, name: str) -> None:
        """A scalar of a generic type follows the tensors of that type, or else the other scalars."""
        if value is None and hint.optional:
            return
        if hint.kind == "tensor":
            hints.mismatch(hint.of, self._tensor(value, hint, name).parameter.dtype, self.bindings)
        elif hint.kind == "scalar":
            self.peers.setdefault(hint.of, []).append(self._sample(value, name))
        else:
            for member in _members(value, hint, name) or ():
                self._survey(*member)

    def _sample(self, value: Any, name: str) -> Any:
        """A number of the value's type, as the typing rules see it."""
        if self.ahead_of_time and (dtype := dtypes.lookup(value)):
            return constant(0, dtype)
        scalar(value, dtypes.F64, name)
        if hasattr(value, "ndim"):
            typed = dtypes.from_numpy(value.dtype) if isinstance(value, np.generic | np.ndarray) else None
            return constant(0, typed) if typed else value.item()
        return value if isinstance(value, int) else float(value)

    def _argument(self, value: Any, hint: Hint, name: str) -> Any:
        if value is None and hint.optional:
            return None
        if hint.kind == "tensor":
            return self._tensor(value, hint, name)
        if hint.kind == "scalar":
            return self._scalar(value, hint, name)
        members = _members(value, hint, name)
        if members is None:
            return value
        parts = tuple(self._argument(*member) for member in members)
        if hint.kind == "tuple":
            return parts
        return Record(type(value), dict(zip(value.__rudac_struct__.hints, parts, strict=True)), _hidden(value))

    def _scalar(self, value: Any, hint: Hint, name: str) -> Any:
        samples = self.peers[hint.of] if isinstance(hint.of, TypeVar) else [self._sample(value, name)]
        try:
            dtype = binding.scalar_dtype(hint, samples, self.bindings, name).alone
        except CompileError as error:
            raise ArgumentError(error.message) from None
        if self.ahead_of_time and (given := dtypes.lookup(value)):
            if given is not dtype:
                raise ArgumentError(f"'{name}' has type {dtype}, not {given}")
            return Input(Parameter(name, dtype))
        number = scalar(value, dtype, name)
        if self.ahead_of_time:
            return constant(number % (1 << 64) if dtype is dtypes.U64 else number, dtype)
        return Input(Parameter(name, dtype), number)

    def _tensor(self, value: Any, hint: Hint, name: str) -> Input:
        if not self.ahead_of_time:
            layout = _seen(operand(value, name)[0], hint)
            any_shape = (None,) * len(layout.shape)
            return Input(
                Parameter(name, layout.dtype, any_shape, layout.unit_axis, hint.mutable, hint.flat), layout.shape
            )
        described = value if isinstance(value, Spec) else operand(value, name)[0]
        shape: Any = described.shape
        if hint.flat and len(shape) != 1:
            shape = (None if any(isinstance(size, str) for size in shape) else math.prod(shape),)
        return Input(
            Parameter(name, described.dtype, shape, len(shape) - 1 if shape else None, hint.mutable, hint.flat)
        )
