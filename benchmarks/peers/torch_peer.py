"""torch's `scaled_dot_product_attention`, and the delta rules in the plain torch of transformers' models."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.peers.cases import Attention, DeltaRule, Peer


def qwen(name: str) -> Callable:
    """On a CPU, transformers' functions fall back to plain torch, and say so."""
    import transformers
    from transformers.models.qwen3_5 import modeling_qwen3_5

    transformers.logging.set_verbosity_error()
    return getattr(modeling_qwen3_5, name)


def kimi(name: str) -> Callable:
    import transformers
    from transformers.models.kimi_linear import modeling_kimi_linear

    transformers.logging.set_verbosity_error()
    return getattr(modeling_kimi_linear, name)


def attention(case: Attention) -> Iterator[Peer]:
    forms = {"torch": case}
    if case.group > 1:
        forms["torch with unshared heads"] = case.unshared()
    for name, form in forms.items():
        inputs = form.q.contiguous(), form.k.contiguous(), form.v.contiguous(), form.bias()
        call = partial(scaled_dot_product_attention, *inputs, is_causal=form.causal, enable_gqa=form.group > 1)
        yield Peer(name, call, lambda out: [out.reshape(case.q.shape)])


def fallback(g: Tensor) -> Callable:
    """transformers' function for so many tokens, and for a decay of this shape."""
    is_step = g.shape[1] == 1
    if g.ndim == 4:
        return kimi("recurrent_kimi_delta_attention" if is_step else "chunk_kimi_delta_attention")
    return qwen("torch_recurrent_gated_delta_rule" if is_step else "torch_chunk_gated_delta_rule")


def delta_rule(case: DeltaRule) -> Iterator[Peer]:
    options = {"initial_state": case.state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    yield Peer("torch", partial(fallback(case.g), *case.tokens, **options), tuple)
