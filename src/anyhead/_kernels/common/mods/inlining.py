"""Calls the inlined functions on a block of scores."""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value, rows_in
from anyhead._kernels.common.arithmetic import flag
from anyhead._kernels.common.block_summary import FULL, PARTIAL
from anyhead._kernels.common.mods.operations import quotient


class MaskBlocks(NamedTuple):
    """What a `Mask` has for a BlockMask. Its entries are then the kinds of that one's blocks."""

    captured: Value
    positions: Value
    of_position: Value  # these two give a block, through `quotient`
    of_key: Value
    straddles: Value  # None if the keys of each step lie within one block
    may_end: Value  # None if no key lies past the mask's


@triton.jit
def inlined(held, scores, at, captured):
    """What it gives broadcasts to the block."""
    head = tl.cast(at.head, tl.int32)
    if len(head.shape) > 0:
        heads = head[:, None]
    else:
        heads = head
    position, key = (at.seq.offset + at.token).to(tl.int32), at.key.to(tl.int32)
    return held.function(scores, at.seq.index.to(tl.int32), heads, position[:, None], key[None, :], captured)


@triton.jit
def block_mask_entries(mask, at):
    blocks, keys = mask.blocks, mask.keys.to(tl.int32)
    position = at.seq.offset + at.token
    has_row = (position >= 0) & (position < blocks.positions)
    rows = rows_in(mask.entries, mask, at.seq, quotient(position, *blocks.of_position), at.head)
    has_key = ((at.key >= 0) & (at.key < keys))[None, :]
    if blocks.straddles is None:
        kinds = tl.load(
            rows + quotient(tl.cast(at.first_key, tl.int32), *blocks.of_key),
            has_row & flag(at.first_key < keys),
            other=PARTIAL,
        )
        kinds = kinds[:, None]
    else:
        columns = quotient(at.key, *blocks.of_key)[None, :]
        kinds = tl.load(rows[:, None] + columns, has_row[:, None] & has_key, other=PARTIAL)
    is_left = inlined(mask.mod, None, at, blocks.captured)
    visible = (kinds == FULL) | ((kinds == PARTIAL) & is_left)
    if blocks.may_end is not None:
        visible = tl.where(has_key, visible, is_left)
    return visible.to(tl.uint8)
