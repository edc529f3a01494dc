"""The custom ops in the `rudac::` namespace: for each a schema, the shapes of its results, and its gradient."""

from collections.abc import Callable
from types import SimpleNamespace as Call
from typing import Any

import torch
from torch import Tensor

from rudac import ops
from rudac.runtime.teams import following_torch
from rudac.torch import _score_mods
from rudac.torch._arguments import require, unsigned, wide_type

_RUDAC = torch.ops.rudac
_KERNELS: dict[str, Callable[..., Any]] = {}
_PLAIN = Tensor, torch.nn.Parameter


def _is_watched(values: tuple[Any, ...]) -> bool:
    """Whether anything in torch might have a use for seeing a call."""
    return (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd._profiler_enabled()
        or torch.jit.is_tracing()
        or any(type(x) not in _PLAIN or x.is_meta for x in values if x is not None and isinstance(x, Tensor))
    )


def invoke(name: str, *values: Any) -> Any:
    """Call an op. The dispatcher takes as long as a step of decoding, so it is left out where it would do nothing."""
    return getattr(_RUDAC, name).default(*values) if _is_watched(values) else _KERNELS[name](*values)


def _define(name: str, parameters: str, results: int, fake: Callable[[Call], Any], run: Any = None) -> Any:
    """Register an op that calls `run`, by default its namesake in `rudac.ops`, with its arguments by name."""
    schema = f"({parameters}) -> " + ("Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})")
    arguments = torch._C.parse_schema(name + schema).arguments
    defaults = {argument.name: argument.default_value for argument in arguments}
    run = run or getattr(ops, name)

    def named(values: tuple[Any, ...]) -> dict[str, Any]:
        """The dispatcher leaves out the last arguments if they have their defaults."""
        return defaults | dict(zip(defaults, values, strict=False))

    def kernel(*values: Any) -> Any:
        with following_torch():
            return run(**named(values))

    def dispatched(*values: Any) -> Any:
        with torch.no_grad():
            return kernel(*values)

    _KERNELS[name] = kernel
    mutated = [argument.name for argument in arguments if argument.alias_info]
    op = torch.library.custom_op(f"rudac::{name}", dispatched, mutates_args=mutated, schema=schema)
    op.register_fake(lambda *values: fake(Call(**named(values))))
    return op


def _differentiate(name: str, op: Any, gradients: Callable[..., dict[str, Any]], keeps: tuple[str, ...] = ()) -> None:
    """`gradients(arguments, wanted, *grads)` gives the arguments' gradients by name.

    The results named in `keeps` join the arguments. The gradient of a result that was not used is None.
    """
    names = [argument.name for argument in getattr(_RUDAC, name).default._schema.arguments]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = dict(zip(names, inputs, strict=True)) | dict(zip(keeps, output if keeps else (), strict=True))
        tensors = {key: value for key, value in values.items() if isinstance(value, Tensor)}
        ctx.tensor_names, ctx.others = list(tensors), {key: values[key] for key in values.keys() - tensors.keys()}
        ctx.save_for_backward(*tensors.values())
        ctx.set_materialize_grads(False)
        # Its key alone would not keep it alive for the backward pass.
        ctx.score_mod = _score_mods.find(values.get("score_mod"))

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = dict(zip(names, ctx.needs_input_grad, strict=False))
        arguments = ctx.others | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        found = gradients(arguments, needs, *grads) if any(grad is not None for grad in grads) else {}
        return tuple(found.get(key) if needed else None for key, needed in needs.items())

    op.register_autograd(backward, setup_context=save)


def _like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in tensors)


def _or_zeros(grad: Tensor | None, like: Tensor) -> Tensor:
    return like.new_zeros(like.shape) if grad is None else grad


def _sequences(x: Tensor, cu_seqlens: Tensor | None) -> int:
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


# Attention

