"""The decays within a chunk, and how they apply to its queries and keys. For each channel of the keys:

    c[i]    = exp(g[0] + ... + g[i])               the decay from the chunk's start to token i
    D[i, j] = exp(g[j + 1] + ... + g[i])           the decay from token j to token i, and 0 for j > i

A head's channels may share them, or each have their own. The two structs here give the same results for the two cases,
and the rest of the algorithm does not tell them apart.

Each decay is made from its own span of g alone. Differences of one running sum would be NaN after a g of -inf, and
would lose the small terms after a large one. Nor is D[i, j] ever split into c[i] / c[j], which overflows.
"""

import rudac.language as rd
from rudac.language import Comptime, Float, Tile
from rudac.ops._delta.recurrent import recall


@rd.struct
class Scaled:
    """Queries or keys, each with a factor. Matrix units need `rows` as they were loaded, so it multiplies a product."""

    rows: Tile[Float]
    factors: Tile[Float]

    def read(self, state: Tile[Float]) -> Tile[Float]:
        """What a state, as [value, key], holds for each row, as [value, token]."""
        return (state @ self.rows.T) * self.factors

    def write(self, values: Tile[Float]) -> Tile[Float]:
        """What values, as [value, token], add to a state when they are written under the rows."""
        return (values * self.factors).astype(self.rows.dtype) @ self.rows

    def by_channel(self, decays: Tile[Float]) -> "Scaled":
        return Scaled((self.rows.astype(decays.dtype) * decays).astype(self.rows.dtype), self.factors)


@rd.struct
class HeadDecays:
    """One decay for all channels, which therefore comes out of every sum over them."""

    between: Tile[Float]  # D
    from_start: Tile[Float]  # c

    def products(self, queries: Tile[Float], keys: Tile[Float]) -> tuple[Tile[Float], Tile[Float]]:
        """The sums over the channels of q[i] k[j] D[i, j] for j <= i, and of k[i] k[j] D[i, j] for j < i."""
        return (queries @ keys.T) * self.between, (keys @ keys.T) * self.between

    def reading(self, x: Scaled) -> Scaled:
        """x[i] c[i], with which token i reads the state at the chunk's start."""
        return Scaled(x.rows, self.from_start * x.factors)

    def writing(self, x: Scaled) -> Scaled:
        """x[j] D[-1, j], with which token j writes to the state at the chunk's end."""
        return Scaled(x.rows, self.between[-1] * x.factors)


@rd.func
def head_decays(g: Tile[Float]) -> HeadDecays:
    lag = lags(len(g))
    spans = rd.cumsum(rd.where(lag > 0, g[:, None], 0.0), axis=0)
    return HeadDecays(rd.where(lag >= 0, rd.exp(spans), 0.0), rd.exp(rd.cumsum(g, axis=0)))


@rd.struct
class ChannelDecays:
    """A decay for each channel. The tiles are [token, channel], and the methods are those of `HeadDecays`."""

    steps: Tile[Float]  # exp(g)
    from_start: Tile[Float]  # c
    to_end: Tile[Float]  # D[-1]

    def advance(self, rows: Tile[Float], token: int) -> Tile[Float]:
        """x[j] D[token, j], from x[j] D[token - 1, j]. The rows from `token` on have yet to decay, and stay."""
        return rd.where(is_before(token, len(rows)), rows * self.steps[token], rows)

    def products(self, queries: Tile[Float], keys: Tile[Float]) -> tuple[Tile[Float], Tile[Float]]:
        """D stays inside the sums. So the keys decay a token at a time, and each token's row is read from them."""
        size, compute = len(keys), self.steps.dtype
        queries, keys = queries.astype(compute), keys.astype(compute)
        query_products, key_products = rd.zeros((size, size), compute), rd.zeros((size, size), compute)
        decayed = keys
        for token in range(size):
            decayed = self.advance(decayed, token)
            query_products[token], key_products[token] = recall(decayed.T, queries[token, None], keys[token, None])
        return query_products, key_products

    def reading(self, x: Scaled) -> Scaled:
        return x.by_channel(self.from_start)

    def writing(self, x: Scaled) -> Scaled:
        return x.by_channel(self.to_end)


@rd.func
def channel_decays(g: Tile[Float]) -> ChannelDecays:
    return ChannelDecays(rd.exp(g), rd.exp(rd.cumsum(g, axis=0)), rd.exp(shifted(rd.cumsum(g[::-1], axis=0))[::-1]))


@rd.func
def shifted(rows: Tile[Float]) -> Tile[Float]:
    """Each row moves to the next token, and the first token gets zeros."""
    return rd.concatenate((rd.zeros_like(rows[:1]), rows), axis=0)[:-1]


@rd.func
def is_before(token: int, size: Comptime[int]) -> Tile[bool]:
    """A column that says which of a chunk's tokens come before this one."""
    return rd.arange(size, dtype=rd.i32)[:, None] < rd.i32(token)


@rd.func
def lags(size: Comptime[int]) -> Tile[int]:
    """The matrix of i - j, which is positive below the diagonal."""
    tokens = rd.arange(size, dtype=rd.i32)
    return tokens[:, None] - tokens
