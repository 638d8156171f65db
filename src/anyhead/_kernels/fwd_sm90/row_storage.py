"""Where rows that the producer handles itself wait in shared memory, and how they are converted from there.

Each step has a slot with its descriptor, and the addresses and scales of its K and of its V.
"""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import anchored
from anyhead._kernels.common.lanes import from_lane
from anyhead._kernels.common.layouts import doublings
from anyhead._kernels.common.pipeline.cp_async import (
    listed_rows,
    make_cp_async_pipeline,
)
from anyhead._kernels.common.staged_rows import decoded, layout_of_keys
from anyhead._runtime.gluon import (
    constexpr_function,
    gl,
    jit,
)

# With TMA, spare lanes of a step's descriptor have its leads, and the count of its V's rows that exist.
K_LEAD, V_LEAD, V_ROWS = map(gl.constexpr, (29, 30, 31))


class RowStorage(NamedTuple):
    raw: Value  # the raw stages, and then the lists of addresses
    descriptors: Value
    scales: Value


@constexpr_function
def _raw_bytes(traits) -> int:
    return traits.block_k * sum(stored.pitch for stored in traits.stored)


@constexpr_function
def own_shared_bytes(traits) -> int:
    return traits.raw_stages * _raw_bytes(traits) + (max(traits.raw_stages, 1) + 1) * 16 * traits.block_k


@constexpr_function
def _decoding_layout(keys: int, units: int, warps: int):
    """Of (keys, units, pairs). A warp's lanes hold what one `stmatrix` takes."""
    registers = [[0, 0, 4], *doublings(1, 1, units), *doublings(0, 8 * warps, keys)]
    lanes = doublings(2, 1, 4) + doublings(0, 1, 8)
    return gl.DistributedLinearLayout(registers, lanes, doublings(0, 8, 8 * warps), [], [keys, units, 8])


@jit
def allocate_row_storage(traits: gl.constexpr):
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    slots: gl.constexpr = max(traits.raw_stages, 1) + 1  # a step's V is listed with the step before
    return RowStorage(
        make_cp_async_pipeline(own_shared_bytes(traits)),
        gl.allocate_shared_memory(gl.int32, [slots, 32], plain),
        gl.allocate_shared_memory(gl.float32, [2 * slots, traits.block_k], plain),
    )


@jit
def slot_of(rows, step):
    return (step.to(gl.uint32) % rows.descriptors.shape[0]).to(gl.int32)


@jit
def list_at(rows, step, of_v: gl.constexpr, traits: gl.constexpr):
    return traits.raw_stages * _raw_bytes(traits) + (2 * slot_of(rows, step) + of_v) * (8 * traits.block_k)


@jit
def barriers_at(rows, traits: gl.constexpr):
    return rows.raw.start + traits.raw_stages * _raw_bytes(traits)


@jit
def raw_at(step, of_v: gl.constexpr, traits: gl.constexpr):
    stage = (step.to(gl.uint32) % traits.raw_stages).to(gl.int32)
    return stage * _raw_bytes(traits) + of_v * traits.block_k * traits.stored[0].pitch


@jit
def convert_chunk(
    rows, cache, step, descriptor, to,
    first: gl.constexpr, of_v: gl.constexpr, loader: gl.constexpr, traits: gl.constexpr,
):  # fmt: skip
    stored: gl.constexpr = traits.stored[of_v]
    layout: gl.constexpr = _decoding_layout(traits.block_k, max(to.shape[1] // 32, 1), traits.producer_warps)
    key = gl.arange(0, traits.block_k, layout_of_keys(layout))
    leads, scales = key * 0, None
    if traits.raw_run > 0:
        leads += from_lane(descriptor, K_LEAD + of_v)
    elif not stored.aligned:
        leads = listed_rows(rows.raw, list_at(rows, step, of_v, traits), key).to(gl.int32) & 15
    if cache.row_scales is not None:
        scales = rows.scales.index(2 * slot_of(rows, step) + of_v).load(key.type.layout)
    start = anchored(rows.raw.start + raw_at(step, of_v, traits))
    values = decoded(start, leads, scales, first // 32, layout, stored, loader, to.dtype)
    if to.shape[1] == 16:
        values = gl.split(values.reshape(traits.block_k, 2, 16).permute(0, 2, 1))[0]
    else:
        values = values.reshape(traits.block_k, to.shape[1])
    if not of_v and first + to.shape[1] > stored.dim:  # Q is zero there, but 0 times NaN is NaN
        column = first + gl.arange(0, to.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
        values = gl.where(column < stored.dim, values, gl.zeros_like(values))
    to.store(values)
