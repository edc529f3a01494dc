"""Five kernels that models need: cross-entropy, a selective scan, routed experts, a split-K product, and a histogram."""

import math

import numpy as np

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, f32, i32

CLASSES = 256
STEPS, CHANNELS = 8, 32
ROWS, COLUMNS, DEPTH = 96, 128, 128
SAMPLES = 1024


@rd.launch
def losses_and_gradients(logits: Tensor[f32], labels: Tensor[int], losses: Mut[Tensor[f32]], grads: Mut[Tensor[f32]]):
    row, out, label = logits[rd.CUBE_POS], grads[rd.CUBE_POS], labels[rd.CUBE_POS]
    assert 0 <= label < len(row), "a label is not one of the classes"
    peak, total = -math.inf, 0.0
    for at in range(0, len(row), CLASSES):
        peak = rd.maximum(peak, row.load(at, CLASSES, fill=-math.inf).max())
    for at in range(0, len(row), CLASSES):
        powers = rd.exp(row.load(at, CLASSES, fill=-math.inf) - peak)
        out.store(at, powers)
        total += powers.sum()
    for at in range(0, len(row), CLASSES):
        out.store(at, out.load(at, CLASSES) * (1 / total))
    out[label] -= 1
    losses[rd.CUBE_POS] = rd.log(total) + (peak - row[label])


@rd.program
def cross_entropy(logits: Tensor[f32], labels: Tensor[int], grads: Mut[Tensor[f32]]) -> Tensor[f32]:
    """Each row's loss. Its gradient by the logits goes to `grads`."""
    rd.require(len(labels) == len(logits) and grads.shape == logits.shape, "the shapes must agree")
    losses = rd.empty(len(labels), f32)
    losses_and_gradients(logits, labels, losses, grads, cubes=len(labels))
    return losses


@rd.func
def compose(earlier, later):
    """Two steps of the form h -> decay * h + push, as one."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@rd.launch(flush_denormals=True)
def scan_channels(x: Tensor[f32], dt: Tensor[f32], a: Tensor[f32], b: Tensor[f32], c: Tensor[f32], y: Mut[Tensor[f32]]):
    first, batch, size = rd.CUBE_POS_X * CHANNELS, rd.CUBE_POS_Y, rd.static(a.shape[1])
    rates, state = a.load((first, 0), (CHANNELS, size)).T, rd.zeros((size, CHANNELS))
    for time in range(0, x.shape[1], STEPS):
        steps = dt[batch].load((time, first), (STEPS, CHANNELS))[:, None]
        inputs = steps * x[batch].load((time, first), (STEPS, CHANNELS))[:, None]
        pushes = inputs * b[batch].load((time, 0), (STEPS, size))[:, :, None]
        decays, sums = rd.scan(compose, (rd.exp(steps * rates), pushes), axis=0)
        states = decays * state + sums
        y[batch].store((time, first), (states * c[batch].load((time, 0), (STEPS, size))[:, :, None]).sum(axis=1))
        state = states[-1]


@rd.program
def selective_scan(x: Tensor[f32], dt: Tensor[f32], a: Tensor[f32], b: Tensor[f32], c: Tensor[f32]) -> Tensor[f32]:
    """Mamba's recurrence. `x` and `dt` are [batch, time, channel], `b` and `c` [batch, time, state], `a` [channel, state]."""
    batches, times, channels = x.shape
    rd.require(dt.shape == x.shape and len(a) == channels, "'x', 'dt' and 'a' must agree")
    rd.require(b.shape == c.shape == (batches, times, a.shape[1]), "'b' and 'c' must have a state for each step")
    y = rd.empty_like(x)
    scan_channels(x, dt, a, b, c, y, cubes=(rd.cdiv(channels, CHANNELS), batches))
    return y


@rd.launch
def multiply_groups(rows: Tensor[f32], weights: Tensor[f32], ends: Tensor[int], out: Mut[Tensor[f32]]) -> None:
    """The blocks of rows are numbered through all the groups, and none has rows of two."""
    block, left, group, start = rd.CUBE_POS_X, rd.CUBE_POS_Y * COLUMNS, 0, 0
    while group < len(ends) - 1 and block * ROWS >= ends[group] - start:
        block, group, start = block - rd.cdiv(ends[group] - start, ROWS), group + 1, ends[group]
    top, end = start + block * ROWS, ends[group]
    total = rd.zeros((ROWS, COLUMNS))
    for at in range(0, rows.shape[1] if top < end else 0, DEPTH):
        total += rows.load((top, at), (ROWS, DEPTH)) @ weights[group].load((at, left), (DEPTH, COLUMNS))
    out[:end].store((top, left), total)


@rd.launch
def mix(products: Tensor[f32], places: Tensor[int], gates: Tensor[f32], out: Mut[Tensor[f32]]) -> None:
    left, token, total = rd.CUBE_POS_X * COLUMNS, rd.CUBE_POS_Y, rd.zeros(COLUMNS)
    for rank in range(places.shape[1]):
        total += gates[token, rank] * products[places[token, rank]].load(left, COLUMNS)
    out[token].store(left, total)


