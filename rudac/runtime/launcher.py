"""Checks a call against a signature, stages the arrays that compiled code cannot address, and runs it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rudac.errors import ArgumentError, KernelFault
from rudac.ir.dtypes import I64
from rudac.ir.signature import Parameter, Signature
from rudac.runtime.device_arrays import DeviceArray, to_device
from rudac.runtime.devices import Device
from rudac.runtime.operands import Layout, Operand, as_array, is_torch, operand, to_torch
from rudac.runtime.scalars import scalar

#: Takes a number or a (layout, address) pair for each parameter, then a kernel's cube counts, and a measure of the
#: call's size. Returns NumPy arrays, or arrays on its GPU: torch's if the first tensor is.
Executor = Callable[[list[Any], int], list[Any]]


def _cube_counts(cubes: Any, name: str) -> list[Any]:
    if type(cubes) is int and 0 <= cubes <= I64.max:
        return [cubes, 1, 1]
    if cubes is None:
        raise ArgumentError(f"the launch of '{name}' needs cubes=", "give an integer, or a tuple of up to three")
    counts = cubes if isinstance(cubes, tuple | list) else (cubes,)
    if not 1 <= len(counts) <= 3:
        raise ArgumentError(f"'cubes' takes one to three integers, not {len(counts)}")
    # The program's own check refuses a count that is too large, and gives the remedy.
    counts = [min(count, I64.max) if type(count) is int else count for count in counts]
    return [scalar(count, I64, "cubes") for count in (*counts, 1, 1)[:3]]


def _share_an_element(first: Operand, second: Operand) -> bool:
    if first[3] is second[3]:
        return True
    try:
        return bool(np.shares_memory(as_array(*first[:2]), as_array(*second[:2]), 100_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _adapt(parameter: Parameter, given: Operand, seen: Layout | None, staged: list[Any]) -> tuple[Layout, int]:
    """Refuse an array of the wrong type or rank. One that is only laid out wrongly goes through a dense copy."""
    layout, address, name, unit = given[0], given[1], parameter.name, parameter.unit_axis
    assert parameter.shape is not None
    if layout.dtype is not parameter.dtype:
        raise ArgumentError(f"'{name}' holds {layout.dtype}, but must hold {parameter.dtype}")
    if not parameter.flat and len(layout.shape) != len(parameter.shape):
        raise ArgumentError(f"'{name}' has shape {layout.shape}, but must have {len(parameter.shape)} axes")
    if seen and seen.is_native and not address & layout.misalignment:
        if unit in (None, seen.unit_axis) or isinstance(given[3], DeviceArray):
            return seen, address
    original = given[3] if layout.device else as_array(layout, address)

    def dense(array: Any) -> Any:
        return array.contiguous() if layout.device else np.array(array, layout.dtype.numpy, order="C")

    copy = dense(original) if parameter.flat or unit is None else dense(original.swapaxes(unit, -1)).swapaxes(unit, -1)
    staged.append((parameter, original, copy))
    return operand(copy.reshape(-1) if parameter.flat else copy, name)[:2]


class Launcher:
    def __init__(self, signature: Signature, execute: Executor, device: Device) -> None:
        self.signature, self._device = signature, device
        self._execute = execute
        parameters = signature.parameters
        self._tensors = [at for at, parameter in enumerate(parameters) if parameter.shape is not None]
        self._written = [at for at in self._tensors if parameters[at].mutable]
        self._pairs = [(a, b) for a in self._written for b in self._tensors if b not in self._written or b > a]
        self._expected = [(at, p, (p.dtype, len(p.shape or ()), p.unit_axis, None)) for at, p in enumerate(parameters)]

    def _refuse_foreign(self, parameter: Parameter, home: Device | None) -> None:
        if home and home != self._device and home.is_gpu:
            raise ArgumentError(
                f"'{parameter.name}' is on {home.name}, but the launch is on {self._device.name}",
                "move it with rd.to_device",
            )

    def _covering(self, cubes: Any, elements: Any) -> list[int]:
        """The grid that has at least so many units."""
        if isinstance(elements, tuple | list):
            raise ArgumentError("'elements' is one count, along X", "for more axes, give tuples as cubes= and units=")
        name, units, count = self.signature.name, self.signature.units, int(scalar(elements, I64, "elements"))
        if cubes is not None or not units:
            raise ArgumentError(f"'{name}' takes " + ("cubes= or elements=, not both" if units else "only cubes="))
        if count < 0:
            raise ArgumentError(f"'elements' must not be negative, but it is {count}")
        return [-(-count // units), 1, 1]

    def _like(self, first: Any, result: Any) -> Any:
        """A result is of the kind of the first tensor argument."""
        if isinstance(first, DeviceArray):
            return result if isinstance(result, DeviceArray) else to_device(result, self._device)
        result = result.numpy() if isinstance(result, DeviceArray) else result
        return to_torch(result) if is_torch(first) and not first.is_cuda else result

    def _returned(self, operands: Sequence[Any], results: list[Any]) -> Any:
        results = [self._like(operands[self._tensors[0]][3] if self._tensors else None, result) for result in results]
        return tuple(results) if self.signature.returns_tuple else results[0]

    def _shapes(self, operands: Sequence[Any]) -> str | None:
        shapes = ", ".join(f"{self.signature.parameters[at].name} {operands[at][0].shape}" for at in self._tensors)
        return f"the shapes are {shapes}" if shapes else None

    def _write_back(self, operands: Sequence[Any], staged: list[tuple[Parameter, Any, Any]]) -> None:
        for parameter, original, copy in staged:
            if parameter.mutable:
                original[...] = copy
        for at in self._written:
            if type(owner := operands[at][3]) is not np.ndarray and is_torch(owner):
                # Autograd notices that a saved tensor was changed only through this counter.
                sys.modules["torch"].autograd.graph.increment_version(owner)

    def __call__(self, operands: Sequence[Any], cubes: Any = None, elements: Any = None) -> Any:
        """`operands` holds an `Operand` for each tensor and a Python object for each scalar."""
        signature, parameters = self.signature, self.signature.parameters
        values: list[Any] = []
        staged: list[tuple[Parameter, Any, Any]] = []
        size = 0
        for at, parameter, key in self._expected:
            given = operands[at]
            if parameter.shape is None:
                values.append(scalar(given, parameter.dtype, parameter.name))
                continue
            layout, address, writable, _ = given
            if parameter.mutable and (not writable or layout.may_repeat):
                problem = "has elements that share memory" if writable else "is read-only"
                raise ArgumentError(f"'{parameter.name}' is Mut, but the array {problem}", "pass a copy")
            seen = layout.flat if parameter.flat else layout
            if seen is None or seen.key != key or not seen.is_native or address & layout.misalignment:
                self._refuse_foreign(parameter, layout.device)
                seen, address = _adapt(parameter, given, seen, staged)
            values.append((seen, address))
            size += layout.count
        for first, second in self._pairs:
            a, b = operands[first], operands[second]
            if -b[0].span < b[1] + b[0].low - a[1] - a[0].low < a[0].span and _share_an_element(a, b):
                raise ArgumentError(
                    f"'{parameters[first].name}' is Mut, and overlaps '{parameters[second].name}'",
                    "pass a copy, or take the array once as Mut",
                )
        if signature.is_kernel:
            values += _cube_counts(cubes, signature.name) if elements is None else self._covering(cubes, elements)
            size += values[-1] * values[-2] * values[-3]
        elif cubes is not None or elements is not None:
            raise ArgumentError(f"'{signature.name}' is a program, and takes no cubes= or elements=")

        try:
            results = self._execute(values, size)
        except ArgumentError as error:
            error.remedy = self._shapes(operands)
            raise
        except KernelFault:
            self._write_back(operands, staged)
            raise
        self._write_back(operands, staged)
        return self._returned(operands, results) if results or signature.returns_tuple else None
