"""The type that ops compute in, and accurate forms of the sigmoid."""

import rudac.language as rd
from rudac.language import f32, f64
from rudac.ops._common.types import FloatType, ScalarOrTile


@rd.func
def compute_type(*dtypes: FloatType) -> FloatType:
    """The type of the arithmetic on inputs of these types."""
    return f64 if f64 in dtypes else f32


@rd.func
def times_sigmoid(x: ScalarOrTile, z: ScalarOrTile) -> ScalarOrTile:
    """x * sigmoid(z), in a quarter fewer operations than with `rd.sigmoid`. If exp overflows, it rightly gives 0."""
    return x / (1 + rd.exp(-z))


@rd.func
def sigmoid_and_derivative(z: ScalarOrTile) -> tuple[ScalarOrTile, ScalarOrTile]:
    """The derivative is not computed as s (1 - s), which loses all its digits as s nears 1."""
    small = rd.exp(-abs(z))
    large = 1 / (1 + small)
    return rd.where(z >= 0, large, small * large), small * large * large


@rd.func
def silu_and_derivative(z: ScalarOrTile) -> tuple[ScalarOrTile, ScalarOrTile]:
    sigmoid, derivative = sigmoid_and_derivative(z)
    return z * sigmoid, sigmoid + z * derivative
