"""A warpgroup of the sm_90 kernel, which holds 64 queries or 64 keys."""

from anyhead._kernels.bwd_portable.blocks import row_max_with
from anyhead._kernels.common.backward.statistics import (
    RowSums,
    begin_rows,
    faults_in,
    finish_rows,
    key_unit,
    key_unit_at,
    row_places,
    row_units,
)
from anyhead._kernels.common.backward.units import inverse, p_unit
from anyhead._kernels.common.sequences import visible_keys
from anyhead._kernels.common.sm90.pipeline import matrices, ping_pong_arrive, ping_pong_wait
from anyhead._kernels.common.sm90.probabilities import lane_sums, rounded_pairs, unpaired
from anyhead._kernels.common.sm90.promotion import promote, with_promoted
from anyhead._kernels.common.sm90.wgmma import column_parts, per_row, product_layout, row_numbers, zeros
from anyhead._kernels.common.softmax import LOG2_E, probabilities
from anyhead._runtime.gluon import gl, jit, mbarrier, warpgroup_mma, warpgroup_mma_wait


@jit
def _start_product(held, streamed, traits: gl.constexpr):
    product = zeros(traits.step)
    for i in gl.static_range(len(held)):
        product = warpgroup_mma(held[i], streamed[i].permute([1, 0]), product, use_acc=i > 0, is_async=True)
    return product


@jit
def _start_accumulating(acc, pairs, streamed):
    pending = ()
    for i in gl.static_range(len(acc)):
        left = gl.convert_layout(
            unpaired(pairs, streamed[i].dtype),
            gl.DotOperandLayout(0, acc[i].type.layout, 2),
            assert_trivial=True,
        )
        pending += (warpgroup_mma(left, streamed[i], acc[i], is_async=True),)
    return pending


@jit
def _awaited(pending):
    return (warpgroup_mma_wait(0, pending),) if len(pending) == 1 else warpgroup_mma_wait(0, pending)


@jit
def _mask_window(scores, work, row, step, scoring, traits: gl.constexpr):
    if (step < work.whole_first) | (step >= work.whole_end):
        own, rest = column_parts(traits.step)
        if traits.of_q:
            start, end = visible_keys(work.seq, row, scoring)
        else:
            start, end = row - scoring.right - work.seq.offset, row + scoring.left - work.seq.offset + 1
        origin, rest = (step * traits.step + own)[None, :], rest[None, :]
        scores = gl.where(
            (rest >= start[:, None] - origin) & (rest < end[:, None] - origin), scores, float("-inf")
        )
    return scores


@jit
def _zero_accumulator(head: gl.constexpr, wanted: gl.constexpr):
    acc = ()
    for i in gl.static_range(gl.constexpr(len(head.edges) - 1 if wanted else 0)):
        acc += (zeros(head.edges[i + 1] - head.edges[i]),)
    return acc


@jit
def _store(acc, factor, to, rows, row, head: gl.constexpr):
    starts = (
        to.data
        + rows.batch * to.batch_stride
        + rows.head * to.head_stride
        + (rows.start + row) * to.token_stride
    )
    for i in gl.static_range(len(acc)):
        column = head.edges[i] + gl.arange(0, acc[i].shape[1], gl.SliceLayout(0, acc[i].type.layout))[None, :]
        ok = per_row(row < rows.length, acc[i]) & (column < head.dim)
        gl.store(
            per_row(starts, acc[i]) + column,
            (acc[i] * per_row(factor, acc[i])).to(to.data.dtype.element_ty),
            ok,
        )


