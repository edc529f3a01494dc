"""A call's arguments as the tracer takes them: an `Input` for each run-time value, and comptime values as they are."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from rudac.dsl.declare import binding, hints
from rudac.dsl.declare.definitions import Definition
from rudac.dsl.declare.hints import Hint
from rudac.dsl.entry import Input, Record
from rudac.errors import ArgumentError, CompileError
from rudac.ir import dtypes
from rudac.ir.core import Value, constant
from rudac.ir.signature import Parameter, Part
from rudac.jit.arguments import compiled_layout, members, settled, shadowing_attributes, struct_info
from rudac.runtime.artifacts.structure import fixed_text
from rudac.runtime.interop.arrays import operand
from rudac.runtime.scalars import scalar


@dataclass(frozen=True)
class Spec:
    """A tensor for `rd.compile`. An integer is a fixed size and a name a run-time one; equal names are equal sizes."""

    shape: tuple[int | str, ...]
    #: Given as anything that names a type, and held as a `DType`.
    dtype: Any

    def __post_init__(self) -> None:
        sizes = self.shape if isinstance(self.shape, tuple | list) else (self.shape,)
        if not all(isinstance(size, str) or (isinstance(size, int | np.integer) and size >= 0) for size in sizes):
            raise ArgumentError(f"a Spec's shape holds sizes and names, not {self.shape!r}")
        dtype = dtypes.lookup(self.dtype)
        if dtype is None:
            raise ArgumentError(f"a Spec's dtype is a type such as rd.f32, not {self.dtype!r}")
        object.__setattr__(self, "shape", tuple(size if isinstance(size, str) else int(size) for size in sizes))
        object.__setattr__(self, "dtype", dtype)


@dataclass(frozen=True)
class Parameters:
    """Marks an argument of `rd.compile` whose arrays are weights. IREE's tools read them from a parameter archive."""

    value: object


def archived(definition: Definition, values: tuple[object, ...]) -> dict[str, NDArray[Any]]:
    """The arrays inside the arguments that are `Parameters`, by name."""
    arrays: dict[str, NDArray[Any]] = {}

    def collect(value: object, hint: Hint, name: str) -> None:
        if value is None:
            return
        hint = settled(value, hint)
        if hint.kind != "tensor":
            for member in members(value, hint, name) or ():
                collect(*member)
        elif hint.mutable:
            raise ArgumentError(f"'{name}' is Mut, so it cannot be among rd.Parameters")
        elif not isinstance(value, np.ndarray):
            raise ArgumentError(f"'{name}' is among rd.Parameters, so it must be a NumPy array")
        else:
            arrays[name] = value

    for value, (name, hint) in zip(values, definition.hints.items(), strict=True):
        if isinstance(value, Parameters):
            collect(value.value, hint, name)
    return arrays


def describe(definition: Definition, values: tuple[object, ...], ahead_of_time: bool) -> dict[str, object]:
    """The arguments of a trace, by name.

    Ahead of time, a tensor's sizes are fixed unless its `Spec` names them. A scalar is then baked in, unless it is
    given as a type.
    """
    describer = _Describer(ahead_of_time)
    given = [(value, hint, name) for value, (name, hint) in zip(values, definition.hints.items(), strict=True)]
    for value, hint, name in given:
        describer.collect_types(value, hint, name)
    return {name: describer.argument(value, hint, name) for value, hint, name in given}


def structure(definition: Definition, values: tuple[object, ...]) -> tuple[Part, ...]:
    """The arguments that an artifact takes, as `rd.compile` was given them, if any is a tuple or a struct."""
    arguments = [_part(value, hint, name) for value, (name, hint) in zip(values, definition.hints.items(), strict=True)]
    taken = tuple(part for part in arguments if part.kind != "fixed")
    return taken if any(part.kind != "parameter" for part in taken) else ()


def _part(value: object, hint: Hint, name: str) -> Part:
    if value is None:
        return Part("fixed", name, fixed_text(value))
    hint = settled(value, hint)
    if hint.kind == "tensor" or (hint.kind == "scalar" and dtypes.lookup(value)):
        return Part("parameter", name)
    parts = members(value, hint, name)
    if parts is None:
        return Part("fixed", name, fixed_text(value))
    return Part("tuple" if hint.kind == "tuple" else "struct", name, parts=tuple(_part(*part) for part in parts))


