"""`torch.ops.rudac.attention`, `attention_backward` and `append_to_cache`."""

import torch
from torch import Tensor

import rudac as rd
from rudac.torch._arguments import Arguments, require, unsigned, wide_type
from rudac.torch._custom_ops import score_mods
from rudac.torch._custom_ops.registry import Backward, Gradients, define
from rudac.torch._custom_ops.results import each_empty_like
from rudac.torch._custom_ops.schemas import Parameter

#: The options that the dispatcher cannot carry as they are. `_program_arguments` turns them back.
_CARRIED_AS = {
    "window": [Parameter("window_left", "SymInt?", None), Parameter("window_right", "SymInt?", None)],
    # The seed and the digest are tensors, so that a compiled graph takes new ones in each call, and its backward pass
    # finds the same.
    "seed": [Parameter("seed", "Tensor?", None)],
    "score_mod": [Parameter("score_mod", "int?", None), Parameter("score_mod_digest", "Tensor?", None)],
    # The number of results is fixed, so `lse` is always among them.
    "return_lse": [],
}
#: The arguments whose gradients cost extra, each with the option that asks for its gradient.
_ON_REQUEST = {"bias": "bias_grad", "alibi_slopes": "alibi_grad", "sinks": "sinks_grad"}
#: The results of `attention_backward` are the gradients of these.
_DIFFERENTIABLE = "q", "k", "v", *_ON_REQUEST
#: The parameters with which both schemas end.
_LAST = "score_mod_digest", "sinks", "k_lengths", "k_starts", "block_table", "cu_seqlens"


def _program_arguments(
    window_left: int | None,
    window_right: int | None,
    seed: Tensor | None,
    offset: int,
    score_mod: int | None,
    score_mod_digest: Tensor | None,
    **others: Tensor | float | str | None,
) -> Arguments:
    require(seed is not None or not others["dropout"], "'dropout' needs a 'seed'")
    require(seed is None or (seed.numel() == 1 and seed.dtype == torch.int64), "'seed' must hold one int64")
    if any(x is not None and x.is_cuda for x in (seed, score_mod_digest)) and torch.cuda.is_current_stream_capturing():
        raise rd.DeviceError(
            "attention with dropout, a seed or a score_mod's gradient cannot be captured in a CUDA graph",
            'call it outside the graph, or compile with mode="default"',
        )
    function = score_mods.find(score_mod)
    if function is not None and score_mod_digest is not None:
        score_mods.require_unchanged(function, others["q"], score_mod_digest.item())
    return {
        **others,
        "window": (window_left, window_right),
        "seed": 0 if seed is None else unsigned(seed.item()),
        "offset": unsigned(offset),
        "score_mod": function,
    }


def _forward(**arguments: Tensor) -> tuple[Tensor, Tensor]:
    return rd.ops.attention(**_program_arguments(**arguments), return_lse=True)


def _forward_fake(q: Tensor, v: Tensor, layout: str, **_: object) -> tuple[Tensor, Tensor]:
    heads_first = q if layout == "bhsd" else q.transpose(1, 2)
    return q.new_empty((*q.shape[:3], v.shape[3])), q.new_empty(heads_first.shape[:3], dtype=wide_type(q))


def _backward(**arguments: Tensor) -> tuple[Tensor, ...]:
    """The number of results is fixed, so a gradient that is not asked for is empty."""
    dq, dk, dv, *asked_for = rd.ops.attention_backward(**_program_arguments(**arguments))
    return dq, dk, dv, *(asked_for.pop(0) if arguments[option] else dq.new_empty(0) for option in _ON_REQUEST.values())


def _backward_fake(q: Tensor, k: Tensor, v: Tensor, **arguments: Tensor) -> tuple[Tensor, ...]:
    others = (arguments[name] if arguments[option] else q.new_empty(0) for name, option in _ON_REQUEST.items())
    return each_empty_like(q, k, v, *others)


def _gradients(backward: Backward, grad: Tensor | None, grad_lse: Tensor | None) -> Gradients:
    arguments = backward.arguments | {option: name in backward.needed for name, option in _ON_REQUEST.items()}
    found = {}
    if grad is not None:
        found = dict(zip(_DIFFERENTIABLE, torch.ops.rudac.attention_backward(grad, **arguments), strict=True))
    if grad_lse is not None:
        for name, term in _gradients_through_lse(grad_lse, arguments).items():
            found[name] = found[name] + term if name in found else term
    return found


def _gradients_through_lse(grad_lse: Tensor, arguments: Arguments) -> Gradients:
    """A score's gradient should be its weight times `grad_lse`.

    The backward pass makes it the weight times grad . (v - out). So it is run with grad = 1, v = 0 and out = -grad_lse.
    """
    in_layout = grad_lse if arguments["layout"] == "bhsd" else grad_lse.transpose(1, 2)
    out = -in_layout[..., None]
    v = arguments["v"].new_zeros((*arguments["v"].shape[:3], 1))
    arguments = arguments | {"v": v, "out": out, "dropout": 0.0}
    found = torch.ops.rudac.attention_backward(v.new_ones(out.shape), **arguments)
    return {name: term for name, term in zip(_DIFFERENTIABLE, found, strict=True) if name != "v"}


def _score_mod_digest(q: Tensor, score_mod: rd.Comptime[int]) -> Tensor:
    """It is an op, so that a compiled graph finds the digest anew in each call."""
    return q.new_tensor(score_mods.digest(score_mods.named_by(score_mod), q), dtype=torch.int64)


define(
    rd.ops.attention,
    results=2,
    run=_forward,
    fake=_forward_fake,
    carried_as=_CARRIED_AS,
    last=("alibi_slopes", *_LAST),
    gradients=_gradients,
    saves=("out", "lse"),
)
define(
    rd.ops.attention_backward,
    results=len(_DIFFERENTIABLE),
    run=_backward,
    fake=_backward_fake,
    carried_as=_CARRIED_AS,
    last=("bias_grad", "alibi_slopes", "alibi_grad", *_LAST, "sinks_grad"),
)
define(rd.ops.append_to_cache, results=0, fake=lambda **_: None)
define(_score_mod_digest, results=1, fake=lambda q, score_mod: q.new_empty((), dtype=torch.int64))
