"""Q's gradient, a tile of queries at a time. This kernel also leaves the rows' statistics to the others."""

import triton
import triton.language as tl

from anyhead._kernels.backward.blocks import (
    add_products,
    chunks_of,
    level_with,
    multiply,
    operand,
    row_places,
    scores_of,
    slice_start,
    survival,
    through_softcap,
    zeros_for,
)
from anyhead._kernels.parts.arithmetic import convert, flag
from anyhead._kernels.parts.heads import store_head
from anyhead._kernels.parts.sequences import divided, find_tile, given, key_blocks, whole_blocks
from anyhead._kernels.parts.softmax import LOG2_E, finish, no_keys_yet, raise_level, weights_at


@triton.jit
def _row_dots(left, right, head: tl.constexpr):
    dots = tl.full([left.rows.shape[0]], 0, tl.float32)
    for start in tl.range(0, head.dim, head.edges[-1], num_stages=1):
        a, b = chunks_of(left, start, head, tl.float32), chunks_of(right, start, head, tl.float32)
        for i in tl.static_range(len(a)):
            dots += tl.sum(a[i] * b[i], 1)
    return dots


@triton.jit
def query_gradients(
    inputs, out, lses, lse_grads, sinks, is_part, statistics, q_grad, slots, shape: tl.constexpr
):
    """The weights are summed anew, unless these keys are only a part of those that `lses` covers."""
    k_head: tl.constexpr = shape.k
    v_head: tl.constexpr = shape.v
    seqs, scoring = inputs.seqs, inputs.scoring
    index, rank = divided(tl.program_id(0), slots)
    index, slice = (
        index // tl.cdiv(k_head.dim, k_head.edges[-1]),
        index % tl.cdiv(k_head.dim, k_head.edges[-1]),
    )
    batch, head = divided(index, seqs.q_heads)
    seq, first_token = find_tile(seqs, batch, slots - 1 - rank, 1, shape.block_q)
    number, step = tl.arange(0, shape.block_q), tl.arange(0, shape.block_k)
    token, last_token = first_token + number, tl.minimum(first_token + shape.block_q, seq.q_len) - 1
    first_row, end_row = seq.q_start + first_token, seq.q_start + seq.q_len
    q = operand(inputs.q, batch, head, first_row, number, end_row)
    out_grad = operand(inputs.out_grad, batch, head, first_row, number, end_row)
    q_chunks, out_grad_chunks = (
        chunks_of(q, 0, k_head, shape.dtype),
        chunks_of(out_grad, 0, v_head, shape.dtype),
    )

    places = row_places(seqs, batch, seq, token, head)
    lse = tl.load(lses + places, q.ok, other=float("-inf"))
    is_empty = lse == float("-inf")
    delta = _row_dots(operand(out, batch, head, first_row, number, end_row), out_grad, v_head)
    lse_grad = tl.load(lse_grads + places, q.ok & given(lse_grads), other=0.0)
    delta = tl.where(is_empty, 0.0, delta - lse_grad)
    lse = tl.where(is_empty, 0.0, lse)
    total, excess, sums = tl.zeros_like(lse), tl.zeros_like(lse), zeros_for(shape.block_q, k_head)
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
            level, decay = raise_level(scores, level, None, False)
            total, excess, sums = total * decay, excess * decay, [chunk * decay[:, None] for chunk in sums]
        weights = weights_at(scores, level, not shape.biased)
        total += tl.sum(weights, 1)
        if shape.drops:
            weight_grads *= survival(inputs, batch, seq, token, head, origin + step)
        score_grads = weights * (weight_grads - delta[:, None])
        excess += tl.sum(score_grads, 1)
        score_grads = through_softcap(score_grads, products, scoring)
        sums = add_products(sums, convert(score_grads, shape.dtype), k_chunks, shape)

    peak = level.shift if shape.biased else lse
    factor = tl.where(flag(is_part != 0), tl.exp(peak - lse), finish(peak, total, sinks, head)[0])
    factor = tl.where(is_empty, 0.0, factor)
    # A row's gradients, with the sink's, add up to that of lse. The rest is the rounding of `out`.
    excess = excess * factor - (1 - total * factor) * delta - lse_grad
    delta += tl.where(is_empty | flag(is_part != 0), 0.0, excess)
    leads = q.ok & flag(slice == 0)
    tl.store(statistics.shifts + places, level.shift, leads)
    tl.store(statistics.factors + places, factor, leads)
    tl.store(statistics.deltas + places, delta, leads)
    rows = operand(q_grad, batch, head, first_row, number, end_row).rows
    store_head(rows, q.ok, slice_start(slice, k_head), sums, factor * scoring.scale, k_head)
