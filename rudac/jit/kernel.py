"""`@rd.launch`, `@rd.program` and `rd.compile`."""

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any, NamedTuple, overload

from rudac.dsl import entry
from rudac.dsl.definitions import Decorated
from rudac.dsl.guards import Guards, fingerprint
from rudac.dsl.hints import Hint
from rudac.dsl.launching import refuse_unit_launch
from rudac.errors import ArgumentError, DeviceError
from rudac.jit import building
from rudac.jit.arguments import Describer, binder, flatten
from rudac.runtime import devices
from rudac.runtime.artifact import Artifact
from rudac.runtime.launcher import Launcher, scalar


class _Variant(NamedTuple):
    guards: Guards
    pins: list[tuple[int, int | None, Hashable]]
    launcher: Launcher

    def fits(self, operands: list[Any]) -> bool:
        for at, axis, pinned in self.pins:
            parameter = self.launcher.signature.parameters[at]
            if axis is None:
                value = fingerprint(scalar(operands[at], parameter.dtype, parameter.name))
            else:
                value = operands[at][0].count if parameter.flat else operands[at][0].shape[axis]
            if value != pinned:
                return False
        return self.guards.hold()


class Kernel(Decorated):
    """A kernel or a program. Each call finds, or compiles, the variant for its types and comptime values."""

    def __init__(self, function: Any, role: str, checked: bool = True) -> None:
        super().__init__(function, role, checked)
        self._variants: dict[Hashable, list[_Variant]] = {}

    @cached_property
    def _binder(self) -> Callable[..., tuple[Any, ...]]:
        return binder(self._definition)

    @cached_property
    def _hints(self) -> list[tuple[int, Hint, str]]:
        return [(at, hint, name) for at, (name, hint) in enumerate(self._definition.hints.items())]

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        try:
            return self._binder(*args, **kwargs)
        except TypeError as error:
            refuse_unit_launch(self._definition.name, kwargs)
            raise ArgumentError(str(error)) from None

    def __call__(self, *args: Any, cubes: Any = None, device: Any = None, **kwargs: Any) -> Any:
        values = self._bind(args, kwargs)
        key: list[Hashable] = [device if device is None or type(device) is str else devices.device(device)]
        operands: list[Any] = []
        for at, hint, name in self._hints:
            flatten(values[at], hint, name, key, operands)
        for variant in self._variants.get(tuple(key), ()):
            if variant.fits(operands):
                return variant.launcher(operands, cubes)
        chosen = devices.device(device)
        traced = entry.trace(self._definition, Describer(ahead_of_time=False).describe(self._definition, values))
        pins = [(at, axis, fingerprint(value)) for (at, axis), value in traced.pins.items()]
        variant = _Variant(traced.guards, pins, building.launcher(traced, chosen))
        self._variants.setdefault(tuple(key), []).insert(0, variant)
        return variant.launcher(operands, cubes)

    def __reduce__(self) -> str:
        return self._definition.function.__qualname__


@overload
def launch(function: Callable[..., None], *, checked: bool = True) -> Callable[..., None]: ...
@overload
def launch(*, checked: bool = True) -> Callable[[Callable[..., None]], Callable[..., None]]: ...
def launch(function: Any = None, *, checked: bool = True) -> Any:
    """Make a kernel, called as `kernel(*args, cubes=n)`. With `checked=False`, indexing an element is not checked."""
    return partial(launch, checked=checked) if function is None else Kernel(function, "launch", checked)


def program(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a program: checks, allocations and launches, compiled into one module."""
    return Kernel(function, "program")


def _cpu_target(target: Any) -> str:
    if target == "cpu":
        return devices.host_target()
    named = {f"cpu:{name}": name for name in devices.CPU_FEATURES}
    if not isinstance(target, str) or target not in named:
        raise DeviceError(f"there is no back end for the target {target!r}", f"use one of cpu, {', '.join(named)}")
    return named[target]


def compile(function: Callable[..., Any], /, *args: Any, target: str = "cpu", **kwargs: Any) -> Artifact:
    """Compile a program, an op or a kernel ahead of time.

    Give a `Spec` or an example for each tensor. A scalar given as a value is baked in; given as a type, it stays an
    argument.
    """
    if not isinstance(function, Kernel):
        raise ArgumentError(f"rd.compile takes an @rd.program, an op or an @rd.launch kernel, not {function!r}")
    definition, cpu = function._definition, _cpu_target(target)
    arguments = Describer(ahead_of_time=True).describe(definition, function._bind(args, kwargs))
    return building.build(entry.trace(definition, arguments), cpu, dense=True)
