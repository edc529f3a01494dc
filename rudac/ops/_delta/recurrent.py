"""The gated delta rule, a token at a time."""

from typing import Any

import rudac as rd
from rudac import Comptime, Mut, Tensor, Tile
from rudac.ops._delta.config import Config
from rudac.ops._delta.inputs import Inputs, inverse_lengths, load_state, store_state


@rd.func
def column(rows: Any, token: int, config: Comptime[Config]) -> Tile[Any]:
    row = rows.load((token, 0), (1, config.key_size)).astype(config.wide)
    return (row * inverse_lengths(row, config) if config.normalize else row).T


@rd.launch
def recur(
    inputs: Inputs,
    initial: Tensor[Any] | None,
    out: Mut[Tensor[Any]],
    final: Mut[Tensor[Any]],
    in_place: Comptime[bool],
    config: Comptime[Config],
) -> None:
    """With `in_place`, the state starts from what `final` holds."""
    first, wide = rd.CUBE_POS_X * config.values, config.wide
    head, outputs = inputs.head(rd.CUBE_POS_Z, rd.CUBE_POS_Y), inputs.rows(out, rd.CUBE_POS_Z, rd.CUBE_POS_Y)
    state = load_state(final if in_place else initial, config)
    for token in range(len(outputs)):
        query, key = column(head.q, token, config), column(head.k, token, config)
        value = head.v[token].load(first, config.values).astype(wide)
        decay, beta = rd.exp(rd.cast(head.g[token], wide)), rd.cast(head.beta[token], wide)
        correction = beta * (value - decay * (state * key).sum(axis=0))
        state = decay * state + key * correction
        outputs[token].store(first, head.scale * (state * query).sum(axis=0))
    store_state(final, state)
