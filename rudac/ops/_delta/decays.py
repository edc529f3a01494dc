"""The decays within a chunk, and how they apply to its queries and keys. For each channel of the keys:

    c[i]    = exp(g[0] + ... + g[i])               the decay from the chunk's start to token i
    D[i, j] = exp(g[j + 1] + ... + g[i])           the decay from token j to token i, and 0 for j > i

A head's channels may share them, or each have their own. The two structs here give the same results for the two cases,
and the rest of the algorithm does not tell them apart.

Each span of g is summed on its own. Differences of one running sum would be NaN after a g of -inf, and would lose the
small terms after a large one. Nor is D[i, j] ever split into c[i] / c[j], which overflows.
"""

import rudac.language as rd
from rudac.language import Comptime, Float, Tile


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
class Blocks:
    """A chunk cut into blocks of `size` tokens, which are paired: each even block with the odd one after it.

    From token j of an even block to token i of its partner, D[i, j] = F[i] F[j], where F is the decay between a token
    and the boundary of the two. Both factors are decays, so neither overflows. As the size doubles from 1, every j < i
    is in partner blocks exactly once.
    """

    size: rd.i32
    from_start: Tile[Float]  # from the start of each token's block
    to_end: Tile[Float]  # to the end of it

    def tokens(self) -> Tile[int]:
        return rd.arange(len(self.from_start), dtype=rd.i32)[:, None]

    def is_odd(self) -> Tile[bool]:
        return self.tokens() & self.size != 0

    def to_boundary(self) -> Tile[Float]:
        """F, as [token, channel]."""
        return rd.where(self.is_odd(), self.from_start, self.to_end)

    def are_partners(self) -> Tile[bool]:
        """Whether tokens i and j are in the two blocks of a pair, in either order."""
        return (self.tokens() ^ self.tokens().T) & -self.size == self.size

    def spans(self) -> Tile[bool]:
        """Whether g[i] is a term of log F[j]."""
        i, j = self.tokens(), self.tokens().T
        return (i ^ j < self.size) & ((i <= j) == self.is_odd().T)

    def join_pairs(self) -> None:
        partner_ends = rd.minimum((self.tokens() ^ self.size) | (self.size - 1), len(self.from_start) - 1)
        across_partner = rd.take_along_axis(self.from_start, partner_ends, axis=0)
        self.from_start = rd.where(self.is_odd(), across_partner * self.from_start, self.from_start)
        self.to_end = rd.where(self.is_odd(), self.to_end, self.to_end * across_partner)
        self.size *= 2


@rd.struct
class ChannelDecays:
    """A decay for each channel. The tiles are [token, channel], and the methods are those of `HeadDecays`."""

    steps: Tile[Float]  # exp(g)
    from_start: Tile[Float]  # c
    to_end: Tile[Float]  # D[-1]

    def single_tokens(self) -> Blocks:
        return Blocks(1, self.steps, rd.ones_like(self.steps))

    def doublings(self) -> int:
        return (len(self.steps) - 1).bit_length()

    def products(self, queries: Tile[Float], keys: Tile[Float]) -> tuple[Tile[Float], Tile[Float]]:
        """D stays inside the sums, so it is split between the two sides of a product, once for each size of block."""
        compute, operand = self.steps.dtype, keys.dtype
        queries, keys = queries.astype(compute), keys.astype(compute)
        query_products = rd.where(lags(len(keys)) == 0, (queries * keys).sum(axis=1, keepdims=True), 0.0)
        key_products = rd.zeros_like(query_products)
        blocks = self.single_tokens()
        for _ in range(self.doublings()):
            q, k = [(x * blocks.to_boundary()).astype(operand) for x in (queries, keys)]
            query_products = rd.where(blocks.are_partners(), q @ k.T, query_products)
            key_products = rd.where(blocks.are_partners(), k @ k.T, key_products)
            blocks.join_pairs()
        return query_products, key_products

    def reading(self, x: Scaled) -> Scaled:
        return x.by_channel(self.from_start)

    def writing(self, x: Scaled) -> Scaled:
        return x.by_channel(self.to_end)


@rd.func
def channel_decays(g: Tile[Float]) -> ChannelDecays:
    later = rd.concatenate((rd.zeros_like(g[:1]), g[::-1]), axis=0)[:-1]
    return ChannelDecays(rd.exp(g), rd.exp(rd.cumsum(g, axis=0)), rd.exp(rd.cumsum(later, axis=0))[::-1])


@rd.func
def lags(size: Comptime[int]) -> Tile[int]:
    """The matrix of i - j, which is positive below the diagonal."""
    tokens = rd.arange(size, dtype=rd.i32)
    return tokens[:, None] - tokens