@rd.program
def mixture_of_experts(x: Tensor[f32], router: Tensor[f32], weights: Tensor[f32], k: int) -> Tensor[f32]:
    """Each token goes through its `k` best experts, which are the matrices in `weights`."""
    experts, features, width = weights.shape
    rd.require(x.shape[1] == features and router.shape == (features, experts), "the shapes must agree")
    scores, chosen = rd.topk(x @ router, k)
    order = rd.argsort(chosen.astype(i32), axis=None)
    ends = (chosen.ravel() <= rd.arange(experts)[:, None]).sum(axis=1)
    products = rd.empty((len(order), width), f32, clear=False)
    blocks = len(order) // ROWS + experts
    multiply_groups(x[order // k], weights, ends, products, cubes=(blocks, rd.cdiv(width, COLUMNS)))
    places, out = rd.argsort(order.astype(i32)).reshape(chosen.shape), rd.empty((len(x), width), f32, clear=False)
    mix(products, places, rd.softmax(scores), out, cubes=(rd.cdiv(width, COLUMNS), len(x)))
    return out


@rd.launch
def multiply_part(a: Tensor[f32], b: Tensor[f32], out: Mut[Tensor[f32]], size: Comptime[int], share: int) -> None:
    top, left, start = rd.CUBE_POS_Y * size, rd.CUBE_POS_X * size, rd.CUBE_POS_Z * share
    total = rd.zeros((size, size))
    for at in range(start, min(start + share, len(b)), DEPTH):
        total += a.load((top, at), (size, DEPTH)) @ b.load((at, left), (DEPTH, size))
    out.atomic_add((top, left), total)


@rd.program
def split_k_matmul(a: Tensor[f32], b: Tensor[f32], size: Comptime[int] = 64, splits: int = 16) -> Tensor[f32]:
    """`a @ b`, for a result that has too few tiles of `size` by `size` to keep every core busy."""
    rd.require(a.shape[1] == len(b) and splits > 0, "the inner sizes must agree, and 'splits' must be positive")
    out, share = rd.zeros((len(a), b.shape[1])), rd.cdiv(len(b), splits * DEPTH) * DEPTH
    multiply_part(a, b, out, size, share, cubes=(rd.cdiv(b.shape[1], size), rd.cdiv(len(a), size), splits))
    return out


@rd.launch
def count_samples(x: Array[f32], counts: Mut[Array[i32]], low: f32, high: f32) -> None:
    samples = x.load(rd.CUBE_POS * SAMPLES, SAMPLES, fill=math.nan)
    bins = rd.minimum(((samples - low) * (len(counts) / (high - low))).astype(i32), i32(len(counts) - 1))
    counts.scatter_add(bins, 1, mask=(samples >= low) & (samples <= high))


@rd.program
def histogram(x: Array[f32], bins: int, low: f32, high: f32) -> Tensor[i32]:
    """How many of `x` lie in each of so many equal bins. The last includes `high`."""
    rd.require(low < high, "'low' must be less than 'high'")
    counts = rd.zeros(bins, i32)
    count_samples(x, counts, low, high, cubes=rd.cdiv(len(x), SAMPLES))
    return counts


def check(device: str = "cpu") -> None:
    """Compare each with NumPy in f64, on sizes that are not multiples of the tiles."""
    numbers = np.random.default_rng(0)

    def normal(*shape):
        return numbers.standard_normal(shape, np.float32)

    def agree(name, found, wanted):
        np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=1e-4)
        print(f"{name}: largest error {abs(found - wanted).max():.0e}")

    def softmax(x):
        powers = np.exp(x.astype(float))
        return powers / powers.sum(-1, keepdims=True)

    logits, labels, grads = 5 * normal(7, 601), numbers.integers(0, 601, 7), np.empty((7, 601), np.float32)
    agree("loss", cross_entropy(logits, labels, grads, device=device), -np.log(softmax(logits)[range(7), labels]))
    agree("its gradient", grads, softmax(logits) - np.eye(601)[labels])

    x, dt, a, (b, c) = normal(2, 21, 37), abs(normal(2, 21, 37)), -abs(normal(37, 4)), normal(2, 2, 21, 4)
    state, wanted = np.zeros((2, 37, 4)), np.empty(x.shape)
    for time in range(21):
        step = dt[:, time, :, None].astype(float)
        state = np.exp(step * a) * state + step * x[:, time, :, None] * b[:, time, None]
        wanted[:, time] = (state * c[:, time, None]).sum(-1)
    agree("selective scan", selective_scan(x, dt, a, b, c, device=device), wanted)

    x, router, weights = abs(normal(75, 20)), normal(20, 6), normal(6, 20, 13)
    router[:, 3] = -9  # No token chooses this expert.
    scores = x.astype(float) @ router
    chosen = np.argsort(-scores)[:, :2]
    wanted = np.einsum("tk,tf,tkfw->tw", softmax(np.take_along_axis(scores, chosen, 1)), x, weights[chosen])
    agree("experts", mixture_of_experts(x, router, weights, 2, device=device), wanted)

    a, b = normal(19, 700), normal(700, 35)
    agree("split-K", split_k_matmul(a, b, 32, 4, device=device), a.astype(float) @ b)

    x = np.round(normal(3001) * 64) / 64
    agree("histogram", histogram(x, 16, -2, 2, device=device), np.histogram(x, 16, (-2, 2))[0])


if __name__ == "__main__":
    check()
