"""How a tile begins, afresh or from a fix-up; and how it ends, with its results or in a fix-up."""

from typing import NamedTuple

from anyhead._kernels.common.arguments import (
    Value,
    columns,
    gain_at,
    result_rows,
    store_statistics,
    unless_lost,
)
from anyhead._kernels.common.arithmetic import given
from anyhead._kernels.common.layouts import per_row
from anyhead._kernels.common.scheduler.persistent import RAISED
from anyhead._kernels.common.scheduler.work_list import listed_place
from anyhead._kernels.common.sm90.wgmma import for_wide_stores, row_numbers
from anyhead._kernels.common.softmax import finalize, init_row_max, max_logit_of, row_max_at
from anyhead._kernels.fwd_sm90.eight_bits import with_values_restored
from anyhead._kernels.fwd_sm90.layout import UNBOUNDED, token_and_head
from anyhead._kernels.fwd_sm90.work_descriptor import NO_FIXUP, softmax_scale
from anyhead._runtime.gluon import barrier, gl, jit


class RowState(NamedTuple):
    acc_o: Value  # in parts
    row_sums: Value  # a part in each of a row's four threads
    row_max: Value


@jit
def _columns(acc_o, first: gl.constexpr):
    return first + gl.arange(0, acc_o.shape[1], gl.SliceLayout(0, acc_o.type.layout))[None, :]


@jit
def _output_row(tile, warpgroup, number, params, traits: gl.constexpr):
    """The row of the result that a tile's row goes to, and whether it exists."""
    token, head = token_and_head(tile, warpgroup, number, params, traits)
    row = (tile.batch * params.seqs.q_len + tile.seq.q_start + token) * params.seqs.q_heads + head
    return row.to(gl.int64), token < tile.seq.q_len


@jit
def _fixup(params, tile, number, warpgroup, traits: gl.constexpr):
    """The places of a warpgroup's rows, which of them exist, and a pointer to its flag."""
    place, own = (number - 1).to(gl.int64) * traits.warpgroups + warpgroup, row_numbers(traits.block_k)
    row, ok = _output_row(tile, warpgroup, own, params, traits)
    if traits.listed:
        token, head = token_and_head(tile, warpgroup, own, params, traits)
        places = listed_place(number - 1, tile.splits, token * params.seqs.q_heads + head)
    else:
        splits = params.scheduler.splits
        places = gl.where(splits > 1, row * splits + number - 1, place * 64 + own)
    return places, ok, params.fixups.flags + place


@jit
def _acc_at(fixups, places, like, first: gl.constexpr, traits: gl.constexpr):
    return per_row(fixups.acc_o + places * traits.v.dim, like) + _columns(like, first)


@jit
def _await_and_wipe(flag):
    """Each warp polls by itself. Triton would pass an atomic's result through shared memory."""
    load: gl.constexpr = "ld.acquire.gpu.b64 $0, [$1];"
    waiting = gl.to_tensor(True)
    while waiting:
        waiting = gl.inline_asm_elementwise(load, "=l,l,~{memory}", [flag], gl.int64, False, 1) != RAISED
    barrier()
    gl.store(flag, 0)


@jit
def begin_tile(like, params, tile, fixup_in, warpgroup, traits: gl.constexpr):
    acc_o = [gl.zeros_like(chunk) for chunk in like.acc_o]
    row_sums, row_max = gl.zeros_like(like.row_sums), init_row_max(gl.zeros_like(like.row_max.max_score))
    if fixup_in != NO_FIXUP:
        places, ok, flag = _fixup(params, tile, fixup_in, warpgroup, traits)
        if given(params.fixups.flags):
            _await_and_wipe(flag)
        acc_o = ()
        for i in gl.static_range(len(like.acc_o)):
            pointers = _acc_at(params.fixups, places, like.acc_o[i], traits.acc_edges[i], traits)
            acc_o += (gl.load(pointers, per_row(ok, pointers), other=0.0, cache_modifier=".cg"),)
        max_score, row_sum = [
            gl.load(params.fixups.stats + 2 * places + i, ok, other=0.0, cache_modifier=".cg") for i in (0, 1)
        ]
        row_max = row_max_at(
            max_score, softmax_scale(tile, params, traits), not traits.biased, traits.max_offset
        )
        row_sums += per_row(row_sum / 4, row_sums)
    return RowState(acc_o, row_sums, row_max)


