"""`@rd.autotune`: time a kernel's configurations once for each device and class of sizes, and remember the best."""

import ast
import contextlib
import dataclasses
import json
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from rudac.dsl.definitions import LAUNCH_KEYWORDS
from rudac.dsl.pickling import is_named
from rudac.errors import ArgumentError, CompileError, DeviceError, RudacError
from rudac.ir.dtypes import DType
from rudac.jit.arguments import flatten
from rudac.jit.kernel import Kernel, device_for, is_tensor
from rudac.jit.timing import benchmark
from rudac.runtime import cache
from rudac.runtime.device_arrays import DeviceArray, to_device
from rudac.runtime.devices import Device, thread_count
from rudac.runtime.operands import Operand, memory, operand

Config = Mapping[str, Any]
#: How many choices a kernel keeps in memory. The others are read from disk again.
_MAX_CHOICES = 4096


def _label(value: Any) -> str:
    """Text for a comptime value that is the same in every process. A clash could only cost speed."""
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_label, value))})"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _label([getattr(value, field.name) for field in dataclasses.fields(value)])
    is_plain = isinstance(value, int | float | str | np.generic | np.dtype | DType | None)
    return repr(value) if is_plain else getattr(value, "__qualname__", type(value).__qualname__)


def _copy(given: Operand) -> Operand:
    """The same elements in other memory, with the same strides."""
    layout, address, writable, owner = given
    if isinstance(owner, DeviceArray):
        return to_device(owner, owner.device).__rudac_operand__
    if layout.device:
        return operand(owner.new_empty_strided(owner.shape, owner.stride()).copy_(owner), "a copy")
    span = np.frombuffer(memory(address + layout.low, layout.span) if layout.span else b"", np.uint8).copy()
    return layout, span.ctypes.data - layout.low, writable, span


