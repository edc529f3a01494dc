"""The drop-ins, against torch's own attention and against the definitions of flash-attention and FLA."""

import math
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import rudac as rd

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402

from rudac.torch import (  # noqa: E402
    chunk_gated_delta_rule,
    flash_attn_func,
    flash_attn_varlen_func,
    fused_recurrent_gated_delta_rule,
    scaled_dot_product_attention,
)
from tests.support import torch_references as plain  # noqa: E402
from tests.support.torch_references import assert_matches, delta_inputs, qkv, random  # noqa: E402

interpreted = plain.interpreted
pytestmark = pytest.mark.usefixtures("interpreted")


def torch_attention(*inputs, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*inputs, **options)


def with_leading(*leading, queries=5, keys=7):
    return [
        random(*axes, size, 8, seed=at)
        for at, (axes, size) in enumerate(zip(leading, (queries, keys, keys), strict=True))
    ]


@pytest.mark.parametrize(
    ("leading", "options"),
    [
        ([(2, 2)] * 3, {"is_causal": True}),
        ([()] * 3, {"scale": 0.0}),
        ([(3,)] * 3, {"scale": -0.5}),
        ([(2, 1, 2), (1, 2, 2), (2,)], {}),
        ([(2, 2), (1, 1), ()], {}),
        ([(1,), (2, 2), (2, 1)], {}),
        ([(1, 4), (1, 2), (1, 2)], {"enable_gqa": True}),
        ([(6,), (2,), (3,)], {"enable_gqa": True}),
        ([(0, 2)] * 3, {}),
    ],
    ids=str,
)
def test_sdpa_shapes(leading, options):
    functions = (partial(function, **options) for function in (scaled_dot_product_attention, torch_attention))
    assert_matches(*functions, with_leading(*leading))


@pytest.mark.parametrize(("queries", "keys"), [(0, 7), (5, 0), (9, 1), (1, 9)])
def test_sdpa_lengths(queries, keys):
    functions = (partial(function, is_causal=True) for function in (scaled_dot_product_attention, torch_attention))
    assert_matches(*functions, with_leading((1, 2), (1, 2), (1, 2), queries=queries, keys=keys))


@pytest.mark.parametrize("shape", [(5, 7), (2, 1, 1, 1, 7), (2, 5, 1)], ids=str)
@pytest.mark.parametrize("kind", ["boolean", "added"])
def test_sdpa_masks(shape, kind):
    mask = random(*shape).detach()
    mask[..., 0, :] = -1
    mask = mask > 0 if kind == "boolean" else mask.masked_fill(mask < 0, -math.inf).requires_grad_()
    assert_matches(scaled_dot_product_attention, torch_attention, [*with_leading(*[(2, 2, 2)] * 3), mask])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_sdpa_row_of_the_lowest_float(dtype):
    mask = torch.zeros(5, 7, dtype=dtype)
    mask[1] = mask[2, 3:] = torch.finfo(dtype).min
    inputs = [x.detach().to(dtype).requires_grad_() for x in (*with_leading(*[(1, 2)] * 3), mask)]
    assert_matches(scaled_dot_product_attention, torch_attention, inputs)


@pytest.mark.parametrize("empty", [(0, 1), (2,)], ids=["keys", "values"])
def test_sdpa_without_features(empty):
    inputs = [x[..., :0] if at in empty else x for at, x in enumerate(with_leading(*[(1, 2)] * 3))]
    torch.testing.assert_close(scaled_dot_product_attention(*inputs), torch_attention(*inputs))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_sdpa_on_nested_tensors(layout):
    def nested(x):
        x = torch.nested.as_nested_tensor([x[:2], x[2:]], layout=layout).transpose(1, 2)
        out = scaled_dot_product_attention(x, x, x, is_causal=True)
        return tuple((out if layout == torch.strided else out + x - x).unbind())

    def apart(x):
        return tuple(torch_attention(*[part.transpose(0, 1)] * 3, is_causal=True) for part in (x[:2], x[2:]))

    assert_matches(nested, apart, [random(7, 2, 8)])


