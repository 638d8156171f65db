"""dK and dV, a tile of keys at a time. Its blocks are transposed: (keys, queries)."""

import triton
import triton.language as tl

from anyhead._kernels.common.arithmetic import convert, flag, given
from anyhead._kernels.common.backward.blocks import (
    add_products,
    coords_of,
    dropout_factors,
    logits_of,
    multiply,
    next_steps,
)
from anyhead._kernels.common.backward.operands import chunks_of, operand
from anyhead._kernels.common.backward.statistics import key_unit, less_delta, load_statistics, row_places
from anyhead._kernels.common.backward.units import p_unit
from anyhead._kernels.common.block_range import is_at_edge, narrowed, query_blocks
from anyhead._kernels.common.heads import slice_start, store_head, zero_chunks
from anyhead._kernels.common.scheduler.tiles import find_key_tile, tile_coords
from anyhead._kernels.common.score_options import through_score_options
from anyhead._kernels.common.softmax import probabilities, row_max_with
from anyhead._runtime.compat import with_functions


@triton.jit
def bwd_portable_dkv(
    inputs, statistics, k_grad, v_grad, grid, traits: tl.constexpr, of_k: tl.constexpr, of_v: tl.constexpr
):
    inputs = with_functions(inputs)
    dkv_of_tile(inputs, statistics, k_grad, v_grad, grid, tl.program_id(0), traits, of_k, of_v)


@triton.jit
def _mainloop(
    acc, inputs, statistics, held, head, blocks, is_partial,
    traits: tl.constexpr, of_k: tl.constexpr, of_v: tl.constexpr,
):  # fmt: skip
    k_head: tl.constexpr = traits.k
    v_head: tl.constexpr = traits.v
    v_unit: tl.constexpr = p_unit(traits.dtype)
    acc_dk, acc_dv = acc
    seq, batch, slice, origin, k, k_chunks, v, v_chunks, k_unit = held
    scoring, number, step = inputs.scoring, tl.arange(0, traits.block_q), tl.arange(0, traits.block_k)
    for block in range(blocks.first, blocks.end):
        first_token = block * traits.block_q
        token = first_token + number
        first_row, end_row = seq.q_start + first_token, seq.q_start + seq.q_len
        q = operand(inputs.q, batch, head, first_row, number, end_row, traits.cleans)
        out_grad = operand(inputs.out_grad, batch, head, first_row, number, end_row)
        shift, factor, delta, correction = load_statistics(
            statistics, row_places(inputs.seqs, batch, seq, token, head), q.ok
        )
        scores, q_chunks = multiply(k_chunks, k, q, slice, k_head, traits)
        dp, out_grad_chunks = multiply(v_chunks, v, out_grad, slice, v_head, traits)
        if traits.split_fp32:  # dP's rounding depends on the operands' order, and must match the delta's
            dp = multiply(chunks_of(out_grad, 0, v_head, traits.dtype), out_grad, v, 0, v_head, traits)[0].T
        logits = logits_of(
            scores.T, inputs, seq, token, head, origin, is_at_edge(blocks, block), is_partial, traits
        )
        p = probabilities(logits, row_max_with(shift, scoring.scale), not traits.biased)
        p = (p * (factor * (1 / v_unit))[:, None]).T
        kept = p
        if traits.drops:
            survives = dropout_factors(inputs, batch, seq, token, head, origin + step).T
            kept, dp = tl.where(survives > 0, p, 0.0), dp * survives
        if of_v:
            acc_dv = add_products(acc_dv, convert(kept, traits.dtype), out_grad_chunks, traits)
        if of_k:
            centred = less_delta(dp, delta[None, :], correction[None, :], k_unit * (1 / v_unit), traits.dtype)
            if scoring.derivative is None:
                ds = through_score_options(p * centred, scores, scoring, None)
            else:
                at = coords_of(seq, token, head, origin, traits)
                ds = through_score_options((p * centred).T, scores.T, scoring, at).T
            acc_dk = add_products(acc_dk, convert(ds, traits.dtype), q_chunks, traits)
    return acc_dk, acc_dv


@triton.jit
def dkv_of_tile(
    inputs,
    statistics,
    k_grad,
    v_grad,
    grid,
    index,
    traits: tl.constexpr,
    of_k: tl.constexpr,
    of_v: tl.constexpr,
):
    """Keys that no sequence uses are not written. Wide heads have no registers for both gradients at once."""
    k_head: tl.constexpr = traits.k
    v_head: tl.constexpr = traits.v
    seqs, scoring = inputs.seqs, inputs.scoring
    kv_batch, kv_head, slice, tile = tile_coords(grid, index)
    seq, origin = find_key_tile(seqs, kv_batch, tile, traits.block_k)
    batch = tl.where(given(seqs.q_starts), 0, kv_batch)
    step = tl.arange(0, traits.block_k)
    first_key, end_key = seq.kv_start + origin, seq.kv_start + seq.kv_len
    k = operand(inputs.k, kv_batch, kv_head, first_key, step, end_key, traits.cleans)
    v = operand(inputs.v, kv_batch, kv_head, first_key, step, end_key, traits.cleans)
    k_chunks, v_chunks = chunks_of(k, 0, k_head, traits.dtype), chunks_of(v, 0, v_head, traits.dtype)
    acc_dk, acc_dv = zero_chunks(traits.block_k, k_head), zero_chunks(traits.block_k, v_head)
    v_unit: tl.constexpr = p_unit(traits.dtype)
    k_unit = key_unit(statistics, seqs, batch, seq, kv_head * seqs.group, traits.dtype)

    blocks = query_blocks(seq, origin, scoring, traits.block_q, traits.block_k)
    acc, held = (acc_dk, acc_dv), (seq, batch, slice, origin, k, k_chunks, v, v_chunks, k_unit)
    for head in tl.range(kv_head * seqs.group, (kv_head + 1) * seqs.group, num_stages=1):
        if traits.skips:
            end = blocks.first
            while end < blocks.end:
                first, end, is_partial = next_steps(inputs, seq, head, origin, end, blocks.end, traits, False)
                run = narrowed(blocks, first, end)
                acc = _mainloop(acc, inputs, statistics, held, head, run, is_partial, traits, of_k, of_v)
        else:
            acc = _mainloop(acc, inputs, statistics, held, head, blocks, True, traits, of_k, of_v)
    acc_dk, acc_dv = acc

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
