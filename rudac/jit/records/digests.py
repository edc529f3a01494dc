"""Digests of Python objects. Unlike fingerprints they hold no address, so they are equal between processes."""

import contextlib
import enum
import hashlib
import math
import struct
from abc import ABCMeta
from types import FunctionType, ModuleType

import numpy as np

from rudac.dsl.declare.definitions import Decorated
from rudac.dsl.entry import Input
from rudac.jit.records import library
from rudac.jit.records.anatomy import SHOWN_TYPES, Unprovable, dissect, is_generated

#: What Python adds to a class when it is first needed.
_LAZY_MEMBERS = ("__slotnames__", "__annotations__", "__annotations_cache__")
#: The classes of the values that `Digest.objects` leaves out, or of those that the tracer makes.
_BUILTIN_CLASSES = (bool, int, float, str, bytes, tuple, list, dict)
#: A guard takes about as long over one item of a container as over so many bytes of an array.
_ITEM_BYTES = 256
#: Outlines are made of tuples too, and those cost a guard nothing.
_SHORT_TUPLE = 256


class Digest:
    """The digest of a series of values.

    Each object gets a number when it is first met, and stands for itself by that number afterwards. A module, a
    function, a class or a mutable instance is only outlined, since a trace reads what is inside it by name.
    """

    def __init__(self) -> None:
        self.objects: list[object] = []
        #: The run-time arguments, in the order of the signature's parameters.
        self.inputs: list[Input] = []
        #: How many more bytes of arrays and containers it may take.
        self.allowance = math.inf
        #: By `id`. A module's dict has a number as a namespace, and another if its contents are taken too.
        self._numbers: dict[tuple[int, bool], int] = {}
        self._tokens: list[str] = []

    def number_of(self, value: object, as_namespace: bool = False) -> int | None:
        return self._numbers.get((id(value), as_namespace))

    def hex(self) -> str:
        return hashlib.sha256("\n".join([*self._tokens, self._virtual_bases()]).encode()).hexdigest()

    def add(self, value: object) -> None:
        kind = type(value)
        if kind in SHOWN_TYPES:
            self._tokens.append(ascii(value))
        elif type(value) is int:
            self._tokens.append(hex(value))
        elif kind is float:
            self._tokens.append(f"float {struct.pack('d', value).hex()}")
        elif type(value) is tuple:
            self._tokens.append(f"tuple {len(value)}")
            if len(value) > _SHORT_TUPLE:
                self._spend(_ITEM_BYTES * len(value))
            for item in value:
                self.add(item)
        elif type(value) is Input:
            self.inputs.append(value)
            self._tokens.append(ascii(value.parameter))
        elif self._is_new(value):
            self.add(self._outline(value))

    def _is_new(self, value: object, as_namespace: bool = False) -> bool:
        """Add the object's number, which it gets now if it has none."""
        number = self._numbers.setdefault((id(value), as_namespace), len(self.objects))
        self._tokens.append(f"#{number}")
        if number < len(self.objects):
            return False
        self.objects.append(value)
        return True

    def _outline(self, value: object) -> object:
        if isinstance(value, FunctionType):
            self._is_new(value.__globals__, as_namespace=True)
        elif type(value) is ModuleType:
            self._is_new(vars(value), as_namespace=True)
            return "module", vars(value).get("__name__")
        if name := library.name_of(value):
            return name
        if isinstance(value, FunctionType):
            return "function", value.__globals__.get("__name__"), value.__name__, value.__qualname__, value.__code__
        if isinstance(value, Decorated):
            return "decorated", vars(value).get("__name__"), value._definition.role, value._definition.function
        if isinstance(value, type):
            return _outline_of_class(value)
        if isinstance(value, list | dict | set):
            self._spend(_ITEM_BYTES * len(value))
        data, parts = dissect(value)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            self._spend(value.nbytes)
            data = data, hashlib.sha256(value.tobytes()).digest()
        return type(value), data, parts

    def _spend(self, size: int) -> None:
        self.allowance -= size
        if self.allowance < 0:
            raise Unprovable("guarding so much would slow every call")

    def _virtual_bases(self) -> str:
        """`isinstance` also follows what has been registered with an abstract class, and that is in no class's dict."""
        classes = [value for value in self.objects if isinstance(value, type)]
        answers = []
        for base in classes:
            if isinstance(base, ABCMeta):
                # A protocol may refuse the question.
                with contextlib.suppress(TypeError):
                    answers.append([issubclass(cls, base) for cls in (*_BUILTIN_CLASSES, *classes)])
        return repr(answers)


def _outline_of_class(cls: type) -> object:
    """What the tracer learns of a class without a guard."""
    if not library.is_library_class(type(cls)):
        raise Unprovable(f"{cls.__name__} has a metaclass")
    own = vars(cls)
    members = [
        (name, type(member).__name__, is_generated(member), library.name_of(member))
        for name, member in own.items()
        if name not in _LAZY_MEMBERS
    ]
    fields = [
        (field.name, field.init, field.repr, field.hash, field.compare, field.kw_only, field._field_type.name)
        for field in own.get("__dataclass_fields__", {}).values()
    ]
    return (
        (type(cls), cls.__module__, cls.__name__, cls.__qualname__, cls.__mro__[1:]),
        repr((members, fields, own.get("__dataclass_params__"))),
        tuple(own.get(name) for name in ("__parameters__", "_fields", "_is_protocol", "_is_runtime_protocol")),
        tuple(cls.__members__.items()) if isinstance(cls, enum.EnumType) else None,
    )