def test_sdpa_mask_and_causal_both_apply():
    inputs, mask = with_leading(*[(1, 2)] * 3), random(5, 7) > 0
    out = scaled_dot_product_attention(*inputs, mask, is_causal=True)
    torch.testing.assert_close(out, torch_attention(*inputs, mask.tril()))


def test_sdpa_causal_biases():
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    inputs = with_leading(*[(1, 2)] * 3)
    for bias, diagonal in ((causal_lower_right(5, 7), 2), (causal_upper_left(5, 7), 0)):
        expected = torch_attention(*inputs, torch.ones(5, 7).tril(diagonal).bool())
        torch.testing.assert_close(scaled_dot_product_attention(*inputs, bias), expected)


def test_sdpa_result_is_laid_out_as_the_queries():
    q = random(1, 5, 2, 8).transpose(1, 2)
    out = scaled_dot_product_attention(q, q, q)
    torch.testing.assert_close(out, torch_attention(q, q, q))
    assert out.transpose(1, 2).is_contiguous() and scaled_dot_product_attention(q.contiguous(), q, q).is_contiguous()


@pytest.mark.parametrize(
    ("leading", "options"),
    [
        ([(1, 4), (1, 2), (1, 2)], {}),
        ([(1, 4), (1, 3), (1, 3)], {"enable_gqa": True}),
        ([(2, 1), (3, 1), (3, 1)], {}),
        ([()] * 3, {"enable_gqa": True}),
        ([(1, 2)] * 3, {"attn_mask": torch.ones(5, 7, dtype=torch.int64)}),
        ([(1, 2)] * 3, {"attn_mask": torch.ones(3, 1, 5, 7)}),
        ([(2,)] * 3, {"attn_mask": torch.ones(1, 1, 5, 7)}),
        ([(1, 2)] * 3, {"dropout_p": 1.5}),
    ],
)
def test_sdpa_refuses_what_torch_does(leading, options):
    with pytest.raises((RuntimeError, IndexError)):
        torch_attention(*with_leading(*leading), **options)
    with pytest.raises(rd.ArgumentError):
        scaled_dot_product_attention(*with_leading(*leading), **options)


def flash(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, softmax_scale=None, alibi_slopes=None):
    ahead = torch.arange(k.shape[1]) - (torch.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1])
    left, right = (math.inf if side < 0 else side for side in window_size)
    bias = 0 if alibi_slopes is None else -alibi_slopes[..., None, None].to(q) * ahead.abs()
    visible = (-left <= ahead) & (ahead <= (0 if causal else right))
    return plain.attention(q, k, v, visible, bias, softmax_scale, softcap)[0]


SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])
FLASH_OPTIONS = [
    {},
    {"causal": True},
    {"window_size": (3, 1), "softcap": 2.0, "softmax_scale": 0.5, "alibi_slopes": SLOPES},
]


@pytest.mark.parametrize("options", FLASH_OPTIONS, ids=len)
@pytest.mark.parametrize(("queries", "keys"), [(5, 9), (19, 3)])
def test_flash(queries, keys, options):
    assert_matches(partial(flash_attn_func, **options), partial(flash, **options), qkv(1, queries, keys))


CU_Q, CU_K = torch.tensor([0, 0, 2, 9, 19], dtype=torch.int32), torch.tensor([0, 2, 2, 18, 23], dtype=torch.int32)


def varlen(q, k, v, **options):
    return flash_attn_varlen_func(q[0], k[0], v[0], CU_Q, CU_K, 10, 16, **options)[None]


def one_by_one(q, k, v, alibi_slopes=None, **options):
    parts = []
    for at, (rows, keys) in enumerate(zip(pairwise(CU_Q), pairwise(CU_K), strict=True)):
        slopes = alibi_slopes[at] if alibi_slopes is not None and alibi_slopes.ndim == 2 else alibi_slopes
        parts.append(flash(q[:, slice(*rows)], k[:, slice(*keys)], v[:, slice(*keys)], alibi_slopes=slopes, **options))
    return torch.cat(parts, 1)


