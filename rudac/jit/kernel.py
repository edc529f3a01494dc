"""`@rd.launch`, `@rd.program` and `rd.compile`."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, overload

from rudac.dsl import entry
from rudac.dsl.definitions import Decorated
from rudac.dsl.fingerprints import fingerprint
from rudac.dsl.hints import Hint
from rudac.errors import ArgumentError, DeviceError
from rudac.jit import building
from rudac.jit.arguments import Describer, binder, comptime_parts, flatten
from rudac.jit.variants import Variant, Variants
from rudac.runtime import devices, sections
from rudac.runtime.artifact import Artifact
from rudac.runtime.launcher import Launcher
from rudac.runtime.operands import Layout
from rudac.targets.machine import Machine


def is_tensor(operand: Any) -> bool:
    return type(operand) is tuple and bool(operand) and isinstance(operand[0], Layout)


def device_for(operands: list[Any], named: Any) -> devices.Device:
    """With no device named, a call runs where its arguments live."""
    homes = (operand[0].device for operand in filter(is_tensor, operands))
    return devices.device(next(filter(None, homes), None) if named is None else named)


class Kernel(Decorated):
    """A kernel or a program. Each call finds, or compiles, the variant for its types and comptime values."""

    __slots__ = ("_binder", "_hints", "_variants")

    def __init__(self, function: Any, role: str, checked: bool = True, flush_denormals: bool = False) -> None:
        super().__init__(function, role, checked, flush_denormals)
        self._variants = Variants()
        self._hints: list[tuple[int, Hint, str]] = []
        self._binder: Callable[..., tuple[Any, ...]] | None = None

    def _read_parameters(self) -> Callable[..., tuple[Any, ...]]:
        """Not before the first call, since annotations may name what is defined later."""
        with sections.compiling.entered():
            self._hints = [(at, hint, name) for at, (name, hint) in enumerate(self._definition.hints.items())]
            self._binder = binder(self._definition)
        return self._binder

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        bind = self._binder or self._read_parameters()
        try:
            return bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(str(error)) from None

    def _trace(self, values: tuple[Any, ...], machine: Machine, units: Any, ahead_of_time: bool) -> entry.Traced:
        definition = self._definition
        if units is not None and definition.role == "program":
            raise ArgumentError(f"'{definition.name}' is a program, and takes no units= or elements=")
        return entry.trace(definition, Describer(ahead_of_time).describe(definition, values), machine, units)

    def __call__(
        self, *args: Any, cubes: Any = None, units: Any = None, elements: Any = None, device: Any = None, **kwargs: Any
    ) -> Any:
        launcher, operands = self._prepare(self._bind(args, kwargs), units, elements, device)
        return launcher(operands, cubes, elements)

    def _prepare(self, values: tuple[Any, ...], units: Any, elements: Any, device: Any) -> tuple[Launcher, list[Any]]:
        """What runs the call, and its run-time arguments."""
        place = device if device is None or type(device) is str else devices.device(device)
        key: list[Hashable] = [place, elements is None if units is None else (fingerprint(units),)]
        operands: list[Any] = []
        for at, hint, name in self._hints:
            flatten(values[at], hint, name, key, operands)
        variant = self._variants.find(found := tuple(key), operands) or self._variants.make(
            found, operands, partial(self._specialise, values, operands, device, units, elements)
        )
        return variant.launcher, operands

    def _specialise(
        self, values: tuple[Any, ...], operands: list[Any], device: Any, units: Any, elements: Any
    ) -> Variant:
        chosen = device_for(operands, device)
        units = chosen.machine.default_units if units is None and elements is not None else units
        traced = self._trace(values, chosen.machine, units, ahead_of_time=False)
        # The key has only the addresses of some of these, so the variant must end when one of them is freed.
        for at, hint, name in self._hints:
            for part in comptime_parts(values[at], hint, name):
                traced.guards.record(part)
        pins = [(at, axis, fingerprint(value)) for (at, axis), value in traced.pins.items()]
        return Variant(traced.guards, pins, building.launcher(traced, chosen))


class _Wrapped(Kernel):
    """A program whose calls from Python go through Python of its own."""

    __slots__ = ("_call", "_wrapper")

    def __init__(self, function: Any, wrapper: Callable[..., Any]) -> None:
        super().__init__(function, "program")
        self._wrapper = wrapper
        self._call = partial(wrapper, super().__call__)

    def _options(self) -> tuple[Any, ...]:
        return (self._wrapper,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


@overload
def launch(
    function: Callable[..., None], *, checked: bool = True, flush_denormals: bool = False
) -> Callable[..., None]: ...
@overload
def launch(
    *, checked: bool = True, flush_denormals: bool = False
) -> Callable[[Callable[..., None]], Callable[..., None]]: ...
def launch(function: Any = None, *, checked: bool = True, flush_denormals: bool = False) -> Any:
    """Make a kernel, called with `cubes=`, and for a unit kernel `units=`, or with `elements=`.

    With `checked=False`, indexing an element is not checked. With `flush_denormals=True`, the CPU takes denormal
    numbers for zero, which is faster where they occur.
    """
    if function is None:
        return partial(launch, checked=checked, flush_denormals=flush_denormals)
    return Kernel(function, "launch", checked, flush_denormals)


@overload
def program(function: Callable[..., Any], *, wrapper: Callable[..., Any] | None = None) -> Callable[..., Any]: ...
@overload
def program(*, wrapper: Callable[..., Any] | None = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...
def program(function: Any = None, *, wrapper: Callable[..., Any] | None = None) -> Any:
    """Make a program: checks, allocations and launches, compiled into one module.

    With a `wrapper`, a call from Python becomes `wrapper(run, *args, **kwargs)`, where `run` is the program itself.
    It is for what only Python can see, such as an argument's elements. Other programs and artifacts skip it.
    """
    if function is None:
        return partial(program, wrapper=wrapper)
    return Kernel(function, "program") if wrapper is None else _Wrapped(function, wrapper)


def compile(
    function: Callable[..., Any], /, *args: Any, target: str | Sequence[str] = "cpu", units: Any = None, **kwargs: Any
) -> Artifact:
    """Compile a program, an op or a kernel ahead of time.

    Give a `Spec` or an example for each tensor. A scalar given as a value is baked in; given as a type, it stays an
    argument. A unit kernel's `units` are fixed here. A list of targets gives one file that picks when it is loaded.
    """
    if not isinstance(function, Kernel):
        raise ArgumentError(f"rd.compile takes an @rd.program, an op or an @rd.launch kernel, not {function!r}")
    machines = [*map(devices.named_machine, target if isinstance(target, list | tuple) else [target])]
    if not 0 < len(machines) == len({machine.driver for machine in machines}):
        raise DeviceError(
            f"a list of targets needs one for each driver, not {target!r}",
            "IREE picks by driver, so save one file for each",
        )
    values = function._bind(args, kwargs)
    with sections.compiling.entered():
        traces = [function._trace(values, machine, units, ahead_of_time=True) for machine in machines]
        return building.build(traces, dense=True)
