"""The attention function that transformers finds under the name "rudac"."""

import torch
from torch import Tensor

from rudac.torch._arguments import Arguments, refuse, require
from rudac.torch._custom_ops import packed_labels
from rudac.torch._transformers import batching
from rudac.torch._transformers.batching import PagedStates
from rudac.torch._transformers.convention import UNCHECKED, Convention, convention_of
from rudac.torch._transformers.heads_first import attend
from rudac.torch._transformers.lazy import materialised
from rudac.torch._transformers.masks import LazyMask

#: "eager" and "sdpa" ignore these, but code that has not been examined may rely on them.
_UNSUPPORTED = "head_mask", "sinks", "indices", "block_indices", "block_table"
#: What `ops.attention` calls each of the `SCORE_OPTIONS`.
_OPTION_NAMES = {"scaling": "scale", "softcap": "softcap", "position_bias": "bias", "s_aux": "sinks"}


def _score_options(convention: Convention, module: torch.nn.Module, q: Tensor, keywords: Arguments) -> Arguments:
    """The options of `ops.attention` that do not say which keys are seen. None of them is None."""
    options = {}
    for name, option in _OPTION_NAMES.items():
        if keywords.get(name) is not None and name in convention.options:
            options[option] = keywords[name]
    if "s_aux" in convention.options:
        sinks = keywords["s_aux"] if "s_aux" in keywords else getattr(module, "sinks", None)
        if sinks is not None:
            options["sinks"] = sinks if sinks.shape == q.shape[1:2] else sinks.reshape(-1).expand(q.shape[1])
    if keywords.get("dropout") and (convention.eager is None or module.training):
        options["dropout"] = keywords["dropout"]
    return options


def _dense_mask_options(convention: Convention, q: Tensor, k: Tensor, mask: Tensor, bias: Tensor | None) -> Arguments:
    if mask.dtype == torch.bool and not convention.adds_booleans:
        if bias is None:
            return {"mask": mask}
        # As in "sdpa", where a query that sees no key then weighs them all alike.
        return {"bias": bias.where(mask, max(torch.finfo(k.dtype).min, torch.finfo(bias.dtype).min))}
    if not mask.is_floating_point():
        mask = mask.to(q.dtype)
    return {"bias": mask if bias is None else mask + bias}


def _packing_options(q: Tensor, k: Tensor, keywords: Arguments, covers: bool = True) -> Arguments:
    require(q.shape[0] == 1, "packed sequences must lie in a batch of one row")
    q_offsets = keywords["cu_seq_lens_q"]
    k_offsets = q_offsets if keywords.get("cu_seq_lens_k") is None else keywords["cu_seq_lens_k"]
    q_documents, q_positions = packed_labels(q_offsets, q.shape[2], None, "cu_seq_lens_q", q.device, covers)
    k_documents, k_positions = packed_labels(k_offsets, k.shape[2], None, "cu_seq_lens_k", q.device, covers)
    return {
        "q_documents": q_documents[None],
        "k_documents": k_documents[None],
        "q_positions": q_positions[None],
        "k_positions": k_positions[None],
    }


def _within_sequences(options: Arguments, packing: Arguments) -> Arguments:
    """The documents of `packing`, cut wherever those of a mask's `options` change."""
    found = {}
    for name in "q_documents", "k_documents":
        # A mask has no more documents than tokens.
        found[name] = packing[name] * packing[name].shape[1] + options[name] if name in options else packing[name]
    return found


def _wants_weights(keywords: Arguments) -> bool:
    """Some models do not pass `output_attentions` down, and collect the weights with hooks."""
    from transformers.utils.output_capturing import _active_collector

    # A layer that is compiled on its own cannot read the collector.
    is_readable = _active_collector.compiling or not torch.compiler.is_compiling()
    collected = _active_collector.get() if is_readable else None
    return keywords.get("output_attentions") or any("attentions" in name for name in collected or ())


