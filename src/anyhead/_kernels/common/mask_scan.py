"""Narrows a tile's range of blocks by reading the dense mask itself.

For a tile with few rows that is quicker than a summary, which takes a launch of its own.
"""

from anyhead._kernels.common.arguments import columns, mask_rows
from anyhead._kernels.common.arithmetic import anchored, divided
from anyhead._kernels.common.block_range import narrowed
from anyhead._kernels.common.block_summary import EMPTY, FULL, kinds_of
from anyhead._runtime.gluon import gl, jit

_ENTRIES_PER_WARP = gl.constexpr(2048)  # at a time


@jit
def scan_mask(
    mask, tile, group, blocks, block_k: gl.constexpr, warps: gl.constexpr, rows_at_once: gl.constexpr = 4
):
    """The range without the empty blocks at its ends, and the first block in it that is not full."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [1, warps], [1, 0])
    keys_at_once: gl.constexpr = _ENTRIES_PER_WARP * warps // rows_at_once
    first, end, heads = blocks.first, blocks.end, gl.where(mask.heads > 1, group, 1)
    rows = gl.where(mask.entries.token_stride != 0, tile.last_token - tile.first_token + 1, 1) * heads
    lane = anchored(0) * 8 + gl.arange(0, keys_at_once, gl.SliceLayout(0, layout))
    low, high, first_partial = end * block_k + lane * 0, lane * 0 - 1, end * block_k + lane * 0
    for start in range(first * block_k, end * block_k, keys_at_once):
        key = start + lane
        ok = (key < end * block_k) & (key < mask.keys.to(gl.int32))
        for first_row in range(0, rows, rows_at_once):
            row = gl.minimum(first_row + gl.arange(0, rows_at_once, gl.SliceLayout(1, layout)), rows - 1)
            token, member = divided(row, heads)
            starts = mask_rows(mask, tile.seq, tile.first_token + token, tile.kv_head * group + member)
            entries = gl.load(starts[:, None] + columns(mask.entries, key)[None, :], ok[None, :])
            least, most = [kinds_of(x.to(entries.dtype)) for x in (gl.min(entries, 0), gl.max(entries, 0))]
            visible = ok & (most != EMPTY)
            low, high = gl.where(visible, gl.minimum(low, key), low), gl.where(visible, key, high)
            first_partial = gl.where(
                ok & ((least != FULL) | (most != FULL)), gl.minimum(first_partial, key), first_partial
            )
    first = gl.min(low, 0) // block_k
    end = gl.maximum((gl.max(high, 0) + block_k) // block_k, first)
    in_range = gl.maximum(gl.minimum(gl.min(first_partial, 0) // block_k, end), first)
    return narrowed(blocks, first, end), in_range


@jit
def next_visible(mask, tile, group, block, blocks, block_k: gl.constexpr, warps: gl.constexpr):
    """The first block from this one on that is not empty. It reads little further than that."""
    horizon = block
    while (block == horizon) & (block < blocks.end):
        horizon = gl.minimum(block + _ENTRIES_PER_WARP // 4 * warps // block_k, blocks.end)
        block = scan_mask(mask, tile, group, narrowed(blocks, block, horizon), block_k, warps)[0].first
    return block
