"""A warpgroup that attends with 64 queries of each tile."""

from typing import NamedTuple

from anyhead._kernels.arguments import Value
from anyhead._kernels.hopper.channel import await_block, await_turn, block_chunks, pass_turn, release
from anyhead._kernels.hopper.gluon import (
    gl,
    jit,
    warpgroup_mma_wait,
)
from anyhead._kernels.hopper.products import (
    await_values,
    per_row,
    product_layout,
    row_numbers,
    start_scores,
    start_values,
    zeros,
)
from anyhead._kernels.hopper.tiles import block_state, next_block, tile_at, tile_count
from anyhead._kernels.hopper.weights import outgrows_level, weigh
from anyhead._kernels.masks.kernel import MIXED
from anyhead._kernels.parts.scores import apply_mask, bias, hide_outside_band
from anyhead._kernels.parts.sequences import given, whole_blocks
from anyhead._kernels.parts.softmax import finish, natural_peak, no_keys_yet, raise_level


class Rows(NamedTuple):
    first_token: Value
    whole_first: Value  # the blocks that need no bounds check
    whole_end: Value


@jit
def _apply_options(scores, work, tile, rows, block, shape: gl.constexpr):
    seq, scoring = tile.seq, work.scoring
    token = gl.minimum(rows.first_token + row_numbers(shape.block_k), seq.q_len - 1)
    column = gl.arange(0, shape.block_k, gl.SliceLayout(0, product_layout(shape.block_k)))
    # Bits 1 and 2 of a column are the thread's. The rest are constants, which then take no registers.
    origin, step = block * shape.block_k + (column & 6), column & ~6
    key = origin + step
    if shape.biased:
        scores = bias(scores, scoring.scale, seq, token, tile.head, key, scoring)
    if shape.masked:
        if block_state(work.mask, tile, block) == MIXED:
            in_mask = key < work.mask.keys.to(gl.int32)
            scores = apply_mask(scores, work.mask, seq, token, tile.head, key, in_mask, scoring)
    if (block < rows.whole_first) | (block >= rows.whole_end):
        scores = hide_outside_band(scores, seq, token, origin[None, :], step[None, :], scoring)
    return scores


@jit
def _attend(
    acc, level, channels, turns, work, tile, block, step, q_count,
    warpgroup: gl.constexpr, shape: gl.constexpr,
):  # fmt: skip
    """All the tile's blocks from `block` on. Each step's softmax overlaps the previous step's P·V."""
    queries, keys, values = channels
    dtype: gl.constexpr = keys.chunks[0].dtype
    first_token = tile.first_token + 64 * warpgroup
    whole_first, whole_end = whole_blocks(
        tile.seq, first_token, first_token + 63, work.scoring, shape.block_k
    )
    rows = Rows(first_token, whole_first, whole_end)
    await_block(queries, q_count)
    q = block_chunks(queries, q_count)
    if shape.q_in_registers:
        q = [chunk.load(gl.DotOperandLayout(0, product_layout(shape.block_k), 2)) for chunk in q]

    await_block(keys, step)
    await_turn(turns, step, warpgroup, shape)
    pending_scores = start_scores(q, keys, step, shape)
    pass_turn(turns, warpgroup, shape)
    scores = warpgroup_mma_wait(0, [pending_scores])
    if shape.q_in_registers:
        release(queries, q_count)
    if not shape.v_in_k:
        release(keys, step)
    scores = _apply_options(scores, work, tile, rows, block, shape)
    level, decay = raise_level(scores, level, work.scoring.scale, not shape.biased)
    weights, totals = weigh(scores, level, dtype, shape)
    block = next_block(work, tile, block + 1, shape)

    while block < tile.end_block:
        await_block(keys, step + 1)
        await_block(values, step)
        await_turn(turns, step + 1, warpgroup, shape)
        pending_scores = start_scores(q, keys, step + 1, shape)
        pending = start_values(weights, values, step, acc)
        pass_turn(turns, warpgroup, shape)
        scores = warpgroup_mma_wait(len(acc), [pending_scores])
        if not shape.v_in_k:
            release(keys, step + 1)
        scores = _apply_options(scores, work, tile, rows, block, shape)
        if not shape.late_wait:
            acc = await_values(pending)
            release(values, step)
        weights, added = weigh(scores, level, dtype, shape)
        outgrown = outgrows_level(added)
        if shape.late_wait:
            await_block(values, step)  # passes at once, but its branch stops ptxas hoisting the next wait
            acc = await_values(pending)
            release(values, step)
        if outgrown:  # rare, so most steps need neither a maximum nor a rescale
            level, decay = raise_level(scores, level, work.scoring.scale, not shape.biased)
            weights, added = weigh(scores, level, dtype, shape)
            totals *= per_row(decay, totals)
            acc = [sums * per_row(decay, sums) for sums in acc]
        totals += added
        step += 1
        block = next_block(work, tile, block + 1, shape)

    if not shape.q_in_registers:
        release(queries, q_count)
    await_block(values, step)
    acc = await_values(start_values(weights, values, step, acc))
    release(values, step)
    return acc, level, gl.convert_layout(gl.sum(totals, 1), decay.type.layout, assert_trivial=True), step + 1


@jit
def _store(acc, level, total, result, work, tile, warpgroup: gl.constexpr, shape: gl.constexpr):
    seqs, seq = work.seqs, tile.seq
    peak = natural_peak(level, work.scoring.scale, not shape.biased)
    factor, lse = finish(peak, total, result.sinks, tile.head)
    token = tile.first_token + 64 * warpgroup + row_numbers(shape.block_k)
    lse_row = result.lse + (tile.batch * seqs.q_heads + tile.head) * seqs.q_len + seq.q_start
    gl.store(lse_row + token, lse, (token < seq.q_len) & given(result.lse))
    row = (tile.batch * seqs.q_len + seq.q_start + token) * seqs.q_heads + tile.head
    for i in gl.static_range(len(acc)):
        sums = acc[i]
        column = shape.v.edges[i] + gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))[None, :]
        pointers = result.out + per_row(row, sums).to(gl.int64) * shape.v.dim + column
        out = (sums * per_row(factor, sums)).to(result.out.dtype.element_ty)
        gl.store(pointers, out, (per_row(token, sums) < seq.q_len) & (column < shape.v.dim))


@jit
def consume(channels, turns, work, result, warpgroup: gl.constexpr, shape: gl.constexpr):
    step, q_count = gl.to_tensor(0), gl.to_tensor(warpgroup)
    for index in range(gl.program_id(0), tile_count(work), gl.num_programs(0)):
        tile = tile_at(work, index, shape)
        acc = ()
        for i in gl.static_range(len(shape.v.edges) - 1):
            acc += (zeros(shape.v.edges[i + 1] - shape.v.edges[i]),)
        total = gl.zeros([64], gl.float32, gl.SliceLayout(1, product_layout(shape.block_k)))
        level = no_keys_yet(total)
        block = next_block(work, tile, tile.first_block, shape)
        if block < tile.end_block:
            acc, level, total, step = _attend(
                acc, level, channels, turns, work, tile, block, step, q_count, warpgroup, shape
            )
            q_count += shape.warpgroups
        _store(acc, level, total, result, work, tile, warpgroup, shape)
