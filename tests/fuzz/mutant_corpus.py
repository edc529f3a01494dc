"""Valid kernels and programs that between them use the whole language. Each defines `subject`, and follows `HEADER`."""

import numpy as np

HEADER = """\
import math
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar
import numpy as np
import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, Tile, bf16, f16, f32, f64, i8, i32, i64, u8, u32, u64

F = TypeVar("F", bound=rd.Float)
SIZES = [2, 4]
TABLE = {"low": 1, "high": 3}
"""

TILE, UNIT, PROGRAM = {"cubes": 1}, {"cubes": 1, "units": 32}, {}


def arguments():
    """What every subject is called with."""
    x = np.arange(32, dtype=np.float32).reshape(4, 8)
    return x, np.zeros_like(x), np.arange(8, dtype=np.int32), 3


def subject_of(role, body, before=""):
    parameters = "x: Tensor[f32], out: Mut[Tensor[f32]], ids: Mut[Array[i32]], n: int"
    return f"{before}\n@rd.{role}\ndef subject({parameters}):{body}"


_SCALARS = """
    a, (b, *rest) = x[0, 1], (n, 2, 3.5)
    c: f64 = a * 2 - b / 3 + rest[-1] ** 2
    bits = (u32(n) << 2 | 1) ^ ~rd.bitcast(a, u32) >> 3 & 255
    quotient, remainder = divmod(n, 2)
    ids[0] = rd.mul_hi(ids[1], 7) + rd.cdiv(n, 2) % 5 + quotient // 2 + abs(-remainder) + int(c)
    out[0, 0] = min(a, c, 1) + max((bits, 2)) + float(n) + rd.cast(bits, f16) + pow(a, 0.5)
"""
_MATHS = """
    a = x[1, rd.CUBE_POS_X] + rd.CUBE_COUNT
    b = rd.fma(rd.exp(a), rd.log1p(a), rd.floor(a)) + rd.rsqrt(a) + rd.sigmoid(a) + math.sqrt(2)
    out[1, 0] = rd.where(rd.isnan(b) or not rd.isfinite(a), rd.minimum(a, 1), rd.tanh(b))
"""
_CONTROL = """
    total, count = 0.0, 0
    for i in range(1, x.shape[1], 2):
        if i == n or 0 < x[0, i] <= 1:
            continue
        elif i > 6 and count:
            break
        total += x[0, i] if i % 2 else -1
    while (count := count + 1) < n:
        total *= 2
    for j in reversed(range(n)):
        if total < 0:
            return
        out[j, 0] = total
"""
_COMPTIME = """
    width = rd.static(x.shape[1])
    rd.static_assert(width > 2 and x.dtype == f32, f"width {width:d} of {x.ndim!r}")
    parts = [k * 2 for k in rd.unroll(3) if k != 1] + [n]
    for at, (size, part) in enumerate(zip(SIZES, parts)):
        out[at, size] = part + TABLE["high"] + len({1, 2}) + {"a": 1}["a"]
    if any(part > n for part in parts) or n in (1, 2) or isinstance(width, float):
        ids[0] = sum(tuple(parts) * 2) + math.prod(x.shape) + rd.comptime(np.int32(2))
    assert "a".upper() not in ("b",) and ids is not None, "no"
"""
_TILES = """
    t = x.load((rd.CUBE_POS, 0), (4, 8), fill=1.0)
    u = t @ t.T + rd.dot(t, t.transpose(1, 0), precision="tf32")
    u -= u.max(axis=1, keepdims=True)
    for i in range(n):
        u = u * 0.5 + t[:, 2:6].sum(0)[None]
    out.store((0, 0), u.astype(f16), mask=rd.arange(4) < n)
"""
_RESHAPES = """
    t = rd.full((2, 4), n, f32) + rd.zeros(4) + rd.arange(0, 8, 2, dtype=i32)
    t[1] = x[n].load(0, 4)
    t[:, 1:3] += t[n % 2, ::2]
    first, second = rd.cumsum(t, axis=1).reshape(2, -1)
    if (first > 1).any():
        second = second[::-1]
    out[0].store(0, rd.concatenate((first, second), 0) / t.size)
"""
_VIEWS = """
    rows = ids.load(0, 2)
    view = x[1:, ::2].T if n > 1 else x.mT[..., :n]
    height, width = view.shape
    out[None][0].store((0, 0), x.gather(rows, fill=-1) + view.gather((rows[:, None], rd.arange(8))))
    out.transpose()[width, 0] += view[0][height - 4] + len(ids) + x.size
"""
_STRUCT = """
@rd.struct
class Running(Generic[F]):
    total: F
    source: Tensor[F] | None = None
    scale: Comptime[int] = 2

    def add(self, value: F) -> None:
        self.total += value * self.scale

    @property
    def half(self):
        return self.total / 2

    def __getitem__(self, at: int):
        return self.source[0, at]

    def __add__(self, other: "Running[F]"):
        return Running(self.total + other.total)
"""
_STRUCTS = """
    running = Running[f32](0, source=x)
    for i in range(n):
        running.add(running[i])
    chosen = running + running if n > 1 else Running(x[0, 0])
    out[0, 0] = chosen.half
"""
_FUNCTION = """
class Pair(NamedTuple):
    low: Any
    high: Any

@rd.func
def search(row: Array[F], limit: F, *others, depth: Comptime[int] = 1, **named) -> tuple[int, F]:
    for i in range(len(row)):
        if row[i] > limit:
            return i, F(row[i])
    return search(row, limit - 1, depth=depth - 1) if depth else (-1, 0)
"""
_FUNCTIONS = """
    pair = Pair(*search(x[0], 2, n, **{"depth": 1}))
    out[0, pair.low] = pair[1]
"""
_RULE = """
@rd.func
def rule(value, slope):
    for _ in range(2):
        value = rd.sqrt(value * value) if value > 1 else value * slope
    return value
"""
_TRANSFORMS = """
    t = rd.elementwise(rule, x[0].load(0, 8), x[1, 1])
    value, slope = rd.differentiate(rule, t, 0.5)
    out[0].store(0, value + slope + rd.differentiate(rd.exp, x[0, 0])[1])
"""
_SHARED = """
    ours, mine = rd.shared((2, rd.CUBE_DIM), f32), rd.local(2, dtype=i32)
    mine[0] = rd.UNIT_POS_X + rd.PLANE_POS
    ours[0, rd.UNIT_POS] = x[0, rd.ABSOLUTE_POS % 8]
    for step in range(n):
        rd.sync_cube()
    if rd.UNIT_POS < len(ids):
        ids[rd.UNIT_POS] = mine[0] + int(ours[0][7 - rd.UNIT_POS])
"""
_PLANES = """
    me = rd.UNIT_POS_PLANE
    total = rd.plane_sum(x[0, me % 8]) + rd.plane_shuffle_xor(me, 1) + rd.plane_broadcast(me, 0)
    rd.sync_plane()
    if rd.plane_any(me > rd.PLANE_DIM - 2):
        rd.atomic_add(out, (0, 1), total)
    rd.atomic_cas(ids, 0, 0, rd.plane_exclusive_sum(1))
"""
_PRINTS = """
    t = x.load((0, 0), (1, 2))
    print("n", (n, 1), f"{x[0, 0]:.2f} {t}", sep=",", end="")
"""
_ARITHMETIC = """
    rd.require(n > 0, "n must be positive")
    y = rd.maximum(x @ x.T, 0.0)
    return y.mean(axis=0, keepdims=True), y[0]
"""
_IN_PLACE = """
    assert len(x) >= n
    state = rd.zeros(x.shape[1], x.dtype)
    for step in range(n):
        state = state + x[step]
    out[1:, None] *= state
"""
_SHAPES = """
    flat = rd.concatenate((x[0], rd.arange(n)), axis=0)
    return rd.cumsum(flat.reshape(1, -1), 1).astype(i32)
"""
_KERNEL = """
@dataclass(frozen=True)
class Options:
    gain: float = 2.0

@rd.launch(checked=False)
def scale(source: Array[F], target: "Mut[Array[F]]", pair: tuple[f32, int], options: Comptime[Options] = Options()):
    if rd.ABSOLUTE_POS < len(source):
        target[rd.ABSOLUTE_POS] = source[rd.ABSOLUTE_POS] * options.gain + pair[0]
"""
_LAUNCHES = """
    made = rd.empty(x.shape, f32)
    scale(x, made, (1, n), elements=x.size)
    if n > 2:
        scale(made[0], out[0], (n / 2, 0), Options(3.0), cubes=(1, 1), units=rd.PLANE_DIM)
    return made
"""
_ANNOTATIONS = """
@rd.struct
class Place:
    row: i32
    column: "Comptime[int | None]" = None

@rd.func
def total(tile: Tile[F], place: Place, gain: F | None = None) -> F:
    return tile.sum() + place.row

@rd.launch
def subject(x: Tensor[F], out: "Mut[Tensor[F]]", ids: Array[rd.Integer] | None, n: Comptime[int], gain: F = 2) -> None:
    out[0, 0] = total(x.load((0, 0), (n, 2)), Place(ids[0]), gain)
"""

