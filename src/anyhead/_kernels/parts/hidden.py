"""How far a dense mask hides all keys from a tile, read from the mask itself."""

import triton
import triton.language as tl

from anyhead._kernels.parts.scores import columns, mask_rows


@triton.jit
def hidden_blocks(mask, tile, group, first, end, lane, block_k: tl.constexpr):
    """Their count at the range's start. `lane` is a range of the keys to read at once."""
    heads = tl.where(mask.heads > 1, group, 1)
    rows = tl.where(mask.entries.token_stride != 0, tile.last_token - tile.first_token + 1, 1) * heads
    hidden, start = (end - first) * block_k, first * 0
    while start < hidden:
        distance = start + lane
        key = first * block_k + distance
        ok, row = (distance < hidden) & (key < tile.seq.kv_len), first * 0
        while (row < rows) & (hidden >= start + block_k):
            token = tile.first_token + row // heads
            entry_row = mask_rows(mask.entries, mask, tile.seq, token, tile.kv_head * group + row % heads)
            entries = tl.load(entry_row + columns(mask.entries, key), ok)
            visible = entries != 0 if entries.dtype == tl.uint8 else entries.to(tl.float32) != float("-inf")
            hidden, row = tl.minimum(hidden, tl.min(tl.where(ok & visible, distance, hidden), 0)), row + 1
        start += lane.shape[0]
    return hidden // block_k
