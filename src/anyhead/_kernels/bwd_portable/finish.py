"""The launches after a single pass. They round its sums of dQ, and do again what must be exact."""

import triton
import triton.language as tl

from anyhead._kernels.bwd_portable.dkv import dkv_of_tile
from anyhead._kernels.bwd_portable.dq import dq_of_tile, find_dq_tile, is_strict
from anyhead._kernels.common.backward.operands import operand
from anyhead._kernels.common.backward.single_pass import (
    BLOCK,
    is_exact,
    place_in_part,
    shared_unit,
    sum_index,
)
from anyhead._kernels.common.backward.statistics import faults_in
from anyhead._kernels.common.heads import chunk_columns, store_head
from anyhead._kernels.common.scheduler.tiles import find_key_tile, tile_coords, tiles_per_batch
from anyhead._runtime.compat import with_functions


@triton.jit
def _round_dq(inputs, single, q_grad, tile, traits: tl.constexpr):
    """Whether it is finite."""
    head: tl.constexpr = traits.k
    seq, seqs, number = tile.seq, inputs.seqs, tl.arange(0, BLOCK)
    index = sum_index(single, seqs, seq, tile.head, tile.first_token // BLOCK)
    start, has_parts = (
        single.dq_sums + index.to(tl.int64) * (BLOCK * head.dim),
        tl.load(single.counters + index) > 0,
    )
    column, chunks, fault = chunk_columns(0, head), (), tl.zeros([BLOCK], tl.float32)
    for i in tl.static_range(len(column)):
        places = tl.max_contiguous(
            tl.multiple_of(place_in_part(number[:, None], column[i][None, :]), [8, 8]), [1, 8]
        )
        chunks += (
            tl.where(has_parts, tl.load(start + places, (column[i] < head.dim)[None, :], other=0.0), 0.0),
        )
        fault += faults_in(chunks[i])
    rows = operand(
        q_grad, tile.batch, tile.head, seq.q_start + tile.first_token, number, seq.q_start + seq.q_len
    )
    factor = inputs.scoring.scale * shared_unit(single, seqs, seq, tile.head // seqs.group, traits.dtype)
    store_head(rows.rows, rows.ok, 0, chunks, tl.full([BLOCK], 1, tl.float32) * factor, head)
    return tl.sum(tl.where(rows.ok, fault, 0.0), 0) == 0


@triton.jit
def bwd_round_dq(inputs, single, q_grad, grid, traits: tl.constexpr):
    """It lists the tiles to redo: those of exact heads, those with few keys, and those that met NaN.

    To redo them here would take so many registers that few programs could share an SM.
    """
    tile, scoring = find_dq_tile(inputs.seqs, grid, tl.program_id(0), traits), inputs.scoring
    seq, last_token = tile.seq, tl.minimum(tile.first_token + BLOCK, tile.seq.q_len) - 1
    if tile.first_token >= seq.q_len:
        return
    is_redone = is_exact(single, inputs.seqs, seq, tile.head // inputs.seqs.group)
    is_finite = _round_dq(inputs, single, q_grad, tile, traits)
    if is_redone & (seq.kv_len > 0):
        tl.store(single.any_exact, 1)
    is_redone |= is_strict(seq, tile.first_token, scoring, traits) | is_strict(
        seq, last_token, scoring, traits
    )
    if is_redone | ~is_finite:
        tl.store(single.redone + 1 + tl.atomic_add(single.redone, 1, sem="relaxed"), tl.program_id(0))


@triton.jit
def bwd_finish_dq(inputs, statistics, single, q_grad, grid, tolerance, traits: tl.constexpr):
    """Of the listed tiles, which a few programs share."""
    inputs = with_functions(inputs)
    for place in tl.range(tl.program_id(0), tl.load(single.redone), tl.num_programs(0), num_stages=1):
        tile = find_dq_tile(inputs.seqs, grid, tl.load(single.redone + 1 + place), traits)
        for attempt in tl.range(2, num_stages=1):
            tl.debug_barrier()  # other threads may have stored this tile's numbers
            dq_of_tile(inputs, statistics, q_grad, tile, tolerance * attempt, traits)


@triton.jit
def bwd_finish_dkv(inputs, statistics, single, k_grad, v_grad, grid, traits: tl.constexpr):
    """Of the exact heads. Most calls have none, so a few programs share all the tiles."""
    inputs = with_functions(inputs)
    if tl.load(single.any_exact) != 0:
        for index in tl.range(
            tl.program_id(0), tiles_per_batch(grid) * grid.batches, tl.num_programs(0), num_stages=1
        ):
            batch, kv_head, _, tile = tile_coords(grid, index)
            if is_exact(
                single, inputs.seqs, find_key_tile(inputs.seqs, batch, tile, traits.block_k)[0], kv_head
            ):
                dkv_of_tile(inputs, statistics, k_grad, v_grad, grid, index, traits, True, True)
