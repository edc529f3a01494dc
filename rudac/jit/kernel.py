"""`@rd.launch`, `@rd.program` and `rd.compile`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, overload

from rudac.dsl import entry
from rudac.dsl.declare.definitions import Decorated
from rudac.dsl.declare.hints import Hint
from rudac.dsl.state.fingerprints import fingerprint
from rudac.errors import ArgumentError, DeviceError
from rudac.ir.signature import default_cube
from rudac.jit import building, inputs, progress
from rudac.jit.arguments import Arguments, comptime_parts, element_axes, flatten, launch_key
from rudac.jit.bound import Bound, Partial
from rudac.jit.variants import Pin, Variant, Variants
from rudac.runtime import devices, sections
from rudac.runtime.artifacts.artifact import Artifact
from rudac.runtime.devices import Device
from rudac.runtime.interop import torch_compile
from rudac.runtime.operands import Operand
from rudac.targets.machine import Machine

#: To a type checker, the launch keywords and the many kinds of array leave nothing of a function's own signature.
KernelFunction: TypeAlias = Callable[..., None]
ProgramFunction: TypeAlias = Callable[..., Any]


#: What the decorators return. Were it a class, editors would show its `__call__` in place of the parameters.
Compiled: TypeAlias = Any


def device_for(operands: Sequence[object], named: str | Device | None) -> Device:
    """With no device named, a call runs where its arguments live."""
    if named is None:
        for operand in operands:
            if isinstance(operand, Operand) and isinstance(operand.layout.device, Device):
                return operand.layout.device
    return devices.device(named)


class Kernel(Decorated):
    """A kernel or a program. Each call finds, or compiles, the variant for its types and comptime values."""

    __slots__ = ("_arguments", "_gradients", "_parameters", "_variants")

    def __init__(self, function: object, role: str, checked: bool = True, flush_denormals: bool = False) -> None:
        super().__init__(function, role, checked, flush_denormals)
        self._variants = Variants()
        #: The position, hint and name of each.
        self._parameters: list[tuple[int, Hint, str]] = []
        self._arguments: Arguments | None = None
        #: What `rd.grad` and `rd.vjp` have made of it, so that asking again compiles nothing.
        self._gradients: dict[Hashable, Kernel] = {}

    def _read_parameters(self) -> Arguments:
        """This waits for the first call, since annotations may name what is defined later."""
        with sections.compiling.entered():
            hints = self._definition.hints
            self._parameters = [(at, hint, name) for at, (name, hint) in enumerate(hints.items())]
            self._arguments = Arguments(self._definition, list(hints))
        return self._arguments

    def _bind(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> tuple[object, ...]:
        """A value for each parameter, in order."""
        return (self._arguments or self._read_parameters()).values(args, kwargs)

    def _trace(self, values: tuple[object, ...], machine: Machine, units: object, ahead_of_time: bool) -> entry.Traced:
        return building.trace(self, inputs.describe(self._definition, values, ahead_of_time), machine, units)

    def __call__(
        self,
        *args: object,
        cubes: object = None,
        units: object = None,
        elements: object = None,
        device: str | Device | None = None,
        **kwargs: object,
    ) -> Any:
        if torch_compile.is_compiling():
            keywords = {"cubes": cubes, "units": units, "elements": elements, "device": device}
            return torch_compile.outside_graph(self.__call__, *args, **keywords, **kwargs)
        split = (self._arguments or self._read_parameters()).split
        try:
            key, operands = split(*args, **kwargs)
        except TypeError:
            self._bind(args, kwargs)  # This raises our own error, if the call does not fit the parameters.
            raise
        key.append(launch_key(units, elements, device))
        variant = self._variants.find(tuple(key), operands)
        if variant is None:
            variant, operands = self._prepare(self._bind(args, kwargs), units, elements, device)
        return variant.run(operands, cubes, elements)

    def bind(self, /, *args: object, **kwargs: object) -> Partial:
        """A function that takes the other arguments. These are checked and imported once, and kept alive.

        The launch keywords can be bound too.
        """
        if not self._arguments:
            self._read_parameters()
        return Bound(self, self._definition, args, kwargs, self._prepare)

    def _prepare(
        self, values: tuple[object, ...], units: object, elements: object, device: str | Device | None
    ) -> tuple[Variant, list[object]]:
        """What runs the call, and its run-time arguments."""
        parts: list[object] = []
        operands: list[object] = []
        for at, hint, name in self._parameters:
            flatten(values[at], hint, name, parts, operands)
        key = *parts, launch_key(units, elements, device)
        variant = self._variants.find(key, operands)
        if variant is None:
            specialise = partial(self._specialise, values, operands, device, units, elements)
            with progress.showing(f"compiling {self._definition.name}"):
                variant = self._variants.make(key, operands, specialise)
        return variant, operands

    def _specialise(
        self,
        values: tuple[object, ...],
        operands: list[object],
        named: str | Device | None,
        units: object,
        elements: object,
    ) -> Variant:
        device = device_for(operands, named)
        if units is None and elements is not None:
            units = default_cube(device.machine.default_units, element_axes(elements))
        prepared = building.prepare(self, inputs.describe(self._definition, values, ahead_of_time=False), device, units)
        # The key has only the addresses of some of these, so the variant must end when one of them is freed.
        for at, hint, name in self._parameters:
            for part in comptime_parts(values[at], hint, name):
                prepared.guards.record(part)
        numbers = {at: given for at, given in enumerate(operands) if type(given) is int or type(given) is float}
        pins = [Pin(at, axis, fingerprint(value), numbers.get(at)) for (at, axis), value in prepared.pins.items()]
        return Variant(prepared.guards, pins, prepared.launcher)


class _Wrapped(Kernel):
    """A program whose calls from Python go through Python of its own."""

    __slots__ = ("_call", "_wrapper")

    def __init__(self, function: object, wrapper: ProgramFunction) -> None:
        super().__init__(function, "program")
        self._wrapper = wrapper
        self._call = partial(wrapper, super().__call__)

    def _options(self) -> tuple[object, ...]:
        return (self._wrapper,)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if torch_compile.is_compiling():
            return torch_compile.outside_graph(self._call, *args, **kwargs)
        return self._call(*args, **kwargs)

    def bind(self, /, *args: object, **kwargs: object) -> Partial:
        return Partial(self, self._definition, args, kwargs)


@overload
def launch(function: KernelFunction, *, checked: bool = True, flush_denormals: bool = False) -> Compiled: ...
@overload
def launch(*, checked: bool = True, flush_denormals: bool = False) -> Callable[[KernelFunction], Compiled]: ...
def launch(function: KernelFunction | None = None, *, checked: bool = True, flush_denormals: bool = False) -> object:
    """Make a kernel, called with `cubes=`, and for a unit kernel `units=`, or with `elements=`.

    With `checked=False`, indexing an element is not checked. With `flush_denormals=True`, the CPU takes denormal
    numbers for zero, which is faster where they occur.
    """
    if function is None:
        return partial(launch, checked=checked, flush_denormals=flush_denormals)
    return Kernel(function, "launch", checked, flush_denormals)


@overload
def program(function: ProgramFunction, *, wrapper: ProgramFunction | None = None) -> Compiled: ...
@overload
def program(*, wrapper: ProgramFunction | None = None) -> Callable[[ProgramFunction], Compiled]: ...
def program(function: ProgramFunction | None = None, *, wrapper: ProgramFunction | None = None) -> object:
    """Make a program: checks, allocations and launches, compiled into one module.

    With a `wrapper`, a call from Python becomes `wrapper(run, *args, **kwargs)`, where `run` is the program itself.
    It is for what only Python can see, such as an argument's elements. Other programs and artifacts skip it.
    """
    if function is None:
        return partial(program, wrapper=wrapper)
    return Kernel(function, "program") if wrapper is None else _Wrapped(function, wrapper)


def compile(
    function: Callable[..., object],
    /,
    *args: object,
    target: str | Sequence[str] = "cpu",
    units: object = None,
    **kwargs: object,
) -> Artifact:
    """Compile a program, an op or a kernel ahead of time.

    Give a `Spec` or an example for each tensor. A scalar given as a value is baked in; given as a type, it stays an
    argument. A unit kernel's `units` are fixed here. A list of targets gives one file that picks when it is loaded.
    """
    if not isinstance(function, Kernel):
        raise ArgumentError(f"rd.compile takes an @rd.program, an op or an @rd.launch kernel, not {function!r}")
    names = target if isinstance(target, list | tuple) else [target]
    machines = [devices.named_machine(name) for name in names]
    drivers = {machine.driver for machine in machines}
    if not machines or len(drivers) < len(machines):
        raise DeviceError(
            f"a list of targets needs one for each driver, not {target!r}",
            "IREE picks by driver, so save one file for each",
        )
    marked = function._bind(args, kwargs)
    weights = inputs.archived(function._definition, marked)
    values = tuple(value.value if isinstance(value, inputs.Parameters) else value for value in marked)
    with progress.showing(f"compiling {function._definition.name}"), sections.compiling.entered():
        traces = [function._trace(values, machine, units, ahead_of_time=True) for machine in machines]
        structure = inputs.structure(function._definition, values)
        for at, traced in enumerate(traces):
            signature = replace(traced.signature, structure=structure, archived=tuple(weights))
            traces[at] = replace(traced, signature=signature)
        return building.build(traces, standalone=True, weights=weights)
