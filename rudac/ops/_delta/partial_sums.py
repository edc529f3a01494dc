"""Adds up the partial gradients that the cubes of the backward scan wrote. The order is fixed, and so are the bits."""

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor
from rudac.ops._delta.config import Config
from rudac.ops._delta.inputs import Inputs, inverse_norms


@rd.launch
def add_partials(
    inputs: Inputs,
    row_partials: Tensor[Float],
    gate_partials: Tensor[Float],
    dq: Mut[Tensor[Float]],
    dk: Mut[Tensor[Float]],
    dg: Mut[Tensor[Float]],
    dbeta: Mut[Tensor[Float]],
    config: Comptime[Config],
) -> None:
    """There is a cube for each key head (X), block of tokens (Y) and row of the batch (Z)."""
    add_rows(inputs.q, row_partials[0], dq, inputs.scale, config)
    add_rows(inputs.k, row_partials[1], dk, 1.0, config)
    add_gates(gate_partials[0], dbeta, config)
    add_gates(row_partials[2] if inputs.decays_by_channel() else gate_partials[1], dg, config)


@rd.func
def add_rows(
    x: Tensor[Float], partials: Tensor[Float], dx: Mut[Tensor[Float]], scale: Float, config: Comptime[Config]
) -> None:
    """Add up the gradient of a head's scaled queries or keys, and take it back through the normalisation."""
    head, start, batch = rd.CUBE_POS_X, rd.CUBE_POS_Y * config.sum_tokens, rd.CUBE_POS_Z
    shape = config.sum_tokens, config.key_size
    parts = partials.shape[2] // x.shape[2]
    total = rd.zeros(shape, config.compute)
    for part in range(head * parts, (head + 1) * parts):
        total += partials[batch, :, part].load((start, 0), shape)
    if config.normalize_qk:
        # For y = r x with r = 1 / |x|: dx = r (dy - r^2 (x . dy) x).
        rows = x[batch, :, head].load((start, 0), shape).astype(config.compute)
        r = inverse_norms(rows, config)[:, None]
        total = r * (total - rows * (r * r * (rows * total).sum(axis=1, keepdims=True)))
    dx[batch, :, head].store((start, 0), total * scale)


@rd.func
def add_gates(partials: Tensor[Float], dx: Mut[Tensor[Float]], config: Comptime[Config]) -> None:
    """Add up the gradient of g or beta, for each value head that shares this cube's key head."""
    start, batch = rd.CUBE_POS_Y * config.sum_tokens, rd.CUBE_POS_Z
    corner, shape = (start, 0)[: dx.ndim - 2], (config.sum_tokens, config.key_size)[: dx.ndim - 2]
    group = dx.shape[2] // rd.CUBE_COUNT_X
    for head in range(rd.CUBE_POS_X * group, (rd.CUBE_POS_X + 1) * group):
        total = rd.zeros(shape, config.compute)
        parts = partials.shape[2] // dx.shape[2]
        for part in range(head * parts, (head + 1) * parts):
            total += partials[batch, :, part].load(corner, shape)
        dx[batch, :, head].store(corner, total)
