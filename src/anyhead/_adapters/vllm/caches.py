"""A layer's cache in vLLM, as anyhead's containers."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor
from vllm.platforms import current_platform

from anyhead._api.cache import write_cache
from anyhead._api.quantized import Quantized

Pages = Tensor | Quantized
Views = TypeVar("Views")

PLAIN = ("auto", "float16", "bfloat16")
FP8 = ("fp8", "fp8_e4m3", "fp8_e5m2")
FP8_BY_TOKEN = "fp8_per_token_head"
_SCALE_BYTES = 4


def row_width(head_size: int, cache_dtype: str) -> int:
    """A token's row for one head holds K, V, and then their scales if it has its own."""
    return 2 * head_size + (2 * _SCALE_BYTES if cache_dtype == FP8_BY_TOKEN else 0)


def keys_and_values(
    cache: Tensor, head_size: int, cache_dtype: str, k_scale: Tensor, v_scale: Tensor
) -> tuple[Pages, Pages]:
    """`cache` is (pages, kv_heads, page_size, row)."""
    rows = cache.transpose(1, 2)
    if cache_dtype == FP8_BY_TOKEN:
        k_scale, v_scale = rows[..., 2 * head_size :].view(torch.float32).unbind(-1)
    k, v = rows[..., :head_size], rows[..., head_size : 2 * head_size]
    return pages_of(k, cache_dtype, k_scale), pages_of(v, cache_dtype, v_scale)


def pages_of(rows: Tensor, cache_dtype: str, scale: Tensor) -> Pages:
    if cache_dtype in PLAIN:
        return rows
    e4m3 = "f8_e4m3fnuz" if current_platform.is_fp8_fnuz() else "f8_e4m3"
    return Quantized(rows.view(torch.uint8), "f8_e5m2" if cache_dtype == "fp8_e5m2" else e4m3, scale)


def write(pages: tuple[Pages, Pages], new: tuple[Tensor, Tensor], slots: Tensor) -> None:
    if (tokens := slots.shape[0]) < new[0].shape[0]:  # the batch is padded for a graph
        new = new[0][:tokens], new[1][:tokens]
    # vLLM's models count on a value that is too large for the scale becoming the largest.
    write_cache(pages, new, slots, saturate=isinstance(pages[0], Quantized))


class KeptViews(Generic[Views]):
    """Makes a cache's views once, and lets its memory go when vLLM does, as it does after profiling."""

    def __init__(self, make: Callable[..., Views]) -> None:
        self._make = make
        self._kept: dict[tuple[int, ...], Views] = {}

    def of(self, cache: Tensor, *scales: Tensor) -> Views:
        # A cache can grow in place, and reloading the weights can replace a scale.
        key = cache.data_ptr(), cache.shape[0], *map(id, scales)
        views = self._kept.get(key)
        if views is None:
            self._kept.clear()
            views = self._kept[key] = self._make(cache.detach(), *scales)
            weakref.finalize(cache, self._kept.clear)
        return views