_ATTENTION = (
    "Tensor? mask=None, Tensor? bias=None, Tensor? q_documents=None, Tensor? k_documents=None,"
    ' Tensor? q_positions=None, Tensor? k_positions=None, str layout="bshd", float? scale=None, bool causal=False,'
    " str? align=None, SymInt? window_left=None, SymInt? window_right=None, float? softcap=None, float dropout=0.0,"
    " Tensor? seed=None, SymInt offset=0, int? score_mod=None"
)
_SLOPES = "Tensor? alibi_slopes=None"
_DIGEST = "Tensor? score_mod_digest=None"
#: The tensors whose gradients cost a pass of their own, and the options that ask for those.
_ON_REQUEST = {"bias": "bias_grad", "alibi_slopes": "alibi_grad"}


def _options(
    window_left: Any, window_right: Any, seed: Tensor | None, offset: int, score_mod: int | None, **others: Any
) -> dict[str, Any]:
    require(seed is not None or not others["dropout"], "'dropout' needs a 'seed'")
    require(seed is None or (seed.numel() == 1 and seed.dtype == torch.int64), "'seed' must hold one int64")
    function, digest = _score_mods.find(score_mod), others.pop("score_mod_digest")
    if function and digest is not None:
        _score_mods.require_unchanged(function, others["q"], digest.item())
    return others | {
        "window": (window_left, window_right),
        "seed": 0 if seed is None else unsigned(seed.item()),
        "offset": unsigned(offset),
        "score_mod": function,
    }


def _attention(**arguments: Any) -> Any:
    return ops.attention(**_options(**arguments), return_lse=True)


def _attention_fake(call: Call) -> Any:
    q = call.q if call.layout == "bhsd" else call.q.transpose(1, 2)
    return q.new_empty((*call.q.shape[:3], call.v.shape[3])), q.new_empty(q.shape[:3], dtype=wide_type(q))


def _attention_backward(**arguments: Any) -> Any:
    """The number of results is fixed, so a gradient that is not asked for is empty."""
    dq, dk, dv, *others = ops.attention_backward(**_options(**arguments))
    return dq, dk, dv, *(others.pop(0) if arguments[option] else dq.new_empty(0) for option in _ON_REQUEST.values())


def _attention_backward_fake(call: Call) -> Any:
    others = (getattr(call, name) if getattr(call, on) else call.q.new_empty(0) for name, on in _ON_REQUEST.items())
    return _like(call.q, call.k, call.v, *others)


def _attention_gradients(arguments: Any, needs: Any, grad: Tensor | None, grad_lse: Tensor | None) -> Any:
    arguments |= {option: needs.get(name, False) for name, option in _ON_REQUEST.items()}
    names, found = ("q", "k", "v", *_ON_REQUEST), {}
    if grad is not None:
        found = dict(zip(names, _RUDAC.attention_backward(grad, **arguments), strict=True))
    if grad_lse is not None:
        # A score's gradient is its weight times grad . (v - out), which these make the weight times `grad_lse`.
        out = -(grad_lse if arguments["layout"] == "bhsd" else grad_lse.transpose(1, 2))[..., None]
        v = arguments["v"].new_zeros((*arguments["v"].shape[:3], 1))
        more = _RUDAC.attention_backward(v.new_ones(out.shape), **arguments | {"v": v, "out": out, "dropout": 0.0})
        for name, share in zip(names, more, strict=True):
            if name != "v":
                found[name] = found[name] + share if name in found else share
    return found


_differentiate(
    "attention",
    _define(
        "attention", f"Tensor q, Tensor k, Tensor v, {_ATTENTION}, {_SLOPES}, {_DIGEST}", 2, _attention_fake, _attention
    ),
    _attention_gradients,
    keeps=("out", "lse"),
)
_define(
    "attention_backward",
    f"Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {_ATTENTION}, bool bias_grad=False,"
    f" {_SLOPES}, bool alibi_grad=False, {_DIGEST}",
    5,
    _attention_backward_fake,
    _attention_backward,
)
# The digest is a tensor, so that a compiled graph takes a new one in each call, and its backward pass finds the same.
_define(
    "_score_mod_digest",
    "Tensor q, int score_mod",
    1,
    lambda call: call.q.new_empty((), dtype=torch.int64),
    lambda q, score_mod: q.new_tensor(_score_mods.digest(_score_mods.find(score_mod), q), dtype=torch.int64),
)


