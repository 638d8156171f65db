"""The host's side of `pack_gqa`: the arguments that all the kernels with such tiles take."""

from typing import NamedTuple

import torch
from torch import Tensor

from anyhead._kernels.common import arguments
from anyhead._kernels.common.arguments import Mask, null, optional
from anyhead._kernels.common.combine import with_combine, with_listed_combine
from anyhead._kernels.common.kv_cache import Selection, cache_of
from anyhead._kernels.common.pack_gqa import Output, PackedGrid
from anyhead._kernels.common.scheduler.split_kv import Partials
from anyhead._kernels.common.scheduler.tiles import query_grid, tile_count
from anyhead._kernels.small.list_keys import visible_key_lists
from anyhead._kernels.small.list_work import listing
from anyhead._kernels.small.summarize_mask import with_entries, with_summary
from anyhead._runtime.compiler import CompileOptions, Launch, pdl_options
from anyhead._spec.call import Call
from anyhead._spec.chunks import cdiv, padded
from anyhead._spec.plan import Plan


class Tiling(NamedTuple):
    programs: int
    grid: PackedGrid
    output: Output
    before: list[Launch]
    after: list[Launch]


def packed_grid(call: Call, block_q: int, slices: int = 1, together: int = 1) -> PackedGrid:
    rows_per_token = padded(call.group, block_q) if call.selects_per_query else call.group
    return PackedGrid(
        query_grid(call, call.k.heads // together, rows_per_token, block_q, slices), rows_per_token
    )


def tiling(
    call: Call, plan: Plan, out: Tensor, lse: Tensor | None, slices: int = 1, together: int = 1
) -> Tiling:
    """A program may have one of several `slices` of a head's columns, or several KV heads `together`."""
    assert plan.config is not None
    block_q, device = plan.config.block_q, out.device
    grid = packed_grid(call, block_q, slices, together)
    tiles, rows_per_token = grid
    count, result = tile_count(tiles), arguments.result(call, out, lse)
    if plan.listing:
        heads, tokens = tiles.heads * slices, out.shape[:2].numel()
        work, listed = listing(call, plan, heads, rows_per_token, block_q, together=together)
        partials, combining = with_listed_combine(call, plan, result, work)
        programs = min(count, tokens * cdiv(rows_per_token, block_q) * heads) + plan.listing.places // (
            2 * block_q * together
        )
        return Tiling(programs, grid, Output(result, partials, work), [listed], [combining])
    if plan.splits == 1:
        nothing = null(torch.float32, device)
        partials = Partials(nothing.view(0, 0, 0, 0), nothing, 1, count, null(torch.int32, device), 0, 0)
        return Tiling(count, grid, Output(result, partials, None), [], [])
    rows, split_tiles = out.shape[:3].numel(), count - plan.whole_tiles
    if plan.whole_tiles:  # the tiles that are split hold the first rows
        sequences, others = divmod(split_tiles, tiles.tiles * tiles.heads)
        rows = sequences * out.shape[1] * out.shape[2] + others * block_q
    partials, combining = with_combine(call, plan, result, rows)
    programs = plan.whole_tiles + split_tiles * plan.splits
    return Tiling(programs, grid, Output(result, partials, None), [], [combining])


def operands(call: Call) -> tuple[object, ...]:
    """The first arguments of a kernel that takes K and V through `loaders`. Blocks start anywhere."""
    caches = (cache_of(x, use_alignment=x.format.block == 1) for x in (call.k, call.v))
    return arguments.strided(call.q), *caches, arguments.sequences(call)


def spread_options(plan: Plan) -> CompileOptions:
    return (*pdl_options(plan.pdl), ("least_shared", plan.least_shared))


def keys_to_skip(
    call: Call, plan: Plan, tokens_per_block: int, use_alignment: bool
) -> tuple[Mask | None, Selection | None, list[Launch]]:
    """The mask, with a summary unless there are lists of keys; those lists; and their launches."""
    assert plan.config is not None
    selection, listing = selected_keys(call, plan)
    if selection is None:
        mask, before = with_summary(call, tokens_per_block, plan.config.block_k, use_alignment, plan.pdl)
    else:
        mask, before = with_entries(call, plan.config.block_k, False, plan.pdl)
    return mask, selection, listing + before


def selected_keys(call: Call, plan: Plan) -> tuple[Selection | None, list[Launch]]:
    """The lists of keys, if the call has any, and the launches that make them from a mask."""
    if call.kv_indices is not None:
        return given_selection(call), []
    if call.mask is not None and call.max_visible:
        indices, counts, listing = visible_key_lists(call.mask, call.max_visible, plan.pdl)
        return _selection(indices, counts), listing
    return None, []


def given_selection(call: Call) -> Selection:
    assert call.kv_indices is not None
    return _selection(call.kv_indices.contiguous(), None)


def _selection(indices: Tensor, counts: Tensor | None) -> Selection:
    known_counts = optional(counts, torch.int32, indices.device)
    if indices.ndim == 2:
        tokens, capacity = indices.shape
        return Selection(indices, known_counts, capacity, 1, tokens, 0, 1, 1)
    batches, lists, capacity = indices.shape
    return Selection(indices, known_counts, capacity, batches, lists, lists, 0, int(lists > 1))
