"""Checks a call against a signature, copies the arrays that compiled code cannot address, and runs it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from rudac.errors import ArgumentError, KernelFault, RudacError
from rudac.ir.dtypes import I64
from rudac.ir.signature import Parameter, Signature
from rudac.runtime.calls.direct import Run, direct_call, expected_key
from rudac.runtime.calls.overlaps import find_overlap
from rudac.runtime.device_arrays import DeviceArray, copy_to_device
from rudac.runtime.devices import Device
from rudac.runtime.drivers.interface import Argument, Executor
from rudac.runtime.drivers.native.calls import CpuExecutor
from rudac.runtime.interop import torch_profiler
from rudac.runtime.operands import GpuArray, Operand, numpy_operand
from rudac.runtime.scalars import scalar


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


class Launcher:
    """One compiled variant on one device. It takes any call. `bind` gives what is quicker for the usual ones."""

    def __init__(self, signature: Signature, execute: Executor, device: Device) -> None:
        self.signature = signature
        self._execute = execute
        self._device = device
        self._keys = [expected_key(parameter) for parameter in signature.parameters]
        self._tensors = [parameter for parameter in signature.parameters if parameter.shape is not None]

    def bind(self, fixed: Mapping[int, object]) -> Run:
        """Check some of the operands, which are given by their positions. The result takes the others, in order."""
        return _BoundLauncher(self, fixed).fastest()

    def __call__(self, operands: Sequence[object], cubes: object = None, elements: object = None) -> object:
        """`operands` holds an `Operand` for each tensor, and the caller's own value for each scalar."""
        signature = self.signature
        staged: list[_Staged] = []
        arguments = self._check(enumerate(operands), staged)
        tensors = [given for given in operands if isinstance(given, Operand)]
        size = sum([tensor.layout.count for tensor in tensors])
        if signature.is_kernel:
            x, y, z = self._grid(cubes, elements)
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
        except RudacError as error:
            self._note_failure(error, tensors, staged)
            raise
        self._finish_writes(tensors, staged)

        if signature.returns_tuple:
            return tuple([self._converted(result, tensors) for result in results])
        return self._converted(results[0], tensors) if results else None

    def _check(self, operands: Iterable[tuple[int, object]], staged: list[_Staged]) -> list[Argument]:
        """The operands at some positions, as the code takes them."""
        arguments: list[Argument] = []
        tensors: list[Operand] = []
        declared: list[Parameter] = []
        for at, given in operands:
            parameter = self.signature.parameters[at]
            if parameter.shape is None:
                arguments.append(scalar(given, parameter.dtype, parameter.name))
                continue
            assert isinstance(given, Operand)
            tensors.append(given)
            declared.append(parameter)
            layout = given.layout
            if parameter.mutable and (not given.is_writable or layout.may_repeat):
                problem = "has elements that share memory" if given.is_writable else "is read-only"
                raise ArgumentError(f"'{parameter.name}' is Mut, but the array {problem}", "pass a copy")
            seen = layout.flat if parameter.flat else layout
            if seen is None or seen.direct_key != self._keys[at] or given.address & layout.alignment_mask:
                arguments.append(self._adapt(parameter, given, staged))
            else:
                arguments.append(given if seen is layout else given.with_layout(seen))
        is_written = [parameter.mutable for parameter in declared]
        if any(is_written) and (pair := find_overlap(tensors, is_written)):
            written, other = (declared[at].name for at in pair)
            raise ArgumentError(
                f"'{written}' is Mut, and overlaps '{other}'", "pass a copy, or take the array once as Mut"
            )
        return arguments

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

    def _grid(self, cubes: object, elements: object) -> Sequence[int]:
        return self._cube_counts(cubes) if elements is None else self._covering(cubes, elements)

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
        given = elements if isinstance(elements, tuple | list) else (elements,)
        if not 1 <= len(given) <= 3:
            raise ArgumentError(f"'elements' takes one to three integers, not {len(given)}")
        counts = [int(scalar(count, I64, "elements")) for count in given]
        units, cube = self.signature.units, self.signature.cube
        if not units or (len(counts) > 1 and not cube):
            raise ArgumentError(f"'{self.signature.name}' takes only cubes=")
        if cubes is not None:
            raise ArgumentError(f"'{self.signature.name}' takes cubes= or elements=, not both")
        if min(counts) < 0:
            raise ArgumentError(f"'elements' must not be negative, but it is {elements}")
        sizes = cube if len(counts) > 1 else (units,)
        return [*(-(-count // size) for count, size in zip(counts, sizes, strict=False)), 1, 1][:3]

    def _describe_shapes(self, tensors: list[Operand]) -> str | None:
        shapes = [
            f"{parameter.name} {tensor.layout.shape}" for parameter, tensor in zip(self._tensors, tensors, strict=True)
        ]
        return f"the shapes are {', '.join(shapes)}" if shapes else None

    def _note_failure(self, error: RudacError, tensors: list[Operand], staged: list[_Staged]) -> None:
        if isinstance(error, ArgumentError):
            error.remedy = self._describe_shapes(tensors)
        elif isinstance(error, KernelFault):
            self._finish_writes(tensors, staged)

    def _finish_writes(self, tensors: list[Operand], staged: list[_Staged]) -> None:
        for array in staged:
            array.copy_back()
        for parameter, tensor in zip(self._tensors, tensors, strict=True):
            if parameter.mutable and tensor.layout.library:
                tensor.layout.library.note_writes([tensor])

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


class _BoundLauncher:
    """A launcher with some of its operands, or none. Its methods take the others, in order."""

    def __init__(self, launcher: Launcher, fixed: Mapping[int, object]) -> None:
        self._launcher = launcher
        self._fixed = fixed
        positions = range(len(launcher.signature.parameters))
        self._operands = [fixed.get(at) for at in positions]
        self._free = [at for at in positions if at not in fixed]
        self.grid = launcher._grid

    def merge(self, operands: Sequence[object]) -> list[object]:
        merged = self._operands.copy()
        for at, given in zip(self._free, operands, strict=True):
            merged[at] = given
        return merged

    def run(self, operands: Sequence[object], cubes: object, elements: object) -> object:
        return self._launcher(self.merge(operands), cubes, elements)

    def note_failure(self, error: RudacError, operands: Sequence[object]) -> None:
        tensors = [given for given in self.merge(operands) if isinstance(given, Operand)]
        self._launcher._note_failure(error, tensors, [])

    def fastest(self) -> Run:
        """Check the bound operands, and return what does the same as `run` in the least time."""
        launcher, fixed = self._launcher, self._fixed
        arguments = dict(zip(fixed, launcher._check(fixed.items(), []), strict=True))
        # An array that is copied needs a new copy for each call, and a `DeviceArray` may need results like it.
        is_direct = all(
            given.owner is cast(Operand, arguments[at]).owner and not given.layout.device
            for at, given in fixed.items()
            if isinstance(given, Operand)
        )
        if is_direct and isinstance(launcher._execute, CpuExecutor):
            return direct_call(launcher.signature, launcher._execute, arguments, self)
        return self.run if fixed else launcher
