"""A warpgroup of the sm_90 kernel, which holds 64 queries or 64 keys."""

from anyhead._kernels.bwd_portable.blocks import level_with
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
from anyhead._kernels.common.backward.units import inverse, weight_unit
from anyhead._kernels.common.sequences import visible_keys
from anyhead._kernels.common.sm90.pipeline import await_turn, matrices, pass_turn
from anyhead._kernels.common.sm90.probabilities import lane_sums, rounded_pairs, unpaired
from anyhead._kernels.common.sm90.promotion import park, with_parked
from anyhead._kernels.common.sm90.wgmma import column_parts, per_row, product_layout, row_numbers, zeros
from anyhead._kernels.common.softmax import LOG2_E, weights_at
from anyhead._runtime.gluon import gl, jit, mbarrier, warpgroup_mma, warpgroup_mma_wait


@jit
def _start_product(held, streamed, shape: gl.constexpr):
    product = zeros(shape.step)
    for i in gl.static_range(len(held)):
        product = warpgroup_mma(held[i], streamed[i].permute([1, 0]), product, use_acc=i > 0, is_async=True)
    return product


@jit
def _start_sums(sums, pairs, streamed):
    pending = ()
    for i in gl.static_range(len(sums)):
        left = gl.convert_layout(
            unpaired(pairs, streamed[i].dtype),
            gl.DotOperandLayout(0, sums[i].type.layout, 2),
            assert_trivial=True,
        )
        pending += (warpgroup_mma(left, streamed[i], sums[i], is_async=True),)
    return pending


@jit
def _awaited(pending):
    return (warpgroup_mma_wait(0, pending),) if len(pending) == 1 else warpgroup_mma_wait(0, pending)


@jit
def _within_band(scores, work, row, step, scoring, shape: gl.constexpr):
    if (step < work.whole_first) | (step >= work.whole_end):
        own, rest = column_parts(shape.step)
        if shape.of_q:
            start, end = visible_keys(work.seq, row, scoring)
        else:
            start, end = row - scoring.right - work.seq.offset, row + scoring.left - work.seq.offset + 1
        origin, rest = (step * shape.step + own)[None, :], rest[None, :]
        scores = gl.where(
            (rest >= start[:, None] - origin) & (rest < end[:, None] - origin), scores, float("-inf")
        )
    return scores


@jit
def _no_sums(head: gl.constexpr, wanted: gl.constexpr):
    sums = ()
    for i in gl.static_range(gl.constexpr(len(head.edges) - 1 if wanted else 0)):
        sums += (zeros(head.edges[i + 1] - head.edges[i]),)
    return sums


@jit
def _store(sums, factor, to, rows, row, head: gl.constexpr):
    starts = (
        to.data
        + rows.batch * to.batch_stride
        + rows.head * to.head_stride
        + (rows.start + row) * to.token_stride
    )
    for i in gl.static_range(len(sums)):
        column = (
            head.edges[i] + gl.arange(0, sums[i].shape[1], gl.SliceLayout(0, sums[i].type.layout))[None, :]
        )
        ok = per_row(row < rows.length, sums[i]) & (column < head.dim)
        gl.store(
            per_row(starts, sums[i]) + column,
            (sums[i] * per_row(factor, sums[i])).to(to.data.dtype.element_ty),
            ok,
        )


@jit
def _whole_sums(sums, steps, lot, warpgroup, shape: gl.constexpr):
    """After this many steps."""
    if shape.stretch > 0:
        share = gl.zeros_like(row_numbers(shape.step), dtype=gl.float32) + (steps >= shape.stretch)
        sums = with_parked(sums, share, lot, gl.program_id(0) * shape.warpgroups + warpgroup)
    return sums


@jit
def _parked_if_due(sums, step, lot, warpgroup, shape: gl.constexpr):
    if shape.stretch > 0 and step % shape.stretch == shape.stretch - 1:
        whole = _whole_sums(sums, step, lot, warpgroup, shape)
        sums = park(whole, lot, gl.program_id(0) * shape.warpgroups + warpgroup)
    return sums


