"""The types that users write in annotations.

The public members of `Tile` and `Tensor` are the attributes that tiles and tensors have in traced code. To look one up,
the tracer wraps the value in the class.
"""

import math
from collections.abc import Iterator
from types import GenericAlias
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeAlias, TypeVar

from rudac.dsl.values import accesses, shapes, tensors, tiles
from rudac.dsl.values.comptime import as_dtype
from rudac.dsl.values.conversion import cast, convert
from rudac.dsl.values.kinds import Receiver, Shape, TensorView, rank_error
from rudac.dsl.values.operators import product
from rudac.dsl.values.promotion import sum_dtype
from rudac.ir.core import Value
from rudac.ir.dtypes import BOOL

T = TypeVar("T")
E = TypeVar("E", covariant=True)

#: What a type checker is told of a value in a kernel whose type only tracing decides: a number of some type, a tile or
#: a tensor. It has to accept any use of one. It is for public signatures, and for code written in the language.
Dynamic: TypeAlias = Any

Axis = int | tuple[int, ...] | None

MUT_MARKER = "rudac.Mut"
COMPTIME_MARKER = "rudac.Comptime"
Mut = Annotated[T, MUT_MARKER]
Comptime = Annotated[T, COMPTIME_MARKER]

if TYPE_CHECKING:
    Float = float
    Integer = int
else:

    class Float:
        """The bound of a `TypeVar` that stands for any float type."""

    class Integer:
        """The bound of a `TypeVar` that stands for any integer type."""


def as_declared(value: object) -> Dynamic:
    """Return a traced value under the type that users know it by, such as a `Value` as a `Tile`."""
    return value


class NumberMethods(Receiver):
    """What scalars have in common with tiles."""

    def __init__(self, value: Value) -> None:
        self._value = value

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape

    @property
    def dtype(self) -> Dynamic:
        return self._value.dtype

    def astype(self, dtype: object) -> Dynamic:
        return cast(self._value, as_dtype(dtype))


