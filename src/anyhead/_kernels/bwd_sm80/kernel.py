"""One pass for one tile. For dQ, a tile of Q and dO is held while K and V stream past. For dK and dV it is
the other way round. `bwd_portable` runs before and after it, and describes the whole sequence.

Warp roles
    All warps do alike, and each holds 16 or 32 rows.

Buffers
    two stages  the rows that stream past, with their statistics if they are queries
    if needed   the columns of the held rows that have no registers

Who waits for whom
    The warps meet when a stage has arrived, which frees the other. No CTA waits for another.
"""

from dataclasses import dataclass

from anyhead._kernels.common.backward.passes import (
    Pair,
    find_work,
    finish_queries,
    query_statistics,
    row_starts,
    store_gradient,
    within_window,
)
from anyhead._kernels.common.backward.statistics import begin_rows, key_unit, row_places, row_units
from anyhead._kernels.common.backward.units import inverse, p_unit
from anyhead._kernels.common.block_range import is_at_edge
from anyhead._kernels.common.lanes import lane_layout
from anyhead._kernels.common.layouts import own_and_constant, range_along
from anyhead._kernels.common.lazy_softmax import lane_sums
from anyhead._kernels.common.loaders import plain
from anyhead._kernels.common.pipeline.cp_async import await_all_copies
from anyhead._kernels.common.sm80.loads import (
    Stream,
    await_blocks,
    begin_load,
    end_load,
    held_rows,
    own_shared_start,
    row_numbers,
)
from anyhead._kernels.common.sm80.products import (
    Warps,
    accumulate,
    multiply_rows,
    read_shared,
    rounded_fragments,
    zero_chunks,
    zeros,
)
from anyhead._kernels.common.softmax import LOG2_E, probabilities, row_max_with
from anyhead._runtime.gluon import gl, jit


@dataclass(frozen=True)
class BwdSm80Traits:
    warps: Warps
    k: Stream
    v: Stream
    step: int  # rows that stream past at a time
    in_registers: int  # in units
    v_start: int  # these are the config's `Buffers`
    statistics_start: int
    stage_bytes: int
    held_k_start: int
    held_v_start: int
    own_shared: int
    of_q: bool
    of_k: bool
    of_v: bool
    two_levels: bool


@jit
def _begin_rows(to, tensor, work, head, step, is_needed, stream: gl.constexpr):
    first = step * stream.count
    start, end = (
        row_starts(tensor, work.streamed, head, first),
        gl.where(is_needed, work.streamed.length - first, 0),
    )
    return begin_load(
        to, tensor, [(start, number, end) for number in row_numbers(stream)], None, stream, plain
    )


@jit
def _begin_step(stage, streamed, work, head, step, is_needed, traits: gl.constexpr):
    return (
        _begin_rows(stage, streamed.k, work, head, step, is_needed, gl.constexpr(traits.k)),
        _begin_rows(stage + traits.v_start, streamed.v, work, head, step, is_needed, gl.constexpr(traits.v)),
    )


@jit
def _end_step(stage, deferred, traits: gl.constexpr):
    end_load(stage, deferred[0], gl.constexpr(traits.k))
    end_load(stage + traits.v_start, deferred[1], gl.constexpr(traits.v))


@jit
def _held(tensors, work, row, smem, traits: gl.constexpr):
    warps: gl.constexpr = traits.warps
    ok, v = row < work.held.length, ()
    starts = [row_starts(x, work.held, work.held.head, row) for x in tensors]
    k = held_rows(
        tensors.k,
        starts[0],
        ok,
        0,
        traits.k.dim,
        smem + traits.held_k_start,
        traits.k.dim,
        traits.in_registers,
        warps,
    )
    if traits.of_q or traits.of_k:
        v = held_rows(
            tensors.v,
            starts[1],
            ok,
            0,
            traits.v.dim,
            smem + traits.held_v_start,
            traits.v.dim,
            traits.in_registers,
            warps,
        )
    return k, v


@jit
def _product(held, start, stream: gl.constexpr, traits: gl.constexpr):
    warps: gl.constexpr = traits.warps
    return multiply_rows(held, start, traits.step, stream.dim, stream.pitch, warps)


@jit
def _added(acc, matrix, start, stream: gl.constexpr, traits: gl.constexpr):
    warps: gl.constexpr = traits.warps
    return accumulate(acc, rounded_fragments(matrix, warps), start, stream.pitch, warps, traits.two_levels)


@jit
def _for_queries(inputs, statistics, gradients, work, token, smem, traits: gl.constexpr):
    warps: gl.constexpr = traits.warps
    k: gl.constexpr = traits.k
    v: gl.constexpr = traits.v
    seqs, scoring, steps, streamed = inputs.seqs, inputs.scoring, work.steps, Pair(inputs.k, inputs.v)
    stage, other, head = smem, smem + traits.stage_bytes, work.streamed.head
    deferred = _begin_step(stage, streamed, work, head, steps.first, steps.first < steps.end, traits)
    places, ok = row_places(seqs, work.held.batch, work.seq, token, work.held.head), token < work.seq.q_len
    lse, delta = begin_rows(statistics, places, ok)
    unit = row_units(statistics, places, ok, warps.dtype)
    q, out_grad = _held(Pair(inputs.q, inputs.out_grad), work, token, smem, traits)
    _end_step(stage, deferred, traits)
    row_max, acc = row_max_with(lse * LOG2_E, scoring.scale), zero_chunks(k.dim, warps)
    gain, offset = inverse(unit)[:, None], (delta * inverse(unit))[:, None]
    row_sum = lane_sums(zeros(traits.step, warps))
    excess, spread = row_sum, row_sum
    for step in range(steps.first, steps.end):
        await_blocks(warps)
        loading = _begin_step(other, streamed, work, head, step + 1, step + 1 < steps.end, traits)
        scores = _product(q, stage, k, traits)
        scores = within_window(
            scores, work.seq, token, step * traits.step, scoring, is_at_edge(steps, step), True
        )
        p = probabilities(scores, row_max, True)
        ds = p * (_product(out_grad, stage + traits.v_start, v, traits) * gain - offset)
        acc = _added(acc, ds, stage, k, traits)
        row_sum, excess = row_sum + lane_sums(p), excess + lane_sums(ds)
        spread += lane_sums(gl.abs(ds))
        _end_step(other, loading, traits)
        stage, other = other, stage
    sums = (row_sum, excess, spread)
    factor = finish_queries(
        acc, sums, lse, row_max.shift, delta, token, work.held, work.seq, seqs, statistics, warps.dtype
    )
    store_gradient(acc, factor * scoring.scale, gradients.k, work.held, token, k.dim)


