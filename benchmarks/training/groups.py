"""A transformer block and the training recipe, beside torch in eager mode. Sizes are run-time values, as in torch."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch.nn import functional

import rudac as rd
from benchmarks.timing import Row, race
from benchmarks.training import torch_hybrid
from examples.training import hybrid
from rudac import Tensor, f32, ops

HEAD_SIZE = 64
#: The batch, the tokens, the width and the MLP's width.
BLOCKS = (8, 128, 256, 1024), (2, 512, 512, 1536), (1, 1024, 768, 2048), (1, 2048, 512, 1536)
#: The same, and the vocabulary.
MODELS = (8, 128, 256, 768, 1024), (2, 512, 512, 1536, 4096)


@rd.func
def _heads(x: Tensor[f32], w: Tensor[f32]) -> Tensor[f32]:
    return ops.linear(x, w).reshape(*x.shape[:2], -1, HEAD_SIZE)


@rd.program
def block(x: Tensor[f32], weights: tuple[Tensor[f32], ...]) -> Tensor[f32]:
    first_norm, wq, wk, wv, wo, second_norm, w_gate, w_up, w_down = weights
    h = ops.rms_norm(x, first_norm)
    mixed = ops.attention(_heads(h, wq), _heads(h, wk), _heads(h, wv), causal=True)
    x = x + ops.linear(mixed.reshape(x.shape), wo)
    h = ops.rms_norm(x, second_norm)
    gate = ops.linear(h, w_gate)
    return x + ops.linear(gate * rd.sigmoid(gate) * ops.linear(h, w_up), w_down)


def torch_block(x: torch.Tensor, weights: Sequence[torch.Tensor]) -> torch.Tensor:
    first_norm, wq, wk, wv, wo, second_norm, w_gate, w_up, w_down = weights
    h = functional.rms_norm(x, x.shape[-1:], first_norm, 1e-6)
    q, k, v = (functional.linear(h, w).unflatten(2, (-1, HEAD_SIZE)).transpose(1, 2) for w in (wq, wk, wv))
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + functional.linear(mixed.transpose(1, 2).flatten(2), wo)
    h = functional.rms_norm(x, x.shape[-1:], second_norm, 1e-6)
    return x + functional.linear(functional.silu(functional.linear(h, w_gate)) * functional.linear(h, w_up), w_down)


def _torch_both_passes(grad: torch.Tensor, x: torch.Tensor, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    out = torch_block(x, weights)
    return [out, *torch.autograd.grad(out, [x, *weights], grad)]


def block_inputs(
    batch: int, tokens: int, width: int, hidden: int
) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
    """The gradient of the block's result, its input, and its weights."""
    shapes = [(width,), *[(width, width)] * 4, (width,), (hidden, width), (hidden, width), (width, hidden)]
    weights = [torch.randn(shape) / shape[1] ** 0.5 if len(shape) == 2 else torch.rand(shape) + 0.5 for shape in shapes]
    return torch.randn(batch, tokens, width), torch.randn(batch, tokens, width), weights


def _check(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> None:
    for found, wanted in zip(ours, theirs, strict=True):
        torch.testing.assert_close(found, wanted.detach(), rtol=0, atol=1e-4 * wanted.abs().max().item())


def _block_rows(seconds: float) -> Iterator[Row]:
    both_passes = rd.vjp(block, ("x", "weights"), with_value=True)
    for sizes in BLOCKS:
        grad, x, weights = block_inputs(*sizes)
        ours = partial(both_passes, grad, x, weights)
        leaves = [tensor.clone().requires_grad_() for tensor in (x, *weights)]
        peer = partial(_torch_both_passes, grad, leaves[0], leaves[1:])
        _check(ours(), peer())
        yield race("block, both passes, {} x {} tokens, width {}, MLP {}".format(*sizes), ours, peer, seconds, 1.1)


def _step_rows(seconds: float) -> Iterator[Row]:
    for batch, tokens, width, hidden, vocabulary in MODELS:
        model, ids = hybrid.new_model(vocabulary, width, hidden), hybrid.counting(batch, tokens + 1, vocabulary, seed=0)
        copy = torch_hybrid.parameters(model)
        ours = partial(hybrid.train_step, model, ids, 0.01)
        peer = partial(torch_hybrid.train_step, copy, torch.from_numpy(ids), 0.01)
        _check([torch.from_numpy(ours())], [peer()])
        _check([*map(torch.from_numpy, model.weights())], [weight for group in copy for weight in group])
        yield race(f"hybrid training step, {batch} x {tokens} tokens, width {width}", ours, peer, seconds, 1.0)


def gradients(seconds: float) -> Iterator[Row]:
    yield from _block_rows(seconds)
    yield from _step_rows(seconds)
