"""A consumer that holds 64 keys, and gives their dK, their dV, or both."""

from anyhead._kernels.bwd_sm90.consumer import (
    await_step,
    begin_tile,
    for_each_row,
    in_step,
    promoted_if_due,
    with_second_level,
)
from anyhead._kernels.bwd_sm90.dq_parts import end_writer, multiply_dq
from anyhead._kernels.bwd_sm90.key_steps import paired_step, whole_step
from anyhead._kernels.bwd_sm90.layout import DONE, LAST, flags_of, tile_of
from anyhead._kernels.bwd_sm90.pairs import own_sums
from anyhead._kernels.common.arithmetic import anchored, uniform
from anyhead._kernels.common.backward.passes import HeadRows, store_gradient
from anyhead._kernels.common.backward.single_pass import add_spread
from anyhead._kernels.common.backward.statistics import faults_in
from anyhead._kernels.common.backward.units import p_unit
from anyhead._kernels.common.lazy_softmax import lane_sums
from anyhead._kernels.common.pipeline.tma import consumer_release
from anyhead._kernels.common.sm90.counters import await_count
from anyhead._kernels.common.sm90.promotion import promote, with_promoted
from anyhead._kernels.common.sm90.wgmma import row_numbers, zero_parts, zeros
from anyhead._runtime.gluon import barrier, gl, jit
from anyhead._runtime.ptx.narrowing import ask_to_narrow


@jit
def _over_splits(acc, params, tile, warpgroup, traits: gl.constexpr):
    """The sum over this split and those before it. It is left for the next, if there is one."""
    place = tile.index * traits.warpgroups + warpgroup
    sums = own_sums(params.split_sums, place, traits)
    done = params.splits_done + (2 * place + traits.of_k if traits.is_paired else place)
    await_count(done, tile.split)
    acc = with_promoted(acc, for_each_row(tile.split > 0), sums, place)
    if tile.split < params.splits - 1:
        promote(acc, sums, place)
        barrier()
        gl.atomic_xchg(done, tile.split + 1, sem="release")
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
    if tile.index >= 0:
        acc = _over_splits(acc, params, tile, warpgroup, traits)
    if (tile.index < 0) | (tile.split == params.splits - 1):
        rows = HeadRows(tile.batch, tile.head, tile.seq.kv_start, tile.seq.kv_len)
        key = tile.first_row + 64 * warpgroup + row_numbers(traits.step)
        v_gain = p_unit(dtype) * (params.dropout.gain if traits.drops else 1.0)
        store_gradient(
            acc[of_v:], for_each_row(params.scoring.scale) * unit, params.gradients.k, rows, key, traits.k.dim
        )
        store_gradient(acc[:of_v], for_each_row(v_gain), params.gradients.v, rows, key, traits.v.dim)


@jit
def _tile(smem, passed, params, descriptor, count, visits, turn, warpgroup, traits: gl.constexpr):
    """Gives the counts after it: of steps, of held tiles, and of steps that had rows."""
    dtype: gl.constexpr = smem.held.k[0].dtype
    takes_turns: gl.constexpr = traits.of_q and not traits.has_dq_warpgroup
    tile, spread = tile_of(descriptor), lane_sums(zeros(traits.step))
    acc = zero_parts(gl.constexpr(traits.v.edges)) if traits.of_v else ()
    acc += zero_parts(gl.constexpr(traits.k.edges)) if traits.of_k else ()
    has_steps, held, first = begin_tile(smem, descriptor, count, visits, traits)
    count, goes_on = first, has_steps
    while goes_on:
        previous = descriptor
        stage, descriptor = await_step(smem, count)
        turn, own = uniform(turn), in_step(held, turn)
        if traits.is_paired:
            acc = paired_step(acc, smem, passed, params, tile, descriptor, stage, own, turn, traits)
        else:
            acc, spread = whole_step(
                acc, spread, smem, passed, params, tile, descriptor, stage, own, turn, warpgroup, traits
            )
        consumer_release(smem.pipeline, stage)
        # A step late, when the others have long left their dS.
        if takes_turns and (count > first) & ((turn - 1) % traits.warpgroups == warpgroup):
            multiply_dq(smem.held.k, own, passed, previous, turn - 1, traits)
        acc = promoted_if_due(acc, count - first, params, warpgroup, traits)
        count, turn, goes_on = count + 1, turn + 1, flags_of(descriptor) & LAST == 0
    if has_steps:
        if takes_turns and (turn - 1) % traits.warpgroups == warpgroup:
            multiply_dq(smem.held.k, held, passed, descriptor, turn - 1, traits)
        consumer_release(smem.held_pipeline, held)
    acc = with_second_level(acc, count - first, params, warpgroup, traits)
    _end_tile(acc, spread, params, tile_of(descriptor), anchored(warpgroup), dtype, traits)
    return count, visits + has_steps, turn


@jit
def consume_keys(smem, passed, params, warpgroup, traits: gl.constexpr):
    edges: gl.constexpr = traits.k.edges
    if traits.k.dim == traits.v.dim and traits.k.dim < edges[-1]:
        ask_to_narrow(
            (traits.of_k + traits.of_v) * traits.step // 16, edges[-1] - edges[-2], traits.k.dim - edges[-2]
        )
    count, visits, turn = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    descriptor = await_step(smem, count)[1]
    while flags_of(descriptor) != DONE:
        count, visits, turn = _tile(smem, passed, params, descriptor, count, visits, turn, warpgroup, traits)
        descriptor = await_step(smem, count)[1]
    if traits.of_q and not traits.has_dq_warpgroup:
        end_writer(passed, descriptor, turn, warpgroup, traits)
