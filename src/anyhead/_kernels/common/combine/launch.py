import torch

from anyhead._kernels.common.arguments import Result, null
from anyhead._kernels.common.combine import kernel
from anyhead._kernels.common.pack_gqa import Grid
from anyhead._kernels.common.split_kv import Partials
from anyhead._runtime.compiler import Launch, Stride, pdl_options, stride_type
from anyhead._spec.call import Call
from anyhead._spec.chunks import cdiv
from anyhead._spec.plan import Plan

# Rows, splits and columns of a program. It is one warp, which needs no barrier.
_TILES = ((2, 4, 128), (1, 16, 128), (1, 64, 32), (1, 128, 16))


def with_split_kv(call: Call, plan: Plan, grid: Grid, result: Result) -> tuple[int, Partials, list[Launch]]:
    """The count of programs, room for their partial results, and the launch that joins those, if any."""
    assert plan.config is not None
    batch, q_len, q_heads, _ = result.out.shape
    tiles, device = grid.m_tiles * grid.slices * grid.kv_heads * grid.batches, result.out.device
    if plan.splits == 1:
        nothing = null(torch.float32, device)
        return tiles, Partials(nothing.view(0, 0, 0, 0), nothing, 1, tiles, null(torch.int32, device), 0), []
    rows = batch * q_len * q_heads
    if plan.whole_tiles:  # with one KV head, the other tiles hold the first rows
        sequences, m_tiles = divmod(tiles - plan.whole_tiles, grid.m_tiles)
        rows = sequences * q_len * q_heads + m_tiles * plan.config.block_q
    partials, combine = with_combine(call, plan, result, rows)
    return plan.whole_tiles + (tiles - plan.whole_tiles) * plan.splits, partials, [combine]


def with_combine(call: Call, plan: Plan, result: Result, rows: int) -> tuple[Partials, Launch]:
    """Room for the partial results of the first rows, and the launch that joins them."""
    (batch, q_len, q_heads, v_dim), device = result.out.shape, result.out.device
    runs = (
        torch.empty(batch, 2, dtype=torch.int32, device=device)
        if plan.balances
        else null(torch.int32, device)
    )
    partials = Partials(
        torch.empty(1, rows, plan.splits, v_dim, dtype=torch.float32, device=device),
        torch.empty(rows, plan.splits, 2, dtype=torch.float32, device=device),
        plan.splits,
        plan.whole_tiles,
        runs,
        min(call.k.length, call.left + call.right + q_len),
    )
    expected = plan.splits * (4 if plan.balances else 1)
    tile = next((tile for tile in _TILES if expected <= tile[1]), _TILES[-1])
    block_rows, _, block_columns = tile
    width = (stride_type(4) if v_dim % 4 == 0 else Stride)(v_dim)
    combine = Launch(
        kernel.combine_splits,
        cdiv(rows, block_rows) * cdiv(v_dim, block_columns),
        (partials, result, rows, q_len, q_heads, width, *tile, plan.pdl),
        (("num_warps", 1), *pdl_options(plan.pdl)),
        scratch=tuple(x for x in (partials.acc_o, partials.stats, runs) if x.numel()),
    )
    return partials, combine
