"""`@rd.autotune`: time a kernel's configurations once for each device and class of sizes, and remember the best."""

import ast
import contextlib
import dataclasses
import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from rudac.dsl.declare.definitions import LAUNCH_KEYWORDS
from rudac.dsl.declare.pickling import is_named
from rudac.errors import ArgumentError, CompileError, DeviceError, RudacError
from rudac.ir.dtypes import DType
from rudac.jit import progress
from rudac.jit.arguments import flatten
from rudac.jit.bound import Partial
from rudac.jit.kernel import Kernel, device_for
from rudac.jit.timing import benchmark
from rudac.runtime import profiling
from rudac.runtime.artifacts import cache
from rudac.runtime.devices import Device
from rudac.runtime.drivers.workers import thread_count
from rudac.runtime.interop import torch_compile
from rudac.runtime.interop.arrays import clone
from rudac.runtime.operands import Operand

#: A call's keyword arguments, which are passed on as they are. A configuration is some of them.
Keywords: TypeAlias = Mapping[str, Any]
Positional: TypeAlias = tuple[object, ...]

#: How many choices a kernel keeps in memory. The others are read from disk again.
_MAX_CHOICES = 4096


def _label(value: object) -> str:
    """Text for a comptime value that is the same in every process. A clash could only cost speed."""
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_label, value))})"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _label([getattr(value, field.name) for field in dataclasses.fields(value)])
    if isinstance(value, int | float | str | np.generic | np.dtype | DType | None):
        return repr(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _size_classes(operands: list[object]) -> Iterator[Hashable]:
    """What a choice depends on of the run-time arguments: types, and the power of two of each size and integer."""
    for given in operands:
        if isinstance(given, Operand):
            layout = given.layout
            yield layout.dtype.name, layout.unit_axis, *(size.bit_length() for size in layout.shape)
        elif isinstance(given, int | np.integer):
            yield int(given).bit_length()


class Tuned(Kernel):
    """What `rd.autotune` makes. To a program and to `rd.compile` it is the plain `kernel`."""

    __slots__ = ("_chosen", "_configs", "_name", "_seconds", "_tuned_names", "kernel")

    def __init__(self, kernel: object, configs: list[Keywords], seconds: float) -> None:
        if not isinstance(kernel, Kernel):
            raise CompileError(f"@rd.autotune goes above @rd.launch or @rd.program, not on {kernel!r}")
        # It shares all the kernel's state, so that a variant that has been timed is not compiled again.
        vars(self).update(vars(kernel))
        self._definition = kernel._definition
        self._variants = kernel._variants
        self._parameters = kernel._parameters
        self._arguments = kernel._arguments

        self.kernel = kernel
        self._name = kernel._definition.name
        self._configs = configs
        self._seconds = seconds
        self._tuned_names = {name for config in configs for name in config}
        self._chosen: dict[Hashable, Keywords] = {}

    def __reduce__(self) -> str | tuple[object, ...]:
        return self.__qualname__ if is_named(self) else (Tuned, (self.kernel, self._configs, self._seconds))

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if torch_compile.is_compiling():
            return torch_compile.outside_graph(self.__call__, *args, **kwargs)
        return self.kernel(*args, **self._configured(self.best(*args, **kwargs), args, kwargs))

    def bind(self, /, *args: object, **kwargs: object) -> Partial:
        return Partial(self, self._definition, args, kwargs)

    def best(self, *args: object, **kwargs: Any) -> Keywords:
        """The configuration that this call would use. Nothing is written to its arguments."""
        self._check_names(kwargs)
        values = self._values(args, {**kwargs, **self._configs[0]})
        operands: list[object] = []
        labels: list[Hashable] = []
        for at, hint, name in self._parameters:
            flatten(values[at], hint, name, [], operands)
            if hint.kind == "comptime":
                labels.append(_label(values[at]))
        labels += _size_classes(operands)
        device = device_for(operands, kwargs.get("device"))

        key = (device, *labels)
        config = self._chosen.get(key)
        if config is None:
            if len(self._chosen) >= _MAX_CHOICES:
                self._chosen.clear()
            config = self._chosen[key] = self._choose(device, labels, args, kwargs)
        return dict(config)

    def _configured(self, config: Keywords, args: Positional, kwargs: Keywords) -> Keywords:
        """The call's keywords under a configuration. A grid may be a function of the arguments, by name."""
        keywords = {**kwargs, **config}
        for name in "cubes", "elements":
            if callable(keywords.get(name)):
                arguments = dict(zip(self._definition.hints, self._values(args, keywords), strict=True))
                keywords[name] = keywords[name]({**config, **arguments})
        return keywords

    def _bind(self, args: Positional, kwargs: Mapping[str, object]) -> Positional:
        try:
            return super()._bind(args, kwargs)
        except ArgumentError as error:
            if any(f"'{name}'" in error.message for name in self._tuned_names - kwargs.keys()):
                error.remedy = f"nothing is tuned here, so pass a configuration, such as **{self._name}.best(...)"
            raise

    def _values(self, args: Positional, keywords: Keywords) -> Positional:
        return self._bind(args, {name: value for name, value in keywords.items() if name not in LAUNCH_KEYWORDS})

    def _check_names(self, kwargs: Keywords) -> None:
        hints = self._definition.hints
        for name in sorted(self._tuned_names):
            if name != "units" and (name not in hints or hints[name].kind != "comptime"):
                raise ArgumentError(f"a configuration sets '{name}', which is no Comptime parameter of '{self._name}'")
            if name in kwargs:
                raise ArgumentError(
                    f"'{name}' is tuned", f"leave it out, or call {self._name}.kernel with numbers for its grid"
                )

    def _choose(self, device: Device, labels: list[Hashable], args: Positional, kwargs: Keywords) -> Keywords:
        """The choice that is on disk, or else the fastest configuration."""
        if device.is_interpreter:
            return self._configs[0]
        hardware = str(device.machine), device.info.model if device.is_gpu else thread_count()
        config_labels = [_label(list(config.items())) for config in self._configs]
        entry = f"{cache.key_of(ast.dump(self._definition.source.tree), config_labels, hardware, labels)}.json"
        with contextlib.suppress(OSError, ValueError):
            return self._configs[config_labels.index(json.loads(cache.read(entry)))]
        fastest = self._fastest(args, kwargs)
        cache.write(entry, json.dumps(config_labels[fastest]).encode())
        return self._configs[fastest]

    def _fastest(self, args: Positional, kwargs: Keywords) -> int:
        """A configuration that does not compile, or does not fit the device, is passed over."""
        times: dict[int, float] = {}
        failures: list[RudacError] = []
        with progress.showing(f"tuning {self._name}"), profiling.paused():
            for at, config in enumerate(self._configs):
                try:
                    with progress.showing(f"{at + 1} of {len(self._configs)}"):
                        times[at] = self._time(args, self._configured(config, args, kwargs))
                except (ArgumentError, CompileError, DeviceError) as error:
                    failures.append(error)
        if not times:
            raise failures[0]
        return min(times, key=lambda at: times[at])

    def _time(self, args: Positional, keywords: Keywords) -> float:
        """Each run works on fresh copies of the `Mut` arguments. The best is what other processes disturb least."""
        cubes, elements = keywords.get("cubes"), keywords.get("elements")
        values = self._values(args, keywords)
        variant, given = self._prepare(values, keywords.get("units"), elements, keywords.get("device"))
        operands = list(given)

        def copy_mutable() -> None:
            for at, original in enumerate(given):
                if isinstance(original, Operand) and variant.launcher.signature.parameters[at].mutable:
                    operands[at] = clone(original)

        return benchmark(lambda: variant.run(operands, cubes, elements), self._seconds, setup=copy_mutable).best


def autotune(configs: Iterable[Keywords], *, seconds: float = 0.1) -> Callable[[object], Tuned]:
    """Choose the fastest of `configs`, each a dict of comptime arguments and perhaps `units`, for each call.

    The choice is made once for each device, dtype and power of two of each size, and is kept on disk. Each
    configuration runs for about `seconds`, on copies of the `Mut` arguments. `cubes=` and `elements=` may be
    functions, which get a dict of all the arguments.
    """
    listed = list(configs) if isinstance(configs, Iterable) else []
    if not listed or not all(isinstance(config, Mapping) for config in listed):
        raise ArgumentError("rd.autotune needs a list of dicts", 'write @rd.autotune([{"size": 64}, {"size": 128}])')
    return lambda kernel: Tuned(kernel, [dict(config) for config in listed], seconds)
