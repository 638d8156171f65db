"""A warpgroup that attends with 64 queries of each tile."""

from typing import NamedTuple

from anyhead._kernels.arguments import Value
from anyhead._kernels.hopper.channel import await_block, block_chunks, release
from anyhead._kernels.hopper.gluon import (
    constexpr_function,
    gl,
    jit,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from anyhead._kernels.hopper.tiles import block_state, next_block, tile_at, tile_count
from anyhead._kernels.masks.kernel import MIXED
from anyhead._kernels.parts.scores import apply_mask, bias, hide_outside_band
from anyhead._kernels.parts.sequences import given, whole_blocks
from anyhead._kernels.parts.softmax import finish, natural_peak, no_keys_yet, raise_level, weights_at

WEIGHT_LIMIT = gl.constexpr(2.0**15)  # of a thread's sum in one step, and so of each weight: fp16 holds it


class Rows(NamedTuple):
    first_token: Value
    whole_first: Value  # the blocks that need no bounds check
    whole_end: Value


@constexpr_function
def product_layout(columns: int):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@jit
def _per_row(vector, matrix):
    return gl.convert_layout(vector, gl.SliceLayout(1, matrix.type.layout), assert_trivial=True)[:, None]


@jit
def _row_numbers(columns: gl.constexpr):
    return gl.arange(0, 64, gl.SliceLayout(1, product_layout(columns)))


@jit
def _lane_sums(weights):
    """Each thread's share of its rows' sums. The four threads of a row add theirs once, at the end."""
    return gl.sum(gl.sum(weights.reshape(64, weights.shape[1] // 8, 4, 2), 3), 1)


@jit
def _start_scores(q, keys, step, shape: gl.constexpr):
    k = block_chunks(keys, step)
    scores = _zeros(shape.block_k)
    for i in gl.static_range(len(k)):
        scores = warpgroup_mma(q[i], k[i].permute([1, 0]), scores, use_acc=i > 0, is_async=True)
    return scores


@jit
def _start_values(weights, values, step, acc):
    v = block_chunks(values, step)
    pending = ()
    for i in gl.static_range(len(acc)):
        operand = gl.convert_layout(
            weights, gl.DotOperandLayout(0, acc[i].type.layout, 2), assert_trivial=True
        )
        pending += (warpgroup_mma(operand, v[i], acc[i], is_async=True),)
    return pending


@jit
def _await_values(pending):
    if len(pending) == 1:
        return (warpgroup_mma_wait(0, pending),)
    else:
        return warpgroup_mma_wait(0, pending)


@jit
def _await_turn(turns, step, warpgroup: gl.constexpr, shape: gl.constexpr):
    if shape.take_turns:
        mbarrier.wait(turns.index(warpgroup), (step + (warpgroup == 0)) & 1)


@jit
def _pass_turn(turns, warpgroup: gl.constexpr, shape: gl.constexpr):
    if shape.take_turns:
        mbarrier.arrive(turns.index((warpgroup + 1) % shape.warpgroups))


@jit
def _apply_options(scores, work, tile, rows, block, shape: gl.constexpr):
    seq, scoring = tile.seq, work.scoring
    token = gl.minimum(rows.first_token + _row_numbers(shape.block_k), seq.q_len - 1)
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
def _any_in_warp_above(lane_sums, limit: gl.constexpr):
    """A flag for each warp, where a reduction would make all four meet in shared memory.

    Triton has no way from a tensor to such a scalar, so one PTX scope spans the two statements.
    """
    compare: gl.constexpr = (
        "{ .reg .pred above; setp.gt.f32 above, $2, $4; setp.gt.or.f32 above, $3, $4, above;"
    )
    gl.inline_asm_elementwise(compare, "=r,=r,r,r,r,r", [lane_sums, limit], gl.int32, is_pure=False, pack=2)
    vote: gl.constexpr = "vote.sync.any.pred above, above, -1; selp.b32 $0, 1, 0, above; }"
    return gl.inline_asm_elementwise(vote, "=r", [], gl.int32, is_pure=False, pack=1) != 0


@jit
def _round_now(x, dtype: gl.constexpr):
    """x.to(dtype), where it stands: left to sink past a branch, it would keep all of x in registers."""
    if dtype == gl.float16:
        return gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.float16, False, 2)
    else:
        return gl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.bfloat16, False, 2
        )


@jit
def _weigh(scores, level, dtype: gl.constexpr, shape: gl.constexpr):
    weights = weights_at(scores, level, not shape.biased)
    return _round_now(weights, dtype), _lane_sums(weights)


@jit
def _attend(
    acc,
    level,
    channels,
    turns,
    work,
    tile,
    block,
    step,
    q_count,
    warpgroup: gl.constexpr,
    shape: gl.constexpr,
):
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
    _await_turn(turns, step, warpgroup, shape)
    pending_scores = _start_scores(q, keys, step, shape)
    _pass_turn(turns, warpgroup, shape)
    scores = warpgroup_mma_wait(0, [pending_scores])
    if shape.q_in_registers:
        release(queries, q_count)
    if not shape.v_in_k:
        release(keys, step)
    scores = _apply_options(scores, work, tile, rows, block, shape)
    level, decay = raise_level(scores, level, work.scoring.scale, not shape.biased)
    weights, totals = _weigh(scores, level, dtype, shape)
    block = next_block(work, tile, block + 1, shape)

    while block < tile.end_block:
        await_block(keys, step + 1)
        await_block(values, step)
        _await_turn(turns, step + 1, warpgroup, shape)
        pending_scores = _start_scores(q, keys, step + 1, shape)
        pending = _start_values(weights, values, step, acc)
        _pass_turn(turns, warpgroup, shape)
        scores = warpgroup_mma_wait(len(acc), [pending_scores])
        if not shape.v_in_k:
            release(keys, step + 1)
        scores = _apply_options(scores, work, tile, rows, block, shape)
        if not shape.late_wait:
            acc = _await_values(pending)
            release(values, step)
        weights, added = _weigh(scores, level, dtype, shape)
        outgrown = _any_in_warp_above(added, WEIGHT_LIMIT)
        if shape.late_wait:
            await_block(values, step)  # passes at once, but its branch stops ptxas hoisting the next wait
            acc = _await_values(pending)
            release(values, step)
        if outgrown:  # rare, so most steps need neither a maximum nor a rescale
            level, decay = raise_level(scores, level, work.scoring.scale, not shape.biased)
            weights, added = _weigh(scores, level, dtype, shape)
            totals *= _per_row(decay, totals)
            acc = [sums * _per_row(decay, sums) for sums in acc]
        totals += added
        step += 1
        block = next_block(work, tile, block + 1, shape)

    if not shape.q_in_registers:
        release(queries, q_count)
    await_block(values, step)
    acc = _await_values(_start_values(weights, values, step, acc))
    release(values, step)
    return acc, level, gl.convert_layout(gl.sum(totals, 1), decay.type.layout, assert_trivial=True), step + 1


@jit
def _store(acc, level, total, result, work, tile, warpgroup: gl.constexpr, shape: gl.constexpr):
    seqs, seq = work.seqs, tile.seq
    peak = natural_peak(level, work.scoring.scale, not shape.biased)
    factor, lse = finish(peak, total, result.sinks, tile.head)
    token = tile.first_token + 64 * warpgroup + _row_numbers(shape.block_k)
    lse_row = result.lse + (tile.batch * seqs.q_heads + tile.head) * seqs.q_len + seq.q_start
    gl.store(lse_row + token, lse, (token < seq.q_len) & given(result.lse))
    row = (tile.batch * seqs.q_len + seq.q_start + token) * seqs.q_heads + tile.head
    for i in gl.static_range(len(acc)):
        sums = acc[i]
        column = shape.v.edges[i] + gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))[None, :]
        pointers = result.out + _per_row(row, sums).to(gl.int64) * shape.v.dim + column
        out = (sums * _per_row(factor, sums)).to(result.out.dtype.element_ty)
        gl.store(pointers, out, (_per_row(token, sums) < seq.q_len) & (column < shape.v.dim))


@jit
def _zeros(columns: gl.constexpr):
    return gl.zeros([64, columns], gl.float32, product_layout(columns))


@jit
def consume(channels, turns, work, result, warpgroup: gl.constexpr, shape: gl.constexpr):
    step, q_count = gl.to_tensor(0), gl.to_tensor(warpgroup)
    for index in range(gl.program_id(0), tile_count(work), gl.num_programs(0)):
        tile = tile_at(work, index, shape)
        acc = ()
        for i in gl.static_range(len(shape.v.edges) - 1):
            acc += (_zeros(shape.v.edges[i + 1] - shape.v.edges[i]),)
        total = gl.zeros([64], gl.float32, gl.SliceLayout(1, product_layout(shape.block_k)))
        level = no_keys_yet(total)
        block = next_block(work, tile, tile.first_block, shape)
        if block < tile.end_block:
            acc, level, total, step = _attend(
                acc, level, channels, turns, work, tile, block, step, q_count, warpgroup, shape
            )
            q_count += shape.warpgroups
        _store(acc, level, total, result, work, tile, warpgroup, shape)
