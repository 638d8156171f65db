"""K's and V's gradients, a tile of keys at a time. Its blocks are (keys, queries)."""

import triton
import triton.language as tl

from anyhead._kernels.bwd_portable.blocks import (
    add_products,
    chunks_of,
    dropout_factors,
    multiply,
    operand,
    row_max_with,
    scores_of,
    slice_start,
    through_softcap,
    zeros_for,
)
from anyhead._kernels.common.arguments import Sequences
from anyhead._kernels.common.arithmetic import convert, flag
from anyhead._kernels.common.backward.statistics import key_unit, less_delta, load_statistics, row_places
from anyhead._kernels.common.backward.units import p_unit
from anyhead._kernels.common.heads import store_head
from anyhead._kernels.common.sequences import bisected, clamp, divided, given, sequence_of
from anyhead._kernels.common.softmax import probabilities


@triton.jit
def find_keys(seqs, batch, n_tile, block_k: tl.constexpr):
    """The tile's sequence, and its first key there."""
    owner, tile = batch, n_tile
    if given(seqs.kv_starts):
        by_keys = Sequences(seqs.count, seqs.kv_len, *seqs[2:5], seqs.kv_starts, *seqs[6:])  # type: ignore[call-arg]
        owner, tile = bisected(by_keys, n_tile, 1, block_k)
    return sequence_of(seqs, owner), tile * block_k


@triton.jit
def query_range(seq, first_key, scoring, block_q: tl.constexpr, block_k: tl.constexpr):
    """The blocks of queries that see any of a tile's keys, and those that see them all, as two ranges."""
    last_key = tl.minimum(first_key + block_k, seq.kv_len) - 1
    behind, ahead = scoring.right + seq.offset, scoring.left - seq.offset + 1
    start, end = clamp(first_key - behind, 0, seq.q_len), clamp(last_key + ahead, 0, seq.q_len)
    end = tl.where((first_key <= last_key) & (start < end), end, 0)
    whole_start, whole_end = tl.maximum(last_key - behind, 0), tl.maximum(first_key + ahead, 0)
    return (
        start // block_q,
        (end + block_q - 1) // block_q,
        (whole_start + block_q - 1) // block_q,
        whole_end // block_q,
    )


@triton.jit
def bwd_portable_dkv(
    inputs,
    statistics,
    k_grad,
    v_grad,
    m_tiles,
    slices,
    traits: tl.constexpr,
    of_k: tl.constexpr,
    of_v: tl.constexpr,
):
    """Keys that no sequence uses are not written. Wide heads have no registers for both gradients at once."""
    k_head: tl.constexpr = traits.k
    v_head: tl.constexpr = traits.v
    seqs, scoring = inputs.seqs, inputs.scoring
    index, n_tile = divided(tl.program_id(0), m_tiles)
    index, slice = divided(index, slices)
    kv_batch, kv_head = divided(index, seqs.q_heads // seqs.group)
    seq, origin = find_keys(seqs, kv_batch, n_tile, traits.block_k)
    batch = tl.where(given(seqs.q_starts), 0, kv_batch)
    number, step = tl.arange(0, traits.block_q), tl.arange(0, traits.block_k)
    first_key, end_key = seq.kv_start + origin, seq.kv_start + seq.kv_len
    k = operand(inputs.k, kv_batch, kv_head, first_key, step, end_key)
    v = operand(inputs.v, kv_batch, kv_head, first_key, step, end_key)
    k_chunks, v_chunks = chunks_of(k, 0, k_head, traits.dtype), chunks_of(v, 0, v_head, traits.dtype)
    acc_dk, acc_dv = zeros_for(traits.block_k, k_head), zeros_for(traits.block_k, v_head)
    v_unit: tl.constexpr = p_unit(traits.dtype)
    k_unit = key_unit(statistics, seqs, batch, seq, kv_head * seqs.group, traits.dtype)

    first, end, whole_first, whole_end = query_range(seq, origin, scoring, traits.block_q, traits.block_k)
    for head in tl.range(kv_head * seqs.group, (kv_head + 1) * seqs.group, num_stages=1):
        for block in range(first, end):
            first_token = block * traits.block_q
            token = first_token + number
            first_row, end_row = seq.q_start + first_token, seq.q_start + seq.q_len
            q = operand(inputs.q, batch, head, first_row, number, end_row)
            out_grad = operand(inputs.out_grad, batch, head, first_row, number, end_row)
            shift, factor, delta, correction = load_statistics(
                statistics, row_places(seqs, batch, seq, token, head), q.ok
            )
            products, q_chunks = multiply(k_chunks, k, q, slice, k_head, traits)
            dp, out_grad_chunks = multiply(v_chunks, v, out_grad, slice, v_head, traits)
            if traits.split_fp32:  # its rounding depends on the order, and must cancel that in the delta
                dp = multiply(chunks_of(out_grad, 0, v_head, traits.dtype), out_grad, v, 0, v_head, traits)[
                    0
                ].T
            is_partial = (block < whole_first) | (block >= whole_end)
            scores = scores_of(products.T, inputs, seq, token, head, origin, is_partial, traits)
            p = probabilities(scores, row_max_with(shift, scoring.scale), not traits.biased)
            p = (p * (factor * (1 / v_unit))[:, None]).T
            kept = p
            if traits.drops:
                survives = dropout_factors(inputs, batch, seq, token, head, origin + step).T
                kept, dp = tl.where(survives > 0, p, 0.0), dp * survives
            if of_v:
                acc_dv = add_products(acc_dv, convert(kept, traits.dtype), out_grad_chunks, traits)
            if of_k:
                centred = less_delta(
                    dp, delta[None, :], correction[None, :], k_unit * (1 / v_unit), traits.dtype
                )
                ds = through_softcap(p * centred, products, scoring)
                acc_dk = add_products(acc_dk, convert(ds, traits.dtype), q_chunks, traits)

    ones = tl.full([traits.block_k], 1, tl.float32)
    if of_k:
        rows = operand(k_grad, kv_batch, kv_head, first_key, step, end_key).rows
        ok = k.ok & flag(slice * k_head.edges[-1] < k_head.dim)
        store_head(rows, ok, slice_start(slice, k_head), acc_dk, ones * scoring.scale * k_unit, k_head)
    if of_v:
        rows = operand(v_grad, kv_batch, kv_head, first_key, step, end_key).rows
        ok = v.ok & flag(slice * v_head.edges[-1] < v_head.dim)
        gain = inputs.dropout.gain if traits.drops else 1.0
        store_head(rows, ok, slice_start(slice, v_head), acc_dv, ones * gain * v_unit, v_head)
