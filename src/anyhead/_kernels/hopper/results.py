"""How a tile begins and ends: afresh and with its results, or with a handover between two programs."""

from typing import NamedTuple

from anyhead._kernels.arguments import Value
from anyhead._kernels.hopper.gluon import barrier, constexpr_function, gl, jit
from anyhead._kernels.hopper.orders import WHOLE
from anyhead._kernels.hopper.products import per_row, row_numbers
from anyhead._kernels.parts.sequences import given
from anyhead._kernels.parts.softmax import Level, finish, natural_peak, no_keys_yet

# Flags lie in memory that nobody has cleared. So a raised one holds 64 random bits, and its reader wipes it.
_RAISED = gl.constexpr(0x7FF5_9C3A_7FD1_E64B)
STATISTICS = gl.constexpr(8)  # columns after a row's sums, for its peak, shift and total


class Handovers(NamedTuple):
    rows: Value  # (handovers, rows of a tile, V's width + STATISTICS)
    flags: Value  # (handovers, warpgroups)


class Progress(NamedTuple):
    sums: Value  # a matrix for each chunk of V
    totals: Value  # of the weights, in four parts
    level: Value


@constexpr_function
def wide_layout(columns: int):
    """Sixteen bytes of a row in each thread. Each warp keeps the rows that it has."""
    registers = [[0, 1], [0, 2], [0, 4], [8, 0]] + [[0, 2**bit] for bit in range(5, columns.bit_length() - 1)]
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@jit
def _columns(sums, first: gl.constexpr):
    return first + gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))[None, :]


@jit
def _handover(handovers, number, warpgroup, shape: gl.constexpr):
    """Pointers to a warpgroup's rows, and to its flag."""
    place = (number - 1).to(gl.int64) * shape.warpgroups + warpgroup
    width: gl.constexpr = shape.v.edges[-1] + STATISTICS
    return handovers.rows + (place * 64 + row_numbers(shape.block_k)) * width, handovers.flags + place


@jit
def begin_tile(like, work, takes_over, warpgroup, shape: gl.constexpr):
    sums = [gl.zeros_like(chunk) for chunk in like.sums]
    totals, level = gl.zeros_like(like.totals), no_keys_yet(gl.zeros_like(like.level.peak))
    if takes_over != WHOLE:
        rows, flag = _handover(work.handovers, takes_over, warpgroup, shape)
        waiting = given(work.handovers.flags)
        while waiting:
            waiting = gl.atomic_xchg(flag, 0, sem="acquire") != _RAISED
        sums = ()
        for i in gl.static_range(len(like.sums)):
            pointers = per_row(rows, like.sums[i]) + _columns(like.sums[i], shape.v.edges[i])
            sums += (gl.load(pointers, cache_modifier=".cg"),)
        peak, shift, total = [gl.load(rows + shape.v.edges[-1] + i, cache_modifier=".cg") for i in (0, 1, 2)]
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
            gl.store(per_row(rows, sums[i]) + _columns(sums[i], shape.v.edges[i]), sums[i])
        for i in gl.static_range(3):
            gl.store(rows + shape.v.edges[-1] + i, (level.peak, level.shift, total)[i])
        if given(work.handovers.flags):
            barrier()
            gl.atomic_xchg(flag, _RAISED, sem="release")


@jit
def _store(sums, total, level, result, work, tile, warpgroup, shape: gl.constexpr):
    seqs, seq = work.seqs, tile.seq
    peak = natural_peak(level, work.scoring.scale, not shape.biased)
    factor, lse = finish(peak, total, result.sinks, tile.head)
    first_token = tile.first_token + 64 * warpgroup
    token = first_token + row_numbers(shape.block_k)
    lse_row = result.lse + (tile.batch * seqs.q_heads + tile.head) * seqs.q_len + seq.q_start
    gl.store(lse_row + token, lse, (token < seq.q_len) & given(result.lse))
    for i in gl.static_range(len(sums)):
        out = (sums[i] * per_row(factor, sums[i])).to(result.out.dtype.element_ty)
        if shape.wide_store and out.shape[1] >= 32:
            out = gl.convert_layout(out, wide_layout(out.shape[1]))
        token = first_token + gl.arange(0, 64, gl.SliceLayout(1, out.type.layout))[:, None]
        row = (tile.batch * seqs.q_len + seq.q_start + token) * seqs.q_heads + tile.head
        column = _columns(out, shape.v.edges[i])
        pointers = result.out + row.to(gl.int64) * shape.v.dim + column
        gl.store(pointers, out, (token < seq.q_len) & (column < shape.v.dim))
