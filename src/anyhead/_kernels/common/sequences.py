"""Where a sequence's queries and keys lie, and which keys each query sees.

Only the device knows the lengths, so each is clamped here: no value can send a kernel outside its tensors.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import clamp, given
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
def is_sized_in_memory(seqs):
    return given(seqs.q_starts) | given(seqs.kv_lens) | given(seqs.q_offsets)


@triton.jit
def packed_start(starts, index, count, tokens):
    """Where packed sequence `index` begins. Sequences -1 and `count` hold the tokens that no other does."""
    inside = (index >= 0) & (index <= count)
    start = tl.load(starts + index, inside, other=0)
    return tl.where(index > count, tokens, clamp(start, 0, tokens))


@triton.jit
def sequence_of(seqs, owner):
    """`owner` may be a vector, and then each field is one."""
    index, q_start, q_len, kv_start, kv_len = (
        owner,
        owner * 0,
        owner * 0 + seqs.q_len,
        owner * 0,
        owner * 0 + seqs.kv_len,
    )
    if given(seqs.q_starts):
        q_start = packed_start(seqs.q_starts, owner, seqs.count, seqs.q_len)
        q_len = packed_start(seqs.q_starts, owner + 1, seqs.count, seqs.q_len) - q_start
        index = clamp(owner, 0, seqs.count - 1)
        if given(seqs.kv_starts):
            kv_start = packed_start(seqs.kv_starts, index, seqs.count, seqs.kv_len)
            kv_len = packed_start(seqs.kv_starts, index + 1, seqs.count, seqs.kv_len) - kv_start
        kv_len = tl.where(index == owner, tl.maximum(kv_len, 0), 0)
    kv_len = clamp(tl.load(seqs.kv_lens + index, given(seqs.kv_lens), other=MAX_OFFSET), 0, kv_len)
    offset = clamp(tl.load(seqs.q_offsets + index, given(seqs.q_offsets), other=0), -MAX_OFFSET, MAX_OFFSET)
    offset += seqs.q_offset + seqs.aligns_last * (kv_len - q_len)
    if seqs.most_keys is not None:
        kv_len = tl.minimum(kv_len, seqs.most_keys)
    return Sequence(index, q_start, q_len, kv_start, kv_len, offset)


@triton.jit
def _right_of(seq, scoring):
    if scoring.causal is None:
        return scoring.right
    else:
        return tl.where(tl.load(scoring.causal + seq.index) != 0, 0, scoring.right)


@triton.jit
def visible_keys(seq, token, scoring):
    """The keys that a query sees, from the first to one past the last."""
    position, right = seq.offset + token, _right_of(seq, scoring)
    return tl.maximum(position - scoring.left, 0), tl.minimum(position + right + 1, seq.kv_len)


@triton.jit
def visible_queries(seq, key, scoring):
    """The queries that see a key, from the first to one past the last. They may lie outside the sequence."""
    return key - _right_of(seq, scoring) - seq.offset, key + scoring.left - seq.offset + 1
