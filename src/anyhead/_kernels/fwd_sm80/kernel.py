"""Attention for one tile of packed rows, on mma.sync or in scalar fp32, with any option, format and layout.

Warp roles
    All warps do alike, each with 16 or 32 rows of its own. A wide head's columns are shared among `teams`.

Buffers
    one each    a block of K, and one of V; or two of K, if V lies within it
    if needed   the part of Q that has no registers; the teams' scores; P, for scalar products

Who waits for whom
    The warps meet when K has arrived, which frees V's buffer, and when V has arrived, which frees K's. So
    V's load runs under Q·K and the softmax, and the next K's under P·V. No CTA waits for another.
"""

from anyhead._kernels.common.arguments import mask_rows
from anyhead._kernels.common.arithmetic import anchored
from anyhead._kernels.common.block_range import Walk, is_at_edge, shared_kinds, walk_from, walk_on
from anyhead._kernels.common.dropout import row_seeds
from anyhead._kernels.common.eight_bits import factors_of_tile
from anyhead._kernels.common.kv_cache import find_key_list
from anyhead._kernels.common.lanes import lane_layout, lanes
from anyhead._kernels.common.layouts import along_rows, per_row, range_along
from anyhead._kernels.common.lazy_softmax import any_above, exceeds_row_max, lane_sums
from anyhead._kernels.common.pack_gqa import (
    blocks_to_visit,
    find_packed_tile,
    rows_of,
    store_rows,
)
from anyhead._kernels.common.page_tables import lacks_pages
from anyhead._kernels.common.pdl import pdl_launch_dependents
from anyhead._kernels.common.pipeline.cp_async import await_all_copies
from anyhead._kernels.common.scheduler.split_kv import MAX_BALANCED
from anyhead._kernels.common.sm80.loads import await_blocks, end_load, own_shared_start
from anyhead._kernels.common.sm80.products import (
    accumulate,
    fragment_layout,
    in_one_layout,
    zero_chunks,
    zeros,
)
from anyhead._kernels.common.sm80.scalar_products import accumulate_scalars, true_columns
from anyhead._kernels.common.softmax import init_row_max, max_logit_of
from anyhead._kernels.fwd_sm80.layout import Sm80Inputs
from anyhead._kernels.fwd_sm80.loads import begin_block, load_queries
from anyhead._kernels.fwd_sm80.probabilities import any_probabilities, early_entries, usual_probabilities
from anyhead._kernels.fwd_sm80.teams import own_team
from anyhead._runtime.gluon import gl, jit


@jit
def _walk_on(walk, mask, tile, group, end, traits: gl.constexpr):
    if traits.masked and not traits.gathered:
        tokens, heads = (
            (tile.first_token, tile.last_token),
            (tile.kv_head * group, tile.kv_head * group + group - 1),
        )
        return walk_on(
            walk, shared_kinds, (mask, tile.seq, tokens, heads, end), end, lanes(traits.warps.count), traits
        )
    else:
        return Walk(walk.unread, gl.to_tensor(traits.masked), walk.live, walk.partial, walk.unread + 1)


