"""Ring attention: each rank keeps its queries, and the shards of keys and values go round."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from rudac import ops
from rudac.runtime.interop.torch_threads import following_torch
from rudac.torch._arguments import Arguments, require
from rudac.torch._custom_ops import score_mods
from rudac.torch._ring.agreement import Agreement, Shard, agree
from rudac.torch._ring.peers import Arrival, Ring

#: The channels of the ring.
_KEYS, _GRADIENTS = range(2)


@dataclass(frozen=True)
class _Rotation:
    """One trip of the keys around the ring. In step n, a rank holds the keys of the rank n places before it."""

    ring: Ring
    agreement: Agreement

    def _owner(self, step: int) -> int:
        return (self.ring.rank - step) % self.ring.size

    def pass_on(self, shard: Shard, step: int, channel: int) -> Arrival:
        """Start to swap the shard of this step for that of the next."""
        tokens = self.agreement.key_counts[self._owner(step + 1)]
        shapes = {name: (len(x), tokens, *x.shape[2:]) for name, x in shard.items()}
        return self.ring.shift(shard, shapes, channel)

    def steps(self, keys: Shard) -> Iterator[Arguments]:
        """Each step's arguments, from this rank's own keys on. The next are on their way while the caller computes."""
        for step in range(self.ring.size):
            arrival = self.pass_on(keys, step, _KEYS) if step + 1 < self.ring.size else None
            k_start = sum(self.agreement.key_counts[: self._owner(step)])
            yield {**keys, "k_start": k_start, **self.agreement.options}
            if arrival is not None:
                keys = arrival()

    @contextmanager
    def running(self) -> Iterator[None]:
        """If this rank stops halfway, it makes the others fail, or they would wait for it."""
        try:
            with following_torch():
                yield
        except BaseException:
            self.ring.abandon()
            raise


def _queries_and_keys(names: list[str], tensors: Sequence[Tensor]) -> tuple[Shard, Shard]:
    """The tensors that stay on this rank, and those that travel."""
    shard = dict(zip(names, tensors, strict=True))
    queries = {name: x for name, x in shard.items() if name.startswith("q")}
    keys = {name: x for name, x in shard.items() if name not in queries}
    return queries, keys


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, rotation: _Rotation, names: list[str], *tensors: Tensor) -> Tensor:
        queries, keys = _queries_and_keys(names, tensors)
        with rotation.running():
            state = ops.attention_start(queries["q"], keys["v"])
            for arguments in rotation.steps(keys):
                ops.attention_step(state, **queries, **arguments)
            out, _ = ops.attention_finish(state)
        ctx.rotation = rotation
        ctx.names = names
        score_mod = rotation.agreement.options["score_mod"]
        ctx.digest = None if score_mod is None else score_mods.digest(score_mod, queries["q"])
        # The state's last columns stand for `lse`, which loses the sums of rows that are hidden with a huge number.
        ctx.save_for_backward(out, state[..., -2:].clone(), *tensors)
        return out.to(queries["q"].dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        rotation: _Rotation = ctx.rotation
        out, lse, *tensors = ctx.saved_tensors
        queries, keys = _queries_and_keys(ctx.names, tensors)
        with rotation.running():
            if ctx.digest is not None:
                score_mods.require_unchanged(rotation.agreement.options["score_mod"], queries["q"], ctx.digest)
            dq = out.new_zeros(queries["q"].shape)
            # A shard's gradients follow it a step behind, so that they too travel while the ranks compute.
            arrival: Arrival = _nothing
            for step, arguments in enumerate(rotation.steps(keys)):
                sums = {name: out.new_zeros(arguments[name].shape) for name in ("k", "v")}
                ops.attention_backward_step(dq, sums["k"], sums["v"], grad, out=out, lse=lse, **queries, **arguments)
                for name, from_earlier_ranks in arrival().items():
                    sums[name] += from_earlier_ranks
                arrival = rotation.pass_on(sums, step, _GRADIENTS)
            found = {"q": dq, **arrival()}
        gradients = [found[name].to(grad.dtype) if name in found else None for name in ctx.names]
        return None, None, *gradients


def _nothing() -> Shard:
    """What arrives before any rank has sent."""
    return {}


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: "torch.distributed.ProcessGroup | None" = None,
    *,
    layout: str = "bshd",
    scale: float | None = None,
    causal: bool = False,
    align: str | None = None,
    window: tuple[int | None, int | None] | None = (None, None),
    softcap: float | None = None,
    q_documents: Tensor | None = None,
    k_documents: Tensor | None = None,
    q_positions: Tensor | None = None,
    k_positions: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    offset: int = 0,
    score_mod: Callable[..., float] | None = None,
    timeout: float | timedelta | None = None,
) -> Tensor:
    """This rank's rows of `attention` over a sequence that is sharded across `group`, in the order of its ranks.

    Every rank calls it with its own shard of each tensor, of any length, and with the same options. Every rank must
    then run the backward pass, or none. Without a `seed`, dropout takes the one that the group's first rank draws from
    torch's generator. `timeout`, in seconds, bounds each wait for another rank, and is by default the group's.
    """
    if timeout is not None:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        require(isinstance(seconds, int | float) and 0 < seconds < math.inf, "'timeout' must be positive and finite")
        # To torch, no milliseconds at all means no timeout.
        timeout = timedelta(seconds=max(seconds, 1e-3))
    ring = Ring(group, q.device if isinstance(q, Tensor) else torch.device("cpu"), timeout)
    given = {"q": q, "k": k, "v": v, "q_documents": q_documents, "k_documents": k_documents}
    given |= {"q_positions": q_positions, "k_positions": k_positions}
    options: Arguments = {"scale": scale, "causal": causal, "align": align, "window": window, "softcap": softcap}
    options |= {"dropout": dropout, "seed": seed, "offset": offset, "score_mod": score_mod}
    agreement, shard = agree(ring, given, layout, options)
    out = _RingAttention.apply(_Rotation(ring, agreement), list(shard), *shard.values())
    return out if layout == "bshd" else out.transpose(1, 2)
