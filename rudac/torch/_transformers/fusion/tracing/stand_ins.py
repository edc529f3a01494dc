"""What a model's code is given while it is traced. Each stand-in either records a use, or gives the trace up."""

import operator
from collections.abc import Callable
from typing import NoReturn

import torch

from rudac.torch._transformers.fusion.graph import TensorValue, Value
from rudac.torch._transformers.fusion.sizes import Extent, Untraceable, give_up_unless, product, quotient
from rudac.torch._transformers.fusion.tracing.recorder import Recorder

#: The code may branch on an argument of these types, so each value has its own trace.
CONSTANTS = type(None), bool, float, str, torch.dtype


def _give_up(*_: object, **__: object) -> NoReturn:
    raise Untraceable


class Opaque:
    """A value that the code may only pass on, or compare with None."""

    def __init__(self, value: Value) -> None:
        self._value = value

    # Python would answer these for any object. `isinstance` asks for `__class__`.
    __bool__ = __eq__ = __ne__ = __hash__ = __str__ = __getattr__ = _give_up
    __class__ = property(_give_up)

    def __setattr__(self, name: str, value: object) -> None:
        give_up_unless(name == "_value" and name not in vars(self))
        vars(self)[name] = value


class Traced(torch.Tensor):
    """A tensor. Every use of it goes through the tracing mode."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    _value: Value
    #: For an argument that has not been looked at, and so has no guards: the real one, and its first static axis.
    _unseen: tuple[torch.Tensor, int] | None

    def __new__(cls, value: Value, unseen: tuple[torch.Tensor, int] | None = None) -> "Traced":
        with torch._C.DisableTorchFunction():
            traced = torch.Tensor._make_subclass(cls, torch.empty(0, device="meta"))
        traced._value, traced._unseen = value, unseen
        return traced


def _comparison(compare: Callable[[int, int], bool]) -> Callable[["Size", object], bool]:
    return lambda size, other: size.recorder.compare(compare, size.extent, extent_of(other))


class Size:
    """A size that may differ in a later call."""

    def __init__(self, extent: Extent, recorder: Recorder) -> None:
        self.extent = extent
        self.recorder = recorder

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __hash__ = __str__ = _give_up
    __class__ = property(lambda _: int)

    def __bool__(self) -> bool:
        return self != 0

    def __mul__(self, other: object) -> "Size | int":
        return size_of(product([self.extent, extent_of(other)]), self.recorder)

    __rmul__ = __mul__

    def __floordiv__(self, other: object) -> "Size | int":
        return size_of(quotient(self.extent, extent_of(other)), self.recorder)

    def __add__(self, other: object) -> "Size":
        give_up_unless(extent_of(other) == Extent(0))
        return self

    __radd__ = __sub__ = __add__

    @classmethod
    def __torch_function__(cls, *_: object) -> NoReturn:
        """Having this makes torch take it for an integer. The tracing mode is asked first."""
        raise Untraceable


def extent_of(size: object) -> Extent:
    if type(size) is Size:
        return size.extent
    if type(size) is not int:
        raise Untraceable
    return Extent(size)


def size_of(extent: Extent, recorder: Recorder) -> Size | int:
    return Size(extent, recorder) if extent.symbols else extent.factor


def tensor_value(tensor: torch.Tensor, recorder: Recorder) -> TensorValue:
    if type(tensor) is not Traced:
        return recorder.weight(tensor)
    if tensor._unseen is not None:
        tensor._value, tensor._unseen = recorder.argument(tensor._value, *tensor._unseen), None
    if not isinstance(tensor._value, TensorValue):
        raise Untraceable
    return tensor._value


def unwrapped(tree: object, recorder: Recorder, looks: bool = False) -> object:
    """The values and extents that the stand-ins in a tree are for. With `looks`, each tensor has a shape."""
    kind = type(tree)
    if isinstance(tree, Opaque):
        give_up_unless(not looks)
        return tree._value
    if kind is Size:
        return extent_of(tree)
    if type(tree) is Traced and not looks:
        return tree._value
    if isinstance(tree, torch.Tensor):
        return tensor_value(tree, recorder)
    if isinstance(tree, tuple | list):
        give_up_unless(kind in (tuple, list, torch.Size))
        return (list if kind is list else tuple)(unwrapped(part, recorder, looks) for part in tree)
    if type(tree) is dict:
        return {name: unwrapped(part, recorder, looks) for name, part in tree.items()}
    if isinstance(tree, slice):
        give_up_unless(looks)
        return slice(*[unwrapped(part, recorder, looks) for part in (tree.start, tree.stop, tree.step)])
    give_up_unless(kind in (*CONSTANTS, int, torch.device, type(...)))
    return tree


def wrapped(tree: object, recorder: Recorder) -> object:
    """The reverse, for what a torch function returns."""
    if isinstance(tree, Extent):
        return size_of(tree, recorder)
    if isinstance(tree, tuple):
        return tuple(wrapped(part, recorder) for part in tree)
    if isinstance(tree, Value):
        return Traced(tree) if isinstance(tree, TensorValue) else Opaque(tree)
    return tree
