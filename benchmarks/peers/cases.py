"""The work that every contender is given, its result in f64, and what a peer makes of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize


class Peer(NamedTuple):
    """Only `call` is timed. `results` takes what it returned, and gives the outputs in the layout of the case."""

    name: str
    call: Callable[[], object]
    results: Callable[[object], Sequence[Tensor]]


def _two_heads(count: int) -> list[int]:
    """f64 is slow, so two heads stand for all. Head 1 tells the two orders of sharing heads apart."""
    return [1, count - 1]


@dataclass(frozen=True)
class Attention:
    """`q`, `k`, `v` and the output are [1, head, token, feature]. A causal case has as many queries as keys."""

    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool = False
    #: [query, key]: which keys are visible, or a bias. It stands in place of `causal`.
    mask: Tensor | None = None
    #: If the mask only lets a query see so many keys, up to its own, a peer may take this number instead.
    window: int | None = None

    @property
    def group(self) -> int:
        """How many query heads share a key head."""
        return self.q.shape[1] // self.k.shape[1]

    @property
    def flops(self) -> int:
        """Of the two products, for the visible keys."""
        _, heads, queries, size = self.q.shape
        pairs = queries * (queries + 1) // 2 if self.causal else queries * self.k.shape[2]
        if self.mask is not None and self.mask.dtype == torch.bool:
            pairs = int(self.mask.sum())
        return 4 * heads * size * pairs

    def bias(self) -> Tensor | None:
        """The mask, as what is added to the scores."""
        if self.mask is None or self.mask.dtype != torch.bool:
            return self.mask
        return torch.where(self.mask, 0.0, -torch.inf)

    def causal_bias(self) -> Tensor:
        return torch.full((self.q.shape[2], self.k.shape[2]), -torch.inf).triu(1)

    def unshared(self) -> "Attention":
        """The same work with as many key heads as query heads. Its output, reshaped like `q`, is this case's."""
        if self.group == 1:
            return self
        if not self.causal and self.mask is None:
            # A group becomes more queries of one head, so that the keys are still read once.
            return replace(self, q=self.q.reshape(1, self.k.shape[1], -1, self.q.shape[3]))
        return replace(self, k=self.k.repeat_interleave(self.group, 1), v=self.v.repeat_interleave(self.group, 1))

    @property
    def checked_heads(self) -> list[int]:
        _, heads, queries, _ = self.q.shape
        return list(range(heads)) if queries <= 512 else _two_heads(heads)

    def sample(self, results: Sequence[Tensor]) -> list[Tensor]:
        """The part of the results that `exact` computes."""
        (out,) = results
        return [out[0, self.checked_heads]]

    def exact(self) -> list[Tensor]:
        bias = self.causal_bias() if self.causal else self.bias()
        outs = []
        for head in self.checked_heads:
            q, k, v = self.q[0, head], self.k[0, head // self.group], self.v[0, head // self.group]
            scores = (q.double() * q.shape[1] ** -0.5) @ k.double().T
            if bias is not None:
                scores += bias
            outs.append(scores.softmax(-1) @ v.double())
        return [torch.stack(outs)]


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule, which first gives queries and keys unit length. Its results are the output and the state.

    `q`, `k`, `v` and the output are [1, token, head, feature], and `beta` lacks the last axis. So does `g`, unless it
    has the key features. A state is [1, value head, key feature, value feature].
    """

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    state: Tensor
    #: Whether a contender may overwrite its copy of the state.
    in_place: bool = False

    @property
    def tokens(self) -> tuple[Tensor, ...]:
        return self.q, self.k, self.v, self.g, self.beta

    @property
    def decays(self) -> Tensor:
        """`g` with a last axis, of 1 if a head has one decay."""
        return self.g if self.g.ndim == 4 else self.g[..., None]

    @property
    def group(self) -> int:
        """How many value heads share a key head."""
        return self.v.shape[2] // self.k.shape[2]

    @property
    def flops(self) -> int:
        """Of the recurrence's three products with the state. The chunked form does more than this."""
        return 6 * self.v.shape[1] * self.state.numel()

    def sample(self, results: Sequence[Tensor]) -> list[Tensor]:
        """The part of the results that `exact` computes."""
        out, state = results
        heads = _two_heads(self.v.shape[2])
        return [out[0, :, heads], state[0, heads]]

    def exact(self) -> list[Tensor]:
        heads = torch.tensor(_two_heads(self.v.shape[2]))
        q, k = (normalize(x[0, :, heads // self.group].double(), dim=-1) for x in (self.q, self.k))
        v, g, beta = (x[0, :, heads].double() for x in (self.v, self.decays, self.beta))
        state, out = self.state[0, heads].double(), torch.empty_like(v)
        for at in range(len(v)):
            state = state * g[at, :, :, None].exp()
            correction = beta[at, :, None] * (v[at] - (k[at, :, None] @ state)[:, 0])
            state = state + k[at, :, :, None] * correction[:, None]
            out[at] = (q[at, :, None] @ state)[:, 0] * q.shape[2] ** -0.5
        return [out, state]
