"""An additive mask's gradient. A program sums one block of it over the axes along which it broadcasts."""

import triton
import triton.language as tl

from anyhead._kernels.common.arithmetic import convert, divided, sum_rows
from anyhead._kernels.common.backward.blocks import coords_of, dropout_factors, logits_of, multiply
from anyhead._kernels.common.backward.operands import chunks_of, operand
from anyhead._kernels.common.backward.statistics import (
    correction_for,
    less_delta,
    load_statistics,
    row_places,
)
from anyhead._kernels.common.block_range import is_at_edge, key_blocks
from anyhead._kernels.common.score_options import read_dense_mask
from anyhead._kernels.common.sequences import sequence_of
from anyhead._kernels.common.softmax import probabilities, row_max_with
from anyhead._runtime.compat import with_functions


@triton.jit
def logit_gradients(
    inputs, statistics, batch, seq, head, first_token, origin, at_edge, entries, traits: tl.constexpr
):
    """Of one block; and its P and its scores."""
    k_head: tl.constexpr = traits.k
    v_head: tl.constexpr = traits.v
    number, step, kv_head = (
        tl.arange(0, traits.block_q),
        tl.arange(0, traits.block_k),
        head // inputs.seqs.group,
    )
    token, end_row, end_key = first_token + number, seq.q_start + seq.q_len, seq.kv_start + seq.kv_len
    q = operand(inputs.q, batch, head, seq.q_start + first_token, number, end_row)
    out_grad = operand(inputs.out_grad, batch, head, seq.q_start + first_token, number, end_row)
    k = operand(inputs.k, seq.index, kv_head, seq.kv_start + origin, step, end_key)
    v = operand(inputs.v, seq.index, kv_head, seq.kv_start + origin, step, end_key)
    scores, _ = multiply(chunks_of(q, 0, k_head, traits.dtype), q, k, 0, k_head, traits)
    dp, _ = multiply(chunks_of(out_grad, 0, v_head, traits.dtype), out_grad, v, 0, v_head, traits)
    if traits.cleans:  # that is quicker than to clean the operands, and only the scores need it
        scores = tl.where(scores < float("inf"), scores, 0.0)
    if traits.drops:
        dp *= dropout_factors(inputs, batch, seq, token, head, origin + step)
    places = row_places(inputs.seqs, batch, seq, token, head)
    shift, factor, delta, correction = load_statistics(statistics, places, q.ok)
    logits = logits_of(scores, inputs, seq, token, head, origin, at_edge, True, traits, entries)
    p = probabilities(logits, row_max_with(shift, inputs.scoring.scale), False) * factor[:, None]
    centred = less_delta(dp, delta[:, None], correction[:, None], tl.cast(1, tl.float32), traits.dtype)
    return tl.where(p == 0, 0.0, p * centred), p, scores


@triton.jit
def further_correction(statistics, places, ok, head, excess):
    """Of these rows' deltas, from the sums of their `logit_gradients`."""
    _, _, delta, correction = load_statistics(statistics, places, ok)
    lse = tl.load(statistics.lses + places, ok, other=float("-inf"))
    return correction_for(statistics, places, ok, head, lse, delta + correction, excess)


@triton.jit
def bwd_portable_dmask(inputs, statistics, mask_grad, batches, heads, tokens, traits: tl.constexpr):
    """`mask_grad` is contiguous: (batches, heads, tokens, all the keys)."""
    inputs = with_functions(inputs)
    seqs = inputs.seqs
    index, block = divided(tl.program_id(0), tl.cdiv(seqs.kv_len, traits.block_k))
    batch_head, run = divided(index, tl.cdiv(tokens, traits.block_q))
    origin, first_token = block * traits.block_k, run * traits.block_q
    end_token = tl.where(tokens == 1, seqs.q_len, first_token + 1)
    acc = tl.full([traits.block_q, traits.block_k], 0, tl.float32)
    first_batch, first_head = divided(batch_head, heads)
    rows = first_token + tl.arange(0, traits.block_q)
    at = coords_of(sequence_of(seqs, first_batch), rows, first_head, origin, traits)
    entries = read_dense_mask(inputs.mask, at)
    runs = tl.cdiv(end_token - first_token, traits.block_q)
    own_heads = tl.cdiv(seqs.q_heads - first_head, heads)
    # One loop, so that Triton can load ahead.
    for term in range(tl.cdiv(seqs.count - first_batch, batches) * own_heads * runs):
        rest, later_run = divided(tl.cast(term, tl.int32), runs)
        later_batch, later_head = divided(rest, own_heads)
        batch, head = first_batch + later_batch * batches, first_head + later_head * heads
        seq, start = sequence_of(seqs, batch), first_token + later_run * traits.block_q
        last = tl.minimum(start + traits.block_q, seq.q_len) - 1
        blocks = key_blocks(seq, start, last, inputs.scoring, traits.block_k)
        edge = is_at_edge(blocks, block) | (block < blocks.first) | (block >= blocks.end)
        acc += logit_gradients(inputs, statistics, batch, seq, head, start, origin, edge, entries, traits)[0]
    if tokens == 1:
        acc = tl.zeros_like(acc) + sum_rows(acc.T, traits.invariant)[None, :]
    token = first_token + tl.arange(0, traits.block_q)[:, None]
    key = origin + tl.arange(0, traits.block_k)[None, :]
    places = (batch_head.to(tl.int64) * tokens + token) * seqs.kv_len + key
    tl.store(
        mask_grad + places, convert(acc, mask_grad.dtype.element_ty), (token < tokens) & (key < seqs.kv_len)
    )
