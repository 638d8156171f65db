"""The score options in a block whose rows are held and whose columns stream past."""

from anyhead._kernels.bwd_sm90.layout import (
    AT_EDGE,
    MASKED,
    PAST_END,
    flags_of,
    step_of,
    tile_of,
)
from anyhead._kernels.common.arguments import columns, mask_rows
from anyhead._kernels.common.backward.passes import within_window
from anyhead._kernels.common.block_range import kinds_over
from anyhead._kernels.common.layouts import range_along
from anyhead._kernels.common.score_options import (
    Coords,
    apply_score_options,
    read_dense_mask,
    through_score_options,
)
from anyhead._kernels.common.sm90.squares import masked_square
from anyhead._kernels.common.sm90.tma_loads import matrices
from anyhead._kernels.common.sm90.wgmma import product_layout
from anyhead._runtime.gluon import gl, jit


@jit
def block_kinds(mask, seq, head, token, key, traits: gl.constexpr):
    """Of whole steps, by their first token and key. At least one of the three is a vector."""
    return kinds_over(
        mask, seq, head, token, key, gl.constexpr(traits.warpgroups), gl.constexpr(traits.holds_queries)
    )


@jit
def _read_stage(place, at):
    """`place` has the scores too, for their layout."""
    return matrices(place[0], place[1])[0].load(place[2].type.layout)


@jit
def _read_row(mask, at):
    row = mask_rows(mask, at.seq, at.seq.index * 0, at.head)
    return gl.load(row + columns(mask.entries, at.key), at.key < mask.keys.to(gl.int32), other=0)[None, :]


@jit
def _turned(block, traits: gl.constexpr):
    """Its rows are then queries, or again as they were."""
    return block if traits.holds_queries else block.permute(1, 0)


@jit
def _coords(upright, descriptor, warpgroup, traits: gl.constexpr):
    """Where a mask is read, rows past the sequence's end repeat its last. It also gives the first token."""
    tile, step = tile_of(descriptor), step_of(descriptor)
    first_row, origin = tile.first_row + 64 * warpgroup, step.block * traits.step
    first_token, first_key = (first_row, origin) if traits.holds_queries else (origin, first_row)
    token, key = first_token + range_along(upright, 0), first_key + range_along(upright, 1)
    if traits.masked and not traits.by_squares:
        token = gl.minimum(token, tile.seq.q_len - 1)
    head = tile.head if traits.holds_queries else step.head
    return Coords(tile.seq, token, head, key, origin, key[None, :], first_key), first_token


@jit
def _with_options(scores, smem, stage, params, descriptor, is_masked, warpgroup, traits: gl.constexpr):
    """The bias and the mask."""
    upright = _turned(scores, traits)
    at, first_token = _coords(upright, descriptor, warpgroup, traits)
    read: gl.constexpr = (
        _read_stage if len(smem.mask) > 0 else _read_row if traits.mask_is_row else read_dense_mask
    )
    mask = (smem.mask, stage * traits.warpgroups + warpgroup, upright) if len(smem.mask) > 0 else params.mask
    upright = apply_score_options(
        upright,
        params.scoring.scale,
        params.scoring,
        at,
        traits.biased,
        mask,
        traits.masked and not traits.by_squares and is_masked,
        read,
        False,
    )
    if traits.by_squares and is_masked:
        upright = masked_square(upright, params.mask, at, descriptor, warpgroup)
    if params.scoring.mod is not None:  # it may make NaN of the zeros in a row that does not exist
        if first_token + upright.shape[0] > at.seq.q_len:
            exists = first_token + range_along(upright, 0) < at.seq.q_len
            upright = gl.where(exists[:, None], upright, float("-inf"))
    return gl.convert_layout(_turned(upright, traits), product_layout(traits.step), assert_trivial=True)


@jit
def through_options(ds, scores, params, descriptor, warpgroup, traits: gl.constexpr):
    if params.scoring.derivative is None:
        return through_score_options(ds, scores, params.scoring, None)
    else:
        upright = _turned(scores, traits)
        at = _coords(upright, descriptor, warpgroup, traits)[0]
        ds = through_score_options(_turned(ds, traits), upright, params.scoring, at)
        return gl.convert_layout(_turned(ds, traits), product_layout(traits.step), assert_trivial=True)


@jit
def logits_of(scores, smem, stage, params, descriptor, warpgroup, traits: gl.constexpr):
    """Each branch reads the descriptor anew, so that what it needs takes no registers in the other steps."""
    flags = flags_of(descriptor)
    if traits.biased or (traits.masked and flags & MASKED):
        scores = _with_options(scores, smem, stage, params, descriptor, flags & MASKED, warpgroup, traits)
    if flags & (AT_EDGE | PAST_END):
        tile = tile_of(descriptor)
        row, origin = (
            tile.first_row + 64 * warpgroup + range_along(scores, 0),
            step_of(descriptor).block * traits.step,
        )
        scores = within_window(
            scores, tile.seq, row, origin, params.scoring, flags & AT_EDGE, traits.holds_queries
        )
        if traits.ds_stages > 0:  # a key that does not exist may get an infinite P, which would reach dQ
            scores = gl.where((row < tile.seq.kv_len)[:, None], scores, float("-inf"))
    return scores
