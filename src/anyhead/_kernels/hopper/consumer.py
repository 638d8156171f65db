"""A warpgroup that attends with 64 queries of each tile."""

from anyhead._kernels.hopper.gluon import gl, jit, warpgroup_mma_wait
from anyhead._kernels.hopper.orders import DONE, FIRST, MASKED, PARTIAL, WHOLE, blank_order, block_of, flags_of, tile_of
from anyhead._kernels.hopper.products import (
    await_values,
    per_row,
    product_layout,
    row_numbers,
    start_scores,
    start_values,
    zeros,
)
from anyhead._kernels.hopper.results import Progress, begin_tile, end_tile
from anyhead._kernels.hopper.ring import await_step, await_turn, matrices, pass_turn, release
from anyhead._kernels.hopper.weights import outgrows_level, weigh
from anyhead._kernels.parts.scores import apply_entries, apply_mask, bias, hide_outside_band
from anyhead._kernels.parts.softmax import no_keys_yet, raise_level


@jit
def _apply_options(scores, ring, slot, work, order, flags, warpgroup, shape: gl.constexpr):
    tile, scoring = tile_of(order), work.scoring
    seq = tile.seq
    token = gl.minimum(tile.first_token + 64 * warpgroup + row_numbers(shape.block_k), seq.q_len - 1)
    column = gl.arange(0, shape.block_k, gl.SliceLayout(0, scores.type.layout))
    # Bits 1 and 2 of a column are the thread's. The rest are constants, which then take no registers.
    origin, step = block_of(order) * shape.block_k + (column & 6), column & ~6
    key = origin + step
    if shape.biased:
        scores = bias(scores, scoring.scale, seq, token, tile.head, key, scoring)
    if shape.masked:
        if flags & MASKED:
            if len(ring.mask) > 0:
                entries = matrices(ring.mask, slot * shape.warpgroups + warpgroup)[0].load(scores.type.layout)
                scores = apply_entries(scores, entries, token, tile.head, scoring)
            else:
                in_mask = key < work.mask.keys.to(gl.int32)
                scores = apply_mask(scores, work.mask, seq, token, tile.head, key, in_mask, scoring)
    if flags & PARTIAL:
        scores = hide_outside_band(scores, seq, token, origin[None, :], step[None, :], scoring)
    return scores


@jit
def consume(ring, work, result, warpgroup, shape: gl.constexpr):
    """A step is one block's Q·K and the block before's P·V, across the tiles' ends too."""
    dtype: gl.constexpr = ring.k[0].dtype
    q_layout: gl.constexpr = gl.DotOperandLayout(0, product_layout(shape.block_k), 2)
    sums = ()
    for i in gl.static_range(len(shape.v.edges) - 1):
        sums += (zeros(shape.v.edges[i + 1] - shape.v.edges[i]),)
    scores = zeros(shape.block_k)
    level = no_keys_yet(gl.zeros_like(row_numbers(shape.block_k), dtype=gl.float32))
    weights, totals = weigh(scores, level, dtype, shape)
    if shape.q_in_registers:
        q = [chunk.load(q_layout) for chunk in matrices(ring.q, 0)]
    order, flags, step, visits = blank_order(4), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(-1)
    if warpgroup == shape.warpgroups - 1:
        pass_turn(warpgroup, shape)

    while flags != DONE:
        slot = await_step(ring, step)
        earlier, order = order, ring.orders.index(slot).load(order.type.layout)
        flags = flags_of(order)
        visits += flags & FIRST
        queries = matrices(ring.q, (visits & shape.q_stages - 1) * shape.warpgroups + warpgroup)
        if not shape.q_in_registers:
            q = queries
        elif flags & FIRST:
            q = [chunk.load(q_layout) for chunk in queries]

        await_turn(warpgroup, shape)
        pending_scores = start_scores(q, matrices(ring.k, slot), shape)
        pending = start_values(weights, matrices(ring.v, slot), sums)
        pass_turn(warpgroup, shape)
        scores = warpgroup_mma_wait(len(sums), [pending_scores])
        if shape.biased or flags & (PARTIAL | MASKED):
            scores = _apply_options(scores, ring, slot, work, order, flags, warpgroup, shape)
        sums = await_values(pending)  # P·V reads the registers that the new weights will take
        release(ring, slot)
        added, outgrown = totals, flags & (FIRST | DONE) != 0
        if not outgrown:
            weights, added = weigh(scores, level, dtype, shape)
            outgrown = outgrows_level(added)
        if outgrown:  # rare, so most steps need neither a maximum nor a rescale
            if flags & (FIRST | DONE):
                progress = Progress(sums, totals, level)
                if step > 0:
                    ended = tile_of(earlier)
                    if ended.seq.kv_len == 0:  # its V was a stand-in, which may hold NaN: it begins only now
                        progress = begin_tile(progress, work, ended.takes_over, warpgroup, shape)
                    end_tile(progress, result, work, ended, warpgroup, shape)
                tile = tile_of(order)
                takes_over = gl.where(tile.seq.kv_len > 0, tile.takes_over, WHOLE)
                sums, totals, level = begin_tile(progress, work, takes_over, warpgroup, shape)
            level, decay = raise_level(scores, level, work.scoring.scale, not shape.biased)
            weights, added = weigh(scores, level, dtype, shape)
            totals *= per_row(decay, totals)
            sums = [part * per_row(decay, part) for part in sums]
        totals += added
        step += 1
    if warpgroup == 0:
        await_turn(warpgroup, shape)
