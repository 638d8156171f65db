"""The two passes over a tile's list of keys. A tile's rows are (query, head of the group) pairs."""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.bwd_selected.sums import OF_DS, OF_K, OF_V, add_terms, bound_of, raise_bound
from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import convert, divided, dot, flag, given, sum_rows
from anyhead._kernels.common.backward.blocks import dropout_factors, multiply
from anyhead._kernels.common.backward.operands import Operand, chunks_of, operand
from anyhead._kernels.common.backward.statistics import less_delta, load_statistics, row_places
from anyhead._kernels.common.backward.units import p_unit, unit_for
from anyhead._kernels.common.block_range import key_blocks, listed_blocks
from anyhead._kernels.common.heads import store_head
from anyhead._kernels.common.kv_cache import find_key_list, listed_keys
from anyhead._kernels.common.pack_gqa import PackedTile, query_rows, rows_of, tile_window
from anyhead._kernels.common.scheduler.tiles import find_query_tile, tile_coords
from anyhead._kernels.common.score_options import (
    Coords,
    apply_score_options,
    read_dense_mask,
    through_score_options,
)
from anyhead._kernels.common.softmax import (
    finalize,
    init_row_max,
    probabilities,
    row_max_with,
    update_row_max,
)
from anyhead._runtime.compat import with_functions


class SelectedWork(NamedTuple):
    tile: Value
    rows: Value
    places: Value  # of the rows' statistics
    key_list: Value
    blocks: Value


class SelectedBlock(NamedTuple):
    key: Value
    ok: Value
    scores: Value
    logits: Value
    dp: Value
    survives: Value  # dropout's factors


@triton.jit
def _find_work(inputs, selection, grid, traits: tl.constexpr):
    seqs = inputs.seqs
    batch, kv_head, slice, number = tile_coords(grid.tiles, tl.program_id(0))
    seq, first_row = find_query_tile(seqs, batch, number, grid.rows_per_token, traits.block_q)
    first_token = divided(first_row, grid.rows_per_token)[0]
    last_token = tl.minimum(divided(first_row + traits.block_q - 1, grid.rows_per_token)[0], seq.q_len - 1)
    tile = PackedTile(
        seq, batch, kv_head, slice, first_row, first_token, last_token, inputs.scoring.scale, slice
    )
    rows, key_list = (
        rows_of(tile, seqs, grid, tl.arange(0, traits.block_q)),
        find_key_list(selection, seq, first_token),
    )
    in_window = key_blocks(seq, first_token, last_token, inputs.scoring, traits.block_k)
    blocks = listed_blocks(in_window, key_list.length, traits.block_k).end
    return SelectedWork(tile, rows, row_places(seqs, batch, seq, rows.token, rows.head), key_list, blocks)


@triton.jit
def _of_rows(tensor, work):
    """Packed tensors have a batch stride of 0."""
    return Operand(query_rows(tensor, work.tile, work.rows), work.rows.ok, ())


@triton.jit
def _of_keys(tensor, work, key, ok):
    seq = work.tile.seq
    return Operand(
        operand(tensor, seq.index, work.tile.kv_head, seq.kv_start, key, seq.kv_start).rows, ok, ()
    )


@triton.jit
def _block_of(inputs, work, block, traits: tl.constexpr):
    k_head: tl.constexpr = traits.k
    v_head: tl.constexpr = traits.v
    tile, rows, scoring = work.tile, work.rows, inputs.scoring
    key, ok = listed_keys(
        work.key_list, block * traits.block_k + tl.arange(0, traits.block_k), *tile_window(tile, scoring)
    )
    key, q, out_grad = tl.where(ok, key, 0), _of_rows(inputs.q, work), _of_rows(inputs.out_grad, work)
    k, v = _of_keys(inputs.k, work, key, ok), _of_keys(inputs.v, work, key, ok)
    scores = multiply(chunks_of(q, 0, k_head, traits.dtype), q, k, 0, k_head, traits)[0]
    dp = multiply(chunks_of(out_grad, 0, v_head, traits.dtype), out_grad, v, 0, v_head, traits)[0]
    at = Coords(tile.seq, rows.token, rows.head, key, block * 0, tl.where(ok, key, -1)[None, :], block * 0)
    logits = apply_score_options(
        scores, scoring.scale, scoring, at, True, inputs.mask, traits.masked, read_dense_mask, True
    )
    logits, survives = tl.where(rows.ok[:, None], logits, float("-inf")), 1.0
    if traits.drops:
        survives = dropout_factors(inputs, tile.batch, tile.seq, rows.token, rows.head, key)
    return SelectedBlock(
        key, ok, scores, logits, tl.where(logits == float("-inf"), 0.0, dp * survives), survives
    )


