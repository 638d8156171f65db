"""From a block of K in shared memory to P, as the fragments that P·V takes."""

from anyhead._kernels.common.dropout import is_kept
from anyhead._kernels.common.eight_bits import KEYS_OF_A_BLOCK
from anyhead._kernels.common.layouts import own_and_constant, range_along
from anyhead._kernels.common.lazy_softmax import lane_sums
from anyhead._kernels.common.page_tables import without_missing_keys
from anyhead._kernels.common.quads import quad_lanes, scaled_by_quads
from anyhead._kernels.common.score_options import (
    Coords,
    already_read,
    apply_score_options,
    entries_in,
    load_entries,
)
from anyhead._kernels.common.sm80.products import multiply_rows, rounded_fragments, zeros
from anyhead._kernels.common.sm80.scalar_products import multiply_scalars, share_rows
from anyhead._kernels.common.softmax import probabilities, update_row_max
from anyhead._kernels.fwd_sm80.loads import keys_at
from anyhead._kernels.fwd_sm80.teams import over_teams
from anyhead._runtime.gluon import gl, jit


@jit
def _scores(q, k_at, inputs, block, traits: gl.constexpr):
    warps: gl.constexpr = traits.warps
    start = k_at + inputs.team * (2 * traits.k_columns)
    if traits.eight_bits:
        of_queries, shifts, of_keys = inputs.factors
        lanes = quad_lanes(zeros(traits.block_k, warps))
        scales = gl.load(of_keys + block * traits.block_k // KEYS_OF_A_BLOCK * 4 + lanes)
    if traits.is_scalar:
        scores = multiply_scalars(q, start, traits.block_k, traits.k_columns, traits.k.pitch, warps)
    else:
        scores = multiply_rows(
            q, start, traits.block_k, traits.k_columns, traits.k.pitch, warps, traits.eight_bits
        )
    if traits.teams > 1:
        scores = over_teams(scores, inputs.smem + traits.exchange_start, traits)
    if traits.eight_bits:
        scores = scaled_by_quads(scores, of_queries, scales, shifts)
    return scores


@jit
def _coords(inputs, tile, block, traits: gl.constexpr):
    """Also which of the keys the tile sees."""
    warps: gl.constexpr = traits.warps
    rows, origin, column = inputs.rows, block * traits.block_k, range_along(zeros(traits.block_k, warps), 1)
    _, step, ok = keys_at(inputs, tile, origin, column, traits)
    if traits.gathered:
        return Coords(
            tile.seq, rows.token, rows.head, step, origin * 0, gl.where(ok, step, -1)[None, :], origin
        ), ok
    else:
        own, rest = own_and_constant(column)
        return Coords(
            tile.seq, rows.token, rows.head, origin + column, (origin + own)[None, :], rest[None, :], origin
        ), ok


@jit
def _is_in_mask(mask, key, ok, traits: gl.constexpr):
    """A bound that follows the window would keep the loads from being wide."""
    return (ok if traits.gathered else True) & (key < mask.keys.to(gl.int32))


@jit
def _read_mask(source, at):
    return load_entries(source[0], at, source[1])


@jit
def _as_fragments(logits, key, row_max, inputs, traits: gl.constexpr):
    """P, unless it goes through shared memory; and each thread's part of its row sums."""
    warps: gl.constexpr = traits.warps
    p = probabilities(logits, row_max, not traits.biased)
    sums = lane_sums(p)
    if traits.drops:
        p = gl.where(
            is_kept(inputs.dropout, inputs.seeds[0][:, None], inputs.seeds[1][:, None], key[None, :]), p, 0.0
        )
    if traits.is_scalar:
        share_rows(p, inputs.smem + traits.exchange_start)
        return (), sums
    else:
        return rounded_fragments(p, warps), sums


@jit
def usual_probabilities(q, k_at, row_max, inputs, tile, block, traits: gl.constexpr):
    """Of a block that nothing hides, under the row max as it is."""
    scores = _scores(q, k_at, inputs, block, traits)
    at, _ = _coords(inputs, tile, block, traits)
    logits = apply_score_options(
        scores, tile.scale, inputs.scoring, at, traits.biased, None, False, None, False
    )
    return _as_fragments(logits, at.key, row_max, inputs, traits)


@jit
def early_entries(inputs, tile, block, is_partial, traits: gl.constexpr):
    at, ok = _coords(inputs, tile, block, traits)
    return entries_in(
        inputs.mask_rows, inputs.mask, at.key, _is_in_mask(inputs.mask, at.key, ok, traits) & is_partial
    )


@jit
def any_probabilities(
    q, k_at, row_max, inputs, tile, block, is_partial, at_edge, lacks_pages, entries, traits: gl.constexpr
):
    """Of any block, with the raised row max and the factor that rescales what was summed before."""
    scores = _scores(q, k_at, inputs, block, traits)
    at, ok = _coords(inputs, tile, block, traits)
    read: gl.constexpr = already_read if traits.reads_mask_early else _read_mask
    is_read_now: gl.constexpr = traits.masked and not traits.reads_mask_early
    mask = (inputs.mask, _is_in_mask(inputs.mask, at.key, ok, traits)) if is_read_now else entries
    logits = apply_score_options(
        scores,
        tile.scale,
        inputs.scoring,
        at,
        traits.biased,
        mask,
        traits.masked and is_partial,
        read,
        at_edge,
    )
    if len(inputs.tables) > 0 and lacks_pages:
        logits = without_missing_keys(logits, inputs.tables, tile.seq, gl.where(ok, at.key, 0))
    row_max, rescale = update_row_max(logits, row_max, tile.scale, not traits.biased, traits.max_offset)
    p, sums = _as_fragments(logits, at.key, row_max, inputs, traits)
    return p, sums, row_max, rescale
