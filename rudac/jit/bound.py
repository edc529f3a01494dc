"""What `.bind` returns: a kernel or a program with some of its arguments, which are checked and imported once."""

import inspect
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from rudac.dsl.declare.definitions import LAUNCH_KEYWORDS, Definition
from rudac.dsl.declare.hints import Hint
from rudac.dsl.state.fingerprints import can_change, fingerprint, is_frozen_dataclass
from rudac.dsl.state.guards import Guards
from rudac.errors import ArgumentError
from rudac.jit.arguments import Arguments, flatten, launch_key, members, settled
from rudac.jit.variants import MAX_VARIANTS, PinTest, Variant, pin_test
from rudac.runtime.calls.direct import Run
from rudac.runtime.calls.watch import Watch
from rudac.runtime.devices import Device
from rudac.runtime.interop import torch_compile


class Prepare(Protocol):
    """Finds or compiles the variant for a value of each parameter. It also returns the run-time arguments."""

    def __call__(
        self, values: tuple[object, ...], units: object, elements: object, device: str | Device | None
    ) -> tuple[Variant, list[object]]: ...


class Partial:
    """It passes the bound arguments on in each call. That is for a function whose own Python has to see them all."""

    def __init__(
        self,
        function: Callable[..., object],
        definition: Definition,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> None:
        self._function = function
        self._definition = definition
        self._keywords: dict[str, Any] = {name: kwargs[name] for name in LAUNCH_KEYWORDS if name in kwargs}
        named = {name: value for name, value in kwargs.items() if name not in self._keywords}
        try:
            self._given: dict[str, object] = definition.signature.bind_partial(*args, **named).arguments
        except TypeError as error:
            raise ArgumentError(f"cannot bind the arguments of '{definition.name}': {error}") from None
        free = [parameter for name, parameter in definition.signature.parameters.items() if name not in self._given]
        self.__signature__ = inspect.Signature(free)

    def __repr__(self) -> str:
        return f"<{self._definition.name}, with {', '.join([*self._given, *self._keywords]) or 'nothing'} bound>"

    def _call_anew(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[list[object], dict[str, object]]:
        """The bound arguments and these, as the function itself takes them."""
        self._refuse_bound(kwargs)
        keywords = {name: kwargs[name] for name in LAUNCH_KEYWORDS if name in kwargs}
        named = {name: value for name, value in kwargs.items() if name not in keywords}
        try:
            given = self._given | self.__signature__.bind_partial(*args, **named).arguments
        except TypeError as error:
            raise ArgumentError(f"{self!r}: {error}") from None
        merged = inspect.BoundArguments(self._definition.signature, given)
        return list(merged.args), merged.kwargs | self._keywords | keywords

    def _refuse_bound(self, kwargs: Mapping[str, object]) -> None:
        for name in kwargs:
            if name in self._given or name in self._keywords:
                raise ArgumentError(f"'{name}' is already bound", f"call {self._definition.name}.bind again")

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        positional, named = self._call_anew(args, kwargs)
        return self._function(*positional, **named)

    def bind(self, /, *args: object, **kwargs: object) -> "Partial":
        """Bind more arguments."""
        positional, named = self._call_anew(args, kwargs)
        return self._function.bind(*positional, **named)  # type: ignore[attr-defined]


class _Entry(NamedTuple):
    """A variant, with the bound arguments in place."""

    guards: Guards
    run: Run
    #: It takes the operands that are not bound.
    has_pinned_values: PinTest | None


def _watch_parts(value: object, hint: Hint, name: str, watch: Watch) -> None:
    if settled(value, hint).kind in ("tensor", "scalar") or value is None:
        return
    parts = members(value, hint, name)
    if parts is None:
        if can_change(value) or is_frozen_dataclass(value):
            watch.add_result(partial(fingerprint, value))
        return
    if isinstance(value, list):
        watch.add_container(value)
    elif not isinstance(value, tuple):
        watch.add_container(vars(value).values())
    for part in parts:
        _watch_parts(*part, watch)


class Bound(Partial):
    """If a bound list, struct or torch tensor has changed, a call binds them all again."""

    def __init__(
        self,
        function: Callable[..., object],
        definition: Definition,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        prepare: Prepare,
    ) -> None:
        super().__init__(function, definition, args, kwargs)
        self._prepare = prepare
        self._arguments = Arguments(definition, list(self.__signature__.parameters))
        self._launch = tuple(map(self._keywords.get, LAUNCH_KEYWORDS))
        self._state = self._start()

    def __reduce__(self) -> tuple[object, ...]:
        positional, named = self._call_anew((), {})
        return _bind_again, (self._function, positional, named)

    def _start(self) -> tuple[Watch, dict[Hashable, tuple[_Entry, ...]]]:
        watch = Watch()
        operands: list[object] = []
        for name, value in self._given.items():
            _watch_parts(value, self._definition.hints[name], name, watch)
            flatten(value, self._definition.hints[name], name, [], operands)
        watch.add_operands(operands)
        return watch, {}

    def __call__(
        self,
        /,
        *args: object,
        cubes: object = None,
        units: object = None,
        elements: object = None,
        device: Any = None,
        **kwargs: object,
    ) -> Any:
        if torch_compile.is_compiling():
            keywords = {"cubes": cubes, "units": units, "elements": elements, "device": device}
            return torch_compile.outside_graph(self.__call__, *args, **keywords, **kwargs)
        if self._keywords:
            cubes, units, elements, device = self._with_bound_keywords(cubes, units, elements, device)
        watch, entries = self._state
        if not watch.is_unchanged():
            watch, entries = self._state = self._start()
        try:
            parts, operands = self._arguments.split(*args, **kwargs)
        except TypeError:
            self._refuse_bound(kwargs)
            self._arguments.values(args, kwargs)
            raise
        key = launch_key(units, elements, device), *parts
        for guards, run, has_pinned_values in entries.get(key, ()):
            if (not has_pinned_values or has_pinned_values(operands)) and guards.hold():
                return run(operands, cubes, elements)

        entry = self._make_entry(self._arguments.values(args, kwargs), units, elements, device)
        if sum(map(len, list(entries.values()))) >= MAX_VARIANTS:
            entries.clear()
        entries[key] = entry, *(other for other in entries.get(key, ()) if other.guards.hold())
        return entry.run(operands, cubes, elements)

    def _with_bound_keywords(self, *given: object) -> tuple[Any, ...]:
        if given == (None, None, None, None):
            return self._launch
        keywords = {name: value for name, value in zip(LAUNCH_KEYWORDS, given, strict=True) if value is not None}
        self._refuse_bound(keywords)
        return tuple(map((self._keywords | keywords).get, LAUNCH_KEYWORDS))

    def _make_entry(
        self, free: tuple[object, ...], units: object, elements: object, device: str | Device | None
    ) -> _Entry:
        given = self._given | dict(zip(self.__signature__.parameters, free, strict=True))
        hints = self._definition.hints
        variant, operands = self._prepare(tuple(given[name] for name in hints), units, elements, device)
        parameters = variant.launcher.signature.parameters
        # A run-time parameter's name starts with that of the argument that it is part of.
        owners = [re.split(r"[.\[]", parameter.name)[0] for parameter in parameters]
        fixed = {at: operands[at] for at, owner in enumerate(owners) if owner in self._given}
        others = [at for at in range(len(parameters)) if at not in fixed]
        pins = [pin._replace(position=others.index(pin.position)) for pin in variant.pins if pin.position not in fixed]
        return _Entry(variant.guards, variant.launcher.bind(fixed), pin_test(pins, [parameters[at] for at in others]))


def _bind_again(function: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    return function.bind(*args, **kwargs)
