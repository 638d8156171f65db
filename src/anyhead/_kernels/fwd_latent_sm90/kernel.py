"""Attention for one tile of 64 rows, where V is the first 256 or 512 columns of K.

Warp roles
    Q·K     one warpgroup. It holds most of Q in its registers, which leaves shared memory to K, and does the
            softmax.
    P·V     two warpgroups, each with half of the accumulator's columns. Each refills its half of the
            stages, and the second also K's columns past V.

Buffers
    each stage  a block of V, in two halves
    one each    the block's columns past V; Q's last columns; P
    per row     the rescale factors of an even and an odd step, the row max and the row sum

Who waits for whom
    All wait for a stage to be full. The second P·V warpgroup waits for REST_EMPTY before it refills that.
    P·V waits for RESCALE_FULL and P_FULL in each step, and for STATS_FULL at the end.
    Q·K waits for P_EMPTY. It stores a block's P near the end of the next Q·K, so that P·V runs during the
    next softmax.
"""

from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import uniform
from anyhead._kernels.common.block_range import narrowed
from anyhead._kernels.common.lanes import lane_layout, lanes
from anyhead._kernels.common.mask_scan import scan_mask
from anyhead._kernels.common.pack_gqa import blocks_to_visit, find_packed_tile
from anyhead._kernels.common.page_tables import lacks_pages
from anyhead._kernels.common.scheduler.split_kv import MAX_BALANCED
from anyhead._kernels.fwd_latent_sm90.pv_warpgroup import pv_warpgroup
from anyhead._kernels.fwd_latent_sm90.qk_warpgroup import qk_warpgroup
from anyhead._kernels.fwd_latent_sm90.storage import allocate_storage, find_block, load_halves, load_rest
from anyhead._runtime.gluon import barrier, gl, jit

PV_REGISTERS = gl.constexpr(160)


@dataclass(frozen=True)
class FwdLatentTraits:
    k_dim: int
    v_dim: int
    dtype: gl.dtype
    stages: int
    run: int  # keys that lie together, and that one copy brings
    page_is_run: bool
    paged: bool  # as TMA finds it: a copy in scratch space is not
    biased: bool  # the mask aside
    masked: bool
    promote_every: int  # in blocks; 0 for sums in one level


class LatentWork(NamedTuple):
    seqs: Value
    grid: Value
    pages: Value
    tile: Value
    blocks: Value
    first_partial: Value  # the mask changes no block before this one
    lacks_pages: Value  # or may do so


@jit
def fwd_latent_sm90(
    q, source, blank, pages, k_scales, seqs, scoring, mask, output, grid, promoted, traits: gl.constexpr
):
    smem = allocate_storage(source, blank, traits)
    barrier()
    sequence = gl.arange(0, MAX_BALANCED, lane_layout(4))
    tile = find_packed_tile(seqs, scoring, k_scales, output, grid, sequence, lanes(4), 64, 64, True)
    blocks = blocks_to_visit(tile, None, scoring, 64)
    first_partial = blocks.end
    if traits.masked:
        blocks, first_partial = scan_mask(mask, tile, seqs.group, blocks, 64, 4)
        blocks, first_partial = (
            narrowed(blocks, uniform(blocks.first), uniform(blocks.end)),
            uniform(first_partial),
        )
    work = LatentWork(seqs, grid, pages, tile, blocks, first_partial, True)
    load_rest(smem, work, blocks.first, find_block(work, blocks.first, traits), traits)
    load_halves(smem, 0, work, blocks.first, traits)
    if pages is not None:  # while the first loads run
        is_lacking = uniform(lacks_pages((pages,), tile.seq, blocks, 64).to(gl.int32)) != 0
        work = LatentWork(seqs, grid, pages, tile, blocks, first_partial, is_lacking)
    left, right = gl.to_tensor(0), gl.to_tensor(1)
    gl.warp_specialize(
        [
            (qk_warpgroup, (q, smem, work, scoring, mask, traits)),
            (pv_warpgroup, (smem, work, output, promoted, left, traits)),
            (pv_warpgroup, (smem, work, output, promoted, right, traits)),
        ],
        [4, 4],
        [PV_REGISTERS, PV_REGISTERS],
    )