@jit
def _step_rows(traits: gl.constexpr):
    return gl.arange(0, traits.step, lane_layout(traits.warps.count))


@jit
def _list_statistics(stage, found, traits: gl.constexpr):
    """The shift and the delta are negated, which would cost each use an instruction."""
    for i in gl.static_range(3):
        places = stage + 4 * _step_rows(traits) + (traits.statistics_start + 4 * i * traits.step)
        gl.inline_asm_elementwise(
            "st.shared.f32 [$1], $2;",
            "=r,r,f",
            [places, found[i] if i == 1 else -found[i]],
            gl.int32,
            False,
            1,
        )


@jit
def _per_query(stage, which: gl.constexpr, like, traits: gl.constexpr):
    own, rest = own_and_constant(range_along(like, 1))
    return read_shared(stage + 4 * own + (traits.statistics_start + 4 * (which * traits.step + rest)), 2)[
        None, :
    ]


@jit
def _for_keys(inputs, statistics, gradients, work, key, smem, traits: gl.constexpr):
    warps: gl.constexpr = traits.warps
    k: gl.constexpr = traits.k
    v: gl.constexpr = traits.v
    seqs, scoring, steps, streamed = inputs.seqs, inputs.scoring, work.steps, Pair(inputs.q, inputs.out_grad)
    stage, other, head, step = smem, smem + traits.stage_bytes, work.streamed.head, steps.first
    left = work.heads * gl.maximum(steps.end - steps.first, 0)
    deferred = _begin_step(stage, streamed, work, head, step, left > 0, traits)
    k_unit = key_unit(statistics, seqs, work.streamed.batch, work.seq, head, warps.dtype)
    token = step * traits.step + _step_rows(traits)
    _list_statistics(
        stage, query_statistics(statistics, seqs, work, head, token, k_unit, warps.dtype), traits
    )
    keys, values = _held(Pair(inputs.k, inputs.v), work, key, smem, traits)
    _end_step(stage, deferred, traits)
    acc_dk = zero_chunks(k.dim, warps) if traits.of_k else ()
    acc_dv = zero_chunks(v.dim, warps) if traits.of_v else ()
    gain = inverse(k_unit * (1 / p_unit(warps.dtype)))
    while left > 0:
        is_last, left = step + 1 == steps.end, left - 1
        following, head = gl.where(is_last, steps.first, step + 1), head + (is_last & (left > 0))
        await_blocks(warps)
        loading = _begin_step(other, streamed, work, head, following, left > 0, traits)
        tokens = following * traits.step + _step_rows(traits)
        found = query_statistics(statistics, seqs, work, head, tokens, k_unit, warps.dtype)
        scores = _product(keys, stage, k, traits)
        scores = within_window(
            scores, work.seq, key, step * traits.step, scoring, is_at_edge(steps, step), False
        )
        p = gl.exp2(scores * (scoring.scale * LOG2_E) + _per_query(stage, 0, scores, traits))
        p *= _per_query(stage, 1, scores, traits)
        if traits.of_k:
            dp = _product(values, stage + traits.v_start, v, traits)
            ds = p * (dp * gain + _per_query(stage, 2, scores, traits))
        if traits.of_v:
            acc_dv = _added(acc_dv, p, stage + traits.v_start, v, traits)
        if traits.of_k:
            acc_dk = _added(acc_dk, ds, stage, k, traits)
        _list_statistics(other, found, traits)
        _end_step(other, loading, traits)
        stage, other, step = other, stage, following
    ones = gl.zeros_like(key, dtype=gl.float32) + 1
    store_gradient(acc_dk, ones * scoring.scale * k_unit, gradients.k, work.held, key, k.dim)
    store_gradient(acc_dv, ones * p_unit(warps.dtype), gradients.v, work.held, key, v.dim)


@jit
def bwd_sm80(inputs, statistics, gradients, grid, traits: gl.constexpr):
    warps: gl.constexpr = traits.warps
    work = find_work(
        inputs.seqs,
        inputs.scoring,
        grid,
        gl.program_id(0),
        warps.count * warps.rows,
        traits.step,
        traits.of_q,
    )
    if work.first_row >= work.held.length:
        return
    row = work.first_row + range_along(zeros(traits.step, warps), 0)
    smem = own_shared_start(traits.own_shared)
    if traits.of_q:
        _for_queries(inputs, statistics, gradients, work, row, smem, traits)
    else:
        _for_keys(inputs, statistics, gradients, work, row, smem, traits)
    if not warps.before_sm80:
        await_all_copies()
