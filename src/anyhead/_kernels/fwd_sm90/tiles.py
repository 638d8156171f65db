"""The tile that a scheduler's or a work list's item stands for, and the range of its blocks."""

from anyhead._kernels.common.arguments import Sequences
from anyhead._kernels.common.arithmetic import anchored
from anyhead._kernels.common.block_range import key_blocks, narrowed
from anyhead._kernels.common.kv_cache import scale_of
from anyhead._kernels.common.lanes import lanes
from anyhead._kernels.common.scheduler.persistent import PARTS
from anyhead._kernels.common.scheduler.split_kv import Split, blocks_of_split
from anyhead._kernels.common.scheduler.tiles import TileGrid, coords_with_last_section, find_ranked_query_tile
from anyhead._kernels.common.scheduler.work_list import listed_item
from anyhead._kernels.fwd_sm90.layout import UNBOUNDED, tokens_of
from anyhead._kernels.fwd_sm90.work_descriptor import NO_FIXUP, FwdSm90Tile
from anyhead._runtime.gluon import gl, jit


@jit
def _all_blocks(seq, first_token, params, traits: gl.constexpr):
    last_token = gl.minimum(first_token + tokens_of(traits.warpgroups, params, traits), seq.q_len) - 1
    return key_blocks(seq, first_token, last_token, params.scoring, traits.block_k)


@jit
def _first_head(pack, params, traits: gl.constexpr):
    return pack * traits.odd_pack if traits.odd_pack > 0 else pack << params.pack_bits


@jit
def _fixups_of(item, params):
    """Stream-K's are numbered by CTA, those between segments by tile, and split-KV's by split."""
    segment, is_split = params.segment, params.scheduler.splits > 1
    source = gl.where(item.first_part > 0, gl.program_id(0), NO_FIXUP)
    target = gl.where(item.end_part < PARTS, gl.program_id(0) + 1, NO_FIXUP)
    source = gl.where(segment.first > 0, item.tile + 1, source)
    target = gl.where(segment.end < UNBOUNDED, item.tile + 1, target)
    source = gl.where(is_split, gl.where(segment.first > 0, item.split + 1, NO_FIXUP), source)
    return source, gl.where(is_split, item.split + 1, target)


@jit
def scheduled_tile(item, params, traits: gl.constexpr):
    """With the blocks of all its parts. A head's last tiles come first: causal ones are the longest."""
    tiles, lane = anchored(params.grid.tiles), anchored(lanes(traits.producer_warps))
    grid = TileGrid(tiles, None, *[anchored(x) for x in params.grid[2:]])
    seqs = Sequences(*[anchored(x) for x in params.seqs[:5]], *params.seqs[5:])
    batch, pack, _, rank = coords_with_last_section(grid, anchored(params.last_section), item.tile)
    if traits.odd_pack > 0:
        tokens: gl.constexpr = traits.warpgroups * (64 // traits.odd_pack)
        seq, first_token = find_ranked_query_tile(seqs, batch, rank, tiles, 1, lane, tokens)
    else:
        seq, first_row = find_ranked_query_tile(
            seqs, batch, rank, tiles, 1 << params.pack_bits, lane, 64 * traits.warpgroups
        )
        first_token = first_row >> params.pack_bits
    blocks = _all_blocks(seq, first_token, params, traits)
    blocks = narrowed(
        blocks, gl.maximum(blocks.first, params.segment.first), gl.minimum(blocks.end, params.segment.end)
    )
    head = _first_head(pack, params, traits)
    source, target = _fixups_of(item, params)
    return FwdSm90Tile(seq, batch, head, first_token, source, target, 0, 0), blocks


@jit
def listed_tile(index, params, traits: gl.constexpr):
    """A split's fix-up is numbered by its first place."""
    item = listed_item(params.scheduler, index, lanes(traits.producer_warps))
    seq = item.seq
    first_token = gl.where(item.tile < 0, seq.q_len, item.tile * tokens_of(traits.warpgroups, params, traits))
    blocks = _all_blocks(seq, first_token, params, traits)
    if not traits.invariant:
        blocks = blocks_of_split(Split(index, item.split, item.splits, 0, 0), blocks)
    elif item.splits > 1:
        start = item.segment * traits.promote_every
        blocks = narrowed(
            blocks, gl.maximum(blocks.first, start), gl.minimum(blocks.end, start + traits.promote_every)
        )
    target = gl.where(item.splits > 1, item.first_place + item.split + 1, NO_FIXUP)
    batch, head = seq.index % params.grid.batches, _first_head(item.head, params, traits)
    return FwdSm90Tile(seq, batch, head, first_token, NO_FIXUP, target, item.splits, 0), blocks


@jit
def scale_with_ks(params, kv_head, traits: gl.constexpr):
    """The tile's scale, and whether its scores must be negated: a fused softmax takes only a positive one."""
    scale = params.scoring.scale * scale_of(params.caches[0].scales, kv_head)
    if traits.biased:
        return scale, False
    else:
        return gl.where(gl.abs(scale) < 1e-20, 1e-20, gl.abs(scale)), scale < 0
