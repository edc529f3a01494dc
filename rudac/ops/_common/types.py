"""Type aliases for the ops.

The tracer reads annotations too. It checks an argument against `Tensor[...]` or `Tile[...]`, converts one to a scalar
type, and makes a tensor read-only unless it is `Mut`. It passes on whatever is annotated with a union as it is.
"""

from typing import Any, TypeAlias

from rudac.language import Float, Mut, Tensor

#: A tensor of any element type.
AnyTensor = Tensor[Any]

#: A tensor that stays writable if it was, for a function that returns a view of its argument.
View = AnyTensor | Mut[AnyTensor]

#: A float dtype, such as `rd.f32`, which type checkers know as `float`.
FloatType = type[Float]

#: A float scalar or a tile of them. Type checkers know a scalar as `float`, which lacks `.dtype`, so no union will do.
ScalarOrTile: TypeAlias = Any
