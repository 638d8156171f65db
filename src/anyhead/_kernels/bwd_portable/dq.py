"""dQ, a tile of queries at a time. This pass also leaves the rows' statistics to the others."""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import convert, sum_rows
from anyhead._kernels.common.backward.blocks import (
    add_products,
    coords_of,
    dropout_factors,
    logits_of,
    multiply,
    next_steps,
)
from anyhead._kernels.common.backward.operands import chunks_of, operand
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
from anyhead._kernels.common.block_range import is_at_edge, key_blocks, narrowed
from anyhead._kernels.common.heads import slice_start, store_head, zero_chunks
from anyhead._kernels.common.scheduler.tiles import find_query_tile, tile_coords
from anyhead._kernels.common.score_options import through_score_options
from anyhead._kernels.common.sequences import visible_keys
from anyhead._kernels.common.softmax import LOG2_E, init_row_max, probabilities, row_max_with, update_row_max
from anyhead._runtime.compat import with_functions

_FEW_KEYS, _FEW_QUERIES = tl.constexpr(32), tl.constexpr(16)


class DqTile(NamedTuple):
    seq: Value
    batch: Value
    head: Value
    slice: Value
    first_token: Value


@triton.jit
def is_strict(seq, token, scoring, traits: tl.constexpr):
    """Among few scores no other rounding hides a delta's. Invariant rows must not heed others."""
    start, end = visible_keys(seq, token, scoring)
    return (end - start <= _FEW_KEYS) | (seq.q_len <= _FEW_QUERIES) | traits.invariant


@triton.jit
def find_dq_tile(seqs, grid, index, traits: tl.constexpr):
    batch, head, slice, rank = tile_coords(grid, index)
    seq, first_token = find_query_tile(seqs, batch, grid.tiles - 1 - rank, 1, traits.block_q)
    return DqTile(seq, batch, head, slice, first_token)


@triton.jit
def bwd_portable_dq(inputs, statistics, q_grad, grid, tolerance, traits: tl.constexpr):
    inputs = with_functions(inputs)
    dq_of_tile(
        inputs,
        statistics,
        q_grad,
        find_dq_tile(inputs.seqs, grid, tl.program_id(0), traits),
        tolerance,
        traits,
    )


@triton.jit
def _mainloop(state, inputs, tile, rows, blocks, is_partial, traits: tl.constexpr):
    k_head: tl.constexpr = traits.k
    v_head: tl.constexpr = traits.v
    acc_dq, row_max, row_sum, excess, spread = state
    q, q_chunks, out_grad, out_grad_chunks, token, delta, correction, unit = rows
    seq, batch, head, slice, _first_token = tile
    scoring, step = inputs.scoring, tl.arange(0, traits.block_k)
    kv_head, end_key = head // inputs.seqs.group, seq.kv_start + seq.kv_len
    for block in range(blocks.first, blocks.end):
        origin = block * traits.block_k
        k = operand(inputs.k, seq.index, kv_head, seq.kv_start + origin, step, end_key, traits.cleans)
        v = operand(inputs.v, seq.index, kv_head, seq.kv_start + origin, step, end_key, traits.cleans)
        scores, k_chunks = multiply(q_chunks, q, k, slice, k_head, traits)
        dp, _ = multiply(out_grad_chunks, out_grad, v, 0, v_head, traits)
        logits = logits_of(
            scores, inputs, seq, token, head, origin, is_at_edge(blocks, block), is_partial, traits
        )
        if traits.biased:
            row_max, rescale = update_row_max(logits, row_max, None, False, 0.0)
            row_sum, excess, spread = row_sum * rescale, excess * rescale, spread * rescale
            acc_dq = [chunk * rescale[:, None] for chunk in acc_dq]
        p = probabilities(logits, row_max, not traits.biased)
        row_sum += sum_rows(p, traits.invariant)
        if traits.drops:
            dp *= dropout_factors(inputs, batch, seq, token, head, origin + step)
        ds = p * less_delta(dp, delta[:, None], correction[:, None], unit[:, None], traits.dtype)
        excess += sum_rows(ds, traits.invariant)
        spread += sum_rows(tl.abs(ds), traits.invariant)
        ds = through_score_options(ds, scores, scoring, coords_of(seq, token, head, origin, traits))
        acc_dq = add_products(acc_dq, convert(ds, traits.dtype), k_chunks, traits)
    return acc_dq, row_max, row_sum, excess, spread


