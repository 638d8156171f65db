import triton
import triton.language as tl

from anyhead._kernels.common.score_options import columns


@triton.jit
def write_cache_rows(cache, rows, slots, pages, page_size, heads, width, block: tl.constexpr):
    """One program a token. `rows` is contiguous; a slot outside the cache is skipped."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if (slot >= 0) & (slot // page_size < pages):
        target = cache.data + slot // page_size * cache.batch_stride + slot % page_size * cache.token_stride
        for start in range(0, heads * width, block):
            index = start + tl.arange(0, block)
            ok = index < heads * width
            place = (index // width).to(tl.int64) * cache.head_stride + columns(cache, index % width)
            tl.store(target + place, tl.load(rows + token * heads * width + index, ok), ok)
