"""What the backward passes in Gluon share. A CTA holds some queries or keys, and the others stream past."""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import given
from anyhead._kernels.common.backward.statistics import (
    RowSums,
    faults_in,
    finish_rows,
    key_unit_at,
    load_statistics,
    row_places,
    row_units,
)
from anyhead._kernels.common.backward.units import inverse, p_unit
from anyhead._kernels.common.block_range import key_blocks, query_blocks
from anyhead._kernels.common.layouts import own_and_constant, per_row, range_along
from anyhead._kernels.common.scheduler.tiles import (
    TileGrid,
    find_key_tile,
    find_query_tile,
    in_sections,
    key_grid,
    query_grid,
    tile_coords,
)
from anyhead._kernels.common.score_options import Coords, apply_score_options
from anyhead._runtime.gluon import gl, jit
from anyhead._spec.call import UNBOUNDED, Call
from anyhead._spec.chunks import cdiv
from anyhead._spec.plan import BackwardPlan

_WAVES_OF_A_SECTION = 4  # at least: a causal head's longest tile is twice the mean, and must not end alone
_TILES_IN_STEP = 8  # of one head, at most. Where they add to dQ in turn, each starts later than the last


class Pair(NamedTuple):
    """Something for Q or K, and for dO or V."""

    k: Value
    v: Value


class HeadRows(NamedTuple):
    """One head of one sequence."""

    batch: Value
    head: Value
    start: Value
    length: Value


class BwdWork(NamedTuple):
    seq: Value
    held: Value
    first_row: Value
    streamed: Value  # the first of `heads` heads
    heads: Value
    steps: Value  # a BlockRange


def pass_grid(call: Call, plan: BackwardPlan, which: str) -> TileGrid:
    rows, width = plan.config_of(which).block_q, call.k.dim + call.v.dim
    if which == "q":
        grid, streamed, sharers = query_grid(call, call.q.shape[2], 1, rows), call.k.length, call.group
    else:
        grid, streamed, sharers = key_grid(call, rows), call.group * call.q.shape[1], 1
    least = cdiv(_WAVES_OF_A_SECTION * plan.processors, grid.tiles) if call.right < UNBOUNDED else 1
    if which == "qkv":
        streamed = streamed if call.packing is None else cdiv(streamed, call.batch)
        return in_sections(grid, 4 * streamed * width, 1, max(least, plan.processors // _TILES_IN_STEP))
    if call.right == UNBOUNDED or call.packing is not None:
        return grid._replace(section=1)
    return in_sections(grid, 2 * streamed * width, sharers, least)


@jit
def find_work(seqs, scoring, grid, index, rows: gl.constexpr, step: gl.constexpr, of_q: gl.constexpr):
    """A head's longest tiles come first under a causal mask: its last queries, or its first keys."""
    batch, head, _, tile = tile_coords(grid, index)
    if of_q:
        seq, token = find_query_tile(seqs, batch, grid.tiles - 1 - tile, 1, rows)
        steps = key_blocks(seq, token, gl.minimum(token + rows, seq.q_len) - 1, scoring, step)
        keys = HeadRows(seq.index, head // seqs.group, seq.kv_start, seq.kv_len)
        return BwdWork(seq, HeadRows(batch, head, seq.q_start, seq.q_len), token, keys, head * 0 + 1, steps)
    else:
        seq, key = find_key_tile(seqs, batch, tile, rows)
        queries = HeadRows(
            gl.where(given(seqs.q_starts), 0, batch), head * seqs.group, seq.q_start, seq.q_len
        )
        steps = query_blocks(seq, key, scoring, step, rows)
        return BwdWork(seq, HeadRows(batch, head, seq.kv_start, seq.kv_len), key, queries, seqs.group, steps)


@jit
def row_starts(tensor, rows, head, row):
    start = tensor.data + rows.batch * tensor.batch_stride + head * tensor.head_stride
    return start + (rows.start + row) * tensor.token_stride


@jit
def within_window(scores, seq, row, origin, scoring, at_edge, of_q: gl.constexpr):
    own, rest = own_and_constant(range_along(scores, 1))
    at = Coords(seq, row, seq.index, row, (origin + own)[None, :], rest[None, :], origin)
    return apply_score_options(scores, None, scoring, at, False, None, False, None, at_edge, not of_q)


@jit
def query_statistics(statistics, seqs, work, head, token, k_unit, dtype: gl.constexpr):
    """Of queries that stream past: the shift and the factor of P in its unit, and the delta in that of dS."""
    places = row_places(seqs, work.streamed.batch, work.seq, token, head)
    shift, factor, delta, correction = load_statistics(statistics, places, token < work.streamed.length)
    return shift, factor * (1 / p_unit(dtype)), (delta + correction) * inverse(k_unit * (1 / p_unit(dtype)))


@jit
def finish_queries(
    acc, lane_sums, lse, shift, delta, token, rows, seq, seqs, statistics, dtype: gl.constexpr
):
    """As `finish_rows`. `lane_sums` are the threads' parts of the first three of `RowSums`."""
    head, fault = rows.head, gl.zeros_like(lse)
    places, ok = row_places(seqs, rows.batch, seq, token, head), token < seq.q_len
    for i in gl.static_range(len(acc)):
        fault += gl.convert_layout(faults_in(acc[i]), lse.type.layout, assert_trivial=True)
    found = [gl.convert_layout(gl.sum(x, 1), lse.type.layout, assert_trivial=True) for x in lane_sums]
    sums = RowSums(found[0], found[1], found[2], fault)
    units = (
        row_units(statistics, places, ok, dtype),
        key_unit_at(statistics, seqs, rows.batch, seq, head),
    )
    return finish_rows(statistics, places, ok, True, head, lse, shift, delta, sums, *units, dtype)


@jit
def store_gradient(acc, factor, to, rows, row, dim: gl.constexpr):
    starts, first = row_starts(to, rows, rows.head, row), 0
    for i in gl.static_range(len(acc)):
        column = first + range_along(acc[i], 1)[None, :]
        gl.store(
            per_row(starts, acc[i]) + column,
            (acc[i] * per_row(factor, acc[i])).to(to.data.dtype.element_ty),
            per_row(row < rows.length, acc[i]) & (column < dim),
        )
        first += acc[i].shape[1]
