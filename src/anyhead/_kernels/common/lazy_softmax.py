"""P in a product's registers, under a lazy row max.

The row sums are needed anyway, and they show when a probability has grown too large. Only then is the
maximum taken, and the block's P computed again.
"""

import math

from anyhead._kernels.common.arguments import max_offset_for
from anyhead._kernels.common.arithmetic import rounded_pairs, rounded_quads
from anyhead._kernels.common.softmax import probabilities
from anyhead._runtime.gluon import constexpr_function, gl, jit

LARGEST_E4M3 = gl.constexpr(448.0)


def lazy_max_offset(dtype: gl.dtype, is_long: bool) -> float:
    """Room above the maximum spares rescales. More keys need more of fp16's range below it."""
    if dtype == gl.float8e4nv:  # it holds 48 exactly, and eight such terms are within its range
        return math.log2(48)
    return max_offset_for(dtype, 8.0 if is_long else 5.0)


@jit
def lane_sums(p):
    """Each thread's part of its rows' sums. The four threads of a row add theirs once, at the end."""
    return gl.sum(gl.sum(p.reshape(p.shape[0], p.shape[1] // 8, 4, 2), 3), 1)


@jit
def packed(p, dtype: gl.constexpr):
    return rounded_quads(p) if dtype == gl.float8e4nv else rounded_pairs(p, dtype)


@jit
def packed_probabilities(scores, row_max, dtype: gl.constexpr, biased: gl.constexpr, is_kept=None):
    """P in words of 32 bits, and each thread's part of its row sums. Those count what dropout drops."""
    p = probabilities(scores, row_max, not biased)
    return packed(p if is_kept is None else gl.where(is_kept, p, 0.0), dtype), lane_sums(p)


@constexpr_function
def sum_limit(dtype: gl.dtype, biased: bool, block_k: int) -> float:
    """It bounds a thread's sum in one step, and so each term. Under a mask of finfo.min every term is 1."""
    return 65504.0 if dtype == gl.float16 else block_k / 4 if biased else 1.0


@constexpr_function
def _comparing(rows: int) -> str:
    others = " ".join(f"setp.gt.or.f32 above, ${rows + i}, ${2 * rows}, above;" for i in range(1, rows))
    return f"{{ .reg .pred above; setp.gt.f32 above, ${rows}, ${2 * rows}; {others}"


@jit
def any_above(numbers, limit: gl.constexpr, rows: gl.constexpr):
    """A thread has a number for each of its `rows`. Each warp finds its own answer, so they need not meet.

    Triton has no way from a tensor to such a scalar, so one PTX scope spans the two statements.
    """
    registers: gl.constexpr = "=r," * rows + "r," * (2 * rows - 1) + "r"
    gl.inline_asm_elementwise(
        _comparing(rows), registers, [numbers, limit], gl.int32, is_pure=False, pack=rows
    )
    vote: gl.constexpr = "vote.sync.any.pred above, above, -1; selp.b32 $0, 1, 0, above; }"
    return gl.inline_asm_elementwise(vote, "=r", [], gl.int32, is_pure=False, pack=1) != 0


@jit
def exceeds_row_max(
    row_sum, dtype: gl.constexpr, biased: gl.constexpr, block_k: gl.constexpr, rows: gl.constexpr = 2
):
    """Whether one of the warp's probabilities may be too large."""
    return any_above(row_sum, sum_limit(dtype, biased, block_k), rows)
