"""A warpgroup that holds half of the columns of P·V. The first of the two also refills the stages."""

from anyhead._kernels.common.pack_gqa import rows_of, store_rows
from anyhead._kernels.common.pdl import pdl_launch_dependents
from anyhead._kernels.common.pipeline.tma import consumer_wait
from anyhead._kernels.common.sm90.named_barriers import named_arrive, named_sync
from anyhead._kernels.common.sm90.promotion import promote, with_promoted
from anyhead._kernels.common.sm90.wgmma import row_numbers, zeros
from anyhead._kernels.fwd_latent_sm90.storage import (
    P_EMPTY,
    P_FULL,
    PV_DONE,
    RESCALE_FULL,
    STATS_FULL,
    load_halves,
)
from anyhead._runtime.gluon import gl, jit, warpgroup_mma, warpgroup_mma_wait


@jit
def pv_warpgroup(smem, work, output, promoted, half, traits: gl.constexpr):
    width: gl.constexpr = traits.v_dim // 2
    acc_o, number = zeros(width), row_numbers(width)
    promoted_factor, place = gl.zeros_like(number, dtype=gl.float32), 2 * gl.program_id(0) + half
    for block in range(work.blocks.first, work.blocks.end):
        step = block - work.blocks.first
        named_arrive(P_EMPTY, 3)
        named_sync(RESCALE_FULL + (step & 1), 3)
        rescale = smem.per_row.index(step & 1).load(number.type.layout)
        acc_o, promoted_factor = acc_o * rescale[:, None], promoted_factor * rescale
        stage = consumer_wait(smem.pipeline, step)
        named_sync(P_FULL, 3)
        v = smem.halves.index(2 * stage + half)
        acc_o = warpgroup_mma_wait(0, [warpgroup_mma(smem.p, v, acc_o, is_async=True)])
        named_sync(PV_DONE, 2)
        if half == 0:
            load_halves(smem, stage, work, block + traits.stages, traits)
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
    store_rows(
        (acc_o,), (column,), max_score, row_sum, half == 0, work.tile, rows, work.seqs, output, traits.v_dim
    )
