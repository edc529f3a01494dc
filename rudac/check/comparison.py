"""How a case runs code, and how it compares the results with a reference's."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

import rudac as rd
from rudac.check.references import Array, Differentiated

#: The exact value, and the plain algorithm's in f32.
Expectation: TypeAlias = tuple[Array, Array]


class Call(Protocol):
    """Runs a kernel, a program or an op on the device that is being checked, and returns its results."""

    def __call__(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> list[Array]: ...


Case: TypeAlias = Callable[[Call], None]


def as_list(returned: object) -> list[Array]:
    """What a function has returned, as a `Call` gives it."""
    if isinstance(returned, rd.ops.Quantized):
        returned = returned.words, returned.scales
    if returned is None:
        return []
    return [np.asarray(result) for result in (returned if isinstance(returned, tuple) else [returned])]


def normal(*shapes: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> list[Array]:
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def evaluate(
    function: Callable[..., Differentiated],
    arrays: Sequence[Array],
    grads: Sequence[Array],
    dtype: DTypeLike,
    **options: object,
) -> list[Array]:
    """The results in this type of arithmetic, and then the gradient of each array."""
    results, backward = function(*(np.array(x, dtype) for x in arrays), **options)
    found = [*results, *backward(*(np.array(grad, dtype) for grad in grads))]
    assert all(x.dtype == dtype for x in found)
    return [np.array(x, np.float64) for x in found]


def expectations(
    function: Callable[..., Differentiated], arrays: Sequence[Array], grads: Sequence[Array], **options: object
) -> list[Expectation]:
    exact, plain = (evaluate(function, arrays, grads, dtype, **options) for dtype in (np.float64, np.float32))
    return list(zip(exact, plain, strict=True))


def epsilon(dtype: DTypeLike) -> float:
    return 2**-7 if np.dtype(dtype).name == "bfloat16" else float(np.finfo(np.dtype(dtype).name).eps)


def assert_as_exact(
    results: Sequence[Array], expected: Sequence[Expectation], operands: DTypeLike = np.float64
) -> None:
    """At most twice the plain algorithm's error, which can be 0 by luck, and a few roundings of the largest value.

    `operands` is the type that the op rounds the sides of its products to.
    """
    for at, (found, (exact, plain)) in enumerate(zip(results, expected, strict=True)):
        if found.shape != exact.shape:
            raise AssertionError(f"result {at} has the shape {found.shape}, not {exact.shape}")
        wide = found.dtype == np.float64
        plain_error = abs(plain.astype(found.dtype).astype(np.float64) - exact).max(initial=0) * (2**-29 if wide else 1)
        rounding = max(8 * epsilon(np.float64 if wide else np.float32), 2 * epsilon(operands))
        error = abs(found.astype(np.float64) - exact).max(initial=0)
        allowed = 2 * plain_error + rounding * abs(exact).max(initial=0)
        if not error <= allowed:
            raise AssertionError(f"result {at} is off by {error:.3g}, and may be by {allowed:.3g}")


def assert_close(name: str, found: Array, wanted: Array, relative: float = 0, absolute: float = 0) -> None:
    """Without a tolerance they must be equal. A NaN matches a NaN."""
    if found.shape != wanted.shape:
        raise AssertionError(f"{name} has the shape {found.shape}, not {wanted.shape}")
    if found.dtype.kind in "iu":
        is_right = found == wanted
    else:
        with np.errstate(invalid="ignore"):
            is_right = np.isclose(found.astype(float), wanted.astype(float), relative, absolute, equal_nan=True)
    if not is_right.all():
        first = tuple(np.argwhere(~is_right)[0].tolist())
        raise AssertionError(
            f"{name} is wrong in {(~is_right).sum()} of {found.size} places:"
            f" at {list(first)} it is {found[first]}, not {wanted[first]}"
        )