def _is_described(mask: LazyMask, convention: Convention, q: Tensor, k: Tensor, is_combined: bool) -> bool:
    """Whether the mask's options can stand for its elements. `is_combined` if there is a position bias or packing."""
    batch, _, queries, keys = mask.shape
    return (
        mask.elements is None
        and (batch, queries, keys) == (q.shape[0], q.shape[-2], k.shape[-2])
        and q.ndim == k.ndim == 4
        and k.shape[0] in (1, batch)
        and not (is_combined and mask.blind is not None)
        and not (convention.adds_booleans and mask.dtype == torch.bool)
    )


def _weighing_keys_alike(out: Tensor, blind: Tensor, q: Tensor, k: Tensor, v: Tensor, scores: Arguments) -> Tensor:
    """Under "eager", a query that sees no key has the lowest float for every score. `out` has zeros for those."""
    count = blind.shape[1]
    # They all give the same result, but not the same gradients.
    is_training = out.requires_grad or "dropout" in scores
    lowest = torch.full((1, 1, 1, 1), torch.finfo(torch.float32).min, dtype=torch.float32, device=q.device)
    alike = attend(q[:, :, : count if is_training else 1], k, v, scores | {"bias": lowest})
    return torch.cat([alike.where(blind[:, :, None, None], out[:, :count]), out[:, count:]], 1)


def _attend_to_requests(q: Tensor, k: Tensor, v: Tensor, options: Arguments, keywords: Arguments) -> Tensor:
    """Continuous batching. The pages serve unless the model has used their contents, or has more to say of each key."""
    is_paged = isinstance(k, PagedStates) and isinstance(v, PagedStates) and k.elements is None and v.elements is None
    if is_paged and q.dtype == k.dtype and not ("mask" in options or "bias" in options):
        return attend(q, k.pages, v.pages, options | k.step.options)
    options = options | _packing_options(q, k, keywords, covers=False)
    options |= {"causal": True, "window": (keywords[batching.WINDOW], None)}
    return attend(q, materialised(k), materialised(v), options)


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
    mask = attention_mask
    convention = convention_of(getattr(module, "config", None))
    is_causal = getattr(module, "is_causal", True) if keywords.get("is_causal") is None else keywords["is_causal"]
    has_requests = batching.WINDOW in keywords
    takes_offsets = has_requests or convention.packed == "all" or (convention.packed == "causal" and is_causal)
    is_packed = takes_offsets and keywords.get("cu_seq_lens_q") is not None
    if convention.eager is None:
        refuse(output_attentions=keywords.get("output_attentions"))
        if convention is UNCHECKED:
            refuse(**{name: keywords.get(name) for name in _UNSUPPORTED})
    elif _wants_weights(keywords):
        # Only the model's own function ever holds the weights.
        require(not is_packed, "'output_attentions' and 'cu_seq_lens_q' cannot go together")
        return convention.eager(module, query, key, value, mask, **keywords)

    options = _score_options(convention, module, query, keywords)
    bias = options.get("bias")
    if isinstance(mask, LazyMask) and _is_described(mask, convention, query, key, is_packed or bias is not None):
        masking = mask.options
        if is_packed:
            masking = masking | _within_sequences(masking, _packing_options(query, key, keywords))
        out = attend(query, key, value, options | masking)
        # A sink takes all the weight of such a query.
        if mask.blind is not None and mask.dtype != torch.bool and "sinks" not in options:
            out = _weighing_keys_alike(out, mask.blind, query, key, value, options)
        return out, None

    if mask is not None:
        options |= _dense_mask_options(convention, query, key, materialised(mask), bias)
    if has_requests:
        return _attend_to_requests(query, key, value, options, keywords), None
    # transformers leaves a mask out only if the queries start where the keys do, or one query comes after them all.
    if mask is None and is_causal and convention.eager is None and query.shape[-2] > 1:
        options |= {"causal": True, "align": "top_left"}
    if is_packed:
        options |= _packing_options(query, key, keywords)
    return attend(query, key, value, options), None
