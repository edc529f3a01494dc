"""The attention function that transformers finds under the name "rudac"."""

import torch
from torch import Tensor

from rudac.torch import ops
from rudac.torch._arguments import Arguments, refuse, require
from rudac.torch._custom_ops import packed_labels
from rudac.torch._drop_ins.sdpa import broadcast
from rudac.torch._transformers.convention import UNCHECKED, Convention, convention_of
from rudac.torch._transformers.masks import AdditiveMask

#: "eager" and "sdpa" ignore these, but code that has not been examined may rely on them.
_UNSUPPORTED = "head_mask", "sinks", "indices", "block_indices", "block_table"


def _causal_options(q: Tensor) -> Arguments:
    """transformers leaves a mask out only if the queries start where the keys do, or one query comes after them all."""
    return {"causal": True, "align": "bottom_right" if q.shape[2] == 1 else "top_left"}


def _mask_options(
    convention: Convention, q: Tensor, k: Tensor, mask: Tensor | None, bias: Tensor | None, is_causal: bool
) -> Arguments:
    """The options of `ops.attention` that stand for a model's mask and its position bias."""
    if isinstance(mask, AdditiveMask):
        if mask.floats is None and mask.shape[2:] == (q.shape[2], k.shape[2]):
            return {"bias": bias} | (_causal_options(q) if mask.visible is None else {"mask": mask.visible})
        mask = mask.materialise()
    if mask is None:
        return {"bias": bias} | (_causal_options(q) if is_causal and convention.eager is None else {})
    if mask.dtype == torch.bool and not convention.adds_booleans:
        if bias is None:
            return {"mask": mask}
        # As in "sdpa", where a query that sees no key then weighs them all alike.
        return {"bias": bias.where(mask, max(torch.finfo(k.dtype).min, torch.finfo(bias.dtype).min))}
    if not mask.is_floating_point():
        mask = mask.to(q.dtype)
    return {"bias": mask if bias is None else mask + bias}


def _packing_options(q: Tensor, k: Tensor, cu_seq_lens_q: Tensor, cu_seq_lens_k: Tensor | None) -> Arguments:
    require(q.shape[0] == 1, "packed sequences must lie in a batch of one row")
    if cu_seq_lens_k is None:
        cu_seq_lens_k = cu_seq_lens_q
    q_documents, q_positions = packed_labels(cu_seq_lens_q, q.shape[2], None, "cu_seq_lens_q", q.device)
    k_documents, k_positions = packed_labels(cu_seq_lens_k, k.shape[2], None, "cu_seq_lens_k", q.device)
    return {
        "q_documents": q_documents[None],
        "k_documents": k_documents[None],
        "q_positions": q_positions[None],
        "k_positions": k_positions[None],
    }


def _wants_weights(keywords: Arguments) -> bool:
    """Some models do not pass `output_attentions` down, and collect the weights with hooks."""
    from transformers.utils.output_capturing import _active_collector

    # A layer that is compiled on its own cannot read the collector.
    is_readable = _active_collector.compiling or not torch.compiler.is_compiling()
    collected = _active_collector.get() if is_readable else None
    return keywords.get("output_attentions") or any("attentions" in name for name in collected or ())


def _with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """A sink is one more score for each head, whose value is 0. It takes its share of each softmax from the keys."""
    share_of_keys = (lse - sinks.reshape(-1, 1)).sigmoid()
    return out * share_of_keys.transpose(1, 2)[..., None].to(out.dtype)


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **others: object,
) -> tuple[Tensor, Tensor | None]:
    """It takes [batch, head, token, feature], and gives [batch, token, head, feature]."""
    keywords: Arguments = others
    convention = convention_of(getattr(module, "config", None))
    dropout = keywords.get("dropout", 0.0)
    is_causal = getattr(module, "is_causal", True) if keywords.get("is_causal") is None else keywords["is_causal"]
    is_packed = convention.packed == "all" or (convention.packed == "causal" and is_causal)
    offsets = keywords.get("cu_seq_lens_q") if is_packed else None
    if convention.eager is None:
        refuse(output_attentions=keywords.get("output_attentions"))
        if convention is UNCHECKED:
            refuse(**{name: keywords.get(name) for name in _UNSUPPORTED})
    elif _wants_weights(keywords):
        # Only the model's own function ever holds the weights.
        require(offsets is None, "'output_attentions' and 'cu_seq_lens_q' cannot go together")
        return convention.eager(module, query, key, value, attention_mask, **keywords)
    elif not module.training:
        dropout = 0.0

    (q, k, v), _ = broadcast(query, key, value, grouped=True)
    if not q.dtype == k.dtype == v.dtype:
        common = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
        q, k, v = q.to(common), k.to(common), v.to(common)
    heeded = {name: keywords[name] for name in convention.options if name in keywords}
    options = _mask_options(convention, q, k, attention_mask, heeded.get("position_bias"), is_causal)
    options.update(scale=heeded.get("scaling"), dropout=dropout, softcap=heeded.get("softcap"))
    if offsets is not None:
        options.update(_packing_options(q, k, offsets, keywords.get("cu_seq_lens_k")))
    out, lse = ops.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options, return_lse=True)
    if "s_aux" in convention.options:
        sinks = heeded.get("s_aux", getattr(module, "sinks", None))
        if sinks is not None:
            out = _with_sinks(out, lse, sinks)
    was_widened = v.dtype != value.dtype and out.dtype == v.dtype
    return (out.to(value.dtype) if was_widened else out), None
