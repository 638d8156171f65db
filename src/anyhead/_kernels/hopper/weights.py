"""Softmax weights at a level that lags behind the maximum.

The row sums are needed anyway, and they show when a weight has grown too large. Only then is the
maximum taken and the block weighed again.
"""

from anyhead._kernels.hopper.gluon import constexpr_function, gl, jit
from anyhead._kernels.parts.softmax import weights_at

WEIGHT_LIMIT = gl.constexpr(2.0**15)  # of a thread's sum in one step, and so of each weight: fp16 holds it


@jit
def _lane_sums(weights):
    """Each thread's share of its rows' sums. The four threads of a row add theirs once, at the end."""
    return gl.sum(gl.sum(weights.reshape(64, weights.shape[1] // 8, 4, 2), 3), 1)


@jit
def _round_now(x, dtype: gl.constexpr):
    """x.to(dtype), where it stands: left to sink past a branch, it would keep all of x in registers."""
    if dtype == gl.float16:
        return gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.float16, False, 2)
    else:
        return gl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.bfloat16, False, 2
        )


@jit
def _rounded_pairs(x, dtype: gl.constexpr):
    kind: gl.constexpr = "f16" if dtype == gl.float16 else "bf16"
    pair = gl.split(x.reshape(64, x.shape[1] // 2, 2))
    return gl.inline_asm_elementwise("cvt.rn." + kind + "x2.f32 $0, $2, $1;", "=r,r,r", pair, gl.int32, False, 1)


@jit
def unpaired(pairs, dtype: gl.constexpr):
    low, high = pairs.to(gl.int16), (pairs >> 16).to(gl.int16)
    return gl.join(low, high).reshape(64, 2 * pairs.shape[1]).to(dtype, bitcast=True)


@jit
def _half_max(a, b):
    return a + b


@constexpr_function
def _poly(count):
    text = "{ .reg .f32 x, t, f, p; .reg .b32 n, m;"
    for i in range(8):
        if i in (0, 5, 3)[:count]:
            text += (
                f"max.f32 x, ${i + 8}, 0fC2FC0000; min.f32 x, x, 0f42FC0000; add.f32 t, x, 0f4B400000; sub.f32 f, t, 0f4B400000; sub.f32 f, x, f;"
                "fma.rn.f32 p, f, 0.05517, 0.24261; fma.rn.f32 p, p, f, 0.69326; fma.rn.f32 p, p, f, 0.99993;"
                f"mov.b32 n, t; shl.b32 n, n, 23; mov.b32 m, p; add.s32 ${i}, m, n;"
            )
        else:
            text += f"ex2.approx.ftz.f32 ${i}, ${i + 8};"
    return text + "}"


@jit
def weigh(scores, level, dtype: gl.constexpr, shape: gl.constexpr):
    """The weights in 16 bits, and their sums."""
    if shape.polynomial:
        weights = gl.inline_asm_elementwise(
            _poly(shape.polynomial), "=r," * 8 + ",".join("rrrrrrrr"),
            [scores * level.gain[:, None] - level.shift[:, None]], gl.float32, True, 8,
        )
    else:
        weights = weights_at(scores, level, not shape.biased)
    if shape.no_sum:  # timing only: a packed maximum in place of the sums
        rounded = _round_now(weights, dtype)
        parts = rounded.reshape(64, weights.shape[1] // 8, 4, 2)
        top = gl.reduce(parts, 1, _half_max).to(gl.float32)
        return _rounded_pairs(weights, dtype), gl.convert_layout(gl.sum(top, 2), _lane_sums(weights).type.layout, assert_trivial=True)
    return _rounded_pairs(weights, dtype), _lane_sums(weights)


@jit
def outgrows_level(lane_sums):
    """Whether a weight may be too large: a flag for each warp, so that they need not meet.

    Triton has no way from a tensor to such a scalar, so one PTX scope spans the two statements.
    """
    compare: gl.constexpr = (
        "{ .reg .pred above; setp.gt.f32 above, $2, $4; setp.gt.or.f32 above, $3, $4, above;"
    )
    gl.inline_asm_elementwise(
        compare, "=r,=r,r,r,r,r", [lane_sums, WEIGHT_LIMIT], gl.int32, is_pure=False, pack=2
    )
    vote: gl.constexpr = "vote.sync.any.pred above, above, -1; selp.b32 $0, 1, 0, above; }"
    return gl.inline_asm_elementwise(vote, "=r", [], gl.int32, is_pure=False, pack=1) != 0
