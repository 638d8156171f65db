"""A tile's sums fill two warpgroups' registers, and its Q a third's. That leaves shared memory to K."""

from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import uniform
from anyhead._kernels.common.kv_cache import blocks_to_visit
from anyhead._kernels.common.mask_scan import scan_mask
from anyhead._kernels.common.pack_gqa import find_packed_tile
from anyhead._kernels.common.split_kv import MAX_BALANCED
from anyhead._kernels.fwd_latent_sm90.pv_warpgroup import pv_warpgroup
from anyhead._kernels.fwd_latent_sm90.qk_warpgroup import qk_warpgroup
from anyhead._kernels.fwd_latent_sm90.storage import allocate_storage, load_halves, load_rest
from anyhead._runtime.gluon import barrier, gl, jit

PV_REGISTERS = gl.constexpr(160)


@dataclass(frozen=True)
class FwdLatentTraits:
    k_dim: int
    v_dim: int
    dtype: gl.dtype
    stages: int
    run: int  # keys that lie together, and that one copy brings
    paged: bool
    biased: bool  # the mask aside
    masked: bool
    promote_every: int  # in blocks; 0 for sums in one level


class LatentWork(NamedTuple):
    seqs: Value
    grid: Value
    pages: Value
    tile: Value
    first: Value
    end: Value
    first_partial: Value  # the mask changes no block before this one


@jit
def fwd_latent_sm90(
    q, source, blank, pages, k_scales, seqs, scoring, mask, output, grid, promoted, traits: gl.constexpr
):
    in_turn: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    smem = allocate_storage(source, blank, traits)
    barrier()
    tile = find_packed_tile(
        seqs, scoring, k_scales, output.partials, grid, gl.arange(0, MAX_BALANCED, in_turn), 64, 64, True
    )
    first, end = blocks_to_visit(tile, None, scoring, 64)
    first_partial = end
    if traits.masked:
        first, end, first_partial = scan_mask(mask, tile, seqs.group, first, end, 64, 4)
        first, end, first_partial = uniform(first), uniform(end), uniform(first_partial)
    work = LatentWork(seqs, grid, pages, tile, first, end, first_partial)
    load_rest(smem, work, first, traits)
    load_halves(smem, 0, work, first, traits)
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
