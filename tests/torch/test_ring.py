"""`ring_attention` on gloo ranks over loopback, against a single call. Run as a script, this file hosts the ranks."""

import os
import subprocess
import sys
import time
from datetime import timedelta

import pytest

import rudac as rd

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

from rudac.torch import ops, ring_attention  # noqa: E402
from tests.support import torch_references as plain  # noqa: E402

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked, and talk over 'lo'")
TOKENS, RANKS = 24, 4
DOCUMENTS = torch.tensor([[0] * 7 + [1] * 14 + [-1] * 3])


def assert_equals_one_call(group, query_counts, key_counts, labels=(), dtype=torch.float32, layout="bshd", **options):
    rank, inputs = dist.get_rank(group), plain.qkv(1, sum(query_counts), sum(key_counts), dtype)
    grad = plain.random(*inputs[0].shape, seed=5, dtype=dtype).detach()

    def own(name, x):
        x = x.split(query_counts if name[0] == "q" else key_counts, 1)[rank]
        return x.transpose(1, 2) if layout == "bhsd" and x.ndim == 4 else x

    torch.manual_seed(0)
    out = ops.attention(*inputs, **dict(labels), **options)
    expected = [*map(own, "qqkv", (out, *torch.autograd.grad(out, inputs, grad)))]
    torch.manual_seed(rank)
    shards, labels = [*map(own, "qkv", inputs)], {name: own(name, x) for name, x in dict(labels).items()}
    out = ring_attention(*shards, group=group, layout=layout, **labels, **options)
    for ours, theirs in zip((out, *torch.autograd.grad(out, shards, own("q", grad))), expected, strict=True):
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=64 * torch.finfo(dtype).eps if dtype.itemsize > 2 else 2**-5
        )


def results(groups):
    documents = {"q_documents": DOCUMENTS, "k_documents": DOCUMENTS}
    for group, counts in zip(groups, ([17, 7], [5, 0, 19], [24]), strict=True):
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            assert_equals_one_call(group, counts, counts[::-1], documents, causal=True, dropout=0.25)


@rd.func
def hiding_early_rows(score, b, h, i, j):
    return score - 1e30 if i < 3 else score


def hidden_rows(groups):
    if groups[0] != dist.GroupMember.NON_GROUP_MEMBER:
        assert_equals_one_call(groups[0], [2, 4], [5, 3], score_mod=hiding_early_rows)


def more_results(groups):
    order = torch.randperm(TOKENS, generator=torch.Generator().manual_seed(0))[None]
    for group, counts in zip(groups, ([17, 7], [5, 3, 16]), strict=False):
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            assert_equals_one_call(group, counts, counts, {"q_positions": order, "k_positions": order}, window=(5, 2))
            assert_equals_one_call(group, counts, counts, dtype=torch.bfloat16, layout="bhsd", softcap=2.0)
            longer = [20 * count for count in counts]
            assert_equals_one_call(group, counts, longer, causal=True, align="bottom_right", dropout=0.25, seed=2**63)


def refusals(groups):
    q, k, v = plain.qkv(1, 3, 3)
    odd = dist.get_rank() == 1
    for change in ({"causal": odd}, {"v": v[:, odd:]}, {"q": q[..., : 4 - odd, :]}, {"dropout": 2.0}):
        with pytest.raises(rd.ArgumentError):
            ring_attention(**{"q": q, "k": k, "v": v, **change})
    with pytest.raises(rd.ArgumentError, match="needs a gradient" if odd else "rank 1 refused"):
        ring_attention(q, k, v, scale=torch.tensor(0.5, requires_grad=odd))
    with pytest.raises(rd.ArgumentError, match="disagree"), torch.set_grad_enabled(odd):
        ring_attention(q, k, v)
    dist.barrier()


def death(groups):
    """Rank 3 is no neighbour of the rank that dies, and the others live on after their error."""
    out = ring_attention(*plain.qkv(1, 3, 3))
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)
    with pytest.raises(rd.DeviceError, match="lost the ring"):
        out.backward(out)


def stall(groups):
    if dist.get_rank() != 1:
        with pytest.raises(rd.DeviceError, match="lost the ring"):
            ring_attention(*plain.qkv(1, 3, 3), timeout=0.5)


def run_rank(rank, folder, scenarios):
    store = dist.FileStore(f"{folder}/store")
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=30))
    groups = [dist.new_group(ranks) for ranks in ([1, 3], [0, 2, 3], [0])]
    for scenario in scenarios:
        globals()[scenario](groups)
    store.set(f"done {rank}", "")
    store.wait([f"done {rank}" for rank in (0, 2, 3)], timedelta(seconds=100))
    os._exit(0)


def host(folder, device, *scenarios):
    """Forking spares each rank the seconds that importing takes."""
    torch.set_num_threads(1)
    if device == "interpret":
        plain.run_ops_on(pytest.MonkeyPatch(), "interpret")
    context = torch.multiprocessing.get_context("fork")
    ranks = [context.Process(target=run_rank, args=(rank, folder, scenarios), daemon=True) for rank in range(RANKS)]
    for rank in ranks:
        rank.start()
    end = time.monotonic() + 300
    while (
        time.monotonic() < end and any(rank.is_alive() for rank in ranks) and not any(rank.exitcode for rank in ranks)
    ):
        time.sleep(0.05)
    sys.exit([rank.exitcode for rank in ranks] != [0] * RANKS)


@pytest.mark.parametrize(
    "arguments",
    [
        "interpret results hidden_rows refusals death",
        pytest.param("cpu results more_results stall", marks=pytest.mark.slow),
    ],
)
def test_ranks(arguments, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run(
        [sys.executable, "-m", __name__, tmp_path, *arguments.split()], env=environment, capture_output=True
    )
    assert not run.returncode, run.stderr.decode()


def test_a_group_is_needed():
    with pytest.raises(rd.ArgumentError, match="init_process_group"):
        ring_attention(*plain.qkv())


if __name__ == "__main__":
    host(*sys.argv[1:])