@triton.jit
def _largest_in(x, head: tl.constexpr):
    largest = tl.full([x.ok.shape[0]], 0, tl.float32)
    for start in tl.range(0, head.dim, head.edges[-1], num_stages=1):
        size = tl.abs(chunks_of(x, start, head, tl.float32)[0])
        largest = tl.maximum(largest, tl.max(tl.where(size == size, size, float("inf")), 1))
    return largest


@triton.jit
def bwd_selected_rows(inputs, statistics, selection, sums, grid, traits: tl.constexpr):
    """The gradient of a row's lse is kept as its correction, since it may be lost in the delta's rounding."""
    inputs = with_functions(inputs)
    k_head: tl.constexpr = traits.k
    v_head: tl.constexpr = traits.v
    work, seqs = _find_work(inputs, selection, grid, traits), inputs.seqs
    row_sum, ok, places = tl.full([traits.block_q], 0, tl.float32), work.rows.ok, work.places
    row_max, mean, size = init_row_max(row_sum), row_sum, row_sum
    for index in tl.range(work.blocks, num_stages=1):
        block = _block_of(inputs, work, index, traits)
        row_max, rescale = update_row_max(block.logits, row_max, None, False, 0.0)
        p = probabilities(block.logits, row_max, False)
        row_sum = row_sum * rescale + sum_rows(p, traits.invariant)
        mean = mean * rescale + sum_rows(p * block.dp, traits.invariant)
        size = size * rescale + sum_rows(p * tl.abs(block.dp), traits.invariant)
    factor, lse = finalize(row_max.shift, row_sum, statistics.sinks, work.rows.head)
    lse_grad = tl.load(
        statistics.lse_grads + places, ok & (lse != float("-inf")) & given(statistics.lse_grads), other=0.0
    )
    tl.store(statistics.shifts + places, row_max.shift, ok)
    tl.store(statistics.factors + places, factor, ok)
    tl.store(statistics.deltas + places, mean * factor, ok)
    tl.store(statistics.corrections + places, -lse_grad, ok)
    seq, kv_head, spread, sees = (
        work.tile.seq,
        work.tile.kv_head,
        2 * size * factor + tl.abs(lse_grad),
        row_sum != 0,
    )
    of_k = spread * _largest_in(_of_rows(inputs.q, work), k_head)
    of_v = _largest_in(_of_rows(inputs.out_grad, work), v_head) + row_sum * 0
    raise_bound(sums, seqs, seq, kv_head, tl.where(sees, spread, 0.0), OF_DS)
    raise_bound(sums, seqs, seq, kv_head, tl.where(sees, of_k, 0.0), OF_K)
    raise_bound(sums, seqs, seq, kv_head, tl.where(sees, of_v, 0.0), OF_V)


@triton.jit
def _finite_slice(x, start, head: tl.constexpr, dtype: tl.constexpr):
    """A hidden score's gradient is 0, and 0 times NaN is NaN. One that is not hidden is NaN by itself."""
    chunk = chunks_of(x, start, head, dtype)[0]
    return tl.where(tl.abs(chunk.to(tl.float32)) < float("inf"), chunk, tl.zeros_like(chunk))


@triton.jit
def _add_to_keys(
    to, matrix, unit, rows, bound, inputs, work, block, head: tl.constexpr, traits: tl.constexpr
):
    """Adds matrixᵀ · rows, times the unit."""
    starts, zeros = (
        _of_keys(to, work, block.key, block.ok).rows,
        tl.full([traits.block_k, head.edges[-1]], 0, tl.float32),
    )
    for start in tl.range(0, head.dim, head.edges[-1], num_stages=1):
        terms = dot(matrix.T, _finite_slice(rows, start, head, traits.dtype), zeros, traits.split_fp32)
        column = start + tl.arange(0, head.edges[-1])
        ok = block.ok[:, None] & (column < head.dim)[None, :]
        add_terms(starts, column, ok, terms * unit, bound, inputs.seqs, work.tile.seq)


