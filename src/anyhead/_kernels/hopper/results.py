"""How a tile begins and ends: afresh and with its results, or with a handover between two programs."""

from typing import NamedTuple

from anyhead._kernels.arguments import Value
from anyhead._kernels.gluon import barrier, constexpr_function, gl, jit
from anyhead._kernels.hopper.orders import WHOLE
from anyhead._kernels.hopper.products import per_row, row_numbers
from anyhead._kernels.hopper.tiles import RAISED, token_and_head
from anyhead._kernels.parts.sequences import given
from anyhead._kernels.parts.softmax import Level, finish, natural_peak, no_keys_yet

STATISTICS = gl.constexpr(8)  # columns after a row's sums, for its peak, shift and total


class Handovers(NamedTuple):
    rows: Value  # (handovers, rows of a tile, V's width + STATISTICS)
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
def _handover(handovers, number, warpgroup, shape: gl.constexpr):
    """Pointers to a warpgroup's rows, and to its flag."""
    place = (number - 1).to(gl.int64) * shape.warpgroups + warpgroup
    width: gl.constexpr = shape.v.dim + STATISTICS
    return handovers.rows + (place * 64 + row_numbers(shape.block_k)) * width, handovers.flags + place


@jit
def begin_tile(like, work, takes_over, warpgroup, shape: gl.constexpr):
    sums = [gl.zeros_like(chunk) for chunk in like.sums]
    totals, level = gl.zeros_like(like.totals), no_keys_yet(gl.zeros_like(like.level.peak))
    if takes_over != WHOLE:
        rows, flag = _handover(work.handovers, takes_over, warpgroup, shape)
        waiting = given(work.handovers.flags)
        while waiting:
            waiting = gl.atomic_xchg(flag, 0, sem="acquire") != RAISED
        sums = ()
        for i in gl.static_range(len(like.sums)):
            pointers = per_row(rows, like.sums[i]) + _columns(like.sums[i], shape.sum_edges[i])
            sums += (gl.load(pointers, cache_modifier=".cg"),)
        peak, shift, total = [gl.load(rows + shape.v.dim + i, cache_modifier=".cg") for i in (0, 1, 2)]
        level = Level(peak, level.gain, shift)
        totals += per_row(total / 4, totals)
    return Progress(sums, totals, level)


@jit
def end_tile(progress, result, work, tile, warpgroup, shape: gl.constexpr):
    sums, totals, level = progress
    total = gl.convert_layout(gl.sum(totals, 1), level.peak.type.layout, assert_trivial=True)
    if tile.hands_over == WHOLE:
        _store(sums, total, level, result, work, tile, warpgroup, shape)
    else:
        rows, flag = _handover(work.handovers, tile.hands_over, warpgroup, shape)
        for i in gl.static_range(len(sums)):
            gl.store(per_row(rows, sums[i]) + _columns(sums[i], shape.sum_edges[i]), sums[i])
        for i in gl.static_range(3):
            gl.store(rows + shape.v.dim + i, (level.peak, level.shift, total)[i])
        if given(work.handovers.flags):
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
    for i in gl.static_range(len(sums)):
        out = (sums[i] * per_row(factor, sums[i])).to(result.out.dtype.element_ty)
        if out.shape[1] >= 16:  # wide stores; in two steps, since Triton shuffles only for a single swap
            out = gl.convert_layout(out, _adjacent(4, out.shape[1]))
        if out.shape[1] >= 32:
            out = gl.convert_layout(out, _adjacent(8, out.shape[1]))
        number = 64 * warpgroup + gl.arange(0, 64, gl.SliceLayout(1, out.type.layout))[:, None]
        token, head = token_and_head(tile, number, work.schedule)
        row = (tile.batch * seqs.q_len + seq.q_start + token) * seqs.q_heads + head
        gl.store(
            result.out + row.to(gl.int64) * shape.v.dim + _columns(out, shape.sum_edges[i]),
            out,
            token < seq.q_len,
        )
