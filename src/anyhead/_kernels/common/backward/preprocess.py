"""The first launch of a backward pass."""

import triton
import triton.language as tl

from anyhead._kernels.common.arithmetic import given, sum_rows
from anyhead._kernels.common.backward.operands import chunks_of, operand
from anyhead._kernels.common.backward.single_pass import add_rows, check_offsets
from anyhead._kernels.common.backward.statistics import row_places
from anyhead._kernels.common.backward.units import guessed_unit
from anyhead._kernels.common.scheduler.tiles import find_query_tile, tile_coords
from anyhead._kernels.common.softmax import LOG2_E

_FINE_LSE = tl.constexpr(160.0)  # a larger one has too few bits left for the row sum


@triton.jit
def bwd_preprocess(
    out, out_grad, statistics, single, seqs, grid,
    head: tl.constexpr, block: tl.constexpr, invariant: tl.constexpr, biased: tl.constexpr,
):  # fmt: skip
    """Estimates each row's delta from the result, which spares a pass over the keys, and guesses its unit.

    For a single pass it also leaves the other statistics, as lse gives them.
    """
    batch, q_head, _, tile = tile_coords(grid, tl.program_id(0))
    seq, first_token = find_query_tile(seqs, batch, tile, 1, block)
    number, dots = tl.arange(0, block), tl.full([block], 0, tl.float32)
    largest, squares, first_row, end_row = dots, dots, seq.q_start + first_token, seq.q_start + seq.q_len
    left = operand(out, batch, q_head, first_row, number, end_row)
    right = operand(out_grad, batch, q_head, first_row, number, end_row)
    places = row_places(seqs, batch, seq, first_token + number, q_head)
    lse_grad = tl.load(statistics.lse_grads + places, left.ok & given(statistics.lse_grads), other=0.0)
    lse = tl.load(statistics.lses + places, left.ok, other=float("-inf"))
    for start in tl.range(0, head.dim, head.edges[-1], num_stages=1):
        gradients = chunks_of(right, start, head, tl.float32)[0]
        terms = chunks_of(left, start, head, tl.float32)[0] * gradients
        dots, squares = dots + sum_rows(terms, invariant), squares + tl.sum(terms * terms, 1)
        largest = tl.maximum(largest, tl.max(tl.abs(gradients), 1))
    is_empty, unit = lse == float("-inf"), guessed_unit(tl.maximum(largest, tl.abs(lse_grad)))
    tl.store(statistics.deltas + places, tl.where(is_empty, 0.0, dots - lse_grad), left.ok)
    tl.store(statistics.units + places, unit, left.ok)
    tl.store(statistics.key_units + places, 0, left.ok)
    if single is not None:
        tl.store(
            statistics.shifts + places, tl.where(is_empty, 0.0, lse * (1.0 if biased else LOG2_E)), left.ok
        )
        tl.store(statistics.factors + places, tl.where(is_empty, 0.0, 1.0), left.ok)
        error = (tl.sqrt(squares) + tl.abs(dots)) * (1 - statistics.is_part)  # a part cannot correct it
        error = tl.where(tl.abs(lse) < _FINE_LSE, error, float("inf"))
        error, unit = tl.where(is_empty, 0.0, error), tl.where(is_empty, 0.0, unit)
        add_rows(single, seqs, seq, q_head // seqs.group, tl.sum(error, 0), tl.max(unit, 0))
        if tl.program_id(0) == 0:
            check_offsets(single, seqs, seqs.q_starts)
            check_offsets(single, seqs, seqs.kv_starts)