@pytest.mark.parametrize("options", [*FLASH_OPTIONS, {**FLASH_OPTIONS[2], "alibi_slopes": SLOPES.outer(SLOPES)}])
def test_flash_varlen(options):
    assert_matches(partial(varlen, **options), partial(one_by_one, **options), qkv(1))


@pytest.mark.parametrize("shape", [(4,), (1, 4), (4, 4)], ids=str)
def test_flash_gives_slopes_their_gradient(shape):
    def with_slopes(function):
        return lambda q, k, v, slopes: function(q, k, v, alibi_slopes=slopes.abs() / 4)

    functions = (flash_attn_func, flash) if shape == (1, 4) else (varlen, one_by_one)
    assert_matches(*map(with_slopes, functions), [*qkv(1), random(*shape)])


def test_flash_makes_no_tensor_of_queries_by_keys():
    q, offsets = torch.zeros(96, 4, 1, device="meta"), torch.zeros(4, dtype=torch.int32, device="meta")
    slopes = torch.zeros(3, 4, device="meta")

    def both(q, offsets, slopes):
        packed = flash_attn_varlen_func(q, q, q, offsets, offsets, 32, 32, alibi_slopes=slopes)
        return packed, flash_attn_func(q[None], q[None], q[None], alibi_slopes=slopes[0])

    values = [node.meta.get("val") for node in make_fx(both)(q, offsets, slopes).graph.nodes]
    assert max(x.numel() for x in values if isinstance(x, torch.Tensor)) == q.numel()


@pytest.mark.parametrize("kind", [torch.tensor, np.array, list, lambda pair: [*torch.tensor(pair)]])
def test_flash_takes_any_pair_as_a_window(kind):
    torch.testing.assert_close(flash_attn_func(*qkv(1), window_size=kind((2, -1))), flash(*qkv(1), window_size=(2, -1)))


def test_flash_returns_the_log_sum_exp():
    q, k, v = qkv(1, 3, 2)
    out, lse, probabilities = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    wanted = plain.attention(q, k, v, torch.ones(3, 2).tril(-1))
    torch.testing.assert_close((out, lse[..., 1:]), (wanted[0], wanted[1][..., 1:]))
    assert (lse[..., 0] == math.inf).all() and probabilities.shape == (0,)
    offsets = torch.tensor([[0, 3], [0, 2]])
    packed = flash_attn_varlen_func(q[0], k[0], v[0], *offsets, 3, 2, causal=True, return_attn_probs=True)
    torch.testing.assert_close(packed[:2], (out[0], lse[0]))


def test_flash_varlen_leaves_unused_keys_alone():
    def padded(q, k, v):
        k, v = (F.pad(x[0], (0, 0, 0, 0, 2, 3), value=math.nan) for x in (k, v))
        return flash_attn_varlen_func(q[0], k, v, CU_Q, CU_K + 2, 10, 16, causal=True)[None]

    assert_matches(padded, partial(one_by_one, causal=True), qkv(1))


def test_flash_varlen_reads_pages():
    q, (k, v), table = random(3, 4, 8), random(2, 5, 4, 2, 8), torch.tensor([[3, 1], [4, -1]])
    paged = partial(flash_attn_varlen_func, q, k, v, torch.tensor([0, 2, 3]), torch.tensor([0, 6, 9]), 2, 6)
    first = flash(q[None, :2], *(torch.cat([x[3], x[1, :2]])[None] for x in (k, v)), causal=True)
    second = flash(q[None, 2:], k[None, 4, :3], v[None, 4, :3], causal=True)
    torch.testing.assert_close(paged(causal=True, block_table=table), torch.cat([first[0], second[0]]))
    for wrong in table + 1, table.flip(0), table[:, :1], table[:1]:
        with pytest.raises(rd.ArgumentError, match="block_table"):
            paged(block_table=wrong)


