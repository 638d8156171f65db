"""The score options for one step, in two parts, so that the rare ones stay out of the main loop."""

from anyhead._kernels.common.dropout import is_kept, row_seeds
from anyhead._kernels.common.lazy_softmax import packed_probabilities
from anyhead._kernels.common.score_options import Coords, apply_score_options, read_dense_mask
from anyhead._kernels.common.sequences import visible_keys
from anyhead._kernels.common.sm90.pages import without_missing_pages
from anyhead._kernels.common.sm90.squares import masked_square
from anyhead._kernels.common.sm90.tma_loads import matrices
from anyhead._kernels.common.sm90.wgmma import between_columns, column_parts, product_layout, row_numbers
from anyhead._kernels.fwd_sm90.layout import token_and_head
from anyhead._kernels.fwd_sm90.work_descriptor import (
    LACKS_PAGES,
    MASKED,
    NEGATED,
    block_of,
    softmax_scale,
    tile_of,
)
from anyhead._runtime.gluon import gl, jit


@jit
def _coords(descriptor, params, warpgroup, traits: gl.constexpr):
    tile = tile_of(descriptor)
    token, head = token_and_head(tile, warpgroup, row_numbers(traits.block_k), params, traits)
    own, step = column_parts(traits.block_k)
    first_key = block_of(descriptor) * traits.block_k
    origin = first_key + own
    return Coords(
        tile.seq, gl.minimum(token, tile.seq.q_len - 1), head, origin + step, origin[None, :], step[None, :],
        first_key,
    )  # fmt: skip


@jit
def _read_stage(place, at):
    buffers, index = place
    return matrices(buffers, index)[0].load(product_layout(at.key.shape[0]))


@jit
def with_usual_options(scores, smem, stage, params, descriptor, flags, warpgroup, traits: gl.constexpr):
    """Those that most steps may have: a bias, a mask that TMA has brought, and a BlockMask's squares."""
    at, scoring = _coords(descriptor, params, warpgroup, traits), params.scoring
    place = (smem.mask, stage * traits.warpgroups + warpgroup)
    scores = apply_score_options(
        scores,
        softmax_scale(tile_of(descriptor), params, traits),
        scoring,
        at,
        traits.biased,
        place,
        len(smem.mask) > 0 and flags & MASKED,
        _read_stage,
        False,
    )
    if traits.by_squares and flags & MASKED:
        scores = masked_square(scores, params.mask, at, descriptor, warpgroup)
    return scores


@jit
def with_rare_options(scores, smem, params, descriptor, flags, warpgroup, traits: gl.constexpr):
    """Any other mask, a negative scale, and pages that are missing."""
    at = _coords(descriptor, params, warpgroup, traits)
    if traits.k_scaled and flags & NEGATED:
        scores = -scores
    if len(traits.tables) > 0 and flags & LACKS_PAGES:
        for i in gl.static_range(len(traits.tables)):
            pages = params.caches[traits.tables[i]].pages
            scores = without_missing_pages(scores, pages, at.seq, block_of(descriptor))
    has_mask: gl.constexpr = traits.masked and not traits.mask_is_usual
    return apply_score_options(
        scores,
        None,
        params.scoring,
        at,
        False,
        params.mask,
        has_mask and flags & MASKED,
        read_dense_mask,
        False,
    )


@jit
def within_window(scores, params, descriptor, warpgroup, traits: gl.constexpr):
    """And within the sequence."""
    at = _coords(descriptor, params, warpgroup, traits)
    start, end = visible_keys(at.seq, at.token, params.scoring)
    return between_columns(scores, start - at.first_key, end - at.first_key)


@jit
def seeds_of(descriptor, params, warpgroup, traits: gl.constexpr):
    """Dropout's, for the tile's rows."""
    tile = tile_of(descriptor)
    token, head = token_and_head(tile, warpgroup, row_numbers(traits.block_k), params, traits)
    return row_seeds(params.dropout, params.seqs, tile.batch, tile.seq, token, head)


@jit
def step_probabilities(scores, row_max, seeds, params, descriptor, dtype: gl.constexpr, traits: gl.constexpr):
    kept = None
    if params.dropout is not None:
        own, step = column_parts(traits.block_k)
        key = block_of(descriptor) * traits.block_k + own + step
        kept = is_kept(params.dropout, seeds[0][:, None], seeds[1][:, None], key[None, :])
    return packed_probabilities(scores, row_max, dtype, traits.biased, kept)
