"""A consumer that holds 64 keys. Its blocks are transposed, so P and dS feed dV and dK from registers."""

from anyhead._kernels.bwd_sm90.consumer import (
    await_step,
    awaited,
    begin_tile,
    for_each_row,
    promoted_if_due,
    start_chunks,
    with_second_level,
)
from anyhead._kernels.bwd_sm90.dq_parts import end_writer, multiply_dq, share_ds
from anyhead._kernels.bwd_sm90.layout import DONE, LAST, flags_of, step_of, tile_of
from anyhead._kernels.bwd_sm90.scores import logits_of
from anyhead._kernels.common.arithmetic import anchored, rounded_pairs, uniform
from anyhead._kernels.common.backward.passes import HeadRows, store_gradient
from anyhead._kernels.common.backward.single_pass import add_spread
from anyhead._kernels.common.backward.statistics import faults_in
from anyhead._kernels.common.backward.units import inverse, p_unit
from anyhead._kernels.common.dropout import is_kept
from anyhead._kernels.common.layouts import column_pieces
from anyhead._kernels.common.lazy_softmax import lane_sums
from anyhead._kernels.common.pipeline.tma import consumer_release
from anyhead._kernels.common.score_options import through_score_options
from anyhead._kernels.common.sm90.counters import await_count
from anyhead._kernels.common.sm90.named_barriers import (
    ping_pong_arrive,
    ping_pong_begin,
    ping_pong_end,
    ping_pong_wait,
)
from anyhead._kernels.common.sm90.promotion import promote, with_promoted
from anyhead._kernels.common.sm90.tma_loads import matrices
from anyhead._kernels.common.sm90.wgmma import product_layout, row_numbers, start_product, zero_parts, zeros
from anyhead._kernels.common.softmax import LOG2_E
from anyhead._runtime.gluon import barrier, gl, jit, warpgroup_mma_wait


@jit
def _per_query(smem, stage, which: gl.constexpr, traits: gl.constexpr):
    layout: gl.constexpr = gl.SliceLayout(0, product_layout(traits.step))
    return smem.statistics.index(traits.statistics * stage + which).load(layout)[None, :]


