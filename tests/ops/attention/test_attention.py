"""Attention against the plain algorithm in NumPy."""

import math
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac.lower import iree
from rudac.ops import attention
from tests.support.attention import LOW, inputs, plain


def check(q, k, v, **options):
    found, wanted = attention(q, k, v, **options), plain(q, k, v, **options)
    for result, reference in zip(found if options.get("return_lse") else [found], wanted, strict=False):
        assert_allclose(result, reference.astype(np.float32), rtol=2e-5, atol=2e-5, strict=True)


def tokens(*values):
    """One head, whose 16 features all hold the token's value."""
    return np.array(values, np.float32).reshape(1, -1, 1, 1).repeat(16, axis=3)


@pytest.mark.parametrize("options", [{}, LOW, {"causal": True, "align": "top_left", "scale": -0.7}])
def test_lengths(options, op_device):
    options = options | {"device": op_device}
    lengths = 0, 1, 23, 96, 97, 301
    for queries in lengths:
        for keys in lengths:
            check(*inputs(queries, keys), **options)
    check(*inputs(5, 5, batch=0), **options)


@pytest.mark.parametrize("heads", [(1, 1), (3, 3), (6, 2), (8, 1)])
def test_grouped_heads(heads, device):
    check(*inputs(30, 41, heads=heads), **LOW, device=device)


def test_heads_before_tokens_and_causal_without_align():
    q, k, v = inputs(130, 130)
    out = attention(*(x.swapaxes(1, 2).copy() for x in (q, k, v)), layout="bhsd", causal=True)
    assert out.flags.c_contiguous
    assert_allclose(out.swapaxes(1, 2), plain(q, k, v, causal=True)[0], atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("size", "value_size", "options"), [(1, 1, LOW), (72, 40, LOW), (256, 256, {}), (4096, 4096, LOW)]
)
def test_head_sizes(size, value_size, options, op_device):
    check(*inputs(150, 201, size, value_size, heads=(3, 1), batch=1), **options, device=op_device)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_error_is_at_most_twice_that_of_the_plain_algorithm(dtype):
    q, k, v = inputs(110, 250, 32, batch=1, dtype=dtype)
    (out, lse), (exact, exact_lse) = attention(q, k, v, **LOW), plain(q, k, v, **LOW, dtype=np.longdouble)
    allowed = 2 * abs(plain(q, k, v, **LOW, dtype=dtype)[0] - exact).max()
    assert (out.dtype, lse.dtype) == (dtype, np.float64 if dtype is np.float64 else np.float32)
    assert abs(out.astype(float) - exact).max() <= allowed + float(ml_dtypes.finfo(dtype).eps) * abs(exact).max()
    assert_allclose(lse, exact_lse, rtol=8 * np.finfo(lse.dtype).eps)


def test_scores_whose_exponentials_would_overflow_or_vanish():
    for query, wanted in (100, 1), (-100, 3):
        assert_allclose(attention(tokens(query), tokens(60, 55, 50), tokens(1, 2, 3)), tokens(wanted), rtol=1e-6)


def test_strided_views():
    q, k, v = inputs(100, 300)
    k[:, 250:] = v[:, 250:] = np.nan
    check(q[:, ::-1], k[:, 7:250], np.broadcast_to(v[:1, 7:250], (2, 243, 2, 16)), **LOW)
    check(q.repeat(2, axis=3)[..., ::2], k[:, :250].swapaxes(1, 3).copy().swapaxes(1, 3), v[:, :250, :, ::-1], **LOW)


def test_torch_in_gives_torch_out():
    torch = pytest.importorskip("torch")
    for dtype, tolerance in (torch.float32, 1e-5), (torch.bfloat16, 1e-2):
        q, k, v = (torch.from_numpy(x).to(dtype) for x in inputs(40, 50, 32))
        out, lse = attention(q, k, v, **LOW)
        assert (out.dtype, lse.dtype) == (dtype, torch.float32)
        assert_allclose(out.double(), plain(*(x.double().numpy() for x in (q, k, v)), **LOW)[0], atol=tolerance)