@jit
def _for_queries(ring, work, seqs, scoring, statistics, gradients, lot, warpgroup, shape: gl.constexpr):
    dtype: gl.constexpr = ring.held.k[0].dtype
    token = work.first_row + 64 * warpgroup + row_numbers(shape.step)
    places, ok = row_places(seqs, work.held.batch, work.seq, token, work.held.head), token < work.seq.q_len
    lse, delta = begin_rows(statistics, places, ok)
    level, sums = level_with(lse * LOG2_E, scoring.scale), _no_sums(gl.constexpr(shape.k), True)
    unit = row_units(statistics, places, ok, dtype)
    gain, offset = inverse(unit)[:, None], (delta * inverse(unit))[:, None]
    total = lane_sums(zeros(shape.step))
    excess, spread = total, total
    mbarrier.wait(ring.filled.index(shape.stages), 0, pred=work.first < work.end)
    for step in range(work.first, work.end):
        count = step - work.first
        slot = count % shape.stages
        mbarrier.wait(ring.filled.index(slot), count // shape.stages & 1)
        k = matrices(ring.streamed.k, slot)
        await_turn(warpgroup)
        products = _start_product(matrices(ring.held.k, warpgroup), k, shape)
        weight_grads = _start_product(
            matrices(ring.held.v, warpgroup), matrices(ring.streamed.v, slot), shape
        )
        pass_turn(warpgroup, shape)
        scores = warpgroup_mma_wait(len(ring.held.v), [products])
        weights = weights_at(_within_band(scores, work, token, step, scoring, shape), level, True)
        score_grads = weights * (warpgroup_mma_wait(0, [weight_grads]) * gain - offset)
        pending = _start_sums(sums, rounded_pairs(score_grads, dtype), k)
        total, excess = total + lane_sums(weights), excess + lane_sums(score_grads)
        spread += lane_sums(gl.abs(score_grads))
        sums = _awaited(pending)
        mbarrier.arrive(ring.freed.index(slot))
        sums = _parked_if_due(sums, count, lot, warpgroup, shape)
    sums, fault = _whole_sums(sums, work.end - work.first, lot, warpgroup, shape), gl.zeros_like(lse)
    for i in gl.static_range(len(sums)):
        fault += gl.convert_layout(faults_in(sums[i]), lse.type.layout, assert_trivial=True)
    found = [
        gl.convert_layout(gl.sum(x, 1), lse.type.layout, assert_trivial=True) for x in (total, excess, spread)
    ]
    head, row_sums = work.held.head, RowSums(found[0], found[1], found[2], fault)
    units = (
        row_units(statistics, places, ok, dtype),
        key_unit_at(statistics, seqs, work.held.batch, work.seq, head),
    )
    factor = finish_rows(statistics, places, ok, True, head, lse, level.shift, delta, row_sums, *units, dtype)
    _store(sums, factor * scoring.scale, gradients.k, work.held, token, gl.constexpr(shape.k))


@jit
def _per_query(ring, slot, which: gl.constexpr, shape: gl.constexpr):
    layout: gl.constexpr = gl.SliceLayout(0, product_layout(shape.step))
    return ring.statistics.index(3 * slot + which).load(layout)[None, :]


@jit
def _has_factors(ring, slot, shape: gl.constexpr):
    """Each warp finds it by itself, so that they need not meet."""
    layout: gl.constexpr = gl.BlockedLayout([shape.step // 32], [32], [4], [0])
    return gl.max((ring.statistics.index(3 * slot + 1).load(layout) != 1).to(gl.int32), 0) > 0


@jit
def _for_keys(ring, work, seqs, scoring, statistics, gradients, lot, warpgroup, shape: gl.constexpr):
    dtype: gl.constexpr = ring.held.k[0].dtype
    key, count = work.first_row + 64 * warpgroup + row_numbers(shape.step), work.first * 0
    k_sums, v_sums = _no_sums(gl.constexpr(shape.k), shape.of_k), _no_sums(gl.constexpr(shape.v), shape.of_v)
    k_unit = key_unit(statistics, seqs, work.streamed.batch, work.seq, work.streamed.head, dtype)
    gain = inverse(k_unit * (1 / weight_unit(dtype)))
    mbarrier.wait(ring.filled.index(shape.stages), 0, pred=work.first < work.end)
    for _ in range(work.heads):
        for step in range(work.first, work.end):
            slot = count % shape.stages
            mbarrier.wait(ring.filled.index(slot), count // shape.stages & 1)
            q, out_grad = matrices(ring.streamed.k, slot), matrices(ring.streamed.v, slot)
            if shape.multiplies_in_turn:
                await_turn(warpgroup)
            products = _start_product(matrices(ring.held.k, warpgroup), q, shape)
            if shape.of_k:
                weight_grads = _start_product(matrices(ring.held.v, warpgroup), out_grad, shape)
            if shape.multiplies_in_turn:
                pass_turn(warpgroup, shape)
            has_factors = _has_factors(ring, slot, shape)
            scores = warpgroup_mma_wait(len(out_grad) if shape.of_k else 0, [products])
            if shape.weighs_in_turn:
                await_turn(warpgroup)
            scores = _within_band(scores, work, key, step, scoring, shape)
            weights = gl.exp2(scores * (scoring.scale * LOG2_E) - _per_query(ring, slot, 0, shape))
            if shape.weighs_in_turn:
                pass_turn(warpgroup, shape)
            if has_factors:
                weights *= _per_query(ring, slot, 1, shape)
            if shape.of_k:
                weight_grads = warpgroup_mma_wait(0, [weight_grads]) * gain - _per_query(ring, slot, 2, shape)
                score_grads = rounded_pairs(weights * weight_grads, dtype)
            pending = _start_sums(v_sums, rounded_pairs(weights, dtype), out_grad) if shape.of_v else ()
            if shape.of_k:
                pending += _start_sums(k_sums, score_grads, q)
            sums = _awaited(pending)
            mbarrier.arrive(ring.freed.index(slot))
            sums = _parked_if_due(sums, count, lot, warpgroup, shape)
            v_sums, k_sums = sums[: len(v_sums)], sums[len(v_sums) :]
            count += 1
    sums = _whole_sums(v_sums + k_sums, count, lot, warpgroup, shape)
    v_sums, k_sums = sums[: len(v_sums)], sums[len(v_sums) :]
    ones = gl.zeros_like(key, dtype=gl.float32) + 1
    _store(k_sums, ones * scoring.scale * k_unit, gradients.k, work.held, key, gl.constexpr(shape.k))
    _store(v_sums, ones * weight_unit(dtype), gradients.v, work.held, key, gl.constexpr(shape.v))


@jit
def consume(ring, work, seqs, scoring, statistics, gradients, lot, warpgroup, shape: gl.constexpr):
    takes_turns: gl.constexpr = shape.multiplies_in_turn or shape.weighs_in_turn
    if takes_turns and warpgroup == shape.warpgroups - 1:
        pass_turn(warpgroup, shape)
    if shape.of_q:
        _for_queries(ring, work, seqs, scoring, statistics, gradients, lot, warpgroup, shape)
    else:
        _for_keys(ring, work, seqs, scoring, statistics, gradients, lot, warpgroup, shape)
    if takes_turns and warpgroup == 0:
        await_turn(warpgroup)
