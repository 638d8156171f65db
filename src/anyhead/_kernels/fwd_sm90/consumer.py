"""A consumer warpgroup, which attends with 64 rows of each tile."""

from anyhead._kernels.common.arithmetic import anchored
from anyhead._kernels.common.layouts import per_row
from anyhead._kernels.common.lazy_softmax import exceeds_row_max, packed_probabilities
from anyhead._kernels.common.pipeline.tma import consumer_release, consumer_wait
from anyhead._kernels.common.quads import quad_lanes
from anyhead._kernels.common.sm90.named_barriers import (
    ping_pong_arrive,
    ping_pong_begin,
    ping_pong_end,
    ping_pong_wait,
)
from anyhead._kernels.common.sm90.promotion import promote, promotion_in_shared, with_promoted
from anyhead._kernels.common.sm90.tma_loads import matrices
from anyhead._kernels.common.sm90.wgmma import as_product, row_numbers, start_product, zeros
from anyhead._kernels.common.softmax import init_row_max, update_row_max
from anyhead._kernels.fwd_sm90.accumulator import await_pv, start_pv, zero_accumulator
from anyhead._kernels.fwd_sm90.eight_bit_steps import (
    as_subnormal,
    factors_of_bits,
    from_subnormal,
    step_from_logits,
    step_from_products,
    with_halvings,
)
from anyhead._kernels.fwd_sm90.eight_bits import (
    factors_of_rows,
    is_weak,
    lowered,
    scales_of_keys,
    scores_from,
    with_headroom,
)
from anyhead._kernels.fwd_sm90.epilogue import RowState, begin_tile, end_tile
from anyhead._kernels.fwd_sm90.invariance import where_exceeded, with_earlier_segments
from anyhead._kernels.fwd_sm90.layout import q_buffer, tokens_of
from anyhead._kernels.fwd_sm90.scores import (
    seeds_of,
    step_probabilities,
    with_rare_options,
    with_usual_options,
    within_window,
)
from anyhead._kernels.fwd_sm90.work_descriptor import (
    AT_EDGE,
    DONE,
    FIRST,
    LACKS_PAGES,
    MASKED,
    NEGATED,
    NO_FIXUP,
    PROMOTE,
    blank_descriptor,
    flags_of,
    softmax_scale,
    tile_of,
)
from anyhead._runtime.gluon import fence_async_shared, gl, jit, warpgroup_mma_wait
from anyhead._runtime.ptx.barriers import spare_next_barrier
from anyhead._runtime.ptx.one_copy import opaque_number


@jit
def _next_tile(state, result, params, earlier, descriptor, has_begun, warpgroup, traits: gl.constexpr):
    """Ends the tile of the `earlier` descriptor, and begins the next.

    A tile with no keys multiplies a dummy V, which may hold NaN. So its state is made afresh after that step,
    and only then does it read its fix-up.
    """
    if has_begun:
        ended = tile_of(earlier)
        if ended.seq.kv_len == 0:
            state = begin_tile(state, params, ended, ended.fixup_in, warpgroup, traits)
        end_tile(state, result, params, ended, warpgroup, traits)
    tile = tile_of(descriptor)
    return begin_tile(
        state, params, tile, gl.where(tile.seq.kv_len > 0, tile.fixup_in, NO_FIXUP), warpgroup, traits
    )


@jit
def _multiply(
    p, acc_o, smem, stage, visits, params, descriptor, flags, factors, warpgroup, traits: gl.constexpr
):
    """This block's scores, and the accumulator with the previous block's P·V. It releases the stage."""
    q = matrices(smem.q, q_buffer(visits, warpgroup, traits))
    ping_pong_wait(warpgroup)
    pending_s = start_product(q, matrices(smem.k, stage))
    pending_o = start_pv(p, matrices(smem.v, stage), acc_o, traits)
    ping_pong_arrive(warpgroup, traits.warpgroups)
    scores = warpgroup_mma_wait(len(pending_o), [pending_s])
    scores = as_subnormal(scores) if traits.eight_bits and not traits.biased else as_product(scores)
    if traits.eight_bits and traits.biased:
        scores = scores_from(scores, *factors)
    if traits.biased or (traits.mask_is_usual and flags & MASKED):
        scores = with_usual_options(scores, smem, stage, params, descriptor, flags, warpgroup, traits)
    acc_o = await_pv(pending_o, traits)  # P·V reads the registers that the next P will take
    if len(smem.mask) == 0:  # only the products read the stage after the ping-pong, where the warps met
        spare_next_barrier()
    consumer_release(smem.pipeline, stage)
    return scores, acc_o


