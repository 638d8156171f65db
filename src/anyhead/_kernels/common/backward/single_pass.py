"""What the launches around a single pass share.

That pass takes each row's lse and estimated delta as they are, and guesses one unit for a whole KV head.
Where that cannot be trusted, that sequence's head is *exact*: `bwd_portable` does it with sums of its own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import given

BLOCK = tl.constexpr(64)  # queries that share a sum of dQ
_FEW_KEYS, _FEW_QUERIES = tl.constexpr(64), tl.constexpr(16)
_ERROR_PER_SPREAD = tl.constexpr(4.0)  # at most; the deltas' errors then come to about one rounding


class SinglePass(NamedTuple):
    dq_sums: Value  # (batch, heads, blocks) of BLOCK × head_dim, as `place_in_part` has them
    counters: Value  # for each of those, one past the last tile of keys that has added to it
    blocks: Value
    heads: Value  # three float64 for each sequence and KV head; see `_record`
    redone: Value  # the count of blocks whose dQ is done again, and then their indices
    any_exact: Value  # these two are flags
    is_malformed: Value


@triton.jit
def place_in_part(row, column):
    """A warp's eight columns of eight rows lie side by side."""
    return row * 8 + (column & 7) + (column >> 3) * (8 * BLOCK)


@triton.jit
def sum_index(single, seqs, seq, head, block):
    """Packed sequences have a spare block each."""
    if given(seqs.q_starts):
        block += seq.q_start // BLOCK + seq.index + 1
    else:
        head += seq.index * seqs.q_heads
    return head * single.blocks + block


@triton.jit
def _record(single, seqs, seq, kv_head):
    """The sum of what the rounding of `out` scales in the deltas; the sum of |dS|; and the unit.

    The sums are of fp32 terms. In float64 their order does not show.
    """
    return single.heads + 3 * (seq.index * (seqs.q_heads // seqs.group) + kv_head)


@triton.jit
def add_rows(single, seqs, seq, kv_head, error, unit):
    """An infinite error makes the head exact."""
    record = _record(single, seqs, seq, kv_head)
    tl.atomic_add(record, error.to(tl.float64), seq.kv_len > 0, sem="relaxed")
    bits = unit.to(tl.float64).to(tl.int64, bitcast=True)
    tl.atomic_max(
        (record + 2).to(tl.pointer_type(tl.int64), bitcast=True), bits, seq.kv_len > 0, sem="relaxed"
    )


@triton.jit
def check_offsets(single, seqs, starts):
    """Sequences that overlap would wait for one another's parts of dQ for ever. So they are all exact."""
    if given(starts):
        for first in range(0, seqs.count, 256):
            index = first + tl.arange(0, 256)
            ok = index < seqs.count
            falls = tl.load(starts + index + 1, ok, other=0) < tl.load(starts + index, ok, other=0)
            tl.store(single.is_malformed + index * 0, 1, falls)


@triton.jit
def add_spread(single, seqs, seq, kv_head, spread):
    tl.atomic_add(_record(single, seqs, seq, kv_head) + 1, spread.to(tl.float64), spread != 0, sem="relaxed")


@triton.jit
def shared_unit(single, seqs, seq, kv_head, dtype: tl.constexpr):
    if dtype == tl.float16:
        return tl.maximum(tl.load(_record(single, seqs, seq, kv_head) + 2).to(tl.float32), 2.0**-80)
    else:
        return tl.cast(1.0, tl.float32)


@triton.jit
def is_known_exact(single, seqs, seq, kv_head):
    """Before the pass."""
    is_small = (seq.kv_len <= _FEW_KEYS) | (seq.q_len <= _FEW_QUERIES)
    return (
        is_small
        | (tl.load(single.is_malformed) != 0)
        | ~(tl.load(_record(single, seqs, seq, kv_head)) < float("inf"))
    )


@triton.jit
def is_exact(single, seqs, seq, kv_head):
    """After it. That adds heads that overflowed, or whose rows give one key nearly all their probability."""
    record = _record(single, seqs, seq, kv_head)
    error, spread = tl.load(record), tl.load(record + 1)
    is_sound = (error <= _ERROR_PER_SPREAD * spread) & (spread < float("inf"))
    return is_known_exact(single, seqs, seq, kv_head) | ~is_sound
