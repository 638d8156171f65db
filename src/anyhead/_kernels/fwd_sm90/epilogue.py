"""How a tile begins and ends: afresh and with its results, or with a handover between two programs."""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.sequences import given
from anyhead._kernels.common.sm90.wgmma import per_row, row_numbers
from anyhead._kernels.common.softmax import finish, level_at, natural_peak, no_keys_yet
from anyhead._kernels.fwd_sm90.tiles import RAISED, UNBOUNDED, token_and_head
from anyhead._kernels.fwd_sm90.work_descriptor import WHOLE
from anyhead._runtime.gluon import barrier, constexpr_function, gl, jit


class Handovers(NamedTuple):
    """Laid out like `shares.Partials`, whose place they take when the keys are split."""

    sums: Value  # (handovers, rows of a tile, V's width)
    levels: Value  # (handovers, rows of a tile, 2): the peak and the total
    flags: Value  # (handovers, warpgroups)


class Progress(NamedTuple):
    sums: Value  # in parts
    totals: Value  # of the weights, in four parts
    level: Value


@constexpr_function
def _adjacent(count: int, columns: int):
    """A product's layout, but with 4 or 8 adjacent columns in each thread in place of 2."""
    lanes = [8, 4] if count == 4 else [8, 16]
    registers = [[0, 2**bit] for bit in range(columns.bit_length() - 1) if 2**bit not in lanes] + [[8, 0]]
    threads = [[0, lanes[0]], [0, lanes[1]], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, threads, [[16, 0], [32, 0]], [], [64, columns])


@jit
def _columns(sums, first: gl.constexpr):
    return first + gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))[None, :]


@jit
def _output_row(tile, number, work):
    """Of a tile's row; and whether it exists."""
    token, head = token_and_head(tile, number, work.schedule)
    row = (tile.batch * work.seqs.q_len + tile.seq.q_start + token) * work.seqs.q_heads + head
    return row.to(gl.int64), token < tile.seq.q_len


@jit
def _handover(work, tile, number, warpgroup, shape: gl.constexpr):
    """The places of a warpgroup's rows, which of them exist, and a pointer to its flag."""
    place, splits = (number - 1).to(gl.int64) * shape.warpgroups + warpgroup, work.schedule.splits
    row, ok = _output_row(tile, 64 * warpgroup + row_numbers(shape.block_k), work)
    places = gl.where(splits > 1, row * splits + number - 1, place * 64 + row_numbers(shape.block_k))
    return places, ok, work.handovers.flags + place


@jit
def _sums_at(handovers, places, like, first: gl.constexpr, shape: gl.constexpr):
    return per_row(handovers.sums + places * shape.v.dim, like) + _columns(like, first)


@jit
def _await_and_wipe(flag):
    """Each warp reads it by itself: an atomic's result would go round through shared memory."""
    load: gl.constexpr = "ld.acquire.gpu.b64 $0, [$1];"
    waiting = gl.to_tensor(True)
    while waiting:
        waiting = gl.inline_asm_elementwise(load, "=l,l,~{memory}", [flag], gl.int64, False, 1) != RAISED
    barrier()
    gl.store(flag, 0)


@jit
def begin_tile(like, work, tile, takes_over, warpgroup, shape: gl.constexpr):
    sums = [gl.zeros_like(chunk) for chunk in like.sums]
    totals, level = gl.zeros_like(like.totals), no_keys_yet(gl.zeros_like(like.level.peak))
    if takes_over != WHOLE:
        places, ok, flag = _handover(work, tile, takes_over, warpgroup, shape)
        if given(work.handovers.flags):
            _await_and_wipe(flag)
        sums = ()
        for i in gl.static_range(len(like.sums)):
            pointers = _sums_at(work.handovers, places, like.sums[i], shape.sum_edges[i], shape)
            sums += (gl.load(pointers, per_row(ok, pointers), other=0.0, cache_modifier=".cg"),)
        peak, total = [
            gl.load(work.handovers.levels + 2 * places + i, ok, other=0.0, cache_modifier=".cg")
            for i in (0, 1)
        ]
        level = level_at(peak, work.scoring.scale, not shape.biased, shape.lift)
        totals += per_row(total / 4, totals)
    return Progress(sums, totals, level)


@jit
def end_tile(progress, result, work, tile, warpgroup, shape: gl.constexpr):
    sums, totals, level = progress
    total = gl.convert_layout(gl.sum(totals, 1), level.peak.type.layout, assert_trivial=True)
    if tile.hands_over == WHOLE:
        _store(sums, total, level, result, work, tile, warpgroup, shape)
    else:
        _hand_over(sums, total, level, work, tile, warpgroup, shape)


@jit
def _hand_over(sums, total, level, work, tile, warpgroup, shape: gl.constexpr):
    handovers, peak = work.handovers, level.peak
    places, ok, flag = _handover(work, tile, tile.hands_over, warpgroup, shape)
    if (work.schedule.splits > 1) & (work.segment.end == UNBOUNDED):  # for the join
        peak = natural_peak(level, work.scoring.scale, not shape.biased)
    for i in gl.static_range(len(sums)):
        gl.store(
            _sums_at(handovers, places, sums[i], shape.sum_edges[i], shape), sums[i], per_row(ok, sums[i])
        )
    gl.store(handovers.levels + 2 * places, peak, ok)
    gl.store(handovers.levels + 2 * places + 1, total, ok)
    if given(handovers.flags):
        barrier()
        gl.atomic_xchg(flag, RAISED, sem="release")


@jit
def _store(sums, total, level, result, work, tile, warpgroup, shape: gl.constexpr):
    seqs, seq = work.seqs, tile.seq
    if given(result.sinks) | given(result.lse):
        peak = natural_peak(level, work.scoring.scale, not shape.biased)
        tokens, heads = token_and_head(tile, 64 * warpgroup + row_numbers(shape.block_k), work.schedule)
        factor, lse = finish(peak, total, result.sinks, heads)
        lse_row = result.lse + (tile.batch * seqs.q_heads + heads) * seqs.q_len + seq.q_start
        gl.store(lse_row + tokens, lse, (tokens < seq.q_len) & given(result.lse))
    else:
        factor = 1 / gl.where(total == 0, 1.0, total)
    factor *= result.gain
    for i in gl.static_range(len(sums)):
        out = (sums[i] * per_row(factor, sums[i])).to(result.out.dtype.element_ty)
        if out.shape[1] >= 16:  # wide stores; in two steps, since Triton shuffles only for a single swap
            out = gl.convert_layout(out, _adjacent(4, out.shape[1]))
        if out.shape[1] >= 32:
            out = gl.convert_layout(out, _adjacent(8, out.shape[1]))
        number = 64 * warpgroup + gl.arange(0, 64, gl.SliceLayout(1, out.type.layout))[:, None]
        row, ok = _output_row(tile, number, work)
        gl.store(result.out + row * shape.v.dim + _columns(out, shape.sum_edges[i]), out, ok)
