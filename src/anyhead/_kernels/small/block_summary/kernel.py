import triton
import triton.language as tl

from anyhead._kernels.common.block_summary import EMPTY, PARTIAL, kinds_of
from anyhead._kernels.common.pdl import pdl_launch_dependents, pdl_wait
from anyhead._kernels.common.score_options import columns


@triton.jit
def summarize_blocks(mask, tokens, blocks, block_q: tl.constexpr, block_k: tl.constexpr, pdl: tl.constexpr):
    """One program a state, in the order in which they are stored."""
    pdl_launch_dependents(pdl)
    pdl_wait(pdl)
    entries, keys, runs = mask.entries, mask.keys.to(tl.int32), tl.cdiv(tokens, mask.tokens_per_block)
    index = tl.program_id(0)
    block, run, plane = index % blocks, index // blocks % runs, index // blocks // runs
    base = (
        entries.data + plane // mask.heads * entries.batch_stride + plane % mask.heads * entries.head_stride
    )
    key = block * block_k + tl.arange(0, block_k)[None, :]
    start = run * mask.tokens_per_block
    end = tl.minimum(start + mask.tokens_per_block, tokens)
    least, most = tl.full([block_q, block_k], PARTIAL, tl.int32), tl.full([block_q, block_k], EMPTY, tl.int32)
    for first in range(start, end, block_q):
        token = tl.minimum(first + tl.arange(0, block_q), end - 1).to(tl.int64)[:, None]
        summary = kinds_of(tl.load(base + token * entries.token_stride + columns(entries, key), key < keys))
        least = tl.where(key < keys, tl.minimum(least, summary), least)
        most = tl.where(key < keys, tl.maximum(most, summary), most)
    kind = tl.max(most)
    tl.store(mask.summary.data + index, tl.where(tl.min(least) == kind, kind, PARTIAL))


@triton.jit
def list_visible_keys(entries, heads, tokens, keys, indices, counts, capacity, block_k: tl.constexpr):
    """One program a query: the keys that any head sees. The count goes on past the list's capacity."""
    row = tl.program_id(0).to(tl.int64)
    base = entries.data + row // tokens * entries.batch_stride + row % tokens * entries.token_stride
    count = 0
    for start in range(0, keys, block_k):
        key = start + tl.arange(0, block_k)
        visible = tl.zeros([block_k], tl.int32)
        for head in range(heads):
            summary = kinds_of(tl.load(base + head * entries.head_stride + columns(entries, key), key < keys))
            visible |= ((summary != EMPTY) & (key < keys)).to(tl.int32)
        place = count + tl.cumsum(visible, 0) - 1
        tl.store(indices + row * capacity + place, key, (visible != 0) & (place < capacity))
        count += tl.sum(visible, 0)
    tl.store(counts + row, count)