@jit
def end_tile(state, result, params, tile, warpgroup, traits: gl.constexpr):
    acc_o, row_sums, row_max = state
    row_sum = gl.convert_layout(gl.sum(row_sums, 1), row_max.max_score.type.layout, assert_trivial=True)
    row_sum = unless_lost(row_sum, result, tile.seq)
    if tile.fixup_out == NO_FIXUP:
        if traits.eight_bits:
            acc_o = with_values_restored(acc_o, row_sum, params, tile, traits)
        _store(acc_o, row_sum, row_max, result, params, tile, warpgroup, traits)
    else:
        _store_fixup(acc_o, row_sum, row_max, params, tile, warpgroup, traits)


@jit
def _max_logit(row_max, params, tile, traits: gl.constexpr):
    """Merging the segments has made a logit of an invariant row's max already."""
    return max_logit_of(row_max, softmax_scale(tile, params, traits), not (traits.biased or traits.invariant))


@jit
def _store_fixup(acc_o, row_sum, row_max, params, tile, warpgroup, traits: gl.constexpr):
    fixups, max_score = params.fixups, row_max.max_score
    places, ok, flag = _fixup(params, tile, tile.fixup_out, warpgroup, traits)
    if traits.listed:  # `combine` takes logits
        max_score = _max_logit(row_max, params, tile, traits)
    elif (params.scheduler.splits > 1) & (params.segment.end == UNBOUNDED):
        max_score = _max_logit(row_max, params, tile, traits)
    for i in gl.static_range(len(acc_o)):
        gl.store(
            _acc_at(fixups, places, acc_o[i], traits.acc_edges[i], traits), acc_o[i], per_row(ok, acc_o[i])
        )
    gl.store(fixups.stats + 2 * places, max_score, ok)
    gl.store(fixups.stats + 2 * places + 1, row_sum, ok)
    if given(fixups.flags):
        barrier()
        gl.atomic_xchg(flag, RAISED, sem="release")


@jit
def _store(acc_o, row_sum, row_max, result, params, tile, warpgroup, traits: gl.constexpr):
    seqs, seq = params.seqs, tile.seq
    if given(result.sinks) | given(result.lse):
        max_score = _max_logit(row_max, params, tile, traits)
        tokens, heads = token_and_head(tile, warpgroup, row_numbers(traits.block_k), params, traits)
        factor, lse = finalize(max_score, row_sum, result.sinks, heads)
        lse_row = result.lse + (tile.batch * seqs.q_heads + heads) * seqs.q_len + seq.q_start
        store_statistics(result, lse_row + tokens, lse, max_score, row_sum, tokens < seq.q_len)
    else:
        factor = 1 / gl.where(row_sum == 0, 1.0, row_sum)
    tokens, heads = token_and_head(tile, warpgroup, row_numbers(traits.block_k), params, traits)
    factor *= gain_at(result, heads, tokens < seq.q_len)
    for i in gl.static_range(len(acc_o)):
        out = for_wide_stores((acc_o[i] * per_row(factor, acc_o[i])).to(result.out.data.dtype.element_ty))
        number = gl.arange(0, 64, gl.SliceLayout(1, out.type.layout))[:, None]
        row, ok = _output_row(tile, warpgroup, number, params, traits)
        token, head = token_and_head(tile, warpgroup, number, params, traits)
        starts = result_rows(result.out, row, tile.batch, seq.q_start + token, head, traits.v.dim)
        gl.store(starts + columns(result.out, _columns(out, traits.acc_edges[i])), out, ok)
