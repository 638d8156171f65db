"""The online softmax.

A row's probabilities are relative to its row max, whose `shift` has probability 1. Softmax is exact for any
shift at which nothing overflows, so a kernel may update it lazily. The inputs are finished logits; or, if
`fused`, unscaled scores whose positive scale goes into the exponential.

The shift lies `max_offset` below the true maximum, to suit the dtype of P. fp16 has few small numbers, so
its largest probability is raised to the top of its range. bf16's is lowered, so that P·V stays within fp32
for huge values.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import given

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
LOWEST = tl.constexpr(-3.4028234663852886e38)
_COARSE = tl.constexpr(2.0**24)  # larger exponents are too coarse to take an offset


class RowMax(NamedTuple):
    max_score: Value  # unscaled if `fused`, and else the same as the shift
    gain: Value  # the scale times log2(e), if `fused`
    shift: Value


@triton.jit
def init_row_max(zeros):
    return RowMax(zeros + float("-inf"), zeros + 1, zeros + LOWEST)


@triton.jit
def row_max_at(max_score, scale, fused: tl.constexpr, max_offset: tl.constexpr):
    if fused:
        # The shift's rounding error stays in the exponent, where it would overflow for a huge maximum.
        # There, scores are too coarse to show the gain, so a power of two (exact) stands in.
        true_gain = scale * LOG2_E
        exact_gain = ((true_gain.to(tl.int32, bitcast=True) | 0x7FFFFF) + 1).to(tl.float32, bitcast=True)
        shift = tl.fma(max_score, true_gain, -max_offset)
        is_fine = tl.abs(shift) < _COARSE
        coarse_shift = tl.maximum(max_score * exact_gain, LOWEST)
        return RowMax(
            max_score, tl.where(is_fine, true_gain, exact_gain), tl.where(is_fine, shift, coarse_shift)
        )
    else:
        return RowMax(max_score, max_score, tl.maximum(max_score, LOWEST))  # the gain is not used


@triton.jit
def update_row_max(inputs, row_max, scale, fused: tl.constexpr, max_offset: tl.constexpr):
    """The row max that covers these inputs too, and the factor that rescales what was summed before."""
    max_score = tl.max(inputs, 1)
    if not fused and max_offset != 0:
        max_score = tl.where(tl.abs(max_score) < _COARSE / 4, max_score - max_offset * LN_2, max_score)
    raised = row_max_at(tl.maximum(row_max.max_score, max_score), scale, fused, max_offset)
    return raised, rescale_between(row_max, raised, fused)


@triton.jit
def rescale_between(row_max, raised, fused: tl.constexpr):
    return tl.exp2((row_max.shift - raised.shift) * (1.0 if fused else LOG2_E))


@triton.jit
def probabilities(inputs, row_max, fused: tl.constexpr):
    if fused:
        return tl.exp2(tl.fma(inputs, row_max.gain[:, None], row_max.shift[:, None] * -1.0))
    else:  # subtract first: a mask of finfo.min times log2(e) would overflow
        return tl.exp2((inputs - row_max.shift[:, None]) * LOG2_E)


@triton.jit
def max_logit_of(row_max, scale, fused: tl.constexpr):
    """The logit that has probability 1."""
    if fused:  # the minimum keeps the product from fusing, unrounded, into `max_score - top`
        exponent = tl.where(
            tl.abs(row_max.shift) < _COARSE, row_max.shift, row_max.max_score * (scale * LOG2_E)
        )
        return tl.minimum(exponent * LN_2, -LOWEST)
    else:
        return row_max.shift


@triton.jit
def merged(earlier_max, earlier_sum, max_score, row_sum):
    """The max logit and the row sum over two runs of keys, and the factor for each run's accumulator."""
    top = tl.maximum(tl.maximum(earlier_max, max_score), LOWEST)
    earlier_factor, factor = tl.exp2((earlier_max - top) * LOG2_E), tl.exp2((max_score - top) * LOG2_E)
    return top, tl.fma(earlier_sum, earlier_factor, row_sum * factor), earlier_factor, factor


@triton.jit
def finalize(max_score, row_sum, sinks, head):
    """The factor that normalises a row, and its log-sum-exp, counting the head's sink once."""
    sink = tl.load(sinks + head, given(sinks), other=float("-inf"))
    top = tl.maximum(tl.maximum(max_score, sink), LOWEST)
    rescale = tl.exp(max_score - top)
    row_sum = row_sum * rescale + tl.exp(sink - top)
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    return rescale / row_sum, tl.where(empty, float("-inf"), top + tl.log(row_sum))


@triton.jit
def row_max_with(shift, scale):
    """A fused row max with this shift, as the backward pass has it from lse."""
    return RowMax(shift, tl.broadcast(tl.cast(scale * LOG2_E, tl.float32), shift)[0], shift)