def test_flash_varlen_with_empty_sequences():
    q, v = torch.zeros(3, 1, 1), torch.tensor([1.0, 2, 7]).view(3, 1, 1).requires_grad_()
    out = flash_attn_varlen_func(q, q, v, torch.tensor([0, 0, 2, 3]), torch.tensor([0, 2, 2, 3]), 2, torch.tensor(2))
    out.sum().backward()
    assert out.ravel().tolist() == [0, 0, 7] and v.grad.ravel().tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    "change",
    [
        {"cu_seqlens_q": torch.tensor([0, 9, 2, 9, 19])},
        {"cu_seqlens_q": torch.tensor([1, 1, 2, 9, 19])},
        {"cu_seqlens_q": torch.tensor([0, 0, 2, 9, 18])},
        {"cu_seqlens_q": torch.tensor([0, 9, 19])},
        {"cu_seqlens_k": CU_K.float()},
        {"cu_seqlens_k": CU_K[:0]},
        {"cu_seqlens_k": CU_K.tolist()},
        {"max_seqlen_k": 15},
        {"block_table": torch.zeros(4, 1)},
        {"cu_seqlens_k": CU_K + 1},
        {"alibi_slopes": SLOPES[:3]},
        {"window_size": (1, 2, 3)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_flash_refusals(change):
    arguments = {"cu_seqlens_q": CU_Q, "cu_seqlens_k": CU_K, "max_seqlen_q": 10, "max_seqlen_k": 16, **change}
    with pytest.raises(rd.ArgumentError, match=next(iter(change))[:10]):
        flash_attn_varlen_func(*(x[0] for x in qkv(1)), **arguments)


RULES = [chunk_gated_delta_rule, fused_recurrent_gated_delta_rule]
KEPT = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}


@pytest.mark.parametrize("rule", RULES)
def test_fla_with_packed_sequences_and_gates_in_the_kernel(rule):
    def ours(q, k, v, g, beta, state, a_log, dt_bias):
        gates = {"use_gate_in_kernel": True, "A_log": a_log, "dt_bias": dt_bias}
        gates |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
        states = {"initial_state": state, "state_v_first": True, "cu_seqlens": torch.tensor([0, 2, 6])}
        return rule(q, k, v, g=g, beta=beta, **gates, **states, **KEPT)

    def reference(q, k, v, g, beta, state, a_log, dt_bias):
        inputs = q, k, v, -a_log.exp() * F.softplus(g + dt_bias), 2 * beta.sigmoid()
        cuts = enumerate((slice(0, 2), slice(2, 6)))
        outs, states = zip(
            *(plain.delta_rule(*(x[:, cut] for x in inputs), state[at, None].mT) for at, cut in cuts), strict=True
        )
        return torch.cat(outs, 1), torch.cat(states).mT

    assert_matches(ours, reference, [*delta_inputs(1, 6, sequences=2), random(4), random(4, seed=1)])


def test_fla_defaults():
    q, k, v, g, beta, state = delta_inputs(1, 3)
    out, final = fused_recurrent_gated_delta_rule(q, k, v, use_qk_l2norm_in_kernel=True)
    torch.testing.assert_close(out, plain.delta_rule(q, k, v, 0 * g, beta**0, 0 * state)[0])
    assert final is None and chunk_gated_delta_rule(q, k, v, g, beta)[1] is None
    found = chunk_gated_delta_rule(q, k, v, g, beta, None, state.bfloat16(), True, True)
    torch.testing.assert_close(found, plain.delta_rule(q, k, v, g, beta, state.bfloat16().float()))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "name", ["gk", "gv", "head_first", "cp_context", "chunk_indices", "allow_neg_eigval", "misspelt"]
)
def test_fla_refusals(rule, name):
    q, k, v, g, beta, _ = delta_inputs()
    with pytest.raises(rd.ArgumentError, match=name):
        rule(q, k, v, g=g, beta=beta, **{name: True})


