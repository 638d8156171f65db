"""A step of a consumer that holds keys. Blocks are transposed, so P and dS feed dV and dK from registers."""

from triton.language import PropagateNan

from anyhead._kernels.bwd_sm90.consumer import awaited, start_chunks
from anyhead._kernels.bwd_sm90.dq_parts import share_ds, store_ds
from anyhead._kernels.bwd_sm90.pairs import give_p, take_p
from anyhead._kernels.bwd_sm90.scores import logits_of, through_options
from anyhead._kernels.common.arithmetic import rounded_pairs
from anyhead._kernels.common.backward.units import inverse, p_unit
from anyhead._kernels.common.dropout import is_kept
from anyhead._kernels.common.layouts import column_pieces
from anyhead._kernels.common.lazy_softmax import lane_sums
from anyhead._kernels.common.sm90.tma_loads import matrices
from anyhead._kernels.common.sm90.wgmma import product_layout, row_numbers, start_product
from anyhead._kernels.common.softmax import LOG2_E
from anyhead._runtime.gluon import gl, jit, warpgroup_mma_wait

_SHIFT, _FACTOR, _DELTA, _SEEDS = map(gl.constexpr, range(4))  # a query's statistics; it has two seeds
_KEEPS_NAN = gl.constexpr(PropagateNan.ALL)


@jit
def _per_query(smem, stage, which: gl.constexpr, traits: gl.constexpr):
    layout: gl.constexpr = gl.SliceLayout(0, product_layout(traits.step))
    return smem.statistics.index(traits.statistics * stage + which).load(layout)[None, :]


@jit
def _has_factors(smem, stage, traits: gl.constexpr):
    """Each warp finds it by itself, so that they need not meet."""
    layout: gl.constexpr = gl.BlockedLayout([traits.step // 32], [32], [4], [0])
    factors = smem.statistics.index(traits.statistics * stage + _FACTOR).load(layout)
    return gl.max((factors != 1).to(gl.int32), 0) > 0


@jit
def _early_shift(smem, stage, traits: gl.constexpr):
    """A load from shared memory waits long while another warpgroup's products read it."""
    return _per_query(smem, stage, _SHIFT, traits) if traits.loads_early else ()


@jit
def _kept(p, traits: gl.constexpr):
    return gl.maximum(p, 0.0, propagate_nan=_KEEPS_NAN) if traits.drops else p


@jit
def _p(
    pending_s,
    later: gl.constexpr,
    shift,
    smem,
    stage,
    descriptor,
    params,
    tile,
    warpgroup,
    traits: gl.constexpr,
):
    """For dV, P in pairs of 16 bits. For dS, P through the score options, and negative where it is dropped.

    `later` counts the products that were started after the scores.
    """
    has_factors = not traits.of_q and _has_factors(smem, stage, traits)
    scores = warpgroup_mma_wait(later, [pending_s])
    logits = logits_of(scores, smem, stage, params, descriptor, warpgroup, traits)
    if not traits.loads_early:
        shift = _per_query(smem, stage, _SHIFT, traits)
    if traits.biased:
        p = gl.exp2((logits - shift) * LOG2_E)
    else:
        p = gl.exp2(logits * (params.scoring.scale * LOG2_E) - shift)
    if has_factors:
        p *= _per_query(smem, stage, _FACTOR, traits)
    if traits.drops:
        seeds = [_per_query(smem, stage, _SEEDS, traits), _per_query(smem, stage, _SEEDS + 1, traits)]
        seeds = [x.to(gl.uint32, bitcast=True) for x in seeds]
        key = tile.first_row + 64 * warpgroup + row_numbers(traits.step)
        p = gl.where(is_kept(params.dropout, seeds[0], seeds[1], key[:, None]), p, -p)
    return rounded_pairs(_kept(p, traits), smem.held.k[0].dtype), through_options(
        p, scores, params, descriptor, warpgroup, traits
    )


@jit
def _ds(p, dp, delta, params, tile, dtype: gl.constexpr, traits: gl.constexpr):
    gain = inverse(tile.unit_bits.to(gl.float32, bitcast=True) * (1 / p_unit(dtype)))
    if traits.drops:
        return _kept(p, traits) * (dp * (gain * params.dropout.gain)) - gl.abs(p) * delta
    else:
        return p * (dp * gain - delta)


@jit
def paired_step(acc, smem, passed, params, tile, descriptor, stage, held, turn, traits: gl.constexpr):
    q, out_grad = matrices(smem.streamed.k, stage), matrices(smem.streamed.v, stage)
    if traits.of_v:
        shift = _early_shift(smem, stage, traits)
        pending_s = start_product(matrices(smem.held.k, held), q)
        pairs, p = _p(pending_s, 0, shift, smem, stage, descriptor, params, tile, gl.to_tensor(0), traits)
        give_p(passed, p, turn)
        return awaited(start_chunks(acc, pairs, out_grad))
    else:
        delta = _per_query(smem, stage, _DELTA, traits)
        pending_dp = start_product(matrices(smem.held.v, held), out_grad)
        p = take_p(passed, turn)
        ds = _ds(p, warpgroup_mma_wait(0, [pending_dp]), delta, params, tile, q[0].dtype, traits)
        return awaited(start_chunks(acc, rounded_pairs(ds, q[0].dtype), q))


@jit
def whole_step(
    acc, spread, smem, dq, params, tile, descriptor, stage, held, turn, warpgroup, traits: gl.constexpr
):
    """`acc` has dV's chunks, and then dK's. `spread` sums a sample of |dS|.

    If the registers allow it, dV's product runs while dS is computed. Otherwise dP's runs while P is.
    """
    q, out_grad = matrices(smem.streamed.k, stage), matrices(smem.streamed.v, stage)
    chunks: gl.constexpr = len(out_grad)
    own, shift = held * traits.warpgroups + warpgroup, _early_shift(smem, stage, traits)
    pending_s = start_product(matrices(smem.held.k, own), q)
    if traits.overlaps_dv:
        pairs, p = _p(pending_s, 0, shift, smem, stage, descriptor, params, tile, warpgroup, traits)
    pending_dp = start_product(matrices(smem.held.v, own), out_grad)
    if traits.overlaps_dv:
        pending = start_chunks(acc[:chunks], pairs, out_grad)
    else:
        pairs, p = _p(pending_s, chunks, shift, smem, stage, descriptor, params, tile, warpgroup, traits)
    delta = _per_query(smem, stage, _DELTA, traits)
    dp = warpgroup_mma_wait(chunks if traits.overlaps_dv else 0, [pending_dp])
    ds = _ds(p, dp, delta, params, tile, q[0].dtype, traits)
    ds_pairs = rounded_pairs(ds, q[0].dtype)
    if not traits.overlaps_dv:
        pending = start_chunks(acc[:chunks], pairs, out_grad)
    if traits.of_q:
        ds_stage = store_ds(ds_pairs, dq, turn, warpgroup, traits)
    pending += start_chunks(acc[chunks:], ds_pairs, q)
    if traits.of_q:
        share_ds(dq, ds_stage)
        sample = lane_sums(gl.abs(column_pieces(ds, traits.step // 4)[0]))
        spread += gl.convert_layout(sample, spread.type.layout, assert_trivial=True)
    return awaited(pending), spread