class Tuned(Kernel):
    """What `rd.autotune` makes. To a program and to `rd.compile` it is the plain `kernel`."""

    __slots__ = ("_chosen", "_configs", "_name", "_seconds", "_tuned", "kernel")

    def __init__(self, kernel: Any, configs: list[Config], seconds: float) -> None:
        if not isinstance(kernel, Kernel):
            raise CompileError(f"@rd.autotune goes above @rd.launch or @rd.program, not on {kernel!r}")
        vars(self).update(vars(kernel))
        self._definition, self._variants = kernel._definition, kernel._variants
        self._hints, self._binder = kernel._hints, kernel._binder
        self.kernel, self._configs, self._seconds, self._name = kernel, configs, seconds, kernel._definition.name
        self._chosen: dict[Hashable, Config] = {}
        self._tuned = {name for config in configs for name in config}

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.__qualname__ if is_named(self) else (Tuned, (self.kernel, self._configs, self._seconds))

    def _keywords(self, config: Config, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The call's keywords under a configuration. A grid may be a function of the arguments, by name."""
        keywords = {**kwargs, **config}
        for name in "cubes", "elements":
            if callable(keywords.get(name)):
                values = zip(self._definition.hints, self._values(args, keywords), strict=True)
                keywords[name] = keywords[name]({**config, **dict(values)})
        return keywords

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        try:
            return super()._bind(args, kwargs)
        except ArgumentError as error:
            if any(f"'{name}'" in error.message for name in self._tuned - kwargs.keys()):
                error.remedy = f"nothing is tuned here, so pass a configuration, such as **{self._name}.best(...)"
            raise

    def _values(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
        return self._bind(args, {name: x for name, x in keywords.items() if name not in LAUNCH_KEYWORDS})

    def _check(self, kwargs: dict[str, Any]) -> None:
        hints = self._definition.hints
        for name in sorted(self._tuned):
            if name != "units" and (name not in hints or hints[name].kind != "comptime"):
                raise ArgumentError(f"a configuration sets '{name}', which is no Comptime parameter of '{self._name}'")
            if name in kwargs:
                raise ArgumentError(
                    f"'{name}' is tuned", f"leave it out, or call {self._name}.kernel with numbers for its grid"
                )

    def best(self, *args: Any, **kwargs: Any) -> Config:
        """The configuration that this call would use. Nothing is written to its arguments."""
        self._check(kwargs)
        values, operands, labels = self._values(args, {**kwargs, **self._configs[0]}), list[Any](), list[Any]()
        for at, hint, name in self._hints:
            flatten(values[at], hint, name, [], operands)
            labels += [_label(values[at])] if hint.kind == "comptime" else []
        for given in operands:
            if is_tensor(given):
                labels.append((given[0].dtype.name, given[0].unit_axis, *map(int.bit_length, given[0].shape)))
            elif isinstance(given, int | np.integer):
                labels.append(int(given).bit_length())
        device = device_for(operands, kwargs.get("device"))
        if (config := self._chosen.get(key := (device, *labels))) is None:
            if len(self._chosen) >= _MAX_CHOICES:
                self._chosen.clear()
            config = self._chosen[key] = self._recall(device, labels, args, kwargs)
        return dict(config)

    def _recall(self, device: Device, labels: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Config:
        if device.name == "interpret":
            return self._configs[0]
        hardware = str(device.machine), device.gpu.info["name"] if device.is_gpu else thread_count()
        source, configs = ast.dump(self._definition.source.tree), [_label([*c.items()]) for c in self._configs]
        name = f"{cache.key_of(source, configs, hardware, labels)}.json"
        with contextlib.suppress(OSError, ValueError):
            return self._configs[configs.index(json.loads(cache.read(name)))]
        fastest = self._race(args, kwargs)
        cache.write(name, json.dumps(configs[fastest]).encode())
        return self._configs[fastest]

    def _race(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """A configuration that does not compile, or does not fit the device, is passed over."""
        times, failures, is_watched = dict[int, float](), list[RudacError](), sys.stderr and sys.stderr.isatty()
        try:
            for at, config in enumerate(self._configs):
                if is_watched:
                    print(f"\rrudac: tuning {self._name}, {at + 1} of {len(self._configs)}", end="", file=sys.stderr)
                try:
                    times[at] = self._time(args, self._keywords(config, args, kwargs))
                except (ArgumentError, CompileError, DeviceError) as error:
                    failures.append(error)
        finally:
            if is_watched:
                print("\r\x1b[K", end="", file=sys.stderr)
        if not times:
            raise failures[0]
        return min(times, key=times.__getitem__)

    def _time(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> float:
        """Each run works on fresh copies of the `Mut` arguments. The best is what other processes disturb least."""
        cubes, units, elements, device = map(keywords.get, LAUNCH_KEYWORDS)
        launcher, given = self._prepare(self._values(args, keywords), units, elements, device)
        operands, written = list(given), [at for at, p in enumerate(launcher.signature.parameters) if p.mutable]

        def refresh() -> None:
            for at in written:
                operands[at] = _copy(given[at])

        return benchmark(lambda: launcher(operands, cubes, elements), self._seconds, setup=refresh).best

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.kernel(*args, **self._keywords(self.best(*args, **kwargs), args, kwargs))


def autotune(configs: Iterable[Config], *, seconds: float = 0.1) -> Callable[[Any], Tuned]:
    """Choose the fastest of `configs`, each a dict of comptime arguments and perhaps `units`, for each call.

    The choice is made once for each device, dtype and power of two of each size, and is kept on disk. Each
    configuration runs for about `seconds`, on copies of the `Mut` arguments. `cubes=` and `elements=` may be
    functions, which get a dict of all the arguments.
    """
    listed = list(configs) if isinstance(configs, Iterable) else []
    if not listed or not all(isinstance(config, Mapping) for config in listed):
        raise ArgumentError("rd.autotune needs a list of dicts", 'write @rd.autotune([{"size": 64}, {"size": 128}])')
    return lambda kernel: Tuned(kernel, [dict(config) for config in listed], seconds)