def _packed_labels(
    cu_seqlens: Tensor, tokens: int, longest: int | None, name: str, covers: bool
) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence, and its position counted back from that sequence's end.

    Unless `covers` forbids them, the tokens before the first sequence and after the last are padding. It is an op
    because it checks elements, which a compiled graph cannot.
    """
    is_integer = cu_seqlens.dtype in (torch.int32, torch.int64)
    require(is_integer and cu_seqlens.ndim == 1 and len(cu_seqlens), f"'{name}' must be a row of int32 or int64")
    offsets = cu_seqlens.long()
    lengths = offsets.diff()
    first, last = int(offsets[0]), int(offsets[-1])
    rises = last <= tokens and (offsets >= 0).all() and (lengths >= 0).all()
    if covers:
        fits = rises and (first, last) == (0, tokens)
        require(fits, f"'{name}' must start at 0, never fall, and end at the {tokens} tokens")
    require(rises, f"'{name}' must never fall, and must lie between 0 and the {tokens} tokens")
    require(longest is None or (lengths <= longest).all(), f"'{name}' has a sequence above its 'max_seqlen', {longest}")
    documents = offsets.new_full((tokens,), -1)
    documents[first:last] = torch.repeat_interleave(lengths, output_size=last - first)
    return documents, torch.arange(tokens, device=offsets.device) - offsets[documents + 1]


_define(
    "_packed_labels",
    "Tensor cu_seqlens, SymInt tokens, SymInt? longest, str name, bool covers=True",
    2,
    lambda call: tuple(call.cu_seqlens.new_empty(call.tokens, dtype=torch.int64) for _ in range(2)),
    _packed_labels,
)


# The gated delta rule

_DELTA_TENSORS = "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta"
_DELTA_OPTIONS = 'Tensor? cu_seqlens=None, str layout="bshd", float? scale=None, bool normalize_qk=False'
_DELTA = f"{_DELTA_TENSORS}, Tensor? initial_state=None, {_DELTA_OPTIONS}"


def _delta_state(call: Call) -> Tensor:
    v, heads = call.v, call.v.shape[1 if call.layout == "bhsd" else 2]
    return v.new_empty((_sequences(v, call.cu_seqlens), heads, call.k.shape[3], v.shape[3]), dtype=wide_type(v))


def _delta_fake(call: Call) -> Any:
    return *_like(call.v), _delta_state(call)


def _delta_gradients(arguments: Any, _: Any, grad: Tensor | None, grad_state: Tensor | None) -> Any:
    by_feature = any(arguments.pop(name, None) is not None for name in ("gk", "gv")) or arguments["beta"].ndim == 4
    require(not by_feature, "the delta rule has no gradient with 'gk', 'gv' or a 'beta' for each feature")
    found = _RUDAC.gated_delta_rule_backward(_or_zeros(grad, arguments["v"]), **arguments, grad_state=grad_state)
    return dict(zip(("q", "k", "v", "g", "beta", "initial_state"), found, strict=True))


for _name, _more in (
    ("gated_delta_rule", ", Tensor? gk=None, Tensor? gv=None"),
    ("chunk_gated_delta_rule", ", int? chunk_size=None"),
):
    _differentiate(_name, _define(_name, _DELTA + _more, 2, _delta_fake), _delta_gradients)
_define(
    "gated_delta_rule_backward",
    f"Tensor grad, {_DELTA}, int? chunk_size=None, Tensor? grad_state=None",
    6,
    lambda call: (*_like(call.q, call.k, call.v, call.g, call.beta), _delta_state(call)),
)
_define(
    "gated_delta_rule_update",
    f"{_DELTA_TENSORS}, Tensor(a!) state, {_DELTA_OPTIONS}",
    1,
    lambda call: _like(call.v)[0],
)


# The convolution

_FILTER = "Tensor weight, Tensor? bias=None"
_CONV = f"Tensor x, {_FILTER}, Tensor? initial_state=None, Tensor? cu_seqlens=None, str? activation=None"


def _conv_state(call: Call) -> Tensor:
    return call.x.new_empty((_sequences(call.x, call.cu_seqlens), call.weight.shape[1] - 1, call.x.shape[2]))


def _conv_backward_fake(call: Call) -> Any:
    dbias = (call.weight if call.bias is None else call.bias).new_empty(call.weight.shape[:1])
    return *_like(call.x, call.weight), dbias, _conv_state(call)


def _conv_gradients(arguments: Any, _: Any, grad: Tensor | None, grad_state: Tensor | None) -> Any:
    found = _RUDAC.causal_conv1d_backward(_or_zeros(grad, arguments["x"]), **arguments, grad_state=grad_state)
    return dict(zip(("x", "weight", "bias", "initial_state"), found, strict=True))


_differentiate(
    "causal_conv1d",
    _define("causal_conv1d", _CONV, 2, lambda call: (*_like(call.x), _conv_state(call))),
    _conv_gradients,
)
_define("causal_conv1d_backward", f"Tensor grad, {_CONV}, Tensor? grad_state=None", 4, _conv_backward_fake)
_define(
    "causal_conv1d_update",
    f"Tensor x, Tensor(a!) state, {_FILTER}, Tensor? cu_seqlens=None, str? activation=None",
    1,
    lambda call: _like(call.x)[0],
)


# The gates and the norm


def _define_gate(name: str, tensors: tuple[str, ...], options: str = "", forward_options: str = "") -> None:
    """An op whose result is like `x`, and whose backward op gives the gradient of each of its tensors."""
    parameters = ", ".join(f"Tensor {tensor}" for tensor in tensors) + options

    def gradients(arguments: Any, _: Any, grad: Tensor) -> Any:
        # As in a bf16 model, the gradient passes straight through the rounding.
        arguments.pop("round_bf16", None)
        return dict(zip(tensors, getattr(_RUDAC, f"{name}_backward")(grad, **arguments), strict=True))

    def backward_fake(call: Call) -> Any:
        return _like(*(getattr(call, tensor) for tensor in tensors))

    _differentiate(name, _define(name, parameters + forward_options, 1, lambda call: _like(call.x)[0]), gradients)
    _define(f"{name}_backward", f"Tensor grad, {parameters}", len(tensors), backward_fake)


_define_gate("sigmoid_gate", ("x", "gate"), forward_options=", bool round_bf16=False")
_define_gate("softplus_gate", ("x", "gate"))
_define_gate("gated_rms_norm", ("x", "gate", "weight"), ", float eps=1e-06")


def _split_fake(call: Call) -> Any:
    *rows, width = call.packed.shape
    return call.packed.new_empty((*rows, call.q_dim)), call.packed.new_empty((*rows, width - call.q_dim))


def _split_gradients(arguments: Any, _: Any, dq: Tensor | None, dgate: Tensor | None) -> Any:
    packed, q_dim = arguments["packed"], arguments["q_dim"]
    dq, dgate = _or_zeros(dq, packed[..., :q_dim]), _or_zeros(dgate, packed[..., q_dim:])
    return {"packed": _RUDAC.split_q_gate_backward(dq, dgate, arguments["group_dim"])}


_differentiate(
    "split_q_gate",
    _define("split_q_gate", "Tensor packed, SymInt q_dim, SymInt? group_dim=None", 2, _split_fake),
    _split_gradients,
)
_define(
    "split_q_gate_backward",
    "Tensor dq, Tensor dgate, SymInt? group_dim=None",
    1,
    lambda call: call.dq.new_empty((*call.dq.shape[:-1], call.dq.shape[-1] + call.dgate.shape[-1])),
)
