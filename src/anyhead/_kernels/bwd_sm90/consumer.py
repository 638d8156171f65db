"""A consumer warpgroup, which holds 64 queries or 64 keys."""

from anyhead._kernels.common.arithmetic import rounded_pairs
from anyhead._kernels.common.backward.passes import finish_queries, store_gradient, within_window
from anyhead._kernels.common.backward.statistics import (
    begin_rows,
    key_unit,
    row_places,
    row_units,
)
from anyhead._kernels.common.backward.units import inverse, p_unit
from anyhead._kernels.common.lazy_softmax import lane_sums
from anyhead._kernels.common.pipeline.tma import consumer_release, consumer_wait
from anyhead._kernels.common.sm90.named_barriers import (
    ping_pong_arrive,
    ping_pong_begin,
    ping_pong_end,
    ping_pong_wait,
)
from anyhead._kernels.common.sm90.promotion import promote, with_promoted
from anyhead._kernels.common.sm90.tma_loads import matrices
from anyhead._kernels.common.sm90.wgmma import (
    product_layout,
    row_numbers,
    start_accumulating,
    start_product,
    zero_parts,
    zeros,
)
from anyhead._kernels.common.softmax import LOG2_E, probabilities, row_max_with
from anyhead._runtime.gluon import gl, jit, warpgroup_mma_wait


@jit
def _start_accumulating(acc, pairs, streamed):
    pending = ()
    for i in gl.static_range(len(acc)):
        pending += (start_accumulating(acc[i], pairs, streamed[i]),)
    return pending


@jit
def _awaited(pending):
    return (warpgroup_mma_wait(0, pending),) if len(pending) == 1 else warpgroup_mma_wait(0, pending)


@jit
def _with_promoted(acc, steps, promoted, warpgroup, traits: gl.constexpr):
    """The accumulator plus its second level, after this many steps."""
    if traits.promote_every > 0:
        factor = gl.zeros_like(row_numbers(traits.step), dtype=gl.float32) + (steps >= traits.promote_every)
        acc = with_promoted(acc, factor, promoted, gl.program_id(0) * traits.warpgroups + warpgroup)
    return acc


@jit
def _promoted_if_due(acc, step, promoted, warpgroup, traits: gl.constexpr):
    if traits.promote_every > 0 and step % traits.promote_every == traits.promote_every - 1:
        whole = _with_promoted(acc, step, promoted, warpgroup, traits)
        acc = promote(whole, promoted, gl.program_id(0) * traits.warpgroups + warpgroup)
    return acc


@jit
def _for_queries(smem, work, seqs, scoring, statistics, gradients, promoted, warpgroup, traits: gl.constexpr):
    dtype: gl.constexpr = smem.held.k[0].dtype
    token = work.first_row + 64 * warpgroup + row_numbers(traits.step)
    places, ok = row_places(seqs, work.held.batch, work.seq, token, work.held.head), token < work.seq.q_len
    lse, delta = begin_rows(statistics, places, ok)
    row_max, acc = row_max_with(lse * LOG2_E, scoring.scale), zero_parts(gl.constexpr(traits.k.edges))
    unit = row_units(statistics, places, ok, dtype)
    gain, offset = inverse(unit)[:, None], (delta * inverse(unit))[:, None]
    row_sum = lane_sums(zeros(traits.step))
    excess, spread = row_sum, row_sum
    consumer_wait(smem.held_pipeline, 0, work.steps.first < work.steps.end)
    for step in range(work.steps.first, work.steps.end):
        count = step - work.steps.first
        stage = consumer_wait(smem.pipeline, count)
        k = matrices(smem.streamed.k, stage)
        ping_pong_wait(warpgroup)
        pending_s = start_product(matrices(smem.held.k, warpgroup), k)
        dp = start_product(matrices(smem.held.v, warpgroup), matrices(smem.streamed.v, stage))
        ping_pong_arrive(warpgroup, traits.warpgroups)
        scores = warpgroup_mma_wait(len(smem.held.v), [pending_s])
        p = probabilities(within_window(scores, work, token, step, scoring, True), row_max, True)
        ds = p * (warpgroup_mma_wait(0, [dp]) * gain - offset)
        pending = _start_accumulating(acc, rounded_pairs(ds, dtype), k)
        row_sum, excess = row_sum + lane_sums(p), excess + lane_sums(ds)
        spread += lane_sums(gl.abs(ds))
        acc = _awaited(pending)
        consumer_release(smem.pipeline, stage)
        acc = _promoted_if_due(acc, count, promoted, warpgroup, traits)
    acc = _with_promoted(acc, work.steps.end - work.steps.first, promoted, warpgroup, traits)
    sums = (row_sum, excess, spread)
    factor = finish_queries(acc, sums, lse, row_max.shift, delta, token, work, seqs, statistics, dtype)
    store_gradient(acc, factor * scoring.scale, gradients.k, work.held, token, traits.k.dim)


