"""A consumer warpgroup that holds 64 queries, and gives their dQ and their statistics."""

from anyhead._kernels.bwd_sm90.consumer import (
    await_step,
    awaited,
    begin_tile,
    in_step,
    promoted_if_due,
    start_chunks,
    with_second_level,
)
from anyhead._kernels.bwd_sm90.layout import DONE, LAST, flags_of, step_of, tile_of
from anyhead._kernels.bwd_sm90.scores import logits_of, through_options
from anyhead._kernels.common.arithmetic import rounded_pairs
from anyhead._kernels.common.backward.passes import HeadRows, finish_queries, store_gradient
from anyhead._kernels.common.backward.statistics import begin_rows, row_places, row_units
from anyhead._kernels.common.backward.units import inverse
from anyhead._kernels.common.dropout import is_kept, row_seeds
from anyhead._kernels.common.layouts import per_row, range_along
from anyhead._kernels.common.lazy_softmax import any_above, lane_sums
from anyhead._kernels.common.pipeline.tma import consumer_release
from anyhead._kernels.common.sm90.named_barriers import (
    ping_pong_arrive,
    ping_pong_begin,
    ping_pong_end,
    ping_pong_wait,
)
from anyhead._kernels.common.sm90.tma_loads import matrices
from anyhead._kernels.common.sm90.wgmma import row_numbers, start_product, zero_parts, zeros
from anyhead._kernels.common.softmax import LOG2_E, init_row_max, probabilities, row_max_with, update_row_max
from anyhead._runtime.gluon import gl, jit, warpgroup_mma_wait


@jit
def _tile(smem, params, descriptor, count, visits, warpgroup, traits: gl.constexpr):
    """Gives the counts of steps and of held tiles after it."""
    dtype: gl.constexpr = smem.held.k[0].dtype
    tile, statistics, scoring = tile_of(descriptor), params.statistics, params.scoring
    token = tile.first_row + 64 * warpgroup + row_numbers(traits.step)
    places, ok = row_places(params.seqs, tile.batch, tile.seq, token, tile.head), token < tile.seq.q_len
    lse, delta = begin_rows(statistics, places, ok)
    # A bias may be so large that lse is no safe shift.
    row_max = init_row_max(gl.zeros_like(lse)) if traits.biased else row_max_with(lse * LOG2_E, scoring.scale)
    unit, acc = row_units(statistics, places, ok, dtype), zero_parts(gl.constexpr(traits.k.edges))
    gain, offset = inverse(unit)[:, None], (delta * inverse(unit))[:, None]
    if traits.drops:
        seeds = row_seeds(params.dropout, params.seqs, tile.batch, tile.seq, token, tile.head)
        gain *= params.dropout.gain
    row_sum = lane_sums(zeros(traits.step))
    excess, spread = row_sum, row_sum
    has_steps, held, first = begin_tile(smem, descriptor, count, visits, traits)
    count, goes_on = first, has_steps
    while goes_on:
        stage, descriptor = await_step(smem, count)
        step, k = step_of(descriptor), matrices(smem.streamed.k, stage)
        own = in_step(held, count) * traits.warpgroups + warpgroup
        ping_pong_wait(warpgroup)
        pending_s = start_product(matrices(smem.held.k, own), k)
        pending_dp = start_product(matrices(smem.held.v, own), matrices(smem.streamed.v, stage))
        ping_pong_arrive(warpgroup, traits.warpgroups)
        scores = warpgroup_mma_wait(len(smem.held.v), [pending_s])
        logits = logits_of(scores, smem, stage, params, descriptor, warpgroup, traits)
        if traits.biased:
            row_max, rescale = update_row_max(logits, row_max, None, False, 0.0)
        p, dp = probabilities(logits, row_max, not traits.biased), warpgroup_mma_wait(0, [pending_dp])
        if traits.biased and any_above(1 - rescale, 0.0, 2):
            row_sum, excess, spread = [x * per_row(rescale, x) for x in (row_sum, excess, spread)]
            acc = [x * per_row(rescale, x) for x in acc]
        if traits.drops:
            key = step.block * traits.step + range_along(dp, 1)
            dp = gl.where(
                is_kept(params.dropout, seeds[0][:, None], seeds[1][:, None], key[None, :]), dp, 0.0
            )
        ds = p * (dp * gain - offset)
        of_scores = through_options(ds, scores, params, descriptor, warpgroup, traits)
        pending = start_chunks(acc, rounded_pairs(of_scores, dtype), k)
        row_sum, excess = row_sum + lane_sums(p), excess + lane_sums(ds)
        spread += lane_sums(gl.abs(ds))
        acc = awaited(pending)
        consumer_release(smem.pipeline, stage)
        acc = promoted_if_due(acc, count - first, params, warpgroup, traits)
        count, goes_on = count + 1, step.flags & LAST == 0
    if has_steps:
        consumer_release(smem.held_pipeline, held)
    acc = with_second_level(acc, count - first, params, warpgroup, traits)
    rows = HeadRows(tile.batch, tile.head, tile.seq.q_start, tile.seq.q_len)
    factor = finish_queries(
        acc, (row_sum, excess, spread), row_max.shift if traits.biased else lse, row_max.shift, delta, token,
        rows, tile.seq, params.seqs, statistics, dtype,
    )  # fmt: skip
    store_gradient(acc, factor * scoring.scale, params.gradients.k, rows, token, traits.k.dim)
    return count, visits + has_steps


@jit
def consume_queries(smem, params, warpgroup, traits: gl.constexpr):
    ping_pong_begin(warpgroup, traits.warpgroups)
    count, visits = gl.to_tensor(0), gl.to_tensor(0)
    descriptor = await_step(smem, count)[1]
    while flags_of(descriptor) != DONE:
        count, visits = _tile(smem, params, descriptor, count, visits, warpgroup, traits)
        descriptor = await_step(smem, count)[1]
    ping_pong_end(warpgroup)
