"""What every random kernel imports: functions that keep its arithmetic exact, and its inputs."""

import numpy as np

import rudac as rd
from rudac import bf16, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64  # noqa: F401

UNSIGNED = {8: u8, 16: u16, 32: u32, 64: u64}


@rd.func
def normal(x):
    """0 for what is under 1/16. A sum of what is left is never denormal, even in f16, and fuses with nothing."""
    return rd.where(abs(x) < 0.0625, 0, x)


@rd.func
def small(x, dtype):
    """A whole number under 16. Every type holds these, and every float their products."""
    return (rd.cast(x, i32) & 15).astype(dtype)


@rd.func
def coarse(x, dtype):
    """A multiple of 1/16. For the few arguments that the maths functions get, no error of theirs changes which."""
    return (rd.floor(x * 16 + 0.37) / 16).astype(dtype)


@rd.func
def compose(earlier, later):
    """It is associative, as its integers wrap, but its order matters."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@rd.func
def steps(tile):
    return tile.astype(u32) * 2 + 1, tile.astype(u32) + 1


@rd.func
def bits(x):
    """The language leaves open which NaN an operation gives, and which zero is the greater."""
    return rd.bitcast(rd.where((x != x) | (x == 0), 1.5, x), UNSIGNED[x.dtype.bits])


@rd.func
def digest(x):
    """A u32 under 16 that depends on every bit."""
    wide = (bits(x) if x.dtype.is_float else x).astype(u64)
    return (wide.astype(u32) + (wide >> 32).astype(u32) * 40503) * 2654435761 >> 28


@rd.func
def search(x, start, wanted):
    for i in range(start, len(x), 3):
        if x[i] % 4 == wanted % 4:
            return i
    return start


def numpy_type(dtype):
    return np.dtype(bool) if dtype is bool else dtype.numpy


def smalls(seed, shape, dtype):
    return np.random.default_rng(seed).integers(0, 2 if dtype is bool else 16, shape).astype(numpy_type(dtype))


def extremes(seed, shape, dtype):
    """Ordinary values, mixed with those at the edges of this type and of the types that it may be cast to."""
    if dtype is bool:
        return smalls(seed, shape, bool)
    numbers = np.random.default_rng(seed)
    powers = [sign * 2**power for power in (7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64) for sign in (1, -1)]
    edges = [power + step for power in (0, *powers) for step in (-1, 0, 1)]
    if dtype.is_integer:
        edges = np.array([edge for edge in edges if dtype.min <= edge <= dtype.max], dtype.numpy)
        anything = numbers.integers(dtype.min, dtype.max, shape, dtype.numpy)
        ordinary = numbers.integers(-9, 40, shape).astype(dtype.numpy)
    else:
        ties = [1 + 2.0**-power + nudge for power in (8, 11, 24) for nudge in (0, 2.0**-40)]
        edges = np.array([*map(float, edges), *ties, 65504, 65520, 3e38, 1e308, *[np.nan, np.inf, -np.inf, 0] * 4])
        anything = numbers.choice([-1, 1], shape) * 2 ** numbers.uniform(-3, 14, shape)
        ordinary = numbers.integers(-20, 40, shape) / 4
    with np.errstate(over="ignore"):
        sources = [source.astype(dtype.numpy) for source in (ordinary, anything, numbers.choice(edges, shape))]
    which = numbers.integers(0, 3, shape)
    return np.where(which == 0, sources[0], np.where(which == 1, *sources[1:]))
