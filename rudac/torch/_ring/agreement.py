"""Before any tensor travels, the ranks tell each other of their shards, and check that their calls agree."""

import hashlib
import numbers
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rudac import ArgumentError, ops
from rudac.runtime.interop.torch_threads import following_torch
from rudac.torch._arguments import (
    Arguments,
    autocast,
    dropout_seed,
    number,
    require,
    require_tensors,
    unsigned,
    window_sides,
)
from rudac.torch._ring.peers import Ring

#: Tensors by the names that the streaming ops give them, each with its tokens along axis 1.
Shard = dict[str, Tensor]


@dataclass(frozen=True)
class Agreement:
    #: How many keys each rank has.
    key_counts: list[int]
    #: The options that every streaming step on this rank shares.
    options: Arguments


class _Report(NamedTuple):
    """What each rank tells the others."""

    digest: int
    queries: int
    keys: int
    seed: int


#: From a rank whose arguments are wrong. No digest is negative.
_REFUSED = _Report(digest=-1, queries=0, keys=0, seed=0)


def _checked_shard(given: dict[str, Tensor], layout: str) -> Shard:
    """Refuse what could be wrong on one rank alone. The ops refuse the rest, on all ranks alike."""
    require(layout in ("bshd", "bhsd"), f"'layout' must be 'bshd' or 'bhsd', not {layout!r}")
    q, k, v = given["q"], given["k"], given["v"]
    require_tensors(4, q=q, k=k, v=v)
    if layout == "bhsd":
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    q, k, v = autocast(q, k, v)
    require(q.device == k.device == v.device, "'q', 'k' and 'v' must be on one device")
    require(k.shape[1] == v.shape[1], "'v' must have the length of 'k'")
    shard = {"q": q, "k": k, "v": v}
    for name, labels in given.items():
        if name not in shard and labels is not None:
            require_tensors(**{name: labels})
            is_integer = not (labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool)
            require(is_integer, f"'{name}' must hold integers")
            tokens = q if name.startswith("q") else k
            require(labels.shape == tokens.shape[:2], f"'{name}' must have the shape [batch, tokens] of this shard")
            shard[name] = labels.to(q.device, torch.int64)
    return shard


def _as_plain_numbers(options: Arguments) -> Arguments:
    numeric = {name: number(options[name], name) for name in ("scale", "softcap", "dropout")}
    window = (None, None) if options["window"] is None else window_sides(options["window"], "window")
    return options | numeric | {"window": window}


def _canonical(option: object) -> object:
    """Equal options get one `repr` in every process: 1.0 is 1, and a function is its name."""
    if isinstance(option, Tensor | numbers.Real) and not isinstance(option, int):
        value = float(option)
        return int(value) if value.is_integer() else value
    return getattr(option, "__name__", option)


def _digest(shard: Shard, options: Arguments) -> int:
    """A hash of all that the ranks must have in common. That includes whether they will run the backward pass."""
    shapes = [(name, x.dtype, x.shape[0], x.shape[2:]) for name, x in shard.items()]
    needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in shard.values())
    text = repr((shapes, needs_gradients, [_canonical(option) for option in options.values()]))
    # Seven bytes fit in an int64.
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


def agree(ring: Ring, given: dict[str, Tensor], layout: str, options: Arguments) -> tuple[Agreement, Shard]:
    """Check this rank's tensors and options, and compare them with the others'. If any are refused, all ranks raise."""
    try:
        shard = _checked_shard(given, layout)
        options = _as_plain_numbers(options)
        seed = dropout_seed(options["dropout"], options["seed"], shard["q"].device)
        own = _Report(
            _digest(shard, options), shard["q"].shape[1], shard["k"].shape[1], 0 if seed is None else int(seed)
        )
    except Exception:
        ring.gather(_REFUSED)
        raise
    reports = [_Report(*row) for row in ring.gather(own)]
    if _REFUSED in reports:
        raise ArgumentError(f"rank {reports.index(_REFUSED)} refused its arguments to 'ring_attention'")
    require(
        all(report.digest == own.digest for report in reports),
        "the ranks disagree: all need the same options, types, batch size, heads, features and need for gradients",
    )
    query_counts = [report.queries for report in reports]
    key_counts = [report.keys for report in reports]
    options.update(q_start=sum(query_counts[: ring.rank]), q_total=sum(query_counts), k_total=sum(key_counts))
    options.update(seed=unsigned(reports[0].seed))

    # A step on no tokens checks the options, while nothing is on its way.
    empty = {name: x.detach()[:, :0] for name, x in shard.items()}
    with following_torch():
        ops.attention_step(ops.attention_start(empty["q"], empty["v"]), **empty, k_start=0, **options)
    return Agreement(key_counts, options), shard