def test_a_query_that_sees_no_key(device):
    out, lse = attention(tokens(0, 0, 0), tokens(1), tokens(5), **LOW, device=device)
    assert_array_equal(out, tokens(0, 0, 5))
    assert lse.ravel().tolist() == [-math.inf, -math.inf, 0]


def test_alignment(device):
    q, v = tokens(0, 0), tokens(1, 2, 3, 4)
    assert_allclose(attention(q, v, v, **LOW, device=device)[0], tokens(2, 2.5), rtol=1e-6)
    assert_allclose(attention(q, v, v, causal=True, align="top_left", scale=1, device=device), tokens(1, 1.5))


@pytest.mark.parametrize("poisoned", [1, 2], ids=["k", "v"])
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_what_the_mask_hides_is_not_read(poisoned, poison):
    for seen in 2, 96, 131:
        arguments = inputs(200, 200)
        wanted = plain(*arguments, **LOW)[0]
        arguments[poisoned][:, seen:] = poison
        out = attention(*arguments, **LOW)[0]
        assert_allclose(out[:, :seen], wanted[:, :seen], atol=1e-5)
        assert not np.isfinite(out[:, seen:]).any()


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("q", {"q": zeros(2, 3, 4, 16, dtype=np.int32)}),
        ("k", {"k": zeros(2, 5, 2, 16, dtype=np.float16)}),
        ("v", {"v": zeros(2, 5, 2, 16, dtype=np.complex64)}),
        ("q", {"q": zeros(3, 4, 16)}),
        ("v", {"v": zeros(1, 2, 5, 2, 16)}),
        ("k", {"k": [1.0]}),
        ("k", {"k": None}),
        ("k", {"k": zeros(2, 5, 2, 8)}),
        ("k", {"k": zeros(1, 5, 2, 16)}),
        ("v", {"v": zeros(2, 6, 2, 16)}),
        ("v", {"v": zeros(2, 5, 1, 16)}),
        ("k", {"q": zeros(2, 3, 3, 16)}),
        ("k", {"k": zeros(2, 5, 0, 16), "v": zeros(2, 5, 0, 16)}),
        ("q", {"q": zeros(2, 3, 4, 0), "k": zeros(2, 5, 2, 0)}),
        ("v", {"v": zeros(2, 5, 2, 4097)}),
        ("layout", {"layout": "sbhd"}),
        ("align", {"align": "left"}),
        ("causal", {"causal": True}),
        ("causal", {"causal": "no", "align": "top_left"}),
        ("scale", {"scale": "1"}),
        ("casual", {"casual": True}),
    ],
)
def test_a_refusal_names_the_parameter(name, changes, device):
    with pytest.raises(rd.ArgumentError, match=f"'{name}'"):
        attention(**dict(zip("qkv", inputs(3, 5), strict=True)) | changes, device=device)


def test_new_lengths_compile_nothing(monkeypatch):
    check(*inputs(7, 7), **LOW)
    monkeypatch.setattr(iree, "compile_module", lambda *_: pytest.fail("compiled again"))
    for length in range(100):
        check(*inputs(length, 3 * length % 101, batch=1 + length % 2), **LOW)


def test_results_repeat_bit_for_bit():
    arguments = inputs(300, 300, heads=(8, 1))
    assert len({attention(*arguments).tobytes() for _ in range(20)}) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_hold_the_scores():
    script = """if True:
        import re, numpy as np
        from rudac.ops import attention
        for length in 2048, 16384:
            x = np.ones((1, length, 1, 16), np.float32)
            assert np.allclose(attention(x, x, x), 1, rtol=1e-3)
            print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    before, after = map(int, subprocess.check_output([sys.executable, "-c", script], timeout=120).split())
    assert after - before < 64 << 10  # In KiB. The scores would take 1 GiB.
