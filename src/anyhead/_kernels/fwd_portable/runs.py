"""Skips the blocks that a mask hides."""

import triton
import triton.language as tl

from anyhead._kernels.common.block_summary import EMPTY
from anyhead._kernels.common.score_options import mask_rows

LOOKAHEAD = tl.constexpr(64)  # blocks whose states are read at once


@triton.jit
def next_run(mask, seq, token, head, start, end):
    """The next range of blocks, from `start` on, of which the mask leaves something to these rows."""
    block = start + tl.arange(0, LOOKAHEAD)
    rows = mask_rows(mask.summary, mask, seq, token // mask.tokens_per_block, head)
    summary = tl.load(
        rows[:, None] + block[None, :] * mask.summary.column_stride, block[None, :] < end, other=EMPTY
    )
    live = tl.max(summary.to(tl.int32), 0) != EMPTY
    horizon = tl.minimum(start + LOOKAHEAD, end)
    first = tl.min(tl.where(live, block, horizon), 0)
    return first, tl.min(tl.where(~live & (block > first), block, horizon), 0)
