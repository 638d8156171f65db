"""A warpgroup that holds half of the columns of P·V. It refills its half of each stage."""

from anyhead._kernels.common.arguments import unless_lost
from anyhead._kernels.common.combine import SCALED_STATS
from anyhead._kernels.common.layouts import range_along
from anyhead._kernels.common.pack_gqa import rows_of, store_rows
from anyhead._kernels.common.pdl import pdl_launch_dependents
from anyhead._kernels.common.pipeline.tma import consumer_wait
from anyhead._kernels.common.scheduler.split_kv import place_of
from anyhead._kernels.common.sm90.named_barriers import named_arrive, named_sync
from anyhead._kernels.common.sm90.promotion import promote, with_promoted
from anyhead._kernels.common.sm90.wgmma import for_wide_stores, row_numbers, zeros
from anyhead._kernels.fwd_latent_sm90.storage import (
    P_EMPTY,
    P_FULL,
    RESCALE_FULL,
    REST_EMPTY,
    STATS_FULL,
    find_block,
    load_half,
    load_rest,
)
from anyhead._runtime.gluon import barrier, gl, jit, warpgroup_mma, warpgroup_mma_wait


@jit
def _refill_rest(smem, work, block, half, traits: gl.constexpr):
    """The second warpgroup does this while its product runs."""
    if traits.k_dim > traits.v_dim and (half == 1) & (block < work.blocks.end):
        found = find_block(work, block, traits)
        named_sync(REST_EMPTY, 2)
        load_rest(smem, work, block, found, traits)


@jit
def _partial_places(work, number):
    """Of the split's results for these rows, and which of those exist."""
    seqs, split, rows = work.seqs, work.tile.split, rows_of(work.tile, work.seqs, work.grid, number)
    row = (work.tile.seq.q_start + rows.token) * seqs.q_heads + rows.head
    return place_of(split.first, split.count, seqs.q_len * seqs.q_heads, row) + split.number, rows.ok


@jit
def _store_scaled(acc_o, max_score, row_sum, work, output, half, traits: gl.constexpr):
    """A partial result in fp16. A power of two takes each row's largest number to the top of that range."""
    partials = output.partials
    exponent = gl.max(gl.abs(acc_o), 1).to(gl.int32, bitcast=True) >> 23
    exponent = gl.maximum(exponent - 14, 1)
    scale, inverse = [(x << 23).to(gl.float32, bitcast=True) for x in (exponent, 254 - exponent)]
    places, ok = _partial_places(work, row_numbers(acc_o.shape[1]))
    stats = partials.stats + places * SCALED_STATS
    gl.store(stats, max_score, ok & (half == 0))
    gl.store(stats + 1, unless_lost(row_sum, output.result, work.tile.seq), ok & (half == 0))
    gl.store(stats + 2 + half, scale, ok)
    scaled = for_wide_stores((acc_o * inverse[:, None]).to(gl.float16))
    places, ok = _partial_places(work, range_along(scaled, 0))
    starts = partials.acc_o + places * traits.v_dim + half * acc_o.shape[1]
    gl.store(starts[:, None] + range_along(scaled, 1)[None, :], scaled, ok[:, None])


@jit
def pv_warpgroup(smem, work, output, promoted, half, traits: gl.constexpr):
    width: gl.constexpr = traits.v_dim // 2
    acc_o, number = zeros(width), row_numbers(width)
    promoted_factor, place = gl.zeros_like(number, dtype=gl.float32), 2 * gl.program_id(0) + half
    if work.blocks.first < work.blocks.end:
        named_arrive(P_EMPTY, 3)
    _refill_rest(smem, work, work.blocks.first + 1, half, traits)
    for block in range(work.blocks.first, work.blocks.end):
        step = block - work.blocks.first
        named_sync(RESCALE_FULL + (step & 1), 3)
        rescale = smem.per_row.index(step & 1).load(number.type.layout)
        acc_o, promoted_factor = acc_o * rescale[:, None], promoted_factor * rescale
        stage = consumer_wait(smem.pipeline, step)
        named_sync(P_FULL, 3)
        v = smem.halves.index(2 * stage + half)
        pending = warpgroup_mma(smem.p, v, acc_o, is_async=True)
        _refill_rest(smem, work, block + 2, half, traits)
        found = find_block(work, block + traits.stages, traits)
        acc_o = warpgroup_mma_wait(0, [pending])
        if block + 1 < work.blocks.end:
            named_arrive(P_EMPTY, 3)
        barrier()
        load_half(smem, stage, half, work, block + traits.stages, found, traits)
        if traits.promote_every > 0 and step % traits.promote_every == traits.promote_every - 1:
            acc_o = promote(with_promoted((acc_o,), promoted_factor, promoted, place), promoted, place)[0]
            promoted_factor = gl.full_like(promoted_factor, 1)
    if traits.promote_every > 0:
        acc_o = with_promoted((acc_o,), promoted_factor, promoted, place)[0]
    named_sync(STATS_FULL, 3)
    pdl_launch_dependents(True)
    max_score, row_sum = [smem.per_row.index(i).load(number.type.layout) for i in (2, 3)]
    column = half * width + gl.arange(0, width, gl.SliceLayout(0, acc_o.type.layout))
    rows = rows_of(work.tile, work.seqs, work.grid, number)
    if output.partials.acc_o.dtype.element_ty == gl.float16 and work.tile.split.is_partial:
        _store_scaled(acc_o, max_score, row_sum, work, output, half, traits)
    else:
        store_rows(
            (acc_o,), (column,), max_score, row_sum, half == 0, work.tile, rows, work.seqs, output,
            traits.v_dim,
        )  # fmt: skip
