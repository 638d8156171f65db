"""Which sequence a tile belongs to, and which keys its queries can see."""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import flag
from anyhead._spec import call

MAX_OFFSET = tl.constexpr(call.MAX_OFFSET)


class Sequence(NamedTuple):
    index: Value
    q_start: Value  # where it begins on the token axes; 0 unless packed
    q_len: Value
    kv_start: Value
    kv_len: Value
    offset: Value  # its first query's position among its keys


@triton.jit
def given(pointer):
    return flag(pointer.to(tl.int64) != 0)


@triton.jit
def clamp(x, low, high):
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def divided(count, size):
    """Quotient and remainder. Unsigned, which takes fewer instructions."""
    quotient = (count.to(tl.uint32) // size.to(tl.uint32)).to(tl.int32)
    return quotient, count - quotient * size


@triton.jit
def is_sized_in_memory(seqs):
    return given(seqs.q_starts) | given(seqs.kv_lens) | given(seqs.q_offsets)


@triton.jit
def _boundary(starts, index, count, tokens):
    """Where packed sequence `index` begins. Sequences -1 and `count` hold the tokens that no other does."""
    inside = (index >= 0) & (index <= count)
    start = tl.load(starts + index, inside, other=0)
    return tl.where(index > count, tokens, clamp(start, 0, tokens))


@triton.jit
def _first_m_tile(seqs, index, rows_per_token, block_q: tl.constexpr):
    """A slot to spare for each sequence lets tiles be found by bisection, with no table from the host."""
    return _boundary(seqs.q_starts, index, seqs.count, seqs.q_len) * rows_per_token // block_q + index + 1


@triton.jit
def bisected(seqs, m_tile, rows_per_token, block_q: tl.constexpr):
    """The packed sequence that owns a slot, and which of its tiles that is."""
    low, high = m_tile * 0 - 1, seqs.count
    while low < high:
        middle = (low + high + 1) >> 1
        reached = _first_m_tile(seqs, middle, rows_per_token, block_q) <= m_tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    return low, m_tile - _first_m_tile(seqs, low, rows_per_token, block_q)


@triton.jit
def _counted(seqs, rank, m_tiles, rows_per_token, lane, block_q: tl.constexpr):
    """Likewise with a lane for each sequence, counting back from the last tile. Spare slots come after."""
    start, end = [_boundary(seqs.q_starts, lane + i, seqs.count, seqs.q_len) for i in (-1, 0)]
    tiles = (tl.maximum(end - start, 0) * rows_per_token + block_q - 1) // block_q
    tile = tl.sum(tiles, 0) - 1 - rank - (tl.cumsum(tiles, 0) - tiles)
    owns = (tile >= 0) & (tile < tiles)
    return tl.min(tl.where(owns, lane - 1, seqs.count), 0), tl.min(tl.where(owns, tile, m_tiles), 0)


@triton.jit
def sequence_of(seqs, owner):
    index, q_start, q_len, kv_start, kv_len = owner, owner * 0, seqs.q_len, owner * 0, seqs.kv_len
    if given(seqs.q_starts):
        q_start = _boundary(seqs.q_starts, owner, seqs.count, seqs.q_len)
        q_len = _boundary(seqs.q_starts, owner + 1, seqs.count, seqs.q_len) - q_start
        index = clamp(owner, 0, seqs.count - 1)
        if given(seqs.kv_starts):
            kv_start = _boundary(seqs.kv_starts, index, seqs.count, seqs.kv_len)
            kv_len = _boundary(seqs.kv_starts, index + 1, seqs.count, seqs.kv_len) - kv_start
        kv_len = tl.where(index == owner, tl.maximum(kv_len, 0), 0)
    kv_len = clamp(tl.load(seqs.kv_lens + index, given(seqs.kv_lens), other=MAX_OFFSET), 0, kv_len)
    offset = clamp(tl.load(seqs.q_offsets + index, given(seqs.q_offsets), other=0), -MAX_OFFSET, MAX_OFFSET)
    offset += seqs.q_offset + seqs.aligns_last * (kv_len - q_len)
    return Sequence(index, q_start, q_len, kv_start, kv_len, offset)


@triton.jit
def find_tile(seqs, batch, m_tile, rows_per_token, block_q: tl.constexpr):
    """The sequence that owns a slot, and the tile's first row in it, which may lie past its end."""
    owner, tile = batch, m_tile
    if given(seqs.q_starts):
        owner, tile = bisected(seqs, m_tile, rows_per_token, block_q)
    return sequence_of(seqs, owner), tile * block_q


@triton.jit
def find_ranked_tile(seqs, batch, rank, m_tiles, rows_per_token, lane, block_q: tl.constexpr):
    """Likewise for slots in falling order."""
    owner, tile = batch, m_tiles - 1 - rank
    if given(seqs.q_starts):
        if seqs.count + 2 <= lane.shape[0]:
            owner, tile = _counted(seqs, rank, m_tiles, rows_per_token, lane, block_q)
        else:
            owner, tile = bisected(seqs, tile, rows_per_token, block_q)
    return sequence_of(seqs, owner), tile * block_q


@triton.jit
def visible_keys(seq, token, scoring):
    """The keys that a query sees, from the first to one past the last."""
    position = seq.offset + token
    return tl.maximum(position - scoring.left, 0), tl.minimum(position + scoring.right + 1, seq.kv_len)


@triton.jit
def key_blocks(seq, first_token, last_token, scoring, block_k: tl.constexpr):
    """The blocks that any of these queries sees, as a range."""
    start, _ = visible_keys(seq, first_token, scoring)
    _, end = visible_keys(seq, last_token, scoring)
    first = start // block_k
    return first, tl.where((start < end) & (first_token <= last_token), (end + block_k - 1) // block_k, first)


@triton.jit
def whole_blocks(seq, first_token, last_token, scoring, block_k: tl.constexpr):
    """The blocks of which all these queries see every key, as a range."""
    start, _ = visible_keys(seq, last_token, scoring)
    _, end = visible_keys(seq, first_token, scoring)
    return (start + block_k - 1) // block_k, tl.maximum(end, 0) // block_k