@jit
def _no_probabilities(traits: gl.constexpr):
    warps: gl.constexpr = traits.warps
    fragment = gl.zeros([warps.count * warps.rows // 8, 64], gl.int32, fragment_layout(warps))
    return () if traits.is_scalar else (fragment,) * (traits.block_k // 16)


@jit
def _with_raised_max(state, q, k_at, inputs, tile, block, reasons, traits: gl.constexpr):
    """P, each thread's part of its row sums, and the state before them under the new row max."""
    acc_o, row_max, row_sums = state
    p, added, row_max, rescale = any_probabilities(q, k_at, row_max, inputs, tile, block, *reasons, traits)
    if any_above(1 - rescale, 0.0, traits.warps.rows // 8):
        acc_o = [chunk * per_row(rescale, chunk) for chunk in acc_o]
    return p, added, (acc_o, row_max, row_sums * per_row(rescale, row_sums))


@jit
def _mainloop(
    q, inputs, tile, group, blocks, walk, traits: gl.constexpr, load_k: gl.constexpr, load_v: gl.constexpr
):
    """`walk` is at the first block, and the load of its K has begun."""
    warps: gl.constexpr = traits.warps
    k_stream: gl.constexpr = traits.k
    v_stream: gl.constexpr = traits.v
    acc_o, row_sums = zero_chunks(traits.v_columns, warps), lane_sums(zeros(traits.block_k, warps))
    row_max = init_row_max(gl.zeros_like(inputs.rows.token, dtype=gl.float32))
    is_lacking = traits.gathered or lacks_pages(inputs.tables, tile.seq, blocks, traits.block_k)
    k_at, v_at, has_max = inputs.smem, inputs.smem + traits.v_start, gl.to_tensor(False)
    while walk.block < blocks.end:
        block, is_partial = walk.block, walk.is_partial
        walk = _walk_on(walk, inputs.mask, tile, group, blocks.end, traits)
        following = walk.block
        entries = early_entries(inputs, tile, block, is_partial, traits) if traits.reads_mask_early else ()
        await_blocks(warps)
        if traits.v_in_k:
            deferred = begin_block(
                v_at, inputs, tile, following, following < blocks.end, False, traits, load_k
            )
        else:
            deferred = begin_block(v_at, inputs, tile, block, True, True, traits, load_v)

        state, reasons = (
            (acc_o, row_max, row_sums),
            (is_partial, is_at_edge(blocks, block), is_lacking, entries),
        )
        if traits.is_lazy:
            p, added = _no_probabilities(traits), row_sums
            is_usual = has_max & ~(reasons[0] | reasons[1] | reasons[2])
            if is_usual:
                p, added = usual_probabilities(q, k_at, row_max, inputs, tile, block, traits)
                is_usual = not exceeds_row_max(
                    added, warps.dtype, traits.biased, traits.block_k, warps.rows // 8
                )
            if not traits.v_in_k:  # before the rare path, which needs the registers
                end_load(v_at, deferred, v_stream)
            if not is_usual:
                p, added, state = _with_raised_max(state, q, k_at, inputs, tile, block, reasons, traits)
        else:
            p, added, state = _with_raised_max(state, q, k_at, inputs, tile, block, reasons, traits)
            if not traits.v_in_k:
                end_load(v_at, deferred, v_stream)
        acc_o, row_max, row_sums = state[0], state[1], state[2] + added

        if traits.v_in_k:
            k_at, v_at = v_at, k_at
        else:
            await_blocks(warps)
            deferred = begin_block(
                k_at, inputs, tile, following, following < blocks.end, False, traits, load_k
            )
        if traits.is_scalar:
            shared_p = inputs.smem + traits.exchange_start
            acc_o = accumulate_scalars(
                acc_o, shared_p, v_at, traits.block_k, v_stream.pitch, traits.two_levels
            )
        else:
            start = v_at + inputs.team * (2 * traits.v_columns)
            acc_o = accumulate(acc_o, p, start, v_stream.pitch, warps, traits.two_levels)
        end_load(k_at, deferred, k_stream)
        has_max = gl.to_tensor(True)
    return acc_o, row_max, gl.sum(row_sums, 1)


@jit
def fwd_sm80(
    q, k, v, seqs, scoring, tables, mask, selection, dropout, output, grid,
    traits: gl.constexpr, load_k: gl.constexpr, load_v: gl.constexpr,
):  # fmt: skip
    warps: gl.constexpr = traits.warps
    k_stream: gl.constexpr = traits.k
    sequence, lane = gl.arange(0, MAX_BALANCED, lane_layout(warps.count)), lanes(warps.count)
    tile = find_packed_tile(
        seqs, scoring, k.scales, output, grid, sequence, lane, traits.block_q, traits.block_k, traits.pdl
    )
    if tile.first_token >= tile.seq.q_len:
        return
    blocks = blocks_to_visit(tile, selection, scoring, traits.block_k)
    key_list = find_key_list(selection, tile.seq, tile.first_token) if traits.gathered else None
    rows = rows_of(tile, seqs, grid, range_along(zeros(traits.block_k, warps), 0) % traits.block_q)
    seeds = row_seeds(dropout, seqs, tile.batch, tile.seq, rows.token, rows.head) if traits.drops else None
    smem, team = own_shared_start(traits.own_shared), own_team(traits)
    entries = mask_rows(mask, tile.seq, rows.token, rows.head) if traits.reads_mask_early else None
    factors = factors_of_tile(scoring.codes, seqs, tile, rows) if traits.eight_bits else None
    inputs = Sm80Inputs(
        k, v, tables, scoring, mask, entries, key_list, rows, dropout, seeds, factors, smem, team
    )

    first = _walk_on(walk_from(blocks.first), mask, tile, seqs.group, blocks.end, traits)
    deferred = begin_block(smem, inputs, tile, first.block, first.block < blocks.end, False, traits, load_k)
    held = load_queries(q, inputs, tile, seqs, grid, traits)
    end_load(smem, deferred, k_stream)
    acc_o, row_max, row_sum = _mainloop(held, inputs, tile, seqs.group, blocks, first, traits, load_k, load_v)
    if not warps.before_sm80:
        await_all_copies()
    pdl_launch_dependents(traits.pdl)

    acc_o, places = in_one_layout(acc_o, team * traits.v_columns, warps)
    if traits.is_scalar:
        places = [true_columns(column, traits.v_columns) for column in places]
    max_score, row_sum = [
        along_rows(x, acc_o[0]) for x in (max_logit_of(row_max, tile.scale, not traits.biased), row_sum)
    ]
    rows = rows_of(tile, seqs, grid, anchored(0) + range_along(acc_o[0], 0) % traits.block_q)
    store_rows(acc_o, places, max_score, row_sum, team == 0, tile, rows, seqs, output, traits.v.dim)
