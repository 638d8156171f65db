"""Which blocks a tile visits.

A range comes from the window or from a list of keys. A scheduler or a dense mask may then narrow it, and a
mask's summary lets a kernel skip the empty blocks within it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value, rows_in
from anyhead._kernels.common.arithmetic import clamp, flag, uniform
from anyhead._kernels.common.block_summary import EMPTY, PARTIAL
from anyhead._kernels.common.sequences import visible_keys, visible_queries

SUMMARY_BLOCK = tl.constexpr(64)  # tokens and keys, in the backward pass
LOOKAHEAD = tl.constexpr(64)  # blocks of a mask's summary that the portable kernels read at once


class BlockRange(NamedTuple):
    first: Value
    end: Value
    inner_first: Value  # the blocks between these two lie wholly within every row's window and its sequence
    inner_end: Value


class Walk(NamedTuple):
    """A tile's way through the blocks that a mask leaves it."""

    block: Value
    is_partial: Value
    live: Value  # bits for the 32 blocks before `unread`, as far as they lie past `block`
    partial: Value
    unread: Value


@triton.jit
def key_blocks(seq, first_token, last_token, scoring, block_k):
    """The blocks of keys that any of these queries sees."""
    start, inner_end = visible_keys(seq, first_token, scoring)
    inner_start, end = visible_keys(seq, last_token, scoring)
    first = start // block_k
    return BlockRange(
        first,
        tl.where((start < end) & (first_token <= last_token), (end + block_k - 1) // block_k, first),
        (inner_start + block_k - 1) // block_k,
        tl.maximum(inner_end, 0) // block_k,
    )


@triton.jit
def query_blocks(seq, first_key, scoring, block_q: tl.constexpr, block_k: tl.constexpr):
    """The blocks of queries that see any of a tile's keys. The inner ones may reach past the sequence."""
    last_key = tl.minimum(first_key + block_k, seq.kv_len) - 1
    start, inner_end = visible_queries(seq, first_key, scoring)
    inner_start, end = visible_queries(seq, last_key, scoring)
    start, end = clamp(start, 0, seq.q_len), clamp(end, 0, seq.q_len)
    return BlockRange(
        start // block_q,
        (tl.where((first_key <= last_key) & (start < end), end, 0) + block_q - 1) // block_q,
        (tl.maximum(inner_start, 0) + block_q - 1) // block_q,
        tl.maximum(inner_end, 0) // block_q,
    )


@triton.jit
def listed_blocks(in_window, length, block_k: tl.constexpr):
    """The blocks of a list of this many keys, unless the window is empty. Any key may lie outside it."""
    zero = length * 0
    return BlockRange(
        zero, tl.where(in_window.first < in_window.end, (length + block_k - 1) // block_k, 0), zero, zero
    )


@triton.jit
def narrowed(blocks, first, end):
    return BlockRange(first, end, blocks.inner_first, blocks.inner_end)


@triton.jit
def is_at_edge(blocks, block):
    """Whether the window or the sequence's end may hide some of the block's scores."""
    return (block < blocks.inner_first) | (block >= blocks.inner_end)


@triton.jit
def summary_rows(mask, seq, token, head):
    row = token // mask.tokens_per_block
    if mask.last_row is not None:  # the summary has a row for each packed tile
        row += seq.q_start // mask.tokens_per_block + seq.index + 1
    return rows_in(mask.summary, mask, seq, row, head)


@triton.jit
def shared_kinds(context, block, traits: tl.constexpr):
    """Of these blocks, for all the tokens and heads between a first and a last one."""
    mask, seq, tokens, heads, end = context
    least, most = block * 0 + PARTIAL, block * 0 + EMPTY
    first_token = tokens[0] // mask.tokens_per_block * mask.tokens_per_block
    last_token = tl.where(mask.summary.token_stride == 0, first_token, tokens[1])
    for head in range(heads[0], tl.where(mask.heads == 1, heads[0], heads[1]) + 1):
        for token in range(first_token, last_token + 1, mask.tokens_per_block):
            places = summary_rows(mask, seq, token, head) + block * mask.summary.column_stride
            kind = tl.load(places, block < end, other=EMPTY).to(tl.int32)
            least, most = tl.minimum(least, kind), tl.maximum(most, kind)
    return tl.where(least == most, most, PARTIAL)


@triton.jit
def walk_from(first):
    """It has no block until `walk_on` has found one."""
    return Walk(first, first < 0, first * 0, first * 0, first)


@triton.jit
def walk_on(walk, kinds_of: tl.constexpr, context, end, lane, traits: tl.constexpr):
    """To the next block that is not empty, or to `end`. `lane` is a range of 32. NVIDIA only.

    `kinds_of(context, blocks, traits)` reads the summary, and gives EMPTY from `end` on.
    It suits warps that also multiply, since it waits for memory only once in 32 blocks.
    """
    _, _, live, partial, unread = walk
    while (live == 0) & (unread < end):
        kind, bit = kinds_of(context, unread + lane, traits), 1 << lane
        live, partial = tl.sum(tl.where(kind != EMPTY, bit, 0)), tl.sum(tl.where(kind == PARTIAL, bit, 0))
        live, partial, unread = uniform(live), uniform(partial), unread + 32
    lowest = live & -live
    to_unread = 1 + tl.inline_asm_elementwise("clz.b32 $0, $1;", "=r,r", [lowest], tl.int32, True, 1)
    return Walk(
        tl.where(live == 0, end, unread - to_unread), partial & lowest != 0, live ^ lowest, partial, unread
    )


@triton.jit
def _kinds_by_row(mask, seq, token, head, block, end):
    places = summary_rows(mask, seq, token, head)[:, None] + block[None, :] * mask.summary.column_stride
    return tl.load(places, block[None, :] < end, other=EMPTY).to(tl.int32)


@triton.jit
def next_run(mask, seq, token, head, start, end, lane):
    """The next run of blocks, from `start` on, that are not empty for all of these rows.

    It suits a loop that Triton pipelines, which must know its blocks in advance.
    """
    block = start + lane
    kinds = _kinds_by_row(mask, seq, token, head, block, end)
    live = tl.max(kinds, 0) != EMPTY
    horizon = tl.minimum(start + lane.shape[0], end)
    first = tl.min(tl.where(live, block, horizon), 0)
    return first, tl.min(tl.where(~live & (block > first), block, horizon), 0)


@triton.jit
def run_of_one_kind(kinds, block, start, end):
    """The first run of alike blocks that are not empty, and whether they are partial.

    `kinds` are those of these blocks, which count from `start`; from `end` on they are EMPTY.
    """
    horizon = tl.minimum(start + block.shape[0], end)
    first = tl.min(tl.where(kinds != EMPTY, block, horizon), 0)
    kind = tl.max(tl.where(block == first, kinds, EMPTY), 0)
    return first, tl.min(tl.where((kinds != kind) & (block > first), block, horizon), 0), kind == PARTIAL


@triton.jit
def next_alike_run(mask, seq, token, head, start, end, lane):
    """As `next_run`, but the run's blocks are all full or all partial. It also says which."""
    block = start + lane
    kinds = _kinds_by_row(mask, seq, token, head, block, end)
    most = tl.max(kinds, 0)
    return run_of_one_kind(tl.where(tl.min(kinds, 0) == most, most, PARTIAL), block, start, end)


@triton.jit
def kinds_over(mask, seq, head, token, key, count: tl.constexpr, along_queries: tl.constexpr):
    """Of `count` square blocks of the backward pass's summary, from these tokens and keys on.

    At least one of the head, the token and the key is a vector.
    """
    least, most = (head + token + key) * 0 + PARTIAL, (head + token + key) * 0 + EMPTY
    for _ in tl.static_range(count):
        exists = flag(token < seq.q_len) & flag(key < seq.kv_len)
        places = (
            summary_rows(mask, seq, token, head)
            + (key + least * 0) // SUMMARY_BLOCK * mask.summary.column_stride
        )
        kind = tl.load(places, exists).to(tl.int32)
        least, most = (
            tl.where(exists, tl.minimum(least, kind), least),
            tl.where(exists, tl.maximum(most, kind), most),
        )
        if along_queries:
            token += SUMMARY_BLOCK
        else:
            key += SUMMARY_BLOCK
    return tl.where((least == most) | (most == EMPTY), most, PARTIAL)


@triton.jit
def without_empty_ends(blocks, kinds_of: tl.constexpr, context, lane, traits: tl.constexpr):
    """From the first block that is not empty to the last. The other arguments are those of `walk_on`."""
    first, end = blocks.first, blocks.end
    goes_on = first < end
    while goes_on:
        ahead = kinds_of(context, first + lane, traits)
        behind = kinds_of(context, tl.maximum(end - 1 - lane, first), traits)
        at_front, at_back = [uniform(tl.min(tl.where(x == EMPTY, 32, lane), 0)) for x in (ahead, behind)]
        first = tl.minimum(first + at_front, end)
        end = tl.maximum(end - at_back, first)
        goes_on = (tl.maximum(at_front, at_back) == 32) & (first < end)
    return narrowed(blocks, first, end)
