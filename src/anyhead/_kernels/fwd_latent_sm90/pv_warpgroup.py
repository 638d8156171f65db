"""A warpgroup that holds half of the columns of P·V. The first of the two also refills the ring."""

from anyhead._kernels.common.pack_gqa import rows_of, store_rows
from anyhead._kernels.common.pdl import admit_next_kernel
from anyhead._kernels.common.sm90.promotion import park, with_parked
from anyhead._kernels.common.sm90.wgmma import row_numbers, zeros
from anyhead._kernels.fwd_latent_sm90.storage import (
    DECAYED,
    ENDED,
    SUMMED,
    WEIGHED,
    WEIGHTS_FREE,
    load_halves,
    meet,
    signal,
)
from anyhead._runtime.gluon import gl, jit, mbarrier, warpgroup_mma, warpgroup_mma_wait


@jit
def sum_values(ring, work, output, lot, half, shape: gl.constexpr):
    width: gl.constexpr = shape.v_dim // 2
    sums, number = zeros(width), row_numbers(width)
    share, place = gl.zeros_like(number, dtype=gl.float32), 2 * gl.program_id(0) + half  # of what is parked
    for block in range(work.first, work.end):
        step = block - work.first
        slot = step % shape.stages
        signal(WEIGHTS_FREE)
        meet(DECAYED + (step & 1))
        decay = ring.per_row.index(step & 1).load(number.type.layout)
        sums, share = sums * decay[:, None], share * decay
        mbarrier.wait(ring.filled.index(slot), step // shape.stages & 1)
        meet(WEIGHED)
        v = ring.halves.index(2 * slot + half)
        sums = warpgroup_mma_wait(0, [warpgroup_mma(ring.weights, v, sums, is_async=True)])
        meet(SUMMED, 2)
        if half == 0:
            load_halves(ring, slot, work, block + shape.stages, shape)
        if shape.stretch > 0 and step % shape.stretch == shape.stretch - 1:
            sums = park(with_parked((sums,), share, lot, place), lot, place)[0]
            share = gl.full_like(share, 1)
    if shape.stretch > 0:
        sums = with_parked((sums,), share, lot, place)[0]
    meet(ENDED)
    admit_next_kernel(True)
    peak, total = [ring.per_row.index(i).load(number.type.layout) for i in (2, 3)]
    column = half * width + gl.arange(0, width, gl.SliceLayout(0, sums.type.layout))
    rows = rows_of(work.tile, work.seqs, work.grid, number)
    store_rows((sums,), (column,), peak, total, half == 0, work.tile, rows, work.seqs, output, shape.v_dim)
