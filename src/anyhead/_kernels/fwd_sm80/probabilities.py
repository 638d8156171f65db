"""From a block of K in shared memory to P, as the fragments that P·V takes."""

from anyhead._kernels.common.arithmetic import rounded_pairs
from anyhead._kernels.common.dropout import is_kept
from anyhead._kernels.common.layouts import range_along
from anyhead._kernels.common.lazy_softmax import lane_sums
from anyhead._kernels.common.page_tables import lacks_key
from anyhead._kernels.common.score_options import Coords, apply_score_options, load_entries
from anyhead._kernels.common.sm80.products import fragments_of, multiply_rows
from anyhead._kernels.common.sm80.scalar_products import multiply_scalars, share_rows
from anyhead._kernels.common.softmax import probabilities, update_row_max
from anyhead._kernels.fwd_sm80.loads import keys_at
from anyhead._kernels.fwd_sm80.teams import over_teams
from anyhead._runtime.gluon import gl, jit


@jit
def _scores(q, k_at, inputs, traits: gl.constexpr):
    warps: gl.constexpr = traits.warps
    start = k_at + inputs.team * (2 * traits.k_columns)
    multiply: gl.constexpr = multiply_scalars if traits.is_scalar else multiply_rows
    scores = multiply(q, start, traits.block_k, traits.k_columns, traits.k.pitch, warps)
    return over_teams(scores, inputs.smem + traits.exchange_start, traits) if traits.teams > 1 else scores


@jit
def _coords(scores, inputs, tile, origin, traits: gl.constexpr):
    """Also which of the keys the tile sees."""
    rows, column = inputs.rows, range_along(scores, 1)
    _, step, ok = keys_at(inputs, tile, origin, column, traits)
    if traits.gathered:
        return Coords(tile.seq, rows.token, rows.head, step, origin * 0, gl.where(ok, step, -1)[None, :]), ok
    else:
        own = origin + (column & 6)  # the rest is constant, and takes no registers
        return Coords(
            tile.seq, rows.token, rows.head, origin + column, own[None, :], (column & ~6)[None, :]
        ), ok


@jit
def _read_mask(source, at):
    return load_entries(source[0], at, source[1] & (at.key < source[0].keys.to(gl.int32)))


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
        return fragments_of(rounded_pairs(p, warps.dtype, not warps.before_sm80), warps), sums


@jit
def usual_probabilities(q, k_at, row_max, inputs, tile, block, traits: gl.constexpr):
    """Of a block that nothing hides, under the row max as it is."""
    scores = _scores(q, k_at, inputs, traits)
    at, _ = _coords(scores, inputs, tile, block * traits.block_k, traits)
    logits = apply_score_options(
        scores, tile.scale, inputs.scoring, at, traits.biased, None, False, None, False
    )
    return _as_fragments(logits, at.key, row_max, inputs, traits)


@jit
def any_probabilities(
    q, k_at, row_max, inputs, tile, block, is_partial, at_edge, lacks_pages, traits: gl.constexpr
):
    """Of any block, with the raised row max and the factor that rescales what was summed before."""
    scores = _scores(q, k_at, inputs, traits)
    at, ok = _coords(scores, inputs, tile, block * traits.block_k, traits)
    logits = apply_score_options(
        scores, tile.scale, inputs.scoring, at, traits.biased,
        (inputs.mask, ok), traits.masked and is_partial, _read_mask, at_edge,
    )  # fmt: skip
    if len(traits.tables) > 0 and lacks_pages:
        for i in gl.static_range(len(traits.tables)):
            pages = inputs.v.pages if traits.tables[i] else inputs.k.pages
            is_missing = lacks_key(pages, tile.seq, gl.where(ok, at.key, 0))
            logits = gl.where(is_missing[None, :], float("-inf"), logits)
    row_max, rescale = update_row_max(logits, row_max, tile.scale, not traits.biased, traits.max_offset)
    p, sums = _as_fragments(logits, at.key, row_max, inputs, traits)
    return p, sums, row_max, rescale
