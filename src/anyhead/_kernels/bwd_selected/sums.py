"""The sums of dK and dV in fixed point."""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.backward.operands import operand
from anyhead._kernels.common.backward.units import inverse, power_above
from anyhead._kernels.common.heads import store_head
from anyhead._kernels.common.scheduler.tiles import find_key_tile, tile_coords

OF_DS, OF_K, OF_V = map(tl.constexpr, range(3))


class Sums(NamedTuple):
    q: Value  # in fp32
    k: Value
    v: Value
    bounds: Value  # (sequences, KV heads, 3): the bits of the most that one row gives to dS, dK and dV


@triton.jit
def _bound_at(sums, seqs, seq, kv_head, which: tl.constexpr):
    return sums.bounds + 3 * (seq.index * (seqs.q_heads // seqs.group) + kv_head) + which


@triton.jit
def raise_bound(sums, seqs, seq, kv_head, of_rows, which: tl.constexpr):
    """NaN counts as infinity."""
    largest = tl.max(tl.where(of_rows == of_rows, of_rows, float("inf")), 0)
    tl.atomic_max(
        _bound_at(sums, seqs, seq, kv_head, which), largest.to(tl.int32, bitcast=True), sem="relaxed"
    )


@triton.jit
def bound_of(sums, seqs, seq, kv_head, which: tl.constexpr):
    return tl.load(_bound_at(sums, seqs, seq, kv_head, which)).to(tl.float32, bitcast=True)


@triton.jit
def _steps_in_bound(seqs, seq):
    """So that all the sequence's rows together cannot overflow."""
    return 2.0**61 * inverse(power_above(seq.q_len.to(tl.float32) * seqs.group))


@triton.jit
def add_terms(rows, column, ok, terms, bound, seqs, seq):
    steps = terms * inverse(power_above(bound)) * _steps_in_bound(seqs, seq)
    steps = tl.where(tl.abs(steps) < 2.0**62, steps, 0.0).to(tl.int64)
    tl.atomic_add(rows[:, None] + column[None, :], steps, ok & (steps != 0), sem="relaxed")


@triton.jit
def bwd_selected_round(
    sums, of_keys, gradient, seqs, grid, gain, which: tl.constexpr, head: tl.constexpr, block: tl.constexpr
):
    """A bound that is not finite spoils the whole head."""
    batch, kv_head, _, tile = tile_coords(grid, tl.program_id(0))
    seq, origin = find_key_tile(seqs, batch, tile, block)
    first, number, end = seq.kv_start + origin, tl.arange(0, block), seq.kv_start + seq.kv_len
    summed, to = (
        operand(of_keys, batch, kv_head, first, number, end),
        operand(gradient, batch, kv_head, first, number, end),
    )
    bound = bound_of(sums, seqs, seq, kv_head, which)
    factor = tl.full([block], 1, tl.float32) * tl.where(
        bound < float("inf"), power_above(bound) * gain, float("nan")
    )
    for start in tl.range(0, head.dim, head.edges[-1], num_stages=1):
        column = start + tl.arange(0, head.edges[-1])[None, :]
        steps = tl.load(summed.rows[:, None] + column, summed.ok[:, None] & (column < head.dim), other=0)
        store_head(
            to.rows, to.ok, start, (steps.to(tl.float32) * inverse(_steps_in_bound(seqs, seq)),), factor, head
        )
