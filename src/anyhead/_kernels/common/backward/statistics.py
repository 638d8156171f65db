"""The numbers for each row that the backward kernels pass to one another. All are laid out like lse."""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import flag, given
from anyhead._kernels.common.backward.units import inverse, unit_for
from anyhead._kernels.common.softmax import finalize


class Statistics(NamedTuple):
    lses: Value  # these four are given
    lse_grads: Value
    sinks: Value
    is_part: Value  # lse covers more keys than these, so no sum over them corrects anything
    shifts: Value  # a probability is exp(score - shift) × factor: lse alone could lose the factor
    factors: Value
    deltas: Value  # the mean of a row's dP under P, less the gradient of its lse
    corrections: Value  # how far the rounding of `out` had put the delta off
    spreads: Value  # the sum of |dS|; NaN if dQ must be redone
    units: Value  # see `units`
    key_units: Value  # at the first row of each sequence and KV head


class RowSums(NamedTuple):
    row_sum: Value  # of P
    excess: Value  # the sum of dS, which an exact delta would make 0
    spread: Value
    fault: Value  # NaN if dQ is not finite, and else 0


@triton.jit
def row_places(seqs, batch, seq, token, head):
    return (batch * seqs.q_heads + head) * seqs.q_len + seq.q_start + token


@triton.jit
def begin_rows(statistics, places, ok):
    """Their lse, or 0 if they see nothing; and their delta."""
    lse = tl.load(statistics.lses + places, ok, other=0.0)
    return tl.where(lse == float("-inf"), 0.0, lse), tl.load(statistics.deltas + places, ok, other=0.0)


@triton.jit
def row_units(statistics, places, ok, dtype: tl.constexpr):
    if dtype == tl.float16:
        return tl.load(statistics.units + places, ok, other=1.0)
    else:
        return (places * 0 + 1).to(tl.float32)


@triton.jit
def key_unit_at(statistics, seqs, batch, seq, head):
    return statistics.key_units + row_places(seqs, batch, seq, 0, head // seqs.group * seqs.group)


@triton.jit
def key_unit(statistics, seqs, batch, seq, head, dtype: tl.constexpr):
    if dtype == tl.float16:
        bits = tl.load(key_unit_at(statistics, seqs, batch, seq, head), seq.q_len > 0, other=0)
        return tl.maximum(bits.to(tl.float32, bitcast=True), 2.0**-80)
    else:
        return tl.cast(1.0, tl.float32)


@triton.jit
def faults_in(chunk):
    return tl.sum(chunk * 0.0, 1)


@triton.jit
def correction_for(statistics, places, ok, head, lse, delta, excess):
    """The gradients of a row's scores (`excess`) and of its sink must add up to that of its lse."""
    sink_p = tl.exp(tl.load(statistics.sinks + head, given(statistics.sinks), other=float("-inf")) - lse)
    lse_grad = tl.load(statistics.lse_grads + places, ok & given(statistics.lse_grads), other=0.0)
    correction = excess - sink_p * delta - lse_grad
    is_known = (lse != float("-inf")) & flag(statistics.is_part == 0) & (correction == correction)
    return tl.where(is_known, correction, 0.0)


@triton.jit
def finish_rows(
    statistics, places, ok, leads, head, max_score, shift, delta, sums, unit, key_unit, dtype: tl.constexpr
):
    """The factor for the rows' dQ, which is in this unit. If this program `leads`, it stores their sums."""
    lse = tl.load(statistics.lses + places, ok, other=float("-inf"))
    is_part, is_empty = flag(statistics.is_part != 0), lse == float("-inf")
    factor = tl.where(
        is_part, tl.exp(max_score - lse), finalize(max_score, sums.row_sum, statistics.sinks, head)[0]
    )
    factor = tl.where(is_empty, 0.0, factor)
    correction = correction_for(statistics, places, ok, head, lse, delta, sums.excess * unit * factor)
    spread, fault = sums.spread * unit * factor, sums.fault
    if dtype == tl.float16:
        needed = tl.maximum(unit, unit_for(spread + tl.abs(correction)))
        fault = tl.where(needed > unit, 0.0, fault)  # it is redone anyway, in the unit that its spread gives
        largest = tl.max(tl.where(ok, needed, 0.0), 0)
        tl.atomic_max(key_unit, largest.to(tl.int32, bitcast=True), leads & (largest > 0), sem="relaxed")
    leads = ok & flag(leads)
    tl.store(statistics.shifts + places, shift, leads)
    tl.store(statistics.factors + places, factor, leads)
    tl.store(statistics.corrections + places, correction, leads)
    tl.store(statistics.spreads + places, spread + fault, leads)
    return factor * unit


@triton.jit
def load_statistics(statistics, places, ok):
    """Shift, factor, delta and its correction. A row that does not exist gets a P of 0."""
    return (
        tl.load(statistics.shifts + places, ok, other=float("inf")),
        tl.load(statistics.factors + places, ok, other=0.0),
        tl.load(statistics.deltas + places, ok, other=0.0),
        tl.load(statistics.corrections + places, ok, other=0.0),
    )


@triton.jit
def less_delta(dp, delta, correction, unit, dtype: tl.constexpr):
    """A correction below the delta's last bit still shows in fp32, where the difference is small."""
    if dtype == tl.float32:
        return dp - delta - correction
    else:
        return dp * inverse(unit) - (delta + correction) * inverse(unit)
