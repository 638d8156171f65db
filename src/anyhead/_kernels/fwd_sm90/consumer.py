"""A warpgroup that attends with 64 queries of each tile."""

from anyhead._kernels.common.arithmetic import anchored
from anyhead._kernels.common.sm90.pipeline import await_step, await_turn, matrices, pass_turn, release
from anyhead._kernels.common.sm90.probabilities import outgrows_level, weigh
from anyhead._kernels.common.sm90.promotion import park, with_parked
from anyhead._kernels.common.sm90.wgmma import per_row, row_numbers, start_scores, zeros
from anyhead._kernels.common.softmax import no_keys_yet, raise_level
from anyhead._kernels.fwd_sm90.accumulator import await_values, no_sums, start_values
from anyhead._kernels.fwd_sm90.epilogue import Progress, begin_tile, end_tile
from anyhead._kernels.fwd_sm90.scores import with_rare_options, with_usual_options, without_last_keys
from anyhead._kernels.fwd_sm90.work_descriptor import (
    DONE,
    FIRST,
    MASKED,
    PARK,
    PARTIAL,
    PAST_END,
    WHOLE,
    blank_order,
    flags_of,
    tile_of,
)
from anyhead._runtime.gluon import gl, jit, warpgroup_mma_wait
from anyhead._runtime.ptx.one_copy import opaque_number


@jit
def _next_tile(progress, result, work, earlier, order, has_begun, warpgroup, shape: gl.constexpr):
    if has_begun:
        ended = tile_of(earlier)
        if ended.seq.kv_len == 0:  # its V was a stand-in, which may hold NaN: it begins only now
            progress = begin_tile(progress, work, ended, ended.takes_over, warpgroup, shape)
        end_tile(progress, result, work, ended, warpgroup, shape)
    tile = tile_of(order)
    return begin_tile(
        progress, work, tile, gl.where(tile.seq.kv_len > 0, tile.takes_over, WHOLE), warpgroup, shape
    )


@jit
def _multiply(weights, sums, ring, slot, visits, work, order, flags, warpgroup, shape: gl.constexpr):
    """One block's scores, and the sums with the block before's P·V added. Then the slot is free."""
    q = matrices(ring.q, (visits & shape.q_stages - 1) * shape.warpgroups + warpgroup)
    await_turn(warpgroup)
    pending_scores = start_scores(q, matrices(ring.k, slot), shape)
    pending_sums = start_values(weights, matrices(ring.v, slot), sums)
    pass_turn(warpgroup, shape)
    scores = warpgroup_mma_wait(len(pending_sums), [pending_scores])
    if shape.biased or (len(ring.mask) > 0 and flags & MASKED):
        scores = with_usual_options(scores, ring, slot, work, order, flags, warpgroup, shape)
    sums = await_values(pending_sums, shape)  # P·V reads the registers that the new weights will take
    release(ring, slot)
    return scores, sums


@jit
def consume(ring, work, result, number, shape: gl.constexpr):
    """Steps follow one another across the tiles' ends too."""
    warpgroup = opaque_number(number, shape.warpgroups)
    dtype: gl.constexpr = ring.k[0].dtype
    rare_options: gl.constexpr = PARTIAL if len(ring.mask) > 0 else PARTIAL | MASKED
    sums, scores = no_sums(shape), zeros(shape.block_k)
    level = no_keys_yet(gl.zeros_like(row_numbers(shape.block_k), dtype=gl.float32))
    weights, added = weigh(scores, level, dtype, shape)
    totals, order = added, blank_order(4)
    share, parked_totals = gl.zeros_like(level.peak), gl.zeros_like(totals)
    flags, step, visits = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(-1)
    if warpgroup == shape.warpgroups - 1:
        pass_turn(warpgroup, shape)

    while flags != DONE:
        # Usual steps need neither a maximum nor a rescale. Their own loop keeps their code in one piece.
        earlier, is_usual = order, gl.to_tensor(True)
        while is_usual:
            totals += added
            slot = await_step(ring, step)
            earlier, order = order, ring.orders.index(slot).load(order.type.layout)
            flags = flags_of(order)
            step, visits = step + 1, visits + (flags & FIRST)
            scores, sums = _multiply(weights, sums, ring, slot, visits, work, order, flags, warpgroup, shape)
            is_usual = flags & (FIRST | DONE | PARK | rare_options | -PAST_END) == 0
            if is_usual:
                weights, added = weigh(scores, level, dtype, shape)
                is_usual = not outgrows_level(added, dtype, shape)

        own = anchored(warpgroup)
        place = gl.program_id(0) * shape.warpgroups + own
        if flags & rare_options:
            scores = with_rare_options(scores, ring, work, order, flags, own, shape)
        if flags >= PAST_END:
            scores = without_last_keys(scores, flags // PAST_END, shape)
        if shape.stretch > 0 and flags & (FIRST | DONE | PARK):
            sums = with_parked(sums, share, work.lot, place)
            totals += gl.where(per_row(share, totals) != 0, parked_totals * per_row(share, totals), 0.0)
            share = gl.zeros_like(share)
        if flags & (FIRST | DONE):
            ended = Progress(sums, totals, level)
            sums, totals, level = _next_tile(ended, result, work, earlier, order, step > 1, own, shape)
        if shape.stretch > 0 and flags & PARK:
            sums, share = park(sums, work.lot, place), gl.full_like(share, 1)
            totals, parked_totals = gl.zeros_like(totals), totals
        level, decay = raise_level(scores, level, work.scoring.scale, not shape.biased, shape.lift)
        weights, added = weigh(scores, level, dtype, shape)
        totals, share = totals * per_row(decay, totals), share * decay
        sums = [part * per_row(decay, part) for part in sums]
    if warpgroup == 0:
        await_turn(warpgroup)
