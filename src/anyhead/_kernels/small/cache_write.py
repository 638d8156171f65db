"""Writes rows into a cache."""

import triton
import triton.language as tl
from torch import Tensor

from anyhead._kernels.common.arguments import columns, strided
from anyhead._runtime.compiler import Launch


@triton.jit
def write_cache_rows(cache, rows, slots, pages, page_size, heads, width, block: tl.constexpr):
    """A program for each token. `rows` is contiguous; a slot outside the cache is skipped."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if (slot >= 0) & (slot // page_size < pages):
        target = cache.data + slot // page_size * cache.batch_stride + slot % page_size * cache.token_stride
        for start in range(0, heads * width, block):
            index = start + tl.arange(0, block)
            ok = index < heads * width
            place = (index // width).to(tl.int64) * cache.head_stride + columns(cache, index % width)
            tl.store(target + place, tl.load(rows + token * heads * width + index, ok), ok)


def launches(cache: Tensor, rows: Tensor, slots: Tensor) -> list[Launch]:
    pages, page_size, heads, width = cache.shape
    target = strided(cache, use_alignment=False)
    contents = rows.contiguous().view(target.data.dtype)
    arguments = (target, contents, slots.contiguous(), pages, page_size, heads, width, 1024)
    return [Launch(write_cache_rows, rows.shape[0], arguments)]