@triton.jit
def _add_to_queries(to, ds, k, is_first, head: tl.constexpr, traits: tl.constexpr):
    """A wide head's dQ would not fit the registers, so it is summed in memory."""
    zeros = tl.full([traits.block_q, head.edges[-1]], 0, tl.float32)
    for start in tl.range(0, head.dim, head.edges[-1], num_stages=1):
        earlier = chunks_of(Operand(to.rows, to.ok & ~is_first, ()), start, head, tl.float32)[0]
        terms = dot(ds, _finite_slice(k, start, head, traits.dtype), zeros, traits.split_fp32)
        store_head(
            to.rows,
            to.ok,
            start,
            (tl.fma(terms, 1.0, earlier),),
            tl.full([traits.block_q], 1, tl.float32),
            head,
        )
    tl.debug_barrier()


@triton.jit
def bwd_selected(inputs, statistics, selection, sums, q_grad, slopes_grad, grid, traits: tl.constexpr):
    inputs = with_functions(inputs)
    k_head: tl.constexpr = traits.k
    v_head: tl.constexpr = traits.v
    work, seqs = _find_work(inputs, selection, grid, traits), inputs.seqs
    seq, kv_head, q_sums = work.tile.seq, work.tile.kv_head, _of_rows(sums.q, work)
    shift, factor, delta, correction = load_statistics(statistics, work.places, work.rows.ok)
    k_bound, v_bound = bound_of(sums, seqs, seq, kv_head, OF_K), bound_of(sums, seqs, seq, kv_head, OF_V)
    unit = (
        unit_for(bound_of(sums, seqs, seq, kv_head, OF_DS))
        if traits.dtype == tl.float16
        else tl.cast(1, tl.float32)
    )
    moment = tl.zeros_like(shift)
    for index in tl.range(work.blocks, num_stages=1):
        block = _block_of(inputs, work, index, traits)
        p = probabilities(block.logits, row_max_with(shift, inputs.scoring.scale), False) * factor[:, None]
        ds = p * less_delta(block.dp, delta[:, None], correction[:, None], unit, traits.dtype)
        distance = tl.abs((seq.offset + work.rows.token)[:, None] - block.key[None, :]).to(tl.float32)
        moment += sum_rows(ds * distance, traits.invariant)
        at = Coords(seq, work.rows.token, work.rows.head, block.key, None, None, None)
        ds = tl.where(
            block.logits == float("-inf"), 0.0, through_score_options(ds, block.scores, inputs.scoring, at)
        )
        ds, kept = (
            convert(ds, traits.dtype),
            tl.where(block.survives > 0, p * (1 / p_unit(traits.dtype)), 0.0),
        )
        _add_to_queries(
            q_sums, ds, _of_keys(inputs.k, work, block.key, block.ok), flag(index == 0), k_head, traits
        )
        _add_to_keys(sums.k, ds, unit, _of_rows(inputs.q, work), k_bound, inputs, work, block, k_head, traits)
        kept, out_grad = convert(kept, traits.dtype), _of_rows(inputs.out_grad, work)
        _add_to_keys(
            sums.v, kept, p_unit(traits.dtype), out_grad, v_bound, inputs, work, block, v_head, traits
        )
    tl.store(slopes_grad + work.places, -moment * unit, work.rows.ok & given(slopes_grad))
    to, gain = _of_rows(q_grad, work), tl.full([traits.block_q], 1, tl.float32) * unit * inputs.scoring.scale
    for start in tl.range(0, k_head.dim, k_head.edges[-1], num_stages=1):
        summed = chunks_of(
            Operand(q_sums.rows, q_sums.ok & flag(work.blocks > 0), ()), start, k_head, tl.float32
        )
        store_head(to.rows, to.ok, start, summed, gain, k_head)
