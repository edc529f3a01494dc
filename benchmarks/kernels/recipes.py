"""Each recipe of `examples/model_kernels.py`, beside the faster of torch and Numba."""

from collections.abc import Callable, Iterator
from functools import partial

import numba
import numpy as np
import torch
from numpy.typing import ArrayLike

import rudac as rd
from benchmarks.kernels import numba_peers
from benchmarks.timing import Row, contest
from examples import model_kernels
from rudac import Array, Mut, Tensor, i32

Call = Callable[[], ArrayLike]


def _row(case: str, ours: Call, in_torch: Call, in_numba: Call, seconds: float, tolerance: float = 1e-3) -> Row:
    """The tolerance is a share of the largest result."""
    found, peers = np.asarray(ours()), {"torch": in_torch, "Numba": in_numba}
    for peer in peers.values():
        np.testing.assert_allclose(found, np.asarray(peer()), rtol=0, atol=tolerance * abs(found).max())
    return contest(ours, peers, seconds).row(case, 1)


def _arrays(*tensors: torch.Tensor) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in tensors]


def _torch_cross_entropy(logits: torch.Tensor, labels: torch.Tensor, grads: torch.Tensor) -> torch.Tensor:
    """This is quicker than autograd through `cross_entropy`."""
    rows = torch.arange(len(labels))
    torch.log_softmax(logits, -1, out=grads)
    losses = -grads[rows, labels]
    grads.exp_()[rows, labels] -= 1
    return losses


def _cross_entropy(seconds: float) -> Iterator[Row]:
    for rows, classes in (4096, 1000), (512, 32_000), (64, 151_936):
        inputs = torch.randn(rows, classes), torch.randint(classes, (rows,)), torch.empty(rows, classes)
        ours, theirs = partial(model_kernels.cross_entropy, *inputs), partial(_torch_cross_entropy, *inputs)
        case = f"cross-entropy and its gradient, {rows:,} rows of {classes:,}"
        yield _row(case, ours, theirs, partial(numba_peers.cross_entropy, *_arrays(*inputs)), seconds)


def _torch_scan(x: torch.Tensor, dt: torch.Tensor, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    state, y = torch.zeros(len(x), *a.shape), torch.empty_like(x)
    for time in range(x.shape[1]):
        step = dt[:, time, :, None]
        state = torch.addcmul((step * a).exp_().mul_(state), step * x[:, time, :, None], b[:, time, None])
        y[:, time] = (state @ c[:, time, :, None])[..., 0]
    return y


def _selective_scan(seconds: float) -> Iterator[Row]:
    for batch, time, channels, size in (1, 2048, 256, 16), (4, 256, 1536, 16), (1, 512, 512, 64):
        x, (b, c) = torch.randn(batch, time, channels), torch.randn(2, batch, time, size)
        inputs = x, torch.rand_like(x) / 10, -torch.rand(channels, size) * size, b, c
        ours, theirs = partial(model_kernels.selective_scan, *inputs), partial(_torch_scan, *inputs)
        case = f"selective scan, {batch} x {time:,} steps, {channels:,} channels of {size}"
        yield _row(case, ours, theirs, partial(numba_peers.selective_scan, *_arrays(*inputs)), seconds)


def _torch_experts(x: torch.Tensor, router: torch.Tensor, weights: torch.Tensor, k: int) -> torch.Tensor:
    scores, chosen = (x @ router).topk(k)
    order = chosen.ravel().argsort()
    counts = torch.bincount(chosen.ravel(), minlength=len(weights)).tolist()
    groups = zip(weights, (order // k).split(counts), scores.softmax(-1).ravel()[order].split(counts), strict=True)
    out = torch.zeros(len(x), weights.shape[2])
    for matrix, tokens, gates in groups:
        out.index_add_(0, tokens, (x.index_select(0, tokens) @ matrix).mul_(gates[:, None]))
    return out


def _experts(seconds: float) -> Iterator[Row]:
    for tokens, experts, k, features, width in (1024, 8, 2, 512, 1024), (512, 64, 8, 512, 256), (64, 32, 4, 512, 512):
        inputs = torch.randn(tokens, features), torch.randn(features, experts), torch.randn(experts, features, width)
        ours, theirs = partial(model_kernels.mixture_of_experts, *inputs, k), partial(_torch_experts, *inputs, k)
        case = f"experts, {tokens:,} tokens to {k} of {experts}, {features} by {width:,}"
        yield _row(case, ours, theirs, partial(numba_peers.mixture_of_experts, *_arrays(*inputs), k), seconds)


def _split_k(seconds: float) -> Iterator[Row]:
    for size, depth in (32, 131_072), (64, 65_536), (128, 16_384):
        a, b = torch.randn(size, depth), torch.randn(depth, size)
        ours, theirs = partial(model_kernels.split_k_matmul, a, b, size), partial(torch.mm, a, b)
        case = f"split-K product, {size} by {depth:,} by {size}"
        yield _row(case, ours, theirs, partial(numba_peers.split_k_matmul, *_arrays(a, b), 64), seconds)


@rd.launch
def _count_each(x: Array, counts: Mut[Array[i32]]) -> None:
    if rd.ABSOLUTE_POS < len(x):
        rd.atomic_add(counts, x[rd.ABSOLUTE_POS], 1)


@rd.program
def _count_values(x: Array, bins: int) -> Tensor[i32]:
    counts = rd.zeros(bins, i32)
    _count_each(x, counts, elements=len(x))
    return counts


def _histograms(seconds: float) -> Iterator[Row]:
    threads = numba.get_num_threads()
    for count, bins in (1 << 20, 64), (1 << 24, 256), (1 << 24, 16_384):
        x = torch.randn(count)
        ours, theirs = partial(model_kernels.histogram, x, bins, -4, 4), partial(torch.histc, x, bins, -4, 4)
        in_numba = partial(numba_peers.histogram, x.numpy(), bins, np.float32(-4), np.float32(4), threads)
        yield _row(f"histogram, {count:,} floats in {bins:,} bins", ours, theirs, in_numba, seconds, 1e-2)
    for dtype, bins in (torch.uint8, 256), (torch.int32, 4096):
        x = torch.randint(bins, (1 << 24,), dtype=dtype)
        ours, theirs = partial(_count_values, x, bins), partial(torch.bincount, x)
        in_numba = partial(numba_peers.count_values, x.numpy(), bins, threads)
        yield _row(
            f"histogram, an atomic for each of {len(x):,} integers, {bins:,} bins", ours, theirs, in_numba, seconds, 0
        )


def recipes(seconds: float) -> Iterator[Row]:
    for rows in _cross_entropy, _selective_scan, _experts, _split_k, _histograms:
        yield from rows(seconds)
