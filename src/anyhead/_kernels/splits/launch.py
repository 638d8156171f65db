from typing import NamedTuple

import torch

from anyhead._kernels.arguments import Result, Value, null
from anyhead._kernels.runtime import Launch, Stride, stride_type
from anyhead._kernels.splits import kernel
from anyhead._spec.chunks import cdiv
from anyhead._spec.plan import MAX_SPLITS

_TILES = ((8, 4, 128), (2, 16, 128), (1, 64, 64), (1, MAX_SPLITS, 32))  # rows, splits, columns


class Partials(NamedTuple):
    """Each split's result before it is normalised."""

    sums: Value  # (rows, splits, v_dim): the weighted values
    levels: Value  # (rows, splits, 2): the peak and the total, kept apart since one lse can lose the total
    splits: Value


def partial_results(result: Result, splits: int, early: bool) -> tuple[Partials, list[Launch]]:
    """Room for the splits' results, and the launch that joins them; neither if there is one split."""
    batch, q_len, q_heads, v_dim = result.out.shape
    rows, device = batch * q_len * q_heads, result.out.device
    if splits == 1:
        nothing = null(torch.float32, device)
        return Partials(nothing.view(0, 0, 0, 0), nothing, 1), []
    sums = torch.empty(1, rows, splits, v_dim, dtype=torch.float32, device=device)
    partials = Partials(sums, torch.empty(rows, splits, 2, dtype=torch.float32, device=device), splits)
    block_rows, block_splits, block_columns = next(tile for tile in _TILES if splits <= tile[1])
    width = (stride_type(4) if v_dim % 4 == 0 else Stride)(v_dim)
    arguments = (
        partials,
        result,
        rows,
        q_len,
        q_heads,
        width,
        block_rows,
        block_splits,
        block_columns,
        early,
    )
    return partials, [
        Launch(
            kernel.join_splits,
            cdiv(rows, block_rows) * cdiv(v_dim, block_columns),
            arguments,
            (("launch_pdl", True),) if early else (),
            scratch=(partials.sums, partials.levels),
        )
    ]
