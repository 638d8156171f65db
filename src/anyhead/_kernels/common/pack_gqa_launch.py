"""What the kernels with tiles of packed rows are all launched with."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from anyhead._kernels.common import arguments
from anyhead._kernels.common.arguments import null, optional, strided
from anyhead._kernels.common.combine.launch import with_split_kv
from anyhead._kernels.common.kv_cache import Cache, Pages, Scales, Selection
from anyhead._kernels.common.pack_gqa import Grid, Output
from anyhead._kernels.small.block_summary import launch as masks
from anyhead._runtime.compiler import CompileOptions, Launch, Stride, pdl_options
from anyhead._spec.call import Call, Source
from anyhead._spec.chunks import padded
from anyhead._spec.plan import Plan

DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


class Tiling(NamedTuple):
    programs: int
    grid: Grid
    output: Output
    after: list[Launch]


def tiling(call: Call, plan: Plan, out: Tensor, lse: Tensor | None, slices: int = 1) -> Tiling:
    assert plan.config is not None
    block_q = plan.config.block_q
    rows_per_token = padded(call.group, block_q) if call.selects_per_query else call.group
    m_tiles = arguments.max_m_tiles(call, rows_per_token, block_q)
    grid = Grid(m_tiles, slices, call.k.heads, call.q.shape[0], rows_per_token)
    result = arguments.result(call, out, lse)
    programs, partials, after = with_split_kv(call, plan, grid, result)
    return Tiling(programs, grid, Output(result, partials, scales(call.v)), after)


def spread_options(plan: Plan) -> CompileOptions:
    return (*pdl_options(plan.pdl), ("least_shared", plan.least_shared))


def scales(source: Source) -> Scales:
    if source.scale is None:
        return Scales(null(torch.float32, source.data.device), 0)
    return Scales(source.scale, source.scale.stride(0))


def cache(source: Source, use_alignment: bool) -> Cache:
    data, pages = source.data, None
    if source.table is not None:
        table = source.table if source.table.stride(1) == 1 else source.table.contiguous()
        pages = Pages(table, Stride(table.stride(0)), data.shape[0], data.shape[1])
    return Cache(strided(data, use_alignment), pages, scales(source))


def selected_keys(call: Call) -> tuple[Selection | None, list[Launch]]:
    """The lists of keys, if the call has any, and the launch that makes them from a mask."""
    if call.kv_indices is not None:
        return _selection(call.kv_indices.contiguous(), None), []
    if call.mask is not None and call.max_visible:
        indices, counts, listing = masks.visible_key_lists(call.mask, call.max_visible)
        return _selection(indices, counts), [listing]
    return None, []


def _selection(indices: Tensor, counts: Tensor | None) -> Selection:
    known_counts = optional(counts, torch.int32, indices.device)
    if indices.ndim == 2:
        tokens, capacity = indices.shape
        return Selection(indices, known_counts, capacity, 1, tokens, 0, 1, 1)
    batches, lists, capacity = indices.shape
    return Selection(indices, known_counts, capacity, batches, lists, lists, 0, int(lists > 1))