@jit
def _sit_out(smem, step, like, warpgroup, traits: gl.constexpr):
    """Passes on the steps of a tile in which the warpgroup has no rows, and gives the step that ends it."""
    is_idle = gl.to_tensor(True)
    while is_idle:
        stage = consumer_wait(smem.pipeline, step)
        is_idle = flags_of(smem.descriptors.index(stage).load(like.type.layout)) & (FIRST | DONE) == 0
        if is_idle:
            ping_pong_wait(warpgroup)
            ping_pong_arrive(warpgroup, traits.warpgroups)
            consumer_release(smem.pipeline, stage)
            step += 1
    return step


@jit
def consume(smem, params, result, number, traits: gl.constexpr):
    warpgroup = opaque_number(number, traits.warpgroups)
    dtype: gl.constexpr = smem.v[0].dtype
    rare_options: gl.constexpr = LACKS_PAGES | NEGATED | (0 if traits.mask_is_usual else MASKED)
    unusual: gl.constexpr = FIRST | DONE | PROMOTE | rare_options
    acc_o, scores = zero_accumulator(traits), zeros(traits.block_k)
    row_max = init_row_max(gl.zeros_like(row_numbers(traits.block_k), dtype=gl.float32))
    p, added = packed_probabilities(scores, row_max, dtype, traits.biased)
    row_sums, descriptor = added, blank_descriptor()
    seeds = () if params.dropout is None else seeds_of(descriptor, params, warpgroup, traits)
    of_rows, of_keys, of_bits = (), (), ()  # the factors of 8-bit codes
    if traits.eight_bits:
        of_rows, of_keys = (row_max.gain, row_max.shift), gl.zeros_like(quad_lanes(scores), dtype=gl.float32)
        of_bits = factors_of_bits(of_rows, row_max)
    # The second level's factor; or under invariance, its max logit.
    nothing_promoted = gl.full_like(row_max.max_score, float("-inf") if traits.invariant else 0.0)
    promoted, promoted_row_sum = nothing_promoted, gl.zeros_like(row_sums)
    flags, step, visits = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(-1)
    ping_pong_begin(warpgroup, traits.warpgroups)

    while flags != DONE:
        # Usual steps need neither a maximum nor a rescale. Their own loop keeps their code in one piece.
        earlier, is_usual = descriptor, gl.to_tensor(True)
        while is_usual:
            row_sums += added
            spare_next_barrier()
            stage = consumer_wait(smem.pipeline, step)
            if traits.by_row and traits.raw_stages == 0:  # the producer does not wait for its copies
                fence_async_shared()
            earlier, descriptor = descriptor, smem.descriptors.index(stage).load(descriptor.type.layout)
            flags = flags_of(descriptor)
            step, visits = step + 1, visits + (flags & FIRST)
            if traits.eight_bits:
                of_keys = scales_of_keys(smem, stage, traits)
                if traits.biased and flags & FIRST:
                    of_rows = factors_of_rows(descriptor, params, anchored(warpgroup), traits)
            factors = (of_rows, of_keys)
            scores, acc_o = _multiply(
                p, acc_o, smem, stage, visits, params, descriptor, flags, factors, warpgroup, traits
            )
            is_usual = flags & (unusual | AT_EDGE) == 0
            if not is_usual:
                is_usual = flags & unusual == 0
                if is_usual:
                    scores = within_window(scores, params, descriptor, anchored(warpgroup), traits)
            is_usual &= traits.is_lazy
            if is_usual:
                if not traits.eight_bits:
                    p, added = step_probabilities(scores, row_max, seeds, params, descriptor, dtype, traits)
                    is_usual = not exceeds_row_max(added, dtype, traits.biased, traits.block_k)
                elif traits.biased:
                    p, added, is_usual = step_from_logits(scores, row_max)
                else:
                    p, added, acc_o, row_sums, of_bits, is_usual = step_from_products(
                        scores, acc_o, row_sums, of_bits, of_keys
                    )

        own = anchored(warpgroup)
        if traits.promoted_bytes > 0:
            second_level, place = promotion_in_shared(traits.promoted_bytes), own
        else:
            second_level, place = params.promoted, gl.program_id(0) * traits.warpgroups + own
        if traits.eight_bits and not traits.biased:
            row_max, promoted = with_halvings(row_max, promoted, of_bits)
            if flags & FIRST:
                of_rows = factors_of_rows(descriptor, params, own, traits)
            scores = scores_from(from_subnormal(scores), of_rows, of_keys)
        weak = is_weak(row_sums, promoted) if traits.eight_bits else None
        if flags & rare_options:
            scores = with_rare_options(scores, smem, params, descriptor, flags, own, traits)
        if flags & AT_EDGE != 0 and flags & unusual != 0:
            scores = within_window(scores, params, descriptor, own, traits)
        if traits.promote_every > 0 and flags & (FIRST | DONE | PROMOTE):
            if traits.invariant:
                acc_o, row_sums, row_max = with_earlier_segments(
                    RowState(acc_o, row_sums, row_max), promoted, promoted_row_sum,
                    softmax_scale(tile_of(earlier), params, traits), second_level, place, traits,
                )  # fmt: skip
                promoted_row_sum = gl.zeros_like(row_sums)
            else:
                acc_o = with_promoted(acc_o, promoted, second_level, place, traits.promoted_bytes > 0)
                factor = per_row(promoted, row_sums)
                row_sums += gl.where(factor != 0, promoted_row_sum * factor, 0.0)
            promoted = nothing_promoted
        if flags & (FIRST | DONE):
            ended = RowState(acc_o, row_sums, row_max)
            acc_o, row_sums, row_max = _next_tile(
                ended, result, params, earlier, descriptor, step > 1, own, traits
            )
        if traits.promote_every > 0 and flags & PROMOTE:
            acc_o = promote(acc_o, second_level, place, traits.promoted_bytes > 0)
            promoted = gl.full_like(promoted, 1)
            row_sums, promoted_row_sum = gl.zeros_like(row_sums), row_sums
            if traits.eight_bits:
                row_max = lowered(row_max, promoted_row_sum, weak, traits)
            if traits.invariant:
                promoted, row_max = row_max.shift, init_row_max(gl.zeros_like(promoted))
        scale = softmax_scale(tile_of(descriptor), params, traits)
        covered = with_headroom(scores, scale, traits) if traits.eight_bits else scores
        raised, rescale = update_row_max(covered, row_max, scale, not traits.biased, traits.max_offset)
        if traits.invariant:
            if traits.is_lazy and flags & (FIRST | PROMOTE) == 0:
                raised, rescale = where_exceeded(raised, rescale, scores, row_max, dtype, traits)
        else:
            promoted *= rescale
        if params.dropout is not None and flags & FIRST:
            seeds = seeds_of(descriptor, params, own, traits)
        row_max = raised
        if traits.eight_bits:
            of_bits = factors_of_bits(of_rows, row_max)
        p, added = step_probabilities(scores, row_max, seeds, params, descriptor, dtype, traits)
        row_sums = row_sums * per_row(rescale, row_sums)
        acc_o = [part * per_row(rescale, part) for part in acc_o]
        if traits.skips_idle and flags & FIRST:
            tile = tile_of(descriptor)
            if tile.first_token + tokens_of(own, params, traits) >= tile.seq.q_len:
                step = _sit_out(smem, step, descriptor, warpgroup, traits)
    ping_pong_end(warpgroup)
