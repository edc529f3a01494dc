"""The gated delta rule, a token at a time."""

from typing import Any

import rudac as rd
from rudac import Comptime, Mut, Tensor, Tile
from rudac.ops._delta.config import Config
from rudac.ops._delta.inputs import Head, Inputs, inverse_lengths, load_state, store_state


@rd.func
def load_row(rows: Any, token: int, config: Comptime[Config]) -> Tile[Any]:
    row = rows.load((token, 0), (1, config.key_size)).astype(config.wide)
    return row * inverse_lengths(row, config) if config.normalize else row


@rd.func
def load_values(rows: Any, token: int, config: Comptime[Config]) -> Tile[Any]:
    """This cube's block of a token's value features."""
    return rows[token].load(rd.CUBE_POS_X * config.values, config.values).astype(config.wide)


@rd.func
def recall(state: Tile[Any], query: Tile[Any], key: Tile[Any]) -> tuple[Any, Any]:
    """S^T q and S^T k. A CPU gets both from one pass as a product, which on a GPU would go through shared memory."""
    if rd.ON_GPU:
        return (state * query.T).sum(axis=0), (state * key.T).sum(axis=0)
    both = rd.concatenate((query, key), axis=0) @ state
    return both[0], both[1]


@rd.func
def step(state: Tile[Any], head: Head, outputs: Any, token: int, config: Comptime[Config]) -> Tile[Any]:
    """Write a token's output, and return the next state. The output is put in terms of the old one, to read it once."""
    first, wide = rd.CUBE_POS_X * config.values, config.wide
    query, key = load_row(head.q, token, config), load_row(head.k, token, config)
    decay = rd.exp(rd.cast(head.g[token], wide))
    beta = rd.cast(head.beta[token], wide) if head.beta.ndim == 1 else load_values(head.beta, token, config)
    if head.gk is not None:
        state = state * rd.exp(head.gk[token].load(0, config.key_size).astype(wide))[:, None]
    if head.gv is not None:
        state = state * rd.exp(load_values(head.gv, token, config))
    answer, predicted = recall(state, query, key)
    correction = beta * (load_values(head.v, token, config) - decay * predicted)
    outputs[token].store(first, head.scale * (decay * answer + (query * key).sum() * correction))
    return decay * state + key.T * correction


@rd.launch(flush_denormals=True)
def recur(
    inputs: Inputs,
    initial: Tensor[Any] | None,
    out: Mut[Tensor[Any]],
    final: Mut[Tensor[Any]],
    in_place: Comptime[bool],
    config: Comptime[Config],
) -> None:
    """With `in_place`, the state starts from what `final` holds."""
    sequence = inputs.sequences.find(rd.CUBE_POS_Z)
    head, outputs = inputs.head(sequence, rd.CUBE_POS_Y), inputs.rows(out, sequence, rd.CUBE_POS_Y)
    source = final if in_place else initial
    if source is not None and not rd.ON_GPU and len(outputs) == 1:
        # A state that no loop carries goes from tensor to tensor without a copy.
        store_state(final, step(load_state(source, config), head, outputs, 0, config))
    else:
        state = load_state(source, config)
        for token in range(len(outputs)):
            state = step(state, head, outputs, token, config)
        store_state(final, state)