class _Describer:
    def __init__(self, ahead_of_time: bool) -> None:
        self._ahead_of_time = ahead_of_time
        self._bindings: hints.Bindings = {}
        #: For each `TypeVar`, a sample of every scalar that has it as its type.
        self._samples: dict[object, list[Value | int | float]] = {}

    def collect_types(self, value: object, hint: Hint, name: str) -> None:
        """A scalar of a generic type follows the tensors of that type, or else the other scalars, wherever they are."""
        if value is None and hint.optional:
            return
        hint = settled(value, hint)
        if hint.kind == "tensor":
            # This binds the hint's `TypeVar`. The tracer reports a mismatch.
            hints.mismatch(hint.of, self._tensor(value, hint, name).parameter.dtype, self._bindings)
        elif hint.kind == "scalar":
            self._samples.setdefault(hint.of, []).append(self._sample(value, name))
        else:
            for member in members(value, hint, name) or ():
                self.collect_types(*member)

    def argument(self, value: object, hint: Hint, name: str) -> object:
        if value is None and hint.optional:
            return None
        hint = settled(value, hint)
        if hint.kind == "tensor":
            return self._tensor(value, hint, name)
        if hint.kind == "scalar":
            return self._scalar(value, hint, name)
        parts = members(value, hint, name)
        if parts is None:
            return value
        if hint.kind == "tuple":
            return tuple(self.argument(*part) for part in parts)
        # Each instance of a generic struct has types of its own.
        inner = _Describer(self._ahead_of_time)
        inner.collect_types(value, hint, name)
        inner._bindings = self._bindings | inner._bindings
        info = struct_info(value)
        assert info
        fields = {field: inner.argument(*part) for field, part in zip(info.hints, parts, strict=True)}
        return Record(type(value), fields, shadowing_attributes(value), prefix=f"{name}.")

    def _sample(self, value: object, name: str) -> Value | int | float:
        """A number of the value's type, as the typing rules see it: NumPy's scalars have a type, and Python's none."""
        if self._ahead_of_time and (named := dtypes.lookup(value)):
            return constant(0, named)
        number = scalar(value, dtypes.F64, name)
        if isinstance(value, np.generic | np.ndarray) and (dtype := dtypes.from_numpy(value.dtype)):
            return constant(0, dtype)
        if hasattr(value, "ndim") and hasattr(value, "item"):
            return value.item()
        return value if isinstance(value, int) else number

    def _scalar(self, value: object, hint: Hint, name: str) -> Input | Value:
        samples = self._samples[hint.of] if isinstance(hint.of, TypeVar) else [self._sample(value, name)]
        try:
            dtype = binding.scalar_dtype(hint, samples, self._bindings, name).alone
        except CompileError as error:
            raise ArgumentError(error.message) from None
        if not self._ahead_of_time:
            return Input(Parameter(name, dtype), scalar(value, dtype, name))
        if named := dtypes.lookup(value):
            if named is not dtype:
                raise ArgumentError(f"'{name}' has type {dtype}, not {named}")
            return Input(Parameter(name, dtype))
        number = scalar(value, dtype, name)
        # `scalar` gives a large u64 as the i64 with the same bits.
        return constant(number % (1 << 64) if dtype is dtypes.U64 else number, dtype)

    def _tensor(self, value: object, hint: Hint, name: str) -> Input:
        if not self._ahead_of_time:
            layout = compiled_layout(operand(value, name).layout, hint)
            any_shape = (None,) * len(layout.shape)
            parameter = Parameter(name, layout.dtype, any_shape, layout.unit_axis, hint.mutable, hint.flat)
            return Input(parameter, example=layout.shape)
        described = value if isinstance(value, Spec) else operand(value, name).layout
        shape = _flattened(described.shape) if hint.flat else described.shape
        unit_axis = len(shape) - 1 if shape else None
        return Input(Parameter(name, described.dtype, shape, unit_axis, hint.mutable, hint.flat))


def _flattened(shape: tuple[int | str, ...]) -> tuple[int | str | None, ...]:
    """A shape as one axis. If it merges a named size with others, that axis may have any size."""
    if len(shape) == 1:
        return shape
    fixed = [size for size in shape if isinstance(size, int)]
    return (math.prod(fixed) if len(fixed) == len(shape) else None,)
