"""Four everyday kernels: rotary embedding, layer norm with its backward pass, an int8 product, and a stencil."""

import numpy as np

import rudac as rd
from rudac import Comptime, Mut, Tensor, f32, i8

ROWS = 8


@rd.launch
def rotate(x: Tensor[f32], out: Mut[Tensor[f32]], size: Comptime[int]) -> None:
    first, batch = rd.CUBE_POS_X * ROWS, rd.CUBE_POS_Y
    angle = (first + rd.arange(ROWS))[:, None] * 10000.0 ** (rd.arange(0, size, 2) / -size)
    cos, sin = rd.cos(angle), rd.sin(angle)
    for head in range(x.shape[2]):
        tile = x[batch, :, head].load((first, 0), (ROWS, size))
        real, imaginary = tile[:, 0::2], tile[:, 1::2]
        turned = rd.stack((real * cos - imaginary * sin, real * sin + imaginary * cos), axis=-1)
        out[batch, :, head].store((first, 0), turned.reshape(ROWS, size))


@rd.program
def rope(x: Tensor[f32]) -> Tensor[f32]:
    """Turns neighbouring pairs of features. `x` is [batch, token, head, feature]."""
    rd.require(x.shape[3] % 2 == 0, "'x' must have an even number of features")
    out = rd.empty_like(x)
    rotate(x, out, rd.static(x.shape[3]), cubes=(rd.cdiv(x.shape[1], ROWS), len(x)))
    return out


@rd.func
def standardised(x, width):
    rows = x.load((rd.CUBE_POS * ROWS, 0), (ROWS, width))
    rows -= rows.mean(axis=1, keepdims=True)
    scale = rd.rsqrt((rows * rows).mean(axis=1, keepdims=True) + 1e-5)
    return rows * scale, scale


@rd.launch
def norm_rows(x: Tensor[f32], gain: Tensor[f32], bias: Tensor[f32], out: Mut[Tensor[f32]]) -> None:
    width = rd.static(len(gain))
    out.store((rd.CUBE_POS * ROWS, 0), standardised(x, width)[0] * gain.load(0, width) + bias.load(0, width))


@rd.launch
def norm_gradients(dy: Tensor[f32], x: Tensor[f32], gain: Tensor[f32], dx: Mut[Tensor[f32]], sums: Mut[Tensor[f32]]):
    first, width = rd.CUBE_POS * ROWS, rd.static(len(gain))
    rows, scale = standardised(x, width)
    grads = dy.load((first, 0), (ROWS, width))
    sums[rd.CUBE_POS, 0].store(0, (grads * rows).sum(axis=0))
    sums[rd.CUBE_POS, 1].store(0, grads.sum(axis=0))
    grads *= gain.load(0, width)
    projection = (grads * rows).mean(axis=1, keepdims=True)
    dx.store((first, 0), (grads - grads.mean(axis=1, keepdims=True) - rows * projection) * scale)


@rd.program
def layer_norm(x: Tensor[f32], gain: Tensor[f32], bias: Tensor[f32]) -> Tensor[f32]:
    rd.require(x.shape[1] == len(gain) == len(bias), "'gain' and 'bias' must be as long as a row of 'x'")
    out = rd.empty_like(x)
    norm_rows(x, gain, bias, out, cubes=rd.cdiv(len(x), ROWS))
    return out


@rd.program
def layer_norm_backward(dy: Tensor[f32], x: Tensor[f32], gain: Tensor[f32]):
    """The gradients of x, gain and bias. Each cube sums its own rows, and the program sums the cubes."""
    rd.require(dy.shape == x.shape == (len(x), len(gain)), "'dy' and 'x' must have rows as long as 'gain'")
    dx, sums = rd.empty_like(x), rd.empty((rd.cdiv(len(x), ROWS), 2, len(gain)), f32)
    norm_gradients(dy, x, gain, dx, sums, cubes=len(sums))
    return dx, sums[:, 0].sum(axis=0), sums[:, 1].sum(axis=0)


