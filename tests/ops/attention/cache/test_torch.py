"""Attention over a cache as custom ops: the gradient of the sinks, and appending under `torch.compile`."""

import pytest

import rudac as rd

torch = pytest.importorskip("torch")

from rudac.torch import ops  # noqa: E402


def plain(q, k, v, sinks, lengths):
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / q.shape[3] ** 0.5
    scores = scores.masked_fill(torch.arange(k.shape[1]) >= lengths[:, None, None, None], -torch.inf)
    scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], dim=3)
    return torch.einsum("bhij,bjhd->bihd", scores.softmax(dim=3)[..., :-1], v), scores.logsumexp(dim=3)


@pytest.mark.slow
def test_gradients_with_lengths_and_sinks():
    leaves = [torch.randn(shape, requires_grad=True) for shape in (*[(2, 5, 2, 16)] * 3, (2,))]
    lengths = torch.tensor([5, 2])
    found = ops.attention(*leaves[:3], sinks=leaves[3], k_lengths=lengths, return_lse=True)
    wanted = plain(*leaves, lengths)
    grads = [torch.randn_like(x) for x in wanted]
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(torch.autograd.grad(found, leaves, grads), torch.autograd.grad(wanted, leaves, grads))

    # With no key, a sink takes all the weight, unless it is minus infinity.
    sinks = torch.tensor([-torch.inf, 0.5], requires_grad=True)
    found = ops.attention(*leaves[:3], sinks=sinks, k_lengths=0 * lengths, return_lse=True)
    torch.testing.assert_close(torch.autograd.grad(found, sinks, grads)[0], grads[1].sum((0, 2)) * torch.tensor([0, 1]))


def test_a_compiled_graph_appends_in_place():
    def append(k_cache, v_cache, new, lengths):
        ops.append_to_cache(k_cache, v_cache, new, -new, lengths, block_table=torch.tensor([[2, 0], [1, 3]]))
        return k_cache.sum() - v_cache.sum()

    k_cache, v_cache, new = torch.zeros(4, 2, 1, 1), torch.zeros(4, 2, 1, 1), torch.arange(1.0, 5).reshape(2, 2, 1, 1)
    compiled = torch.compile(append, backend="aot_eager", fullgraph=True)
    assert compiled(k_cache, v_cache, new, torch.tensor([1, 2])) == 20
    assert k_cache.ravel().tolist() == (-v_cache).ravel().tolist() == [2, 0, 0, 0, 0, 1, 3, 4]
    with pytest.raises(rd.ArgumentError, match="no gradient"):
        append(k_cache, v_cache, new.requires_grad_(), torch.tensor([1, 2]))
