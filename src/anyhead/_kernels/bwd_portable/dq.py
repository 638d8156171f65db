"""Q's gradient, a tile of queries at a time. This kernel also leaves the rows' statistics to the others."""

import triton
import triton.language as tl

from anyhead._kernels.bwd_portable.blocks import (
    add_products,
    chunks_of,
    level_with,
    multiply,
    operand,
    scores_of,
    slice_start,
    survival,
    through_softcap,
    zeros_for,
)
from anyhead._kernels.common.arithmetic import convert, row_sums
from anyhead._kernels.common.backward.statistics import (
    RowSums,
    begin_rows,
    faults_in,
    finish_rows,
    key_unit_at,
    less_delta,
    row_places,
    row_units,
)
from anyhead._kernels.common.backward.units import unit_for
from anyhead._kernels.common.heads import store_head
from anyhead._kernels.common.sequences import divided, find_tile, key_blocks, visible_keys, whole_blocks
from anyhead._kernels.common.softmax import LOG2_E, no_keys_yet, raise_level, weights_at

_FEW_KEYS, _FEW_QUERIES = tl.constexpr(32), tl.constexpr(16)


@triton.jit
def _is_strict(seq, token, scoring, shape: tl.constexpr):
    """Among few scores, no other rounding hides a delta's. And an invariant row must not heed others."""
    start, end = visible_keys(seq, token, scoring)
    return (end - start <= _FEW_KEYS) | (seq.q_len <= _FEW_QUERIES) | shape.invariant


@triton.jit
def query_gradients(inputs, statistics, q_grad, slots, tolerance, shape: tl.constexpr):
    """With a tolerance it runs a second time, and only redoes the tiles whose deltas were too far off.

    Those are tiles with few scores, and tiles whose rows each give nearly all their weight to one key. It
    also redoes rows whose unit was too small, and rows that met NaN, which may lie in a hidden key.
    """
    k_head: tl.constexpr = shape.k
    v_head: tl.constexpr = shape.v
    seqs, scoring = inputs.seqs, inputs.scoring
    index, rank = divided(tl.program_id(0), slots)
    slices = tl.cdiv(k_head.dim, k_head.edges[-1])
    index, slice = index // slices, index % slices
    batch, head = divided(index, seqs.q_heads)
    seq, first_token = find_tile(seqs, batch, slots - 1 - rank, 1, shape.block_q)
    number, step = tl.arange(0, shape.block_q), tl.arange(0, shape.block_k)
    token, last_token = first_token + number, tl.minimum(first_token + shape.block_q, seq.q_len) - 1
    first_row, end_row = seq.q_start + first_token, seq.q_start + seq.q_len
    q = operand(inputs.q, batch, head, first_row, number, end_row)
    out_grad = operand(inputs.out_grad, batch, head, first_row, number, end_row)
    places = row_places(seqs, batch, seq, token, head)
    lse, delta = begin_rows(statistics, places, q.ok)
    correction, unit = tl.zeros_like(delta), row_units(statistics, places, q.ok, shape.dtype)
    if tolerance > 0:
        correction = tl.load(statistics.corrections + places, q.ok, other=0.0)
        spreads = tl.load(statistics.spreads + places, q.ok, other=0.0)
        is_off = spreads != spreads
        allowed = tolerance * tl.max(tl.where(is_off, 0.0, spreads))
        is_off |= tl.abs(correction) > tl.where(_is_strict(seq, token, scoring, shape), 0.0, allowed)
        if shape.dtype == tl.float16:
            needed = unit_for(spreads + tl.abs(correction))
            is_off, unit = is_off | (needed > unit), tl.maximum(needed, unit)
        if tl.max(is_off.to(tl.int32)) == 0:
            return

    q_chunks = chunks_of(q, 0, k_head, shape.dtype)
    out_grad_chunks = chunks_of(out_grad, 0, v_head, shape.dtype)
    total, sums = tl.zeros_like(lse), zeros_for(shape.block_q, k_head)
    excess, spread = total, total
    # A bias may be so large that lse is no safe level.
    level = no_keys_yet(total) if shape.biased else level_with(lse * LOG2_E, scoring.scale)

    first, end = key_blocks(seq, first_token, last_token, scoring, shape.block_k)
    whole_first, whole_end = whole_blocks(seq, first_token, last_token, scoring, shape.block_k)
    kv_head, end_key = head // seqs.group, seq.kv_start + seq.kv_len
    for block in range(first, end):
        origin = block * shape.block_k
        k = operand(inputs.k, seq.index, kv_head, seq.kv_start + origin, step, end_key)
        v = operand(inputs.v, seq.index, kv_head, seq.kv_start + origin, step, end_key)
        products, k_chunks = multiply(q_chunks, q, k, slice, k_head, shape)
        weight_grads, _ = multiply(out_grad_chunks, out_grad, v, 0, v_head, shape)
        is_partial = (block < whole_first) | (block >= whole_end)
        scores = scores_of(products, inputs, seq, token, head, origin, is_partial, shape)
        if shape.biased:
            level, decay = raise_level(scores, level, None, False, 0.0)
            total, excess, spread = total * decay, excess * decay, spread * decay
            sums = [chunk * decay[:, None] for chunk in sums]
        weights = weights_at(scores, level, not shape.biased)
        total += row_sums(weights, shape.invariant)
        if shape.drops:
            weight_grads *= survival(inputs, batch, seq, token, head, origin + step)
        score_grads = weights * less_delta(
            weight_grads, delta[:, None], correction[:, None], unit[:, None], shape.dtype
        )
        excess += row_sums(score_grads, shape.invariant)
        spread += row_sums(tl.abs(score_grads), shape.invariant)
        score_grads = through_softcap(score_grads, products, scoring)
        if shape.cleans:  # 0 times NaN is NaN
            score_grads = tl.where(scores == float("-inf"), 0.0, score_grads)
            k_chunks = [tl.where(tl.abs(x) < float("inf"), x, tl.zeros_like(x)) for x in k_chunks]
        sums = add_products(sums, convert(score_grads, shape.dtype), k_chunks, shape)

    peak = level.shift if shape.biased else lse
    leads = (slice == 0) & (tolerance == 0)
    fault = tl.zeros_like(total)
    for i in tl.static_range(len(sums)):
        fault += faults_in(sums[i])
    found, key_unit = RowSums(total, excess, spread, fault), key_unit_at(statistics, seqs, batch, seq, head)
    factor = finish_rows(
        statistics, places, q.ok, leads, head, peak, level.shift, delta, found, unit, key_unit, shape.dtype
    )
    rows = operand(q_grad, batch, head, first_row, number, end_row).rows
    store_head(rows, q.ok, slice_start(slice, k_head), sums, factor * scoring.scale, k_head)
