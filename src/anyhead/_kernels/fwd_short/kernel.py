"""Attention for one head of several sequences, each of which is a single block of scores.

With so little work in a sequence, the other kernels spend their time on finding it. Here a program sets up
once, holds the mask that its sequences share, and Triton pipelines their loads. None waits for another.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Head, gain_at, result_rows, store_statistics
from anyhead._kernels.common.arithmetic import convert, divided, dot, given
from anyhead._kernels.common.heads import chunk_columns, load_tokens, store_chunks
from anyhead._kernels.common.pdl import pdl_launch_dependents, pdl_wait
from anyhead._kernels.common.score_options import Coords, already_read, apply_score_options, read_dense_mask
from anyhead._kernels.common.sequences import Sequence, visible_keys
from anyhead._kernels.common.softmax import (
    finalize,
    init_row_max,
    max_logit_of,
    probabilities,
    update_row_max,
)


@dataclass(frozen=True)
class FwdShortTraits:
    k: Head
    v: Head
    dtype: tl.dtype
    block_q: int
    block_k: int
    pdl: bool
    biased: bool
    masked: bool
    max_offset: float


@triton.jit
def _coords(seqs, batch, token, head, key):
    offset = seqs.q_offset + seqs.aligns_last * (seqs.kv_len - seqs.q_len)
    seq = Sequence(batch, batch * 0, seqs.q_len, batch * 0, seqs.kv_len, offset)
    return Coords(seq, tl.minimum(token, seqs.q_len - 1), token * 0 + head, key, 0, key[None, :], 0)


@triton.jit
def fwd_short(q, k, v, seqs, scoring, mask, result, step, traits: tl.constexpr):
    """A program's sequences lie `step` apart, which is a multiple of the mask's batch size."""
    k_head: tl.constexpr = traits.k
    v_head: tl.constexpr = traits.v
    first, head = divided(tl.program_id(0), seqs.q_heads)
    kv_head, token, key = head // seqs.group, tl.arange(0, traits.block_q), tl.arange(0, traits.block_k)
    at = _coords(seqs, first, token, head, key)
    token_ok, key_ok = token < seqs.q_len, key < visible_keys(at.seq, seqs.q_len - 1, scoring)[1]
    pdl_wait(traits.pdl)
    entries = read_dense_mask(mask, at) if traits.masked else None
    for number in range(tl.cdiv(seqs.count - first, step)):
        batch = first + number * step
        queries = load_tokens(q, batch, head, token, token_ok, k_head, traits.dtype)
        keys = load_tokens(k, batch, kv_head, key, key_ok, k_head, traits.dtype)
        values = load_tokens(v, batch, kv_head, key, key_ok, v_head, traits.dtype)
        scores = tl.full([traits.block_q, traits.block_k], 0, tl.float32)
        for i in tl.static_range(len(keys)):
            scores = dot(queries[i], keys[i].T, scores, False)
        scores = apply_score_options(
            scores, scoring.scale, scoring, _coords(seqs, batch, token, head, key), traits.biased,
            entries, traits.masked, already_read, True,
        )  # fmt: skip
        nothing = init_row_max(tl.full([traits.block_q], 0, tl.float32))
        row_max = update_row_max(scores, nothing, scoring.scale, not traits.biased, traits.max_offset)[0]
        p = probabilities(scores, row_max, not traits.biased)
        rounded, row_sum, acc_o = convert(p, traits.dtype), tl.sum(p, 1), ()
        for i in tl.static_range(len(values)):
            acc_o += (dot(rounded, values[i], None, False),)

        max_score = max_logit_of(row_max, scoring.scale, not traits.biased)
        factor, lse = finalize(max_score, row_sum, result.sinks, head)
        out, row = result.out, (batch * seqs.q_len + token) * seqs.q_heads + head
        starts, factor = (
            result_rows(out, row, batch, token, head, v_head.dim),
            factor * gain_at(result, head, True),
        )
        store_chunks(starts, token_ok, acc_o, chunk_columns(0, v_head), factor, v_head.dim, out.column_stride)
        if given(result.lse):
            lse_row = result.lse + (batch * seqs.q_heads + head) * seqs.q_len
            store_statistics(result, lse_row + token, lse, max_score, row_sum, token_ok)
    pdl_launch_dependents(traits.pdl)
