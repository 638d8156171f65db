"""Under `batch_invariant`, a row's bits follow from its own scores and the keys' positions alone.

- A row raises its lazy max only when its own probabilities demand it, whatever its neighbours do.
- Its keys fall into segments at fixed positions, and each segment's softmax starts afresh. One CTA merges the
  segments as it goes; or they are splits, and `combine_listed` merges them with the same arithmetic.
"""

from anyhead._kernels.common.layouts import per_row
from anyhead._kernels.common.lazy_softmax import lane_sums, sum_limit
from anyhead._kernels.common.sm90.promotion import with_promoted
from anyhead._kernels.common.softmax import RowMax, max_logit_of, merged, probabilities
from anyhead._kernels.fwd_sm90.epilogue import RowState
from anyhead._runtime.gluon import gl, jit


@jit
def where_exceeded(raised, rescale, scores, row_max, dtype: gl.constexpr, traits: gl.constexpr):
    """The raised max and its rescale for the rows that a usual step would refuse. The rest keep theirs."""
    sums = lane_sums(probabilities(scores, row_max, not traits.biased))
    is_over = gl.max((sums > sum_limit(dtype, traits.biased, traits.block_k)).to(gl.int32), 1)
    is_over = gl.convert_layout(is_over, rescale.type.layout, assert_trivial=True) != 0
    chosen = RowMax(
        gl.where(is_over, raised.max_score, row_max.max_score),
        gl.where(is_over, raised.gain, row_max.gain),
        gl.where(is_over, raised.shift, row_max.shift),
    )
    return chosen, gl.where(is_over, rescale, 1.0)


@jit
def with_earlier_segments(state, earlier_max, earlier_sums, scale, promoted, place, traits: gl.constexpr):
    """The state of all the segments so far. Its max is a logit, and each thread has a quarter of its sum."""
    layout: gl.constexpr = earlier_max.type.layout
    row_sum, earlier_sum = [
        gl.convert_layout(gl.sum(x, 1), layout, assert_trivial=True) for x in (state.row_sums, earlier_sums)
    ]
    max_score = max_logit_of(state.row_max, scale, not traits.biased)
    top, row_sum, earlier_factor, factor = merged(earlier_max, earlier_sum, max_score, row_sum)
    acc_o = [part * per_row(factor, part) for part in state.acc_o]
    return RowState(
        with_promoted(acc_o, earlier_factor, promoted, place),
        gl.zeros_like(state.row_sums) + per_row(row_sum * 0.25, state.row_sums),
        RowMax(top, top, top),
    )
