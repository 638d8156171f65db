"""A tile's sums fill two warpgroups' registers, and its Q a third's. That leaves shared memory to K."""

from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import uniform
from anyhead._kernels.common.kv_cache import blocks_to_visit
from anyhead._kernels.common.mask_scan import survey
from anyhead._kernels.common.pack_gqa import find_row_tile
from anyhead._kernels.common.split_kv import MAX_BALANCED
from anyhead._kernels.fwd_latent_sm90.pv_warpgroup import sum_values
from anyhead._kernels.fwd_latent_sm90.qk_warpgroup import score
from anyhead._kernels.fwd_latent_sm90.storage import load_halves, load_rest, make_ring
from anyhead._runtime.gluon import barrier, gl, jit

SUMMER_REGISTERS = gl.constexpr(160)


@dataclass(frozen=True)
class Shape:
    k_dim: int
    v_dim: int
    dtype: gl.dtype
    stages: int
    run: int  # keys that lie together, and that one copy brings
    paged: bool
    biased: bool  # the mask aside
    masked: bool
    stretch: int  # in blocks; 0 for sums in one level


class Work(NamedTuple):
    seqs: Value
    grid: Value
    pages: Value
    tile: Value
    first: Value
    end: Value
    unclear: Value  # the mask changes no block before this one


@jit
def attend(q, source, blank, pages, k_scales, seqs, scoring, mask, output, grid, lot, shape: gl.constexpr):
    in_turn: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    ring = make_ring(source, blank, shape)
    barrier()
    tile = find_row_tile(
        seqs, scoring, k_scales, output.partials, grid, gl.arange(0, MAX_BALANCED, in_turn), 64, 64, True
    )
    first, end = blocks_to_visit(tile, None, scoring, 64)
    unclear = end
    if shape.masked:
        first, end, unclear = survey(mask, tile, seqs.group, first, end, 64, 4)
        first, end, unclear = uniform(first), uniform(end), uniform(unclear)
    work = Work(seqs, grid, pages, tile, first, end, unclear)
    load_rest(ring, work, first, shape)
    load_halves(ring, 0, work, first, shape)
    left, right = gl.to_tensor(0), gl.to_tensor(1)
    gl.warp_specialize(
        [
            (score, (q, ring, work, scoring, mask, shape)),
            (sum_values, (ring, work, output, lot, left, shape)),
            (sum_values, (ring, work, output, lot, right, shape)),
        ],
        [4, 4],
        [SUMMER_REGISTERS, SUMMER_REGISTERS],
    )
