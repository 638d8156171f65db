"""Which probabilities dropout keeps. `_spec.dropout` defines the hash, and has it for the CPU."""

import triton
import triton.language as tl

from anyhead._spec import dropout as spec

_STEP, _FIRST, _SECOND = map(tl.constexpr, spec.MULTIPLIERS)


@triton.jit
def _mixed(number, before, between):
    x = number.to(tl.uint32) * _STEP + before
    x = (x ^ x >> 16) * _FIRST ^ between
    return (x ^ x >> 15) * _SECOND


@triton.jit
def row_seeds(dropout, seqs, batch, seq, token, head):
    row = (batch * seqs.q_len + seq.q_start + token) * seqs.q_heads + head
    words = [tl.load(dropout.seed + i).to(tl.uint32) for i in (0, 1, 2, 3)]
    return _mixed(row, words[0], words[1]), _mixed(row, words[2], words[3])


@triton.jit
def is_kept(dropout, first_seed, second_seed, key):
    """The arguments broadcast against one another."""
    return (_mixed(key, first_seed, second_seed) >> 1).to(tl.int32) >= dropout.threshold