@jit
def _with_promoted(acc, steps, promoted, warpgroup, traits: gl.constexpr):
    """After this many steps."""
    if traits.promote_every > 0:
        share = gl.zeros_like(row_numbers(traits.step), dtype=gl.float32) + (steps >= traits.promote_every)
        acc = with_promoted(acc, share, promoted, gl.program_id(0) * traits.warpgroups + warpgroup)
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
    row_max, acc = row_max_with(lse * LOG2_E, scoring.scale), _zero_accumulator(gl.constexpr(traits.k), True)
    unit = row_units(statistics, places, ok, dtype)
    gain, offset = inverse(unit)[:, None], (delta * inverse(unit))[:, None]
    row_sum = lane_sums(zeros(traits.step))
    excess, spread = row_sum, row_sum
    mbarrier.wait(smem.full.index(traits.stages), 0, pred=work.first < work.end)
    for step in range(work.first, work.end):
        count = step - work.first
        stage = count % traits.stages
        mbarrier.wait(smem.full.index(stage), count // traits.stages & 1)
        k = matrices(smem.streamed.k, stage)
        ping_pong_wait(warpgroup)
        products = _start_product(matrices(smem.held.k, warpgroup), k, traits)
        dp = _start_product(matrices(smem.held.v, warpgroup), matrices(smem.streamed.v, stage), traits)
        ping_pong_arrive(warpgroup, traits)
        scores = warpgroup_mma_wait(len(smem.held.v), [products])
        p = probabilities(_mask_window(scores, work, token, step, scoring, traits), row_max, True)
        ds = p * (warpgroup_mma_wait(0, [dp]) * gain - offset)
        pending = _start_accumulating(acc, rounded_pairs(ds, dtype), k)
        row_sum, excess = row_sum + lane_sums(p), excess + lane_sums(ds)
        spread += lane_sums(gl.abs(ds))
        acc = _awaited(pending)
        mbarrier.arrive(smem.empty.index(stage))
        acc = _promoted_if_due(acc, count, promoted, warpgroup, traits)
    acc, fault = _with_promoted(acc, work.end - work.first, promoted, warpgroup, traits), gl.zeros_like(lse)
    for i in gl.static_range(len(acc)):
        fault += gl.convert_layout(faults_in(acc[i]), lse.type.layout, assert_trivial=True)
    found = [
        gl.convert_layout(gl.sum(x, 1), lse.type.layout, assert_trivial=True)
        for x in (row_sum, excess, spread)
    ]
    head, sum_rows = work.held.head, RowSums(found[0], found[1], found[2], fault)
    units = (
        row_units(statistics, places, ok, dtype),
        key_unit_at(statistics, seqs, work.held.batch, work.seq, head),
    )
    factor = finish_rows(
        statistics, places, ok, True, head, lse, row_max.shift, delta, sum_rows, *units, dtype
    )
    _store(acc, factor * scoring.scale, gradients.k, work.held, token, gl.constexpr(traits.k))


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
    key, count = work.first_row + 64 * warpgroup + row_numbers(traits.step), work.first * 0
    acc_dk, acc_dv = (
        _zero_accumulator(gl.constexpr(traits.k), traits.of_k),
        _zero_accumulator(gl.constexpr(traits.v), traits.of_v),
    )
    k_unit = key_unit(statistics, seqs, work.streamed.batch, work.seq, work.streamed.head, dtype)
    gain = inverse(k_unit * (1 / p_unit(dtype)))
    mbarrier.wait(smem.full.index(traits.stages), 0, pred=work.first < work.end)
    for _ in range(work.heads):
        for step in range(work.first, work.end):
            stage = count % traits.stages
            mbarrier.wait(smem.full.index(stage), count // traits.stages & 1)
            q, out_grad = matrices(smem.streamed.k, stage), matrices(smem.streamed.v, stage)
            if traits.ping_pongs_mma:
                ping_pong_wait(warpgroup)
            products = _start_product(matrices(smem.held.k, warpgroup), q, traits)
            if traits.of_k:
                dp = _start_product(matrices(smem.held.v, warpgroup), out_grad, traits)
            if traits.ping_pongs_mma:
                ping_pong_arrive(warpgroup, traits)
            has_factors = _has_factors(smem, stage, traits)
            scores = warpgroup_mma_wait(len(out_grad) if traits.of_k else 0, [products])
            if traits.ping_pongs_exp:
                ping_pong_wait(warpgroup)
            scores = _mask_window(scores, work, key, step, scoring, traits)
            p = gl.exp2(scores * (scoring.scale * LOG2_E) - _per_query(smem, stage, 0, traits))
            if traits.ping_pongs_exp:
                ping_pong_arrive(warpgroup, traits)
            if has_factors:
                p *= _per_query(smem, stage, 1, traits)
            if traits.of_k:
                dp = warpgroup_mma_wait(0, [dp]) * gain - _per_query(smem, stage, 2, traits)
                ds = rounded_pairs(p * dp, dtype)
            pending = _start_accumulating(acc_dv, rounded_pairs(p, dtype), out_grad) if traits.of_v else ()
            if traits.of_k:
                pending += _start_accumulating(acc_dk, ds, q)
            acc = _awaited(pending)
            mbarrier.arrive(smem.empty.index(stage))
            acc = _promoted_if_due(acc, count, promoted, warpgroup, traits)
            acc_dv, acc_dk = acc[: len(acc_dv)], acc[len(acc_dv) :]
            count += 1
    acc = _with_promoted(acc_dv + acc_dk, count, promoted, warpgroup, traits)
    acc_dv, acc_dk = acc[: len(acc_dv)], acc[len(acc_dv) :]
    ones = gl.zeros_like(key, dtype=gl.float32) + 1
    _store(acc_dk, ones * scoring.scale * k_unit, gradients.k, work.held, key, gl.constexpr(traits.k))
    _store(acc_dv, ones * p_unit(dtype), gradients.v, work.held, key, gl.constexpr(traits.v))


@jit
def consume(smem, work, seqs, scoring, statistics, gradients, promoted, warpgroup, traits: gl.constexpr):
    ping_pongs: gl.constexpr = traits.ping_pongs_mma or traits.ping_pongs_exp
    if ping_pongs and warpgroup == traits.warpgroups - 1:
        ping_pong_arrive(warpgroup, traits)
    if traits.of_q:
        _for_queries(smem, work, seqs, scoring, statistics, gradients, promoted, warpgroup, traits)
    else:
        _for_keys(smem, work, seqs, scoring, statistics, gradients, promoted, warpgroup, traits)
    if ping_pongs and warpgroup == 0:
        ping_pong_wait(warpgroup)
