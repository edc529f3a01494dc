"""Ring attention: each rank keeps its queries, and the shards of keys and values go round."""

import hashlib
import math
import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from rudac import ops
from rudac.errors import ArgumentError
from rudac.runtime.teams import following_torch
from rudac.torch import _score_mods
from rudac.torch._arguments import autocast, dropout_seed, number, require, require_tensors, sides, unsigned
from rudac.torch._peers import Ring

#: Tensors by the names that the streaming ops give them, each with its tokens along axis 1.
Shard = dict[str, Tensor]
_KEYS, _GRADIENTS = range(2)


@dataclass(frozen=True)
class _Plan:
    """What the ranks have agreed on. `options` are those that every step shares."""

    ring: Ring
    key_counts: list[int]
    options: dict[str, Any]

    def pass_on(self, shard: Shard, step: int, channel: int) -> Any:
        """Start to swap the shard of this step for that of the next."""
        tokens = self.key_counts[(self.ring.rank - step - 1) % self.ring.size]
        return self.ring.shift(shard, {name: (len(x), tokens, *x.shape[2:]) for name, x in shard.items()}, channel)

    def steps(self, keys: Shard) -> Iterator[dict[str, Any]]:
        """Each shard's arguments, from this rank's own on. The next shard is on its way while the caller computes."""
        for step in range(self.ring.size):
            arrival = self.pass_on(keys, step, _KEYS) if step + 1 < self.ring.size else dict
            start = sum(self.key_counts[: (self.ring.rank - step) % self.ring.size])
            yield {**keys, "k_start": start, **self.options}
            keys = arrival()

    @contextmanager
    def running(self) -> Iterator[None]:
        """The other ranks would wait for one that stopped halfway."""
        try:
            with following_torch():
                yield
        except BaseException:
            self.ring.abandon()
            raise


def _split(tensors: Shard) -> list[Shard]:
    queries = {name: x for name, x in tensors.items() if name.startswith("q")}
    return [queries, {name: x for name, x in tensors.items() if name not in queries}]


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, names: list[str], *tensors: Tensor) -> Tensor:
        queries, keys = _split(dict(zip(names, tensors, strict=True)))
        with plan.running():
            state = ops.attention_start(queries["q"], keys["v"])
            for arguments in plan.steps(keys):
                ops.attention_step(state, **queries, **arguments)
            out, _ = ops.attention_finish(state)
        ctx.plan, ctx.names, score_mod = plan, names, plan.options["score_mod"]
        ctx.digest = score_mod and _score_mods.digest(score_mod, queries["q"])
        # These stand for `lse`, which would lose the sums of rows that a `score_mod` hides with a huge number.
        ctx.save_for_backward(out, state[..., -2:].clone(), *tensors)
        return out.to(queries["q"].dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, (out, lse, *tensors) = ctx.plan, ctx.saved_tensors
        queries, keys = _split(dict(zip(ctx.names, tensors, strict=True)))
        with plan.running():
            if ctx.digest is not None:
                _score_mods.require_unchanged(plan.options["score_mod"], queries["q"], ctx.digest)
            dq = out.new_zeros(queries["q"].shape)
            arrival: Callable[[], Shard] = dict
            for step, arguments in enumerate(plan.steps(keys)):
                # A shard's gradients follow it a step behind, so that they too travel while the ranks compute.
                sums = {name: out.new_zeros(arguments[name].shape) for name in ("k", "v")}
                ops.attention_backward_step(dq, *sums.values(), grad, out=out, lse=lse, **queries, **arguments)
                for name, earlier in arrival().items():
                    sums[name] += earlier
                arrival = plan.pass_on(sums, step, _GRADIENTS)
            found = {"q": dq, **arrival()}
        return None, None, *(found[name].to(grad.dtype) if name in found else None for name in ctx.names)


def _checked(tensors: dict[str, Any], layout: str) -> Shard:
    """Refuse what could be wrong on one rank alone. The ops refuse the rest, on all ranks alike."""
    require(layout in ("bshd", "bhsd"), f"'layout' must be 'bshd' or 'bhsd', not {layout!r}")
    require_tensors(4, **{name: tensors[name] for name in "qkv"})
    qkv = autocast(*[tensors[name] if layout == "bshd" else tensors[name].transpose(1, 2) for name in "qkv"])
    shard = dict(zip("qkv", qkv, strict=True))
    require(qkv[0].device == qkv[1].device == qkv[2].device, "'q', 'k' and 'v' must be on one device")
    require(qkv[1].shape[1] == qkv[2].shape[1], "'v' must have the length of 'k'")
    for name, x in tensors.items():
        if name not in shard and x is not None:
            require_tensors(**{name: x})
            require(
                not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool), f"'{name}' must hold integers"
            )
            require(x.shape == shard[name[0]].shape[:2], f"'{name}' must have the shape [batch, tokens] of this shard")
            shard[name] = x.to(qkv[0].device, torch.int64)
    return shard


def _digest(tensors: Shard, options: dict[str, Any]) -> int:
    """Of all that the ranks must have in common. They must all run the backward pass, or none."""

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor | numbers.Real) and not isinstance(value, int):
            value = float(value)
            return int(value) if value.is_integer() else value
        return getattr(value, "__name__", value)

    shapes = [(name, x.dtype, x.shape[0], x.shape[2:]) for name, x in tensors.items()]
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values())
    text = repr((shapes, trains, [plain(value) for value in options.values()]))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


def _agree(ring: Ring, given: dict[str, Any], layout: str, options: dict[str, Any]) -> tuple[_Plan, Shard]:
    """Tell the other ranks of this one's shard. If any rank's arguments are refused, all of them raise."""
    try:
        tensors = _checked(given, layout)
        options = options | {name: number(options[name], name) for name in ("scale", "softcap", "dropout")}
        window = (None, None) if options["window"] is None else tuple(sides(options["window"], "window"))
        options = options | {"window": window}
        seed = dropout_seed(options["dropout"], options["seed"], tensors["q"].device)
        own = [
            _digest(tensors, options),
            tensors["q"].shape[1],
            tensors["k"].shape[1],
            0 if seed is None else int(seed),
        ]
    except Exception:
        ring.gather([-1, 0, 0, 0])
        raise
    digests, query_counts, key_counts, seeds = ring.gather(own)
    if -1 in digests:
        raise ArgumentError(f"rank {digests.index(-1)} refused its arguments to 'ring_attention'")
    require(
        len(set(digests)) == 1,
        "the ranks disagree: all need the same options, types, batch size, heads, features and need for gradients",
    )
    options |= {"q_start": sum(query_counts[: ring.rank]), "q_total": sum(query_counts), "k_total": sum(key_counts)}
    options["seed"] = unsigned(seeds[0])

    # A step on no tokens checks the options, while nothing is on its way.
    empty = {name: x.detach()[:, :0] for name, x in tensors.items()}
    with following_torch():
        ops.attention_step(ops.attention_start(empty["q"], empty["v"]), **empty, k_start=0, **options)
    return _Plan(ring, key_counts, options), tensors


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: Any = None,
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
    score_mod: Any = None,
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
    options = {"scale": scale, "causal": causal, "align": align, "window": window, "softcap": softcap}
    options |= {"dropout": dropout, "seed": seed, "offset": offset, "score_mod": score_mod}
    plan, tensors = _agree(ring, given, layout, options)
    out = _RingAttention.apply(plan, list(tensors), *tensors.values())
    return out if layout == "bshd" else out.transpose(1, 2)
