"""Continuous batching, in which the tokens of many requests lie in one row, and their keys in a paged cache.

transformers treats rudac as it does flash-attention: it makes no mask, and passes the requests' offsets. Its cache
would copy out every request's keys in each layer. Here it only stores the new ones, and attention reads the pages.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rudac import ArgumentError
from rudac.torch._arguments import Arguments
from rudac.torch._transformers.convention import NAME
from rudac.torch._transformers.lazy import LazyTensor

if TYPE_CHECKING:
    from transformers import ContinuousBatchingConfig, ContinuousBatchingManager, PreTrainedModel
    from transformers.generation.continuous_batching import PagedAttentionCache
    from transformers.generation.continuous_batching.cache_allocators import CacheAllocator

#: Under this keyword the cache tells the attention function that it has requests, and how far back each query sees.
WINDOW = "rudac_request_window"


@dataclass(frozen=True)
class Step:
    """Where the keys of one batch lie. It serves all the layers of one kind."""

    #: The batch's own `cu_seq_lens_q`, which tells it from the next batch.
    offsets: Tensor
    #: For each key, in the order of the requests, its row among all the rows of all the pages.
    slots: Tensor
    #: The options of `ops.attention` that say the same.
    options: Arguments


class PagedStates(LazyTensor):
    """One layer's keys or values, as [1, head, token, feature]."""

    #: [page, head, token, feature]
    pages: Tensor
    step: Step

    def __new__(cls, pages: Tensor, step: Step) -> "PagedStates":
        shape = 1, pages.shape[2], len(step.slots), pages.shape[3]
        states = Tensor._make_wrapper_subclass(cls, shape, dtype=pages.dtype, device=pages.device)
        states.pages = pages.transpose(1, 2)
        states.step = step
        return states

    def compute(self) -> Tensor:
        rows = self.pages.transpose(1, 2).flatten(0, 1)
        return rows[self.step.slots].transpose(0, 1)[None]


def _pages_of(slots: np.ndarray, page_size: int, is_ring: bool) -> np.ndarray:
    """One request's row of the block table."""
    if not is_ring:
        return slots[::page_size] // page_size
    # A single query does not mind the order of its keys, but only the last page may be partly filled.
    pages, counts = np.unique(slots // page_size, return_counts=True)
    return pages[np.argsort(-counts, kind="stable")]


def _locate(allocator: "CacheAllocator", keywords: Arguments, is_ring: bool) -> Step:
    read, written = keywords["read_index"][allocator.index], keywords["write_index"][allocator.index]
    # There is no index to read by if no request has earlier tokens. A ring's has a placeholder for each new token.
    slots = read if len(read) else written
    if is_ring:
        slots = slots.masked_scatter(slots == allocator.sentinel_index, written)
    q_offsets = keywords["cu_seq_lens_q"].cpu().numpy()
    k_offsets = keywords["cu_seq_lens_k"][allocator.layer_type].cpu().numpy()
    # A batch may be padded to a fixed size. Its last tokens are then one more request, with no keys.
    if q_offsets[-1] < len(written):
        q_offsets, k_offsets = np.append(q_offsets, np.int32(len(written))), np.append(k_offsets, k_offsets[-1])
    requests = np.split(slots.cpu().numpy()[: k_offsets[-1]], k_offsets[1:-1])
    rows = [_pages_of(own, allocator.tokens_per_page, is_ring) for own in requests]
    table = np.zeros((len(rows), max(map(len, rows))), np.int32)
    for request, pages in enumerate(rows):
        table[request, : len(pages)] = pages
    arrays = {"block_table": table, "k_lengths": np.diff(k_offsets), "cu_seqlens": q_offsets}
    options: Arguments = {name: torch.tensor(array, device=slots.device) for name, array in arrays.items()}
    return Step(keywords["cu_seq_lens_q"], slots, options | {"causal": True, "align": "bottom_right"})


def _current_step(allocator: "CacheAllocator", keywords: Arguments, is_ring: bool) -> Step:
    step = vars(allocator).get("_rudac_step")
    if step is None or step.offsets is not keywords["cu_seq_lens_q"]:
        step = allocator._rudac_step = _locate(allocator, keywords, is_ring)
    return step


def _leaving_pages_in_place(update: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., tuple[Tensor, Tensor]]:
    from transformers.generation.continuous_batching.cache_allocators import (
        FullAttentionCacheAllocator,
        SlidingAttentionCacheAllocator,
    )

    @wraps(update)
    def wrapper(
        cache: "PagedAttentionCache", key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Arguments
    ) -> tuple[Tensor, Tensor]:
        if cache.config._attn_implementation != NAME:
            return update(cache, key_states, value_states, layer_idx, kwargs)
        allocator = cache.layer_to_allocator[layer_idx]
        is_ring = type(allocator) is SlidingAttentionCacheAllocator
        kwargs[WINDOW] = allocator.sliding_window - 1 if is_ring else None
        # In a ring, several new tokens would overwrite keys that the first of them sees. Other caches hold latents.
        has_pages = kwargs["max_length_q"] == 1 if is_ring else type(allocator) is FullAttentionCacheAllocator
        if not has_pages or torch.compiler.is_compiling():
            return update(cache, key_states, value_states, layer_idx, kwargs)
        step = _current_step(allocator, kwargs, is_ring)
        kwargs["read_index"] = [index[:0] for index in kwargs["read_index"]]
        update(cache, key_states, value_states, layer_idx, kwargs)
        k_pages, v_pages = FullAttentionCacheAllocator.get_cache_for_block_table(allocator, layer_idx)
        return PagedStates(k_pages, step), PagedStates(v_pages, step)

    return wrapper


def _runs_rudac(model: "PreTrainedModel") -> bool:
    return model.config.get_text_config()._attn_implementation == NAME


def _keeping_rudac(switch: Callable[..., None]) -> Callable[..., None]:
    """The manager refuses any implementation that it does not know."""

    @wraps(switch)
    def wrapper(manager: "ContinuousBatchingManager", model: "PreTrainedModel", *args: bool, **kwargs: bool) -> None:
        if not _runs_rudac(model):
            switch(manager, model, *args, **kwargs)
        elif not (model._supports_attention_backend or model._supports_flash_attn):
            raise ArgumentError(
                f"this '{model.config.model_type}' model may not pass the requests' offsets to its attention",
                'for continuous batching, call model.set_attn_implementation("sdpa")',
            )

    return wrapper


def _refusing_graphs(init: Callable[..., None]) -> Callable[..., None]:
    @wraps(init)
    def wrapper(manager: "ContinuousBatchingManager", *args: object, **kwargs: object) -> None:
        init(manager, *args, **kwargs)
        config: ContinuousBatchingConfig = manager.continuous_batching_config
        if _runs_rudac(manager.model) and any(config.cuda_graph_booleans):
            raise ArgumentError(
                "rudac reads the requests' offsets on the host, so continuous batching cannot use CUDA graphs",
                "set use_cuda_graph=False",
            )

    return wrapper


def register_batching() -> None:
    """Only a model whose attention is rudac's is affected."""
    from transformers.generation.continuous_batching import ContinuousBatchingManager as Manager
    from transformers.generation.continuous_batching import PagedAttentionCache as Cache

    Manager.__init__ = _refusing_graphs(Manager.__init__)
    Manager.switch_to_cb_friendly_attn = _keeping_rudac(Manager.switch_to_cb_friendly_attn)
    Cache.update = _leaving_pages_in_place(Cache.update)
