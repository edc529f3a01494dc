"""The attention function and the masks that transformers finds under the name "rudac".

transformers has two conventions. Under "sdpa" a mask is boolean, and where there is none the module says whether it is
causal. Under "eager" a mask is added to the scores, and where there is none every key is seen. A model may rely on
either, so a switched one keeps the convention that it had.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rudac.torch import ops
from rudac.torch._arguments import refuse, require
from rudac.torch._eager import SCORE_OPTIONS
from rudac.torch._flash import packed_labels
from rudac.torch._sdpa import broadcast

NAME = "rudac"


@dataclass(frozen=True)
class Convention:
    """How the modules that share one config call their attention function."""

    #: The model's own function under the convention of "eager", and None under that of "sdpa".
    eager: Callable[..., tuple[Tensor, Tensor]] | None = None
    #: The `SCORE_OPTIONS` that apply. A model passes all its keywords down, and the others are for other layers.
    options: frozenset[str] = SCORE_OPTIONS
    #: The modules whose tokens `cu_seq_lens_q` counts.
    packed: Literal["none", "causal", "all"] = "causal"
    #: Whether a causal mask may be left out under "sdpa".
    implicit_masks: bool = True
    #: Whether a boolean mask counts as 0 and 1, as it does in a model that was loaded with "eager".
    adds_booleans: bool = False


class Implementation(str):
    """The name "rudac" in a config. It takes its convention wherever the config is copied or pickled."""

    convention: Convention

    def __new__(cls, convention: Convention) -> "Implementation":
        name = super().__new__(cls, NAME)
        name.convention = convention
        return name

    def __reduce__(self) -> tuple[object, ...]:
        from rudac.torch._transformers import registered

        return registered, (self.convention,)


#: For a config in which the name was simply assigned. Any model understands the masks of "eager".
_UNCHECKED = Convention()
#: "eager" and "sdpa" ignore these, but code that has not been examined may rely on them.
_UNSUPPORTED = "head_mask", "sinks", "indices", "block_indices", "block_table"


def _convention(config: object) -> Convention:
    name = getattr(config, "_attn_implementation", None)
    return name.convention if isinstance(name, Implementation) else _UNCHECKED


class AdditiveMask(Tensor):
    """The mask of "eager". Its floats are made only if the model's code uses them, as attention needs less."""

    #: The keys that each query sees, or None for a causal mask.
    visible: Tensor | None
    floats: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(
        cls, visible: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> "AdditiveMask":
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.visible, mask.floats = visible, None
        return mask

    def materialise(self) -> Tensor:
        if self.floats is None:
            hidden = torch.full(self.shape, torch.finfo(self.dtype).min, dtype=self.dtype, device=self.device)
            queries, keys = self.shape[2:]
            if self.visible is None:
                self.floats = hidden.triu_(keys if queries == 1 else 1)
            else:
                self.floats = hidden.masked_fill_(self.visible, 0)
        return self.floats

    # These reach for the elements without going through an op.
    def tolist(self) -> list[Any]:
        return self.materialise().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.materialise().numpy(force=force)

    def data_ptr(self) -> int:
        return self.materialise().data_ptr()

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.materialise().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.materialise().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, op: Callable[..., object], types: object, args: Any = (), kwargs: Any = None) -> object:
        args, kwargs = tree_map_only(cls, cls.materialise, (args, kwargs or {}))
        return op(*args, **kwargs)


def attention_mask(*, config: object = None, **arguments: Any) -> Tensor | None:
    from transformers import masking_utils

    convention = _convention(config)
    if convention.eager is None and convention is not _UNCHECKED:
        if not convention.implicit_masks:
            arguments["allow_is_causal_skip"] = False
        return masking_utils.sdpa_mask(config=config, **arguments)
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return masking_utils.eager_mask(config=config, **arguments)

    causal = arguments.get("mask_function") is masking_utils.causal_mask_function
    skips = causal and arguments.get("allow_is_causal_skip", True)
    visible = masking_utils.sdpa_mask(config=config, **arguments | {"allow_is_causal_skip": skips})
    if visible is None and not skips:
        return None
    shape = arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]
    mask = AdditiveMask(visible, shape, arguments.get("dtype", torch.float32), arguments.get("device", "cpu"))
    # Under "eager", a query that sees no key weighs them all alike.
    return mask if visible is None or (not visible.is_meta and visible.any(3).all()) else mask.materialise()


