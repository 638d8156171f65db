"""The online softmax.

A row's weights are relative to its level, whose `shift` has weight 1. Softmax is exact for any level at
which no weight overflows. The inputs are either finished logits, or plain products whose positive scale is
fused into the exponential. `peak` is the largest product, or else the shift.

The level is chosen to suit the weights' dtype. fp16 has few small numbers, so the largest weight is lifted
to the top of its range. bf16's is lowered, so that the sums of its huge values stay within fp32.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.sequences import given

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
LOWEST = tl.constexpr(-3.4028234663852886e38)
_COARSE = tl.constexpr(2.0**24)  # larger exponents are too coarse to be lifted


class Level(NamedTuple):
    peak: Value
    gain: Value
    shift: Value


@triton.jit
def no_keys_yet(zeros):
    return Level(zeros + float("-inf"), zeros + 1, zeros + LOWEST)


@triton.constexpr_function
def lift_for(dtype: tl.dtype, in_fp16: float = 15.0) -> float:
    """The largest weight is 2 to this power. fp32 would lose bits to a larger exponent."""
    return in_fp16 if dtype == tl.float16 else -16.0 if dtype == tl.bfloat16 else 0.0


@triton.jit
def level_at(peak, scale, fused: tl.constexpr, lift: tl.constexpr):
    if fused:
        # The shift's rounding error stays in the exponent, where it would overflow for a huge peak.
        # There, scores are too coarse to show the gain, so a power of two (exact) stands in.
        true_gain = scale * LOG2_E
        exact_gain = ((true_gain.to(tl.int32, bitcast=True) | 0x7FFFFF) + 1).to(tl.float32, bitcast=True)
        shift = tl.fma(peak, true_gain, -lift)
        is_fine = tl.abs(shift) < _COARSE
        coarse_shift = tl.maximum(peak * exact_gain, LOWEST)
        return Level(peak, tl.where(is_fine, true_gain, exact_gain), tl.where(is_fine, shift, coarse_shift))
    else:
        return Level(peak, peak, tl.maximum(peak, LOWEST))  # the gain is not used


@triton.jit
def raise_level(inputs, level, scale, fused: tl.constexpr, lift: tl.constexpr):
    """The level that covers these inputs too, and the factor by which earlier weights shrink."""
    peak = tl.max(inputs, 1)
    if not fused and lift != 0:
        peak = tl.where(tl.abs(peak) < _COARSE / 4, peak - lift * LN_2, peak)
    raised = level_at(tl.maximum(level.peak, peak), scale, fused, lift)
    return raised, decay_between(level, raised, fused)


@triton.jit
def decay_between(level, raised, fused: tl.constexpr):
    return tl.exp2((level.shift - raised.shift) * (1.0 if fused else LOG2_E))


@triton.jit
def weights_at(inputs, level, fused: tl.constexpr):
    if fused:
        return tl.exp2(inputs * level.gain[:, None] - level.shift[:, None])
    else:  # subtract first: a mask of finfo.min times log2(e) would overflow
        return tl.exp2((inputs - level.shift[:, None]) * LOG2_E)


@triton.jit
def natural_peak(level, scale, fused: tl.constexpr):
    """The logit that has weight 1."""
    if fused:  # the minimum keeps the product from fusing, unrounded, into `peak - top`
        exponent = tl.where(tl.abs(level.shift) < _COARSE, level.shift, level.peak * (scale * LOG2_E))
        return tl.minimum(exponent * LN_2, -LOWEST)
    else:
        return level.shift


@triton.jit
def finish(peak, total, sinks, head):
    """The factor that normalises a row, and its log-sum-exp, counting the head's sink once."""
    sink = tl.load(sinks + head, given(sinks), other=float("-inf"))
    top = tl.maximum(tl.maximum(peak, sink), LOWEST)
    share = tl.exp(peak - top)
    total = total * share + tl.exp(sink - top)
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    return share / total, tl.where(empty, float("-inf"), top + tl.log(total))
