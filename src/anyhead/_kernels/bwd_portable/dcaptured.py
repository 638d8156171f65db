"""The gradients of the tensors that a `score_mod` captures, a tile of queries at a time.

Any score may add to any element, so the sums are 64-bit integers, whose order does not show. A first launch
bounds each row's terms, and a second adds them in units of that bound. Each read has sums of its own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.bwd_portable.dmask import further_correction, logit_gradients
from anyhead._kernels.bwd_portable.dq import find_dq_tile
from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import flag
from anyhead._kernels.common.backward.blocks import coords_of, next_steps
from anyhead._kernels.common.backward.statistics import row_places
from anyhead._kernels.common.block_range import key_blocks
from anyhead._kernels.common.mods.inlining import inlined
from anyhead._kernels.common.score_options import capped
from anyhead._runtime.compat import with_functions

_LEAST_BOUND = tl.constexpr(2.0**-100)
ROUNDED_AT_ONCE = tl.constexpr(1024)


class CapturedSums(NamedTuple):
    reads: Value  # gives each read's derivative, its element, and whether that exists
    captured: Value
    sums: Value  # for each read
    bounds: Value  # likewise: the bits of the largest sum of a row's terms' sizes
    gain: Value  # a term as large as its bound adds this much
    furthers: Value  # each row's further correction of its delta


@triton.jit
def _block_of(inputs, statistics, to, tile, block, traits: tl.constexpr):
    """dS, P and the reads."""
    seq, batch, head, _, first_token = tile
    origin = block * traits.block_k
    ds, p, scores = logit_gradients(
        inputs, statistics, batch, seq, head, first_token, origin, True, None, traits
    )
    at = coords_of(seq, first_token + tl.arange(0, traits.block_q), head, origin, traits)
    return ds, p, inlined(to.reads, capped(scores, inputs.scoring.scale, inputs.scoring), at, to.captured)


@triton.jit
def _times(x, derivative):
    return tl.where(x == 0, 0.0, x * derivative.to(tl.float32))


@triton.jit
def _add(sums, terms, element, ok):
    """First along each axis on which the element does not depend."""
    element, ok = tl.broadcast(element + tl.full([1, 1], 0, tl.int32), ok)
    for axis in tl.static_range(2):
        if element.shape[axis] == 1:
            terms = tl.sum(terms, axis, keep_dims=True)
    terms = terms.to(tl.int64)
    tl.atomic_add(sums + element, terms, flag(ok & flag(terms != 0)), sem="relaxed")


@triton.jit
def _bound_of(bounds, read):
    return tl.maximum(tl.load(bounds + read).to(tl.float32, bitcast=True), _LEAST_BOUND)


@triton.jit
def bwd_portable_dcaptured(inputs, statistics, to, grid, adds: tl.constexpr, traits: tl.constexpr):
    inputs = with_functions(inputs)
    tile = find_dq_tile(inputs.seqs, grid, tl.program_id(0), traits)
    seq, batch, head, _, first_token = tile
    token = first_token + tl.arange(0, traits.block_q)
    places, ok = row_places(inputs.seqs, batch, seq, token, head), token < seq.q_len
    last_token = tl.minimum(first_token + traits.block_q, seq.q_len) - 1
    blocks = key_blocks(seq, first_token, last_token, inputs.scoring, traits.block_k)
    excess = tl.full([traits.block_q], 0, tl.float32)
    further = tl.load(to.furthers + places, ok, other=0.0) if adds else excess
    sizes, end = (tl.zeros_like(excess),) * (2 * len(to.sums)), blocks.first
    while end < blocks.end:
        first, end, _is_partial = next_steps(inputs, seq, head, first_token, end, blocks.end, traits, True)
        for block in tl.range(first, end, num_stages=1):
            ds, p, reads = _block_of(inputs, statistics, to, tile, block, traits)
            excess, summed = excess + tl.sum(ds, 1), ()
            for i in tl.static_range(len(to.sums)):
                derivative, element, exists = reads[i]
                if adds:
                    terms = _times(ds - further[:, None] * p, derivative) / _bound_of(to.bounds, i)
                    _add(to.sums[i], terms * to.gain, element, exists)
                for j in tl.static_range(2):
                    summed += (sizes[2 * i + j] + tl.sum(tl.abs(_times(p if j else ds, derivative)), 1),)
            sizes = summed
    if not adds:
        further = further_correction(statistics, places, ok, head, excess)
        tl.store(to.furthers + places, further, ok)
        for i in tl.static_range(len(to.sums)):
            bound = tl.where(ok, sizes[2 * i] + tl.abs(further) * sizes[2 * i + 1], 0.0)
            bound = tl.max(tl.where(bound == bound, bound, float("inf")), 0)
            tl.atomic_max(to.bounds + i, bound.to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def bwd_round_captured(sums, bounds, read, gain, gradient, count):
    """Adds one read's sums to its tensor's gradient. A bound that is infinite leaves nothing finite."""
    element = tl.program_id(0).to(tl.int64) * ROUNDED_AT_ONCE + tl.arange(0, ROUNDED_AT_ONCE)
    added = tl.load(sums + element, element < count).to(tl.float32) / gain * _bound_of(bounds, read)
    tl.store(gradient + element, tl.load(gradient + element, element < count) + added, element < count)