@rd.launch
def multiply(x: Tensor[f32], weights: Tensor[i8], scales: Tensor[f32], out: Mut[Tensor[f32]], group: Comptime[int]):
    top, left = rd.CUBE_POS_Y * 64, rd.CUBE_POS_X * 64
    total = rd.zeros((64, 64))
    for at in range(len(scales)):
        block = weights.load((at * group, left), (group, 64)) * scales[at].load(left, 64)
        total += x.load((top, at * group), (64, group)) @ block
    out.store((top, left), total)


@rd.program
def int8_matmul(x: Tensor[f32], weights: Tensor[i8], scales: Tensor[f32], group: Comptime[int]) -> Tensor[f32]:
    """Each column of the weights has a scale for every `group` rows."""
    depth, columns = weights.shape
    rd.require(x.shape[1] == depth and scales.shape == (rd.cdiv(depth, group), columns), "the shapes must agree")
    out = rd.empty((len(x), columns), f32)
    multiply(x, weights, scales, out, group, cubes=(rd.cdiv(columns, 64), rd.cdiv(len(x), 64)))
    return out


@rd.launch
def average_neighbours(heat: Tensor[f32], out: Mut[Tensor[f32]]) -> None:
    top, left = rd.CUBE_POS_Y * 16, rd.CUBE_POS_X * 128
    sides = (-1, 0), (1, 0), (0, -1), (0, 1)
    around = sum(heat.load((top + down, left + right), (16, 128)) for down, right in sides)
    out.store((top, left), (heat.load((top, left), (16, 128)) + around) / 5)


@rd.program
def diffuse(heat: Tensor[f32], steps: int) -> Tensor[f32]:
    """Each step averages an element with its four neighbours. Those outside are 0."""
    now, later = heat.copy(), rd.empty_like(heat)
    for _ in range(steps):
        average_neighbours(now, later, cubes=(rd.cdiv(heat.shape[1], 128), rd.cdiv(len(heat), 16)))
        now, later = later, now
    return now


def check(device: str = "cpu") -> None:
    """Compare each with NumPy in f64, on sizes that are not multiples of the tiles."""
    numbers = np.random.default_rng(0)

    def normal(*shape):
        return numbers.standard_normal(shape, np.float32)

    def agree(name, found, wanted):
        np.testing.assert_allclose(found, wanted, atol=1e-4)
        print(f"{name}: largest error {abs(found - wanted).max():.0e}")

    x = normal(2, 37, 3, 22)
    turns = np.exp(1j * np.arange(37)[:, None, None] * 10000.0 ** (np.arange(0, 22, 2) / -22))
    agree("rope", rope(x, device=device), (x.view(np.complex64) * turns).view(np.float64))

    x, dy, gain, bias = normal(37, 101), normal(37, 101), normal(101), normal(101)
    deviation = np.sqrt(x.var(1, np.float64, keepdims=True) + 1e-5)
    rows = (x - x.mean(1, np.float64, keepdims=True)) / deviation
    agree("layer norm", layer_norm(x, gain, bias, device=device), rows * gain + bias)
    jacobian = (np.eye(101) - (1 + rows[:, :, None] * rows[:, None]) / 101) / deviation[..., None]
    wanted = np.einsum("ri,rij->rj", dy * gain, jacobian), (dy * rows).sum(0), dy.sum(0, np.float64)
    for name, *pair in zip(("x", "gain", "bias"), layer_norm_backward(dy, x, gain, device=device), wanted, strict=True):
        agree(f"gradient of {name}", *pair)

    weights, scales = numbers.integers(-128, 128, (101, 71), np.int8), normal(4, 71) / 128
    dense = weights * scales.astype(np.float64).repeat(32, axis=0)[:101]
    agree("int8 product", int8_matmul(x, weights, scales, 32, device=device), x @ dense)

    heat = x.astype(np.float64)
    for _ in range(3):
        padded = np.pad(heat, 1)
        heat = (heat + padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]) / 5
    agree("stencil", diffuse(x, 3, device=device), heat)


if __name__ == "__main__":
    check()
