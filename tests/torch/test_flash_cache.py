"""flash-attention's calls on caches and on packed tensors, against its definitions, one sequence at a time."""

import math
from functools import partial

import pytest

import rudac as rd

torch = pytest.importorskip("torch")

import rudac.torch as ours  # noqa: E402
from rudac.torch import flash_attn_with_kvcache  # noqa: E402
from tests.support import torch_references as plain  # noqa: E402
from tests.support.torch_references import HEADS, KEY_HEADS, SIZE, assert_matches, qkv  # noqa: E402

interpreted = plain.interpreted
pytestmark = pytest.mark.usefixtures("interpreted")
slow = pytest.mark.slow

CAPACITY = 12
LENGTHS = torch.tensor([7, 2], dtype=torch.int32)
TABLE = torch.tensor([[4, 0, 2, -1], [5, 1, -1, -1]], dtype=torch.int32)
ANGLES = torch.rand(CAPACITY, 3, generator=torch.Generator().manual_seed(0)) * math.tau
ROTARY = {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}
SLOPES = torch.tensor([[0.5, 0.25, 0.125, 0.0625], [0.1, 0.2, 0.3, 0.4]])


def random(*shape, seed=0):
    return plain.random(*shape, seed=seed).detach()


def reference(q, k, v, causal=False, window_size=(-1, -1), slopes=None, softcap=None, softmax_scale=None):
    """`(out, lse)` of one sequence, in f64."""
    q, k, v = q[None].double(), k[None].double(), v[None].double()
    ahead = torch.arange(k.shape[1]) - (torch.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1])
    left, right = (math.inf if side < 0 else side for side in window_size)
    visible = (-left <= ahead) & (ahead <= (0 if causal else right))
    bias = 0 if slopes is None else -slopes[:, None, None].double() * ahead.abs()
    out, lse = plain.attention(q, k, v, visible, bias, softmax_scale, softcap)
    return out[0], lse[0].nan_to_num(neginf=math.inf)