#: For each name, the source and the keywords of its launch.
CORPUS = {
    "scalars": (subject_of("launch", _SCALARS), TILE),
    "maths": (subject_of("launch", _MATHS), TILE),
    "control": (subject_of("launch", _CONTROL), TILE),
    "control in units": (subject_of("launch", _CONTROL.replace("n:", "rd.UNIT_POS:")), {"cubes": 1, "units": 1}),
    "comptime": (subject_of("launch", _COMPTIME), TILE),
    "tiles": (subject_of("launch", _TILES), TILE),
    "reshapes": (subject_of("launch", _RESHAPES), TILE),
    "views": (subject_of("launch", _VIEWS), TILE),
    "structs": (subject_of("launch", _STRUCTS, _STRUCT), TILE),
    "functions": (subject_of("launch", _FUNCTIONS, _FUNCTION), TILE),
    "transforms": (subject_of("launch", _TRANSFORMS, _RULE), TILE),
    "annotations": (_ANNOTATIONS, TILE),
    "prints": (subject_of("launch", _PRINTS), TILE),
    "shared": (subject_of("launch", _SHARED), UNIT),
    "planes": (subject_of("launch", _PLANES), UNIT),
    "arithmetic": (subject_of("program", _ARITHMETIC), PROGRAM),
    "in place": (subject_of("program", _IN_PLACE), PROGRAM),
    "shapes": (subject_of("program", _SHAPES), PROGRAM),
    "launches": (subject_of("program", _LAUNCHES, _KERNEL), PROGRAM),
}
