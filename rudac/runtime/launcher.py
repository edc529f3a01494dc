"""Checks a call against a signature, copies the arrays that compiled code cannot address, and runs it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rudac.errors import ArgumentError, KernelFault
from rudac.ir.dtypes import I64
from rudac.ir.signature import Parameter, Signature
from rudac.runtime.device_arrays import DeviceArray, copy_to_device
from rudac.runtime.devices import Device
from rudac.runtime.drivers.interface import Argument, Executor
from rudac.runtime.interop import torch_profiler
from rudac.runtime.operands import GpuArray, Operand, numpy_operand
from rudac.runtime.scalars import scalar

#: The effort that NumPy may spend on finding whether two arrays share an element.
_OVERLAP_EFFORT = 100_000


class _Staged(NamedTuple):
    """A `Mut` array that the code cannot address, and the dense copy that it works on."""

    original: Operand
    copy: Operand

    def copy_back(self) -> None:
        layout = self.original.layout
        if layout.library and layout.device:
            layout.library.copy_back(self.copy, self.original)
        else:
            self.original.as_numpy()[...] = self.copy.as_numpy()


def _dense_copy(given: Operand, unit_axis: int | None, name: str) -> Operand:
    """A copy in which `unit_axis`, or else the last axis, is contiguous."""
    layout = given.layout
    if layout.library and layout.device:
        return layout.library.dense_copy(given, unit_axis)
    array = given.as_numpy()
    if unit_axis is None:
        copy = np.array(array, layout.dtype.numpy, order="C")
    else:
        copy = np.array(array.swapaxes(unit_axis, -1), layout.dtype.numpy, order="C").swapaxes(unit_axis, -1)
    return numpy_operand(copy, name)


def _share_an_element(first: Operand, second: Operand) -> bool:
    if first.gpu_array or second.gpu_array:
        return first.gpu_array is second.gpu_array
    if first.owner is second.owner:
        return True
    try:
        return np.shares_memory(first.as_numpy(), second.as_numpy(), _OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _extent(tensor: Operand) -> tuple[int, int]:
    """Where its bytes start and end. A buffer on a GPU has no address, and stands at a negative one of its own."""
    if tensor.gpu_array:
        return -id(tensor.gpu_array), -id(tensor.gpu_array) + min(tensor.layout.span, 1)
    start = tensor.address + tensor.layout.low
    return start, start + tensor.layout.span


def _meeting_spans(tensors: list[Operand], is_written: list[bool]) -> Iterator[tuple[int, int]]:
    """The positions of each written tensor and another whose spans meet, by one sweep over the addresses."""
    reads: list[tuple[int, int]] = []
    writes: list[tuple[int, int]] = []
    for (start, end), at in sorted((_extent(tensor), at) for at, tensor in enumerate(tensors) if tensor.layout.span):
        writes = [(until, other) for until, other in writes if until > start]
        for _, other in writes:
            yield (min(at, other), max(at, other)) if is_written[at] else (other, at)
        if is_written[at]:
            reads = [(until, other) for until, other in reads if until > start]
            yield from ((at, other) for _, other in reads)
        (writes if is_written[at] else reads).append((end, at))


class Launcher:
    """One compiled variant on one device. A small launch spends much of its time here, so this computes little."""

    def __init__(self, signature: Signature, execute: Executor, device: Device) -> None:
        self.signature = signature
        self._execute = execute
        self._device = device
        #: Each parameter and its position, with the `Layout.key` of the host's arrays that the code takes as they are.
        self._expected = [
            (at, parameter, (parameter.dtype, len(parameter.shape or ()), parameter.unit_axis, None))
            for at, parameter in enumerate(signature.parameters)
        ]
        self._tensors = [parameter for parameter in signature.parameters if parameter.shape is not None]
        #: The positions in `_tensors` of those that are `Mut`.
        self._written = [at for at, parameter in enumerate(self._tensors) if parameter.mutable]

    def __call__(self, operands: Sequence[object], cubes: object = None, elements: object = None) -> object:
        """`operands` holds an `Operand` for each tensor, and the caller's own value for each scalar."""
        signature = self.signature
        arguments: list[Argument] = []
        tensors: list[Operand] = []
        staged: list[_Staged] = []
        size = 0
        for at, parameter, key in self._expected:
            given = operands[at]
            if parameter.shape is None:
                arguments.append(scalar(given, parameter.dtype, parameter.name))
                continue
            assert isinstance(given, Operand)
            tensors.append(given)
            layout = given.layout
            size += layout.count
            if parameter.mutable and (not given.is_writable or layout.may_repeat):
                problem = "has elements that share memory" if given.is_writable else "is read-only"
                raise ArgumentError(f"'{parameter.name}' is Mut, but the array {problem}", "pass a copy")
            seen = layout.flat if parameter.flat else layout
            if seen is None or seen.key != key or not seen.is_native or given.address & layout.alignment_mask:
                arguments.append(self._adapt(parameter, given, staged))
            else:
                arguments.append(given if seen is layout else given.with_layout(seen))
        if self._written:
            self._refuse_overlaps(tensors)

        if signature.is_kernel:
            x, y, z = self._cube_counts(cubes) if elements is None else self._covering(cubes, elements)
            arguments += x, y, z
            size += x * y * z
        elif cubes is not None or elements is not None:
            raise ArgumentError(f"'{signature.name}' is a program, and takes no cubes= or elements=")

        try:
            if torch_profiler.is_running():
                with torch_profiler.event(self.signature.name):
                    results = self._execute(arguments, size)
            else:
                results = self._execute(arguments, size)
        except ArgumentError as error:
            error.remedy = self._describe_shapes(tensors)
            raise
        except KernelFault:
            self._finish_writes(tensors, staged)
            raise
        self._finish_writes(tensors, staged)

        if signature.returns_tuple:
            return tuple([self._converted(result, tensors) for result in results])
        return self._converted(results[0], tensors) if results else None

    def _adapt(self, parameter: Parameter, given: Operand, staged: list[_Staged]) -> Operand:
        """Refuse an array of the wrong device, type or rank. One that is only laid out wrongly gets a dense copy."""
        layout, name = given.layout, parameter.name
        assert parameter.shape is not None
        if layout.device and layout.device != self._device and layout.device.is_gpu:
            raise ArgumentError(
                f"'{name}' is on {layout.device.name}, but the launch is on {self._device.name}",
                "move it with rd.to_device",
            )
        if layout.dtype is not parameter.dtype:
            raise ArgumentError(f"'{name}' holds {layout.dtype}, but must hold {parameter.dtype}")
        if not parameter.flat and len(layout.shape) != len(parameter.shape):
            raise ArgumentError(f"'{name}' has shape {layout.shape}, but must have {len(parameter.shape)} axes")

        seen = layout.flat if parameter.flat else layout
        if seen and seen.is_native and not given.address & layout.alignment_mask:
            if parameter.unit_axis in (None, seen.unit_axis) or isinstance(given.owner, DeviceArray):
                return given.with_layout(seen)
        copy = _dense_copy(given, None if parameter.flat else parameter.unit_axis, name)
        if parameter.mutable:
            staged.append(_Staged(given, copy))
        if not parameter.flat:
            return copy
        assert copy.layout.flat
        return copy.with_layout(copy.layout.flat)

    def _refuse_overlaps(self, tensors: list[Operand]) -> None:
        for written, other in _meeting_spans(tensors, [parameter.mutable for parameter in self._tensors]):
            if _share_an_element(tensors[written], tensors[other]):
                raise ArgumentError(
                    f"'{self._tensors[written].name}' is Mut, and overlaps '{self._tensors[other].name}'",
                    "pass a copy, or take the array once as Mut",
                )

    def _cube_counts(self, cubes: object) -> Sequence[int]:
        if type(cubes) is int and 0 <= cubes <= I64.max:
            return cubes, 1, 1
        if cubes is None:
            raise ArgumentError(
                f"the launch of '{self.signature.name}' needs cubes=", "give an integer, or a tuple of up to three"
            )
        given = cubes if isinstance(cubes, tuple | list) else (cubes,)
        if not 1 <= len(given) <= 3:
            raise ArgumentError(f"'cubes' takes one to three integers, not {len(given)}")
        counts = [1, 1, 1]
        for axis, count in enumerate(given):
            # The program's own check refuses a count that is too large, and gives the remedy.
            counts[axis] = int(scalar(min(count, I64.max) if type(count) is int else count, I64, "cubes"))
        return counts

    def _covering(self, cubes: object, elements: object) -> Sequence[int]:
        """The cube counts of the smallest grid with at least so many units."""
        if type(elements) is int and 0 <= elements <= I64.max:
            count = elements
        elif isinstance(elements, tuple | list):
            raise ArgumentError("'elements' is one count, along X", "for more axes, give tuples as cubes= and units=")
        else:
            count = int(scalar(elements, I64, "elements"))
        units = self.signature.units
        if not units:
            raise ArgumentError(f"'{self.signature.name}' takes only cubes=")
        if cubes is not None:
            raise ArgumentError(f"'{self.signature.name}' takes cubes= or elements=, not both")
        if count < 0:
            raise ArgumentError(f"'elements' must not be negative, but it is {count}")
        return (count + units - 1) // units, 1, 1

    def _describe_shapes(self, tensors: list[Operand]) -> str | None:
        shapes = [
            f"{parameter.name} {tensor.layout.shape}" for parameter, tensor in zip(self._tensors, tensors, strict=True)
        ]
        return f"the shapes are {', '.join(shapes)}" if shapes else None

    def _finish_writes(self, tensors: list[Operand], staged: list[_Staged]) -> None:
        for array in staged:
            array.copy_back()
        for at in self._written:
            if library := tensors[at].layout.library:
                library.note_write(tensors[at])

    def _converted(self, result: object, tensors: list[Operand]) -> object:
        """A result as an array of the same kind as the first tensor argument."""
        first = tensors[0] if tensors else None
        stays_on_device = first is not None and isinstance(first.owner, DeviceArray)
        if isinstance(result, GpuArray):
            on_device = DeviceArray(self._device, result.dtype, result)
            if stays_on_device:
                return on_device
            result = on_device.numpy()
        if first is None or not isinstance(result, np.ndarray):
            return result
        if stays_on_device:
            return copy_to_device(numpy_operand(result, "the result"), self._device)
        if first.layout.library and not first.layout.device:
            return first.layout.library.from_numpy(result)
        return result