@jit
def _per_query(smem, stage, which: gl.constexpr, traits: gl.constexpr):
    layout: gl.constexpr = gl.SliceLayout(0, product_layout(traits.step))
    return smem.statistics.index(3 * stage + which).load(layout)[None, :]


@jit
def _has_factors(smem, stage, traits: gl.constexpr):
    """Each warp finds it by itself, so that they need not meet."""
    layout: gl.constexpr = gl.BlockedLayout([traits.step // 32], [32], [4], [0])
    return gl.max((smem.statistics.index(3 * stage + 1).load(layout) != 1).to(gl.int32), 0) > 0


@jit
def _for_keys(smem, work, seqs, scoring, statistics, gradients, promoted, warpgroup, traits: gl.constexpr):
    dtype: gl.constexpr = smem.held.k[0].dtype
    key, count = work.first_row + 64 * warpgroup + row_numbers(traits.step), work.steps.first * 0
    acc_dk = zero_parts(gl.constexpr(traits.k.edges)) if traits.of_k else ()
    acc_dv = zero_parts(gl.constexpr(traits.v.edges)) if traits.of_v else ()
    k_unit = key_unit(statistics, seqs, work.streamed.batch, work.seq, work.streamed.head, dtype)
    gain = inverse(k_unit * (1 / p_unit(dtype)))
    consumer_wait(smem.held_pipeline, 0, work.steps.first < work.steps.end)
    for _ in range(work.heads):
        for step in range(work.steps.first, work.steps.end):
            stage = consumer_wait(smem.pipeline, count)
            q, out_grad = matrices(smem.streamed.k, stage), matrices(smem.streamed.v, stage)
            if traits.ping_pongs_mma:
                ping_pong_wait(warpgroup)
            pending_s = start_product(matrices(smem.held.k, warpgroup), q)
            if traits.of_k:
                dp = start_product(matrices(smem.held.v, warpgroup), out_grad)
            if traits.ping_pongs_mma:
                ping_pong_arrive(warpgroup, traits.warpgroups)
            has_factors = _has_factors(smem, stage, traits)
            scores = warpgroup_mma_wait(len(out_grad) if traits.of_k else 0, [pending_s])
            if traits.ping_pongs_exp:
                ping_pong_wait(warpgroup)
            scores = within_window(scores, work, key, step, scoring, False)
            p = gl.exp2(scores * (scoring.scale * LOG2_E) - _per_query(smem, stage, 0, traits))
            if traits.ping_pongs_exp:
                ping_pong_arrive(warpgroup, traits.warpgroups)
            if has_factors:
                p *= _per_query(smem, stage, 1, traits)
            if traits.of_k:
                dp = warpgroup_mma_wait(0, [dp]) * gain - _per_query(smem, stage, 2, traits)
                ds = rounded_pairs(p * dp, dtype)
            pending = _start_accumulating(acc_dv, rounded_pairs(p, dtype), out_grad) if traits.of_v else ()
            if traits.of_k:
                pending += _start_accumulating(acc_dk, ds, q)
            acc = _awaited(pending)
            consumer_release(smem.pipeline, stage)
            acc = _promoted_if_due(acc, count, promoted, warpgroup, traits)
            acc_dv, acc_dk = acc[: len(acc_dv)], acc[len(acc_dv) :]
            count += 1
    acc = _with_promoted(acc_dv + acc_dk, count, promoted, warpgroup, traits)
    acc_dv, acc_dk = acc[: len(acc_dv)], acc[len(acc_dv) :]
    ones = gl.zeros_like(key, dtype=gl.float32) + 1
    store_gradient(acc_dk, ones * scoring.scale * k_unit, gradients.k, work.held, key, traits.k.dim)
    store_gradient(acc_dv, ones * p_unit(dtype), gradients.v, work.held, key, traits.v.dim)


@jit
def consume(smem, work, seqs, scoring, statistics, gradients, promoted, warpgroup, traits: gl.constexpr):
    ping_pongs: gl.constexpr = traits.ping_pongs_mma or traits.ping_pongs_exp
    if ping_pongs:
        ping_pong_begin(warpgroup, traits.warpgroups)
    if traits.of_q:
        _for_queries(smem, work, seqs, scoring, statistics, gradients, promoted, warpgroup, traits)
    else:
        _for_keys(smem, work, seqs, scoring, statistics, gradients, promoted, warpgroup, traits)
    if ping_pongs:
        ping_pong_end(warpgroup)