class Tile(NumberMethods, Generic[E]):
    """A fixed-shape tensor that a cube holds as a value. Operators, indexing and broadcasting follow NumPy."""

    def __class_getitem__(cls, dtype: object) -> GenericAlias:
        return GenericAlias(cls, dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Dynamic:
        return self.transpose()

    def transpose(self, *axes: object) -> Dynamic:
        """The tile with its axes in the given order, or reversed."""
        return tiles.transpose(self._value, shapes.permutation(axes, self.ndim))

    def swapaxes(self, axis1: int, axis2: int) -> Dynamic:
        return tiles.transpose(self._value, shapes.swapped(axis1, axis2, self.ndim))

    def squeeze(self, axis: Axis = None) -> Dynamic:
        """The tile without these axes, which must have size 1, or without all that have."""
        return tiles.squeeze(self._value, axis)

    def ravel(self) -> Dynamic:
        return self.reshape(-1)

    def flatten(self) -> Dynamic:
        return self.reshape(-1)

    def reshape(self, *shape: object) -> Dynamic:
        """The same elements, in C order, in another shape. One size may be -1."""
        return shapes.reshape(self._value, tiles.infer_shape(self._value, shapes.spread_arguments(shape)))

    def sum(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        return tiles.reduce("add", convert(self._value, sum_dtype(self.dtype)), axis, keepdims)

    def prod(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        return tiles.reduce("mul", convert(self._value, sum_dtype(self.dtype)), axis, keepdims)

    def mean(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        """For integers it has the type that `/` gives them."""
        return tiles.mean(self._value, axis, keepdims)

    def var(self, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> Dynamic:
        return tiles.variance(self._value, axis, ddof, keepdims, is_root=False)

    def std(self, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> Dynamic:
        return tiles.variance(self._value, axis, ddof, keepdims, is_root=True)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Dynamic:
        """The index of the first maximum, or of the first NaN."""
        return tiles.arg_extreme("max", self._value, axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Dynamic:
        """The index of the first minimum, or of the first NaN."""
        return tiles.arg_extreme("min", self._value, axis, keepdims)

    def max(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        return tiles.reduce("max", self._value, axis, keepdims)

    def min(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        return tiles.reduce("min", self._value, axis, keepdims)

    def any(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        return tiles.reduce("max", convert(self._value, BOOL), axis, keepdims)

    def all(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        return tiles.reduce("min", convert(self._value, BOOL), axis, keepdims)

    if TYPE_CHECKING:
        # The tracer handles operators itself. These tell type checkers that they exist.
        def __getitem__(self, key: object) -> Dynamic: ...
        def __setitem__(self, key: object, value: object) -> None: ...
        def __len__(self) -> int: ...
        def __iter__(self) -> Iterator[Dynamic]: ...
        def __neg__(self) -> "Tile[E]": ...
        def __add__(self, other: Dynamic) -> "Tile[Dynamic]": ...
        def __eq__(self, other: object) -> Dynamic: ...

        __pos__ = __abs__ = __invert__ = __neg__
        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __matmul__ = __add__
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __add__
        __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __lt__ = __le__ = __gt__ = __ge__ = __add__
        __ne__ = __eq__


class Tensor(Receiver, Generic[E]):
    """An argument's memory, with the argument's rank. Indexing gives an element or a view, and never copies."""

    def __init__(self, tensor: TensorView) -> None:
        self._tensor = tensor

    def __class_getitem__(cls, dtype: object) -> GenericAlias:
        return GenericAlias(cls, dtype)

    @property
    def shape(self) -> tuple[Dynamic, ...]:
        """The sizes, which are run-time values. `rd.static` specialises on one."""
        shape = Shape(self._tensor.sizes)
        shape.tensor = self._tensor
        return shape

    @property
    def dtype(self) -> Dynamic:
        return self._tensor.dtype

    @property
    def ndim(self) -> int:
        return self._tensor.rank

    @property
    def size(self) -> Dynamic:
        return product(self._tensor.sizes)

    @property
    def T(self) -> "Tensor[E]":
        return self.transpose()

    @property
    def mT(self) -> "Tensor[E]":
        """The view with its last two axes swapped."""
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def transpose(self, *axes: object) -> Dynamic:
        """The view with its axes in the given order, or reversed."""
        if len(axes) > 1 and len(axes) != self.ndim:
            raise rank_error(self._tensor, f"an order of {len(axes)} axes")
        return tensors.permute(self._tensor, shapes.permutation(axes, self.ndim))

    def swapaxes(self, axis1: int, axis2: int) -> Dynamic:
        """The view with these two axes swapped."""
        return tensors.permute(self._tensor, shapes.swapped(axis1, axis2, self.ndim))

    def load(self, offsets: object, shape: object, fill: object = 0) -> Tile[E]:
        """The tile of `shape` whose first element is at `offsets`. What lies outside this view reads as `fill`."""
        return as_declared(accesses.load(self._tensor, offsets, shape, fill))

    def store(self, offsets: object, tile: Tile[object], mask: object = None) -> None:
        """Write a tile at `offsets`, except where it lies outside this view or `mask` is false."""
        accesses.store(self._tensor, offsets, tile, mask)

    def gather(self, rows: object, fill: object = 0) -> Tile[E]:
        """The tile `x[rows]`; a row outside this view reads as `fill`. Specialises on the sizes of a row.

        `rows` is a tile of indices, or a tuple of them, one for each leading axis, which broadcast together.
        """
        return as_declared(accesses.gather(self._tensor, rows, fill))

    def scatter(self, rows: object, tile: object, mask: object = None) -> None:
        """`x[rows] = tile`, for rows that all differ. It is clipped as `store` is."""
        accesses.scatter(self._tensor, rows, tile, mask)

    def scatter_add(self, rows: object, tile: object, mask: object = None) -> None:
        """Add to `x[rows]` atomically, so rows may repeat. It is clipped as `store` is."""
        accesses.scatter(self._tensor, rows, tile, mask, "add")

    def atomic_add(self, offsets: object, tile: Tile[object], mask: object = None) -> None:
        """Like `store`, but it adds to each element, atomically."""
        accesses.update(self._tensor, offsets, tile, mask, "add")

    def atomic_min(self, offsets: object, tile: Tile[object], mask: object = None) -> None:
        """Like `store`, but it keeps the lesser of each pair, atomically."""
        accesses.update(self._tensor, offsets, tile, mask, "min")

    def atomic_max(self, offsets: object, tile: Tile[object], mask: object = None) -> None:
        """Like `store`, but it keeps the greater of each pair, atomically."""
        accesses.update(self._tensor, offsets, tile, mask, "max")

    if TYPE_CHECKING:

        def __getitem__(self, key: object) -> Dynamic: ...
        def __setitem__(self, key: object, value: object) -> None: ...
        def __len__(self) -> int: ...
        # In a program, tensors also have NumPy's operators, and the methods of `ProgramTensor`.
        def __getattr__(self, name: str) -> Dynamic: ...
        def __add__(self, other: Dynamic) -> "Tensor[Dynamic]": ...
        def __neg__(self) -> "Tensor[E]": ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __floordiv__ = __mod__ = __pow__ = __matmul__ = __and__ = __or__ = __xor__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __add__


class Array(Tensor[E]):
    """An argument of any rank, seen as one axis in C order."""