@triton.jit
def dq_of_tile(inputs, statistics, q_grad, tile, tolerance, traits: tl.constexpr):
    """With a tolerance it runs a second time, and only redoes the tiles whose deltas were too far off.

    Those are tiles with few scores, and tiles whose rows each give nearly all their probability to one key.
    It also redoes rows whose unit was too small, and rows that met NaN, which may lie in a hidden key.
    """
    k_head: tl.constexpr = traits.k
    v_head: tl.constexpr = traits.v
    seqs, scoring = inputs.seqs, inputs.scoring
    seq, batch, head, slice, first_token = tile
    number = tl.arange(0, traits.block_q)
    token, last_token = first_token + number, tl.minimum(first_token + traits.block_q, seq.q_len) - 1
    first_row, end_row = seq.q_start + first_token, seq.q_start + seq.q_len
    q = operand(inputs.q, batch, head, first_row, number, end_row, traits.cleans)
    out_grad = operand(inputs.out_grad, batch, head, first_row, number, end_row)
    places = row_places(seqs, batch, seq, token, head)
    lse, delta = begin_rows(statistics, places, q.ok)
    correction, unit = tl.zeros_like(delta), row_units(statistics, places, q.ok, traits.dtype)
    if tolerance > 0:
        correction = tl.load(statistics.corrections + places, q.ok, other=0.0)
        spreads = tl.load(statistics.spreads + places, q.ok, other=0.0)
        is_off = spreads != spreads
        allowed = tolerance * tl.max(tl.where(is_off, 0.0, spreads))
        is_off |= tl.abs(correction) > tl.where(is_strict(seq, token, scoring, traits), 0.0, allowed)
        if traits.dtype == tl.float16:
            needed = unit_for(spreads + tl.abs(correction))
            is_off, unit = is_off | (needed > unit), tl.maximum(needed, unit)
        if tl.max(is_off.to(tl.int32)) == 0:
            return

    q_chunks = chunks_of(q, 0, k_head, traits.dtype)
    out_grad_chunks = chunks_of(out_grad, 0, v_head, traits.dtype)
    row_sum, acc_dq = tl.zeros_like(lse), zero_chunks(traits.block_q, k_head)
    excess, spread = row_sum, row_sum
    # A bias may be so large that lse is no safe shift.
    row_max = init_row_max(row_sum) if traits.biased else row_max_with(lse * LOG2_E, scoring.scale)

    blocks = key_blocks(seq, first_token, last_token, scoring, traits.block_k)
    state = (acc_dq, row_max, row_sum, excess, spread)
    rows = (q, q_chunks, out_grad, out_grad_chunks, token, delta, correction, unit)
    if traits.skips:
        end = blocks.first
        while end < blocks.end:
            first, end, is_partial = next_steps(inputs, seq, head, first_token, end, blocks.end, traits, True)
            state = _mainloop(state, inputs, tile, rows, narrowed(blocks, first, end), is_partial, traits)
    else:
        state = _mainloop(state, inputs, tile, rows, blocks, True, traits)
    acc_dq, row_max, row_sum, excess, spread = state

    max_score = row_max.shift if traits.biased else lse
    leads = (slice == 0) & (tolerance == 0)
    fault = tl.zeros_like(row_sum)
    for i in tl.static_range(len(acc_dq)):
        fault += faults_in(acc_dq[i])
    found, key_unit = RowSums(row_sum, excess, spread, fault), key_unit_at(statistics, seqs, batch, seq, head)
    factor = finish_rows(
        statistics,
        places,
        q.ok,
        leads,
        head,
        max_score,
        row_max.shift,
        delta,
        found,
        unit,
        key_unit,
        traits.dtype,
    )
    rows = operand(q_grad, batch, head, first_row, number, end_row).rows
    store_head(rows, q.ok, slice_start(slice, k_head), acc_dq, factor * scoring.scale, k_head)