@jit
def _has_factors(smem, stage, traits: gl.constexpr):
    """Each warp finds it by itself, so that they need not meet."""
    layout: gl.constexpr = gl.BlockedLayout([traits.step // 32], [32], [4], [0])
    return (
        gl.max((smem.statistics.index(traits.statistics * stage + 1).load(layout) != 1).to(gl.int32), 0) > 0
    )


@jit
def _probabilities(logits, shift, scoring, traits: gl.constexpr):
    if traits.biased:
        return gl.exp2((logits - shift) * LOG2_E)
    else:
        return gl.exp2(logits * (scoring.scale * LOG2_E) - shift)


@jit
def _p_and_ds(smem, stage, descriptor, params, tile, warpgroup, traits: gl.constexpr):
    """Both in pairs of 16 bits; and a sample of dS."""
    dtype: gl.constexpr = smem.held.k[0].dtype
    own = step_of(descriptor).held_stage * traits.warpgroups + warpgroup
    if traits.ping_pongs_mma:
        ping_pong_wait(warpgroup)
    pending_s = start_product(matrices(smem.held.k, own), matrices(smem.streamed.k, stage))
    if traits.of_k:
        pending_dp = start_product(matrices(smem.held.v, own), matrices(smem.streamed.v, stage))
    if traits.ping_pongs_mma:
        ping_pong_arrive(warpgroup, traits.warpgroups)
    has_factors = not traits.of_q and _has_factors(smem, stage, traits)
    scores = warpgroup_mma_wait(len(smem.streamed.v) if traits.of_k else 0, [pending_s])
    if traits.ping_pongs_exp:
        ping_pong_wait(warpgroup)
    logits = logits_of(scores, smem, stage, params, descriptor, warpgroup, traits)
    p = _probabilities(logits, _per_query(smem, stage, 0, traits), params.scoring, traits)
    if traits.ping_pongs_exp:
        ping_pong_arrive(warpgroup, traits.warpgroups)
    if has_factors:
        p *= _per_query(smem, stage, 1, traits)
    kept = p
    if traits.drops:
        seeds = [_per_query(smem, stage, 3, traits), _per_query(smem, stage, 4, traits)]
        seeds = [x.to(gl.uint32, bitcast=True) for x in seeds]
        key = tile.first_row + 64 * warpgroup + row_numbers(traits.step)
        kept = gl.where(is_kept(params.dropout, seeds[0], seeds[1], key[:, None]), p, 0.0)
    pairs, ds_pairs, sample = rounded_pairs(kept, dtype), (), ()
    if traits.of_k:
        gain = inverse(tile.unit_bits.to(gl.float32, bitcast=True) * (1 / p_unit(dtype)))
        if traits.drops:
            kept = through_score_options(kept, scores, params.scoring)
        p = through_score_options(p, scores, params.scoring)
        dp, delta = warpgroup_mma_wait(0, [pending_dp]), _per_query(smem, stage, 2, traits)
        ds = (
            kept * (dp * (gain * params.dropout.gain)) - p * delta
            if traits.drops
            else p * (dp * gain - delta)
        )
        ds_pairs, sample = rounded_pairs(ds, dtype), column_pieces(ds, traits.step // 4)[0]
    return pairs, ds_pairs, sample


@jit
def _over_splits(acc, params, tile, warpgroup, traits: gl.constexpr):
    """The sum over this split and those before it. It is left for the next, if there is one."""
    place = tile.index * traits.warpgroups + warpgroup
    await_count(params.splits_done + place, tile.split)
    acc = with_promoted(acc, for_each_row(tile.split > 0), params.split_sums, place)
    if tile.split < params.splits - 1:
        promote(acc, params.split_sums, place)
        barrier()
        gl.atomic_xchg(params.splits_done + place, tile.split + 1, sem="release")
    return acc


@jit
def _end_tile(acc, spread, params, tile, warpgroup, dtype: gl.constexpr, traits: gl.constexpr):
    """`acc` has dV's chunks, and then dK's."""
    of_v: gl.constexpr = (len(traits.v.edges) - 1) * traits.of_v
    unit = tile.unit_bits.to(gl.float32, bitcast=True)
    if traits.of_q:
        spread = gl.sum(spread, 1)
        for i in gl.static_range(of_v, len(acc)):
            spread += gl.convert_layout(faults_in(acc[i]), spread.type.layout, assert_trivial=True)
        add_spread(params.single, params.seqs, tile.seq, tile.head, 4 * unit * gl.sum(spread, 0))
    if params.splits > 1:
        acc = _over_splits(acc, params, tile, warpgroup, traits)
    if tile.split == params.splits - 1:
        rows = HeadRows(tile.batch, tile.head, tile.seq.kv_start, tile.seq.kv_len)
        key = tile.first_row + 64 * warpgroup + row_numbers(traits.step)
        v_gain = p_unit(dtype) * (params.dropout.gain if traits.drops else 1.0)
        store_gradient(
            acc[of_v:], for_each_row(params.scoring.scale) * unit, params.gradients.k, rows, key, traits.k.dim
        )
        store_gradient(acc[:of_v], for_each_row(v_gain), params.gradients.v, rows, key, traits.v.dim)


@jit
def _tile(smem, dq, params, descriptor, count, visits, turn, warpgroup, traits: gl.constexpr):
    """Gives the counts after it: of steps, of held tiles, and of steps that had rows."""
    dtype: gl.constexpr = smem.held.k[0].dtype
    tile, spread = tile_of(descriptor), lane_sums(zeros(traits.step))
    acc_dk = zero_parts(gl.constexpr(traits.k.edges)) if traits.of_k else ()
    acc_dv = zero_parts(gl.constexpr(traits.v.edges)) if traits.of_v else ()
    has_steps, held, first = begin_tile(smem, descriptor, count, visits, traits)
    count, goes_on = first, has_steps
    while goes_on:
        stage, descriptor = await_step(smem, count)
        turn = uniform(turn)
        p, ds, sample = _p_and_ds(smem, stage, descriptor, params, tile, warpgroup, traits)
        pending = start_chunks(acc_dv, p, matrices(smem.streamed.v, stage))
        pending += start_chunks(acc_dk, ds, matrices(smem.streamed.k, stage))
        if traits.of_q:
            share_ds(ds, dq, turn, warpgroup, traits)
            spread += gl.convert_layout(lane_sums(gl.abs(sample)), spread.type.layout, assert_trivial=True)
        acc = awaited(pending)
        consumer_release(smem.pipeline, stage)
        if traits.of_q and turn % traits.warpgroups == warpgroup:
            multiply_dq(smem.held.k, dq, descriptor, turn, warpgroup, traits)
        acc = promoted_if_due(acc, count - first, params, warpgroup, traits)
        acc_dv, acc_dk = acc[: len(acc_dv)], acc[len(acc_dv) :]
        count, turn, goes_on = count + 1, turn + 1, flags_of(descriptor) & LAST == 0
    if has_steps:
        consumer_release(smem.held_pipeline, held)
    acc = with_second_level(acc_dv + acc_dk, count - first, params, warpgroup, traits)
    _end_tile(acc, spread, params, tile_of(descriptor), anchored(warpgroup), dtype, traits)
    return count, visits + has_steps, turn


@jit
def consume_keys(smem, dq, params, warpgroup, traits: gl.constexpr):
    ping_pongs: gl.constexpr = traits.ping_pongs_mma or traits.ping_pongs_exp
    if ping_pongs:
        ping_pong_begin(warpgroup, traits.warpgroups)
    count, visits, turn = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    descriptor = await_step(smem, count)[1]
    while flags_of(descriptor) != DONE:
        count, visits, turn = _tile(smem, dq, params, descriptor, count, visits, turn, warpgroup, traits)
        descriptor = await_step(smem, count)[1]
    if traits.of_q:
        end_writer(dq, descriptor, turn, warpgroup, traits)
    if ping_pongs:
        ping_pong_end(warpgroup)