def _causal(q: Tensor) -> dict[str, Any]:
    """transformers leaves a mask out only if the queries start where the keys do, or one query comes after them all."""
    return {"causal": True, "align": "bottom_right" if q.shape[2] == 1 else "top_left"}


def _masking(
    convention: Convention, q: Tensor, k: Tensor, mask: Tensor | None, bias: Tensor | None, is_causal: bool
) -> dict[str, Any]:
    if isinstance(mask, AdditiveMask):
        if mask.floats is None and mask.shape[2:] == (q.shape[2], k.shape[2]):
            return {"bias": bias} | (_causal(q) if mask.visible is None else {"mask": mask.visible})
        mask = mask.materialise()
    if mask is None:
        return {"bias": bias} | (_causal(q) if is_causal and convention.eager is None else {})
    if mask.dtype == torch.bool and not convention.adds_booleans:
        if bias is None:
            return {"mask": mask}
        # As in "sdpa", where a query that sees no key then weighs them all alike.
        return {"bias": bias.where(mask, max(torch.finfo(k.dtype).min, torch.finfo(bias.dtype).min))}
    mask = mask if mask.is_floating_point() else mask.to(q.dtype)
    return {"bias": mask if bias is None else mask + bias}


def _documents(q: Tensor, k: Tensor, cu_seq_lens_q: Tensor, cu_seq_lens_k: Tensor | None) -> dict[str, Tensor]:
    require(q.shape[0] == 1, "packed sequences must lie in a batch of one row")
    cu_seq_lens_k = cu_seq_lens_q if cu_seq_lens_k is None else cu_seq_lens_k
    q_documents, q_positions = packed_labels(cu_seq_lens_q, q.shape[2], None, "cu_seq_lens_q", q.device)
    k_documents, k_positions = packed_labels(cu_seq_lens_k, k.shape[2], None, "cu_seq_lens_k", q.device)
    documents = {"q_documents": q_documents[None], "k_documents": k_documents[None]}
    return documents | {"q_positions": q_positions[None], "k_positions": k_positions[None]}


def _wants_weights(keywords: dict[str, Any]) -> bool:
    """Some models do not pass `output_attentions` down, and collect the weights with hooks."""
    from transformers.utils.output_capturing import _active_collector

    # A layer that is compiled on its own cannot read the collector.
    readable = _active_collector.compiling or not torch.compiler.is_compiling()
    collected = _active_collector.get() if readable else None
    return keywords.get("output_attentions") or any("attentions" in name for name in collected or ())


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """It takes [batch, head, token, feature], and gives [batch, token, head, feature]."""
    convention = _convention(getattr(module, "config", None))
    dropout = keywords.get("dropout", 0.0)
    is_causal = getattr(module, "is_causal", True) if keywords.get("is_causal") is None else keywords["is_causal"]
    packed = convention.packed == "all" or (convention.packed == "causal" and is_causal)
    offsets = keywords.get("cu_seq_lens_q") if packed else None
    if convention.eager is None:
        refuse(output_attentions=keywords.get("output_attentions"))
        if convention is _UNCHECKED:
            refuse(**{name: keywords.get(name) for name in _UNSUPPORTED})
    elif _wants_weights(keywords):
        # Only the model's own function ever holds the weights.
        require(offsets is None, "'output_attentions' and 'cu_seq_lens_q' cannot go together")
        return convention.eager(module, query, key, value, attention_mask, **keywords)
    elif not module.training:
        dropout = 0.0

    (q, k, v), _ = broadcast(query, key, value, grouped=True)
    if not q.dtype == k.dtype == v.dtype:
        wide = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
        q, k, v = q.to(wide), k.to(wide), v.to(wide)
    scores = {name: keywords[name] for name in convention.options if name in keywords}
    options = _masking(convention, q, k, attention_mask, scores.get("position_bias"), is_causal)
    options.update(scale=scores.get("scaling"), dropout=dropout, softcap=scores.get("softcap"))
    if offsets is not None:
        options.update(_documents(q, k, offsets, keywords.get("cu_seq_lens_k")))
    out, lse = ops.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options, return_lse=True)
    if "s_aux" in convention.options and (sinks := scores.get("s_aux", getattr(module, "sinks", None))) is not None:
        # A sink is one more score for each head, whose value is 0.
        out = out * (lse - sinks.reshape(-1, 1)).sigmoid().transpose(1, 2)[..., None].to(out.dtype)
    widened = v.dtype != value.dtype and out.dtype == v.dtype
    return (out.to(value.dtype) if widened else out), None
