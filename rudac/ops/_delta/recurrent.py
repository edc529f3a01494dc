"""The gated delta rule, a token at a time. With the state S as [key, value], and the decay a = exp(g) of its rows:

    u   = beta (v - S^T (a k))        the correction to what the state predicts for this key
    S'  = diag(a) S + k u^T
    out = scale S'^T q = scale (S^T (a q) + (q . k) u)

The second form of `out` is the one computed, because it lets one pass over S give both of the products with it.
"""

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor, Tile
from rudac.ops._delta.config import Config
from rudac.ops._delta.inputs import Head, Inputs, inverse_norms, load_state, store_state


@rd.func
def step(state: Tile[Float], head: Head, out: Mut[Tensor[Float]], token: int, config: Comptime[Config]) -> Tile[Float]:
    """Write a token's output, and return the next state."""
    first_value = rd.CUBE_POS_X * config.value_block
    query, key = load_row(head.q, token, config), load_row(head.k, token, config)
    decay, channel_decays = load_decays(head, token, config)
    beta = rd.cast(head.beta[token], config.compute) if head.beta.ndim == 1 else load_values(head.beta, token, config)
    if head.gv is not None:
        state = state * rd.exp(load_values(head.gv, token, config))
    if channel_decays is None:
        answer, predicted = recall(state, query, key)
    else:
        answer, predicted = recall(state, channel_decays * query, channel_decays * key)
        state = channel_decays.T * state
    correction = beta * (load_values(head.v, token, config) - decay * predicted)
    out[token].store(first_value, head.scale * (decay * answer + (query * key).sum() * correction))
    return decay * state + key.T * correction


@rd.func
def load_decays(head: Head, token: int, config: Comptime[Config]) -> tuple[Float, Tile[Float] | None]:
    """The two factors of a: one for the whole head, and if there is any, one for each channel, as a row."""
    logs = [x for x in (head.g, head.gk) if x is not None]
    by_head = [rd.cast(x[token], config.compute) for x in logs if x.ndim == 1]
    by_channel = [x.load((token, 0), (1, config.key_size)).astype(config.compute) for x in logs if x.ndim == 2]
    return rd.exp(by_head[0]) if by_head else 1.0, rd.exp(sum(by_channel)) if by_channel else None


@rd.func
def recall(state: Tile[Float], query: Tile[Float], key: Tile[Float]) -> tuple[Tile[Float], Tile[Float]]:
    """S^T q and S^T k. A CPU gets both from one matrix product, which on a GPU would go through shared memory."""
    if rd.ON_GPU:
        return (state * query.T).sum(axis=0), (state * key.T).sum(axis=0)
    both = rd.concatenate((query, key), axis=0) @ state
    return both[0], both[1]


@rd.func
def load_row(rows: Tensor[Float], token: int, config: Comptime[Config]) -> Tile[Float]:
    """A token's query or key, as a matrix of one row."""
    row = rows.load((token, 0), (1, config.key_size)).astype(config.compute)
    return row * inverse_norms(row, config) if config.normalize_qk else row


@rd.func
def load_values(rows: Tensor[Float], token: int, config: Comptime[Config]) -> Tile[Float]:
    """This cube's block of a token's value features."""
    return rows[token].load(rd.CUBE_POS_X * config.value_block, config.value_block).astype(config.compute)


@rd.launch(flush_denormals=True)
def recur(
    inputs: Inputs,
    initial_state: Tensor[Float] | None,
    out: Mut[Tensor[Float]],
    final_state: Mut[Tensor[Float]],
    config: Comptime[Config],
    in_place: Comptime[bool] = False,
) -> None:
    """A cube carries its block of a state through one sequence. With `in_place`, it starts from `final_state`."""
    sequence = inputs.sequences.find(rd.CUBE_POS_Z)
    head = inputs.head(sequence, rd.CUBE_POS_Y)
    head_out = sequence.head_rows(out, rd.CUBE_POS_Y)
    source = final_state if in_place else initial_state
    if source is not None and not rd.ON_GPU and len(head_out) == 1:
        # Decoding one token needs no loop. A state that a loop carries would be copied in and out of scratch memory.
        store_state(final_state, step(load_state(source, config), head, head_out, 0, config))
    else:
        state = load_state(source, config)
        for token in range(len(head_out)):
            state = step(state, head, head_out, token, config)
        store_state(final_state, state)


@rd.launch(flush_denormals=True)
def recur_keeping_states(
    inputs: Inputs,
    initial_state: Tensor[Float] | None,
    out: Mut[Tensor[Float]],
    states: Mut[Tensor[Float]],
    config: Comptime[Config],
) -> None:
    """As `recur`, but `states[batch, token, head]` gets the state after each token."""
    sequence = inputs.sequences.find(rd.CUBE_POS_Z)
    head = inputs.head(sequence, rd.CUBE_POS_Y)
    head_out, head_states = sequence.head_rows(out, rd.CUBE_POS_Y), sequence.head_rows(states, rd.CUBE_POS_Y)
    state = load_state(initial_state, config)
    for token in range(len(head_out)):
        state = step(state, head, head_out, token, config)
        head_states[token].store((0, rd.CUBE_POS_X * config.value_block), state)
