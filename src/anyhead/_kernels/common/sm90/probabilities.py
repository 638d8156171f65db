"""P in a warpgroup's registers, under a lazy row max.

The row sums are needed anyway, and they show when a probability has grown too large. Only then is the
maximum taken, and the block's P computed again.
"""

from anyhead._kernels.common.softmax import max_offset_for, probabilities
from anyhead._runtime.gluon import constexpr_function, gl, jit


def lazy_max_offset(dtype: gl.dtype, is_long: bool) -> float:
    """Room above the maximum spares rescales. More keys need more of fp16's range below it."""
    return max_offset_for(dtype, 8.0 if is_long else 5.0)


@jit
def lane_sums(p):
    """Each thread's part of its rows' sums. The four threads of a row add theirs once, at the end."""
    return gl.sum(gl.sum(p.reshape(64, p.shape[1] // 8, 4, 2), 3), 1)


@jit
def rounded_pairs(x, dtype: gl.constexpr):
    """Rounds and packs at once. Across a branch, the compiler would keep each half in a whole register."""
    kind: gl.constexpr = "f16" if dtype == gl.float16 else "bf16"
    pair = gl.split(x.reshape(64, x.shape[1] // 2, 2))
    return gl.inline_asm_elementwise(
        "cvt.rn." + kind + "x2.f32 $0, $2, $1;", "=r,r,r", pair, gl.int32, False, 1
    )


@jit
def packed_probabilities(scores, row_max, dtype: gl.constexpr, biased: gl.constexpr):
    """P in pairs of 16 bits, and each thread's part of its row sums."""
    p = probabilities(scores, row_max, not biased)
    return rounded_pairs(p, dtype), lane_sums(p)


@constexpr_function
def sum_limit(dtype: gl.dtype, biased: bool, block_k: int) -> float:
    """It bounds a thread's sum in one step, and so each term. Under a mask of finfo.min every term is 1."""
    return 65504.0 if dtype == gl.float16 else block_k / 4 if biased else 1.0


@jit
def exceeds_row_max(row_sum, dtype: gl.constexpr, biased: gl.constexpr, block_k: gl.constexpr):
    """Whether a probability may be too large. Each warp finds its own answer, so that they need not meet.

    Triton has no way from a tensor to such a scalar, so one PTX scope spans the two statements.
    """
    limit: gl.constexpr = sum_limit(dtype, biased, block_k)
    compare: gl.constexpr = (
        "{ .reg .pred above; setp.gt.f32 above, $2, $4; setp.gt.or.f32 above, $3, $4, above;"
    )
    gl.inline_asm_elementwise(compare, "=r,=r,r,r,r,r", [row_sum, limit], gl.int32, is_pure=False, pack=2)
    vote: gl.constexpr = "vote.sync.any.pred above, above, -1; selp.b32 $0, 1, 0, above; }"
    return gl.inline_asm_elementwise(vote, "=r", [], gl.int32, is_pure=False, pack=1) != 0