@pytest.mark.parametrize("rule", RULES)
def test_fla_ignores_what_the_originals_do(rule):
    q, k, v, g, beta, state = delta_inputs(1, 3)
    unused = {"A_log": random(4), "dt_bias": random(4), "position_ids": torch.arange(3), "use_cache": True}
    unused |= {"cu_seqlens_cpu": torch.tensor([0, 3]), "chunk_indices": torch.zeros(1, 2).long(), "unknown": None}
    found = rule(q, k, v, g=g, beta=beta, initial_state=state, **KEPT, **unused)
    torch.testing.assert_close(found, plain.delta_rule(q, k, v, g, beta, state))


@pytest.mark.parametrize(("rule", "like"), list(zip(RULES, (0, 2), strict=True)))
def test_fla_with_mixed_types(rule, like):
    def ours(q, k, v, g, beta, state):
        return rule(q, k, v, g=g, beta=beta, initial_state=state, **KEPT)

    def reference(*inputs):
        out, state = plain.delta_rule(*(x.to(inputs[5].dtype) for x in inputs))
        return out.to(inputs[like].dtype), state

    q, k, v, *others = delta_inputs(1, 3)
    assert_matches(ours, reference, [q.half(), k, v.bfloat16(), *others])


@pytest.mark.parametrize("name", ["gv", "beta"])
def test_fla_has_no_gradient_with_a_gate_for_each_feature(name):
    q, k, v, g, beta, state = delta_inputs(1, 3)
    neutral = beta[..., None].expand(v.shape) if name == "beta" else torch.zeros(v.shape)
    found = fused_recurrent_gated_delta_rule(q, k, v, g, **{"beta": beta, name: neutral}, initial_state=state, **KEPT)
    torch.testing.assert_close(found, plain.delta_rule(q, k, v, g, beta, state))
    with pytest.raises(rd.ArgumentError, match="no gradient"):
        found[0].sum().backward()


def every_drop_in(q, k, v, g, beta, state):
    heads_first = (x.transpose(1, 2) for x in (v, q, k))
    offsets = torch.tensor([0, 1, q.shape[1]])
    return (
        scaled_dot_product_attention(*heads_first, g[0, :, 0] > -1, enable_gqa=True),
        flash_attn_func(v, q, k, causal=True, alibi_slopes=beta[0, 0]),
        flash_attn_varlen_func(v[0], q[0], k[0], offsets, offsets, q.shape[1], q.shape[1], causal=True),
        *chunk_gated_delta_rule(q, k, v, g, beta, initial_state=state, **KEPT),
        *fused_recurrent_gated_delta_rule(q, k, v, g, beta=beta, initial_state=state, **KEPT),
    )


def test_drop_ins_compile_to_one_graph():
    inputs = delta_inputs(1, 5)
    torch.testing.assert_close(
        torch.compile(every_drop_in, fullgraph=True, backend="eager")(*inputs), every_drop_in(*inputs)
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_drop_ins_compile_once_for_all_lengths(backend):
    compiled = torch.compile(every_drop_in, fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in ((5, "default"), (7, "fail_on_recompile")):
        inputs = delta_inputs(1, tokens)
        with torch.compiler.set_stance(stance):
            found = plain.results_and_gradients(compiled, inputs)
        torch.testing.assert_close(found, plain.results_and_gradients(every_drop_in, inputs))


@pytest.mark.parametrize("tokens_first", [False, True])
def test_sdpa_without_gradients_gives_the_same(tokens_first):
    """Such a call takes a shorter way."""
    q, k, v = torch.randn(2, 4, 5, 16), *torch.randn(2, 2, 2, 7, 16)
    if tokens_first:
        q = q.transpose(1, 2).contiguous().transpose(1, 2)
    options = {"is_causal": True, "scale": 0.3, "enable_gqa": True}
    out = scaled_dot_product_attention(q, k, v, **options)
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), **options)
    torch.testing.assert_close(out, expected.float())
    assert out.stride() == q.stride()
    with pytest.raises(rd.ArgumentError, match="must divide"):
        scaled_dot_product_attention(q[:, :3], k, v, **options)
