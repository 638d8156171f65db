"""The score options, for the step that an order describes."""

from anyhead._kernels.common.score_options import apply_entries, apply_mask, bias, mask_window
from anyhead._kernels.common.sm90.pipeline import matrices
from anyhead._kernels.common.sm90.wgmma import column_parts, row_numbers
from anyhead._kernels.fwd_sm90.tiles import token_and_head
from anyhead._kernels.fwd_sm90.work_descriptor import AT_WINDOW_EDGE, MASKED, block_of, tile_of
from anyhead._runtime.gluon import gl, jit


@jit
def _places(descriptor, schedule, warpgroup, traits: gl.constexpr):
    """The step's tile, each row's query and head, and each column's key as the sum of two parts."""
    tile = tile_of(descriptor)
    token, head = token_and_head(tile, 64 * warpgroup + row_numbers(traits.block_k), schedule)
    token = gl.minimum(token, tile.seq.q_len - 1)
    own, step = column_parts(traits.block_k)
    return tile, token, head, block_of(descriptor) * traits.block_k + own, step


@jit
def with_usual_options(scores, smem, stage, work, descriptor, flags, warpgroup, traits: gl.constexpr):
    """Those that most steps may have: a bias, and a mask that TMA has brought."""
    tile, token, head, origin, step = _places(descriptor, work.schedule, warpgroup, traits)
    if traits.biased:
        scores = bias(scores, work.scoring.scale, tile.seq, token, head, origin + step, work.scoring)
    if len(smem.mask) > 0:
        if flags & MASKED:
            entries = matrices(smem.mask, stage * traits.warpgroups + warpgroup)[0].load(scores.type.layout)
            scores = apply_entries(scores, entries, token, head, work.scoring)
    return scores


@jit
def without_last_keys(scores, count, traits: gl.constexpr):
    own, step = column_parts(traits.block_k)
    return gl.where((step < traits.block_k - count - own)[None, :], scores, float("-inf"))


@jit
def with_rare_options(scores, smem, work, descriptor, flags, warpgroup, traits: gl.constexpr):
    """Any other mask, and the band's edges."""
    tile, token, head, origin, step = _places(descriptor, work.schedule, warpgroup, traits)
    if traits.masked and len(smem.mask) == 0:
        if flags & MASKED:
            key = origin + step
            in_mask = key < work.mask.keys.to(gl.int32)
            scores = apply_mask(scores, work.mask, tile.seq, token, head, key, in_mask, work.scoring)
    if flags & AT_WINDOW_EDGE:
        scores = mask_window(scores, tile.seq, token, origin[None, :], step[None, :], work.scoring)
    return scores