def rotated(x, positions, interleaved):
    """Each pair of features is a complex number."""
    first, second = (slice(0, 6, 2), slice(1, 6, 2)) if interleaved else (slice(0, 3), slice(3, 6))
    x = x.clone()
    turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * ANGLES[positions, None])
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def step(queries=2, new=2, **options):
    """Keys and values share one tensor, as in the original's own layers."""
    rows = (6, 3) if "block_table" in options else (3, CAPACITY)
    k_cache, v_cache = random(*rows, 2, KEY_HEADS, SIZE).unbind(2)
    k, v = random(2, 2, new, KEY_HEADS, SIZE, seed=1) if new else (None, None)
    tensors = {"q": random(2, queries, HEADS, SIZE), "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v}
    return tensors | {"cache_seqlens": LENGTHS} | options


def expected(q, k_cache, v_cache, k, v, cache_seqlens, **options):
    """`out`, `lse` and the two caches after the call."""
    k_cache, v_cache, results = k_cache.clone(), v_cache.clone(), []
    scores = {name: options[name] for name in ("causal", "window_size", "softcap", "softmax_scale") if name in options}
    for b in range(len(q)):
        length = CAPACITY if cache_seqlens is None else int(torch.as_tensor(cache_seqlens).expand(len(q))[b])
        tokens = torch.arange(length + (0 if k is None else k.shape[1]))
        rows, places = options.get("cache_batch_idx", range(len(q)))[b] + 0 * tokens, tokens
        if "block_table" in options:
            rows, places = options["block_table"][b, tokens // 3], tokens % 3
        own_q, own_k = q[b], None if k is None else k[b]
        if "rotary_cos" in options:
            advances = options.get("causal") or "window_size" in options
            interleaved = options.get("rotary_interleaved", True)
            own_q = rotated(own_q, length + torch.arange(len(own_q)) * bool(advances), interleaved)
            own_k = rotated(own_k, tokens[length:], interleaved)
        if k is not None:
            k_cache[rows[length:], places[length:]], v_cache[rows[length:], places[length:]] = own_k, v[b]
        start = options.get("cache_leftpad", [0] * len(q))[b]
        slopes = options["alibi_slopes"][b] if "alibi_slopes" in options else None
        seen = rows[start:], places[start:]
        results.append(reference(own_q, k_cache[seen], v_cache[seen], slopes=slopes, **scores))
    return *(torch.stack(x).float() for x in zip(*results, strict=True)), k_cache, v_cache


def assert_step_is_right(arguments, function=flash_attn_with_kvcache):
    wanted = expected(**arguments)
    found = function(**arguments, return_softmax_lse=True)
    torch.testing.assert_close((*found, arguments["k_cache"], arguments["v_cache"]), wanted)


PAGED = {"block_table": TABLE, "causal": True, "cache_leftpad": torch.tensor([3, 0]), **ROTARY}
STEPS = {
    "paged": PAGED,
    "more queries than keys": PAGED | {"queries": 5, "new": 1},
    "rows": {"cache_batch_idx": torch.tensor([2, 0]), "rotary_interleaved": False, "num_splits": 3, **ROTARY},
    "no new keys": {"new": 0, "cache_seqlens": 5, "window_size": (2, 1), "softcap": 1.5, "alibi_slopes": SLOPES},
}
MORE_STEPS = {
    "plain": {"queries": 1, "new": 1, "cache_seqlens": 11},
    "whole cache": {"new": 0, "cache_seqlens": None, "cache_leftpad": torch.tensor([12, 4]), "causal": True},
    "pages to read": {"new": 0, "block_table": TABLE, "cache_seqlens": torch.tensor([9, 0])},
    "window": {"window_size": (2, -1), "softcap": 1.5, "softmax_scale": 0.5, "alibi_slopes": SLOPES, **ROTARY},
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step(name):
    assert_step_is_right(step(**STEPS[name]))


@slow
@pytest.mark.parametrize("name", ["paged", *MORE_STEPS])
def test_a_compiled_step(name):
    assert_step_is_right(step(**(STEPS | MORE_STEPS)[name]))


@slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_step_compiles_to_one_graph(backend):
    arguments = step(**PAGED)
    arguments |= {name: arguments[name].clone() for name in ("k_cache", "v_cache")}
    assert_step_is_right(arguments, torch.compile(flash_attn_with_kvcache, fullgraph=True, backend=backend))


def assert_refused(change, error):
    arguments = step(**PAGED)
    caches = arguments["k_cache"], arguments["v_cache"]
    before = [x.clone() for x in caches]
    with pytest.raises(error, match=next(iter(change))):
        flash_attn_with_kvcache(**arguments | change)
    assert all(map(torch.equal, caches, before))


@pytest.mark.parametrize(
    "change",
    [
        {"v": None},
        {"k": random(2, 2, KEY_HEADS, SIZE).requires_grad_()},
        {"k": random(1, 2, KEY_HEADS, SIZE)},
        {"q": random(2, 2, 3, SIZE)},
        {"cache_seqlens": None},
        {"cache_seqlens": -1},
        {"cache_seqlens": 1.5},
        {"cache_leftpad": LENGTHS[:1]},
        {"cache_batch_idx": torch.tensor([0, 1])},
        {"block_table": TABLE[:1]},
        {"rotary_sin": None},
        {"rotary_sin": ANGLES[:5]},
        {"rotary_cos": torch.ones(CAPACITY, 5), "rotary_sin": torch.ones(CAPACITY, 5)},
        {"alibi_slopes": SLOPES[:, :3]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_bad_argument_leaves_the_cache_unchanged(change):
    assert_refused(change, rd.ArgumentError)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize(
    "change",
    [
        {"cache_seqlens": torch.tensor([7, 11], dtype=torch.int32)},
        {"cache_seqlens": torch.tensor([7, -1], dtype=torch.int32)},
        {"cache_leftpad": torch.tensor([0, 5])},
        # The first of these is a page that is only read.
        {"block_table": TABLE.where(TABLE != 0, 6)},
        {"block_table": TABLE.where(TABLE != 1, -1)},
        {"rotary_cos": ANGLES[:8].cos(), "rotary_sin": ANGLES[:8].sin()},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_bad_element_leaves_the_cache_unchanged(change, compiled):
    """Unlike the interpreter, a device goes on after a fault."""
    assert_refused(change, rd.KernelFault)


def test_varlen_reads_pages_where_they_lie():
    q, (k, v) = random(5, HEADS, SIZE), random(2, 6, 3, KEY_HEADS, SIZE)
    offsets = torch.tensor([0, 1, 5]), torch.tensor([0, 8, 11])
    call = partial(ours.flash_attn_varlen_func, q, k, v, *offsets, causal=True, alibi_slopes=SLOPES)
    with torch.profiler.profile() as profile:
        out, lse, _ = call(4, 8, block_table=TABLE, return_attn_probs=True)
    assert not any("index" in event.name for event in profile.events())
    keys = [[x[TABLE[b]].flatten(0, 1)[:length] for x in (k, v)] for b, length in enumerate((8, 3))]
    outs, lses = zip(*(reference(q.split([1, 4])[b], *keys[b], True, slopes=SLOPES[b]) for b in (0, 1)), strict=True)
    torch.testing.assert_close((out, lse), (torch.cat(outs).float(), torch.cat(lses, 1).float()))
    with pytest.raises(rd.KernelFault, match="block_table"):
        call(4, 8, block_table=TABLE + 2)
    with pytest.raises(rd.ArgumentError, match="cu_seqlens_k"):
        call(4, 7, block_table=TABLE)


@pytest.mark.parametrize("form", ["qkvpacked", "kvpacked", "varlen_qkvpacked", "varlen_kvpacked"])
def test_packed_forms(form):
    """Two sequences of five tokens."""

    def packed(q, k, v):
        tensors = [torch.stack([q, k, v], 2)] if "qkv" in form else [q, torch.stack([k, v], 2)]
        function = partial(getattr(ours, f"flash_attn_{form}_func"), causal=True)
        if "varlen" not in form:
            return function(*tensors)
        offsets, longest = [torch.tensor([0, 5, 10])] * len(tensors), [5] * len(tensors)
        return function(*(x.flatten(0, 1) for x in tensors), *offsets, *longest).unflatten(0, (2, 5))

    inputs = [plain.random(2, 5, KEY_HEADS, SIZE, seed=seed) for seed in range(3)]
    assert_matches(packed, lambda *inputs: plain.attention(*inputs, torch.ones(5, 5).tril())[0], inputs)


def test_a_packed_tensor_of_the_wrong_shape():
    for shape in (1, 5, 2, 4, 8), (5, 3, 4, 8):
        with pytest.raises(rd.ArgumentError, match="'qkv'"):
            ours.flash_attn_qkvpacked_func(torch.zeros(shape))


@torch.no_grad()
def test_dropout_does_not_change_the_log_sum_exp():
    q, k, v = qkv(1, 5, 4)
    out, lse, _ = ours.flash_attn_func(q, k, v, dropout_p=0.5, causal=True, return_attn_probs=True)
    kept, wanted = reference(q[0], k[0], v[0], causal=True)
    torch.testing.assert_close(lse[0], wanted.float())
    assert (lse[..., 0] == math.inf).all() and not torch.allclose(out[0], kept.float())
