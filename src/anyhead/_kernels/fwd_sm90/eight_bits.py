"""A consumer's scales and row max, with int8 for Q·K and e4m3 for P·V. See `eight_bit_steps` too."""

import math

from anyhead._kernels.common.arithmetic import clamp
from anyhead._kernels.common.eight_bits import query_factors, value_statistics
from anyhead._kernels.common.layouts import per_row
from anyhead._kernels.common.quads import quad_lanes, scaled_by_quads
from anyhead._kernels.common.sm90.wgmma import row_numbers, zeros
from anyhead._kernels.common.softmax import LN_2, RowMax
from anyhead._kernels.fwd_sm90.layout import token_and_head
from anyhead._kernels.fwd_sm90.work_descriptor import KEY_SCALES, tile_of
from anyhead._runtime.gluon import gl, jit

_LARGEST_SUM_BITS = gl.constexpr(24.0)
_WEAK_FIRST_SUM, _WEAK_SUM = gl.constexpr(256.0), gl.constexpr(16.0)
_ABOVE_THE_WEAKEST, _MOST_HEADROOM = gl.constexpr(2.5), gl.constexpr(math.log(48 / 14))  # in logits


@jit
def factors_of_rows(descriptor, params, warpgroup, traits: gl.constexpr):
    tile = tile_of(descriptor)
    token, head = token_and_head(tile, warpgroup, row_numbers(traits.block_k), params, traits)
    return query_factors(params.scoring.codes, params.seqs, tile.batch, tile.seq, token, head)


@jit
def scales_of_keys(smem, stage, traits: gl.constexpr):
    layout: gl.constexpr = quad_lanes(zeros(traits.block_k)).type.layout
    return smem.descriptors.index(stage).slice(KEY_SCALES, 4).load(layout).to(gl.float32, bitcast=True)


@jit
def scores_from(products, of_rows, of_keys):
    return scaled_by_quads(products, of_rows[0], of_keys, of_rows[1])


@jit
def with_headroom(scores, scale, traits: gl.constexpr):
    """One column, for the row max to cover. It lies higher if all four of a row's threads have a strong key.

    No key stands out in such a row, so it can spare e4m3's last bits, and is then seldom rescaled.
    """
    own = gl.max(gl.max(scores.reshape(64, scores.shape[1] // 8, 4, 2), 3), 1)
    top, unit = gl.max(own, 1), 1.0 if traits.biased else 1 / scale
    top = clamp(gl.min(own, 1) + _ABOVE_THE_WEAKEST * unit, top, top + _MOST_HEADROOM * unit)
    return per_row(top, scores)


@jit
def is_weak(row_sums, promoted):
    """Whether a row's keys since the last promotion have had only e4m3's last bits.

    The first run of keys also holds the one that set the row max, so its limit is higher.
    """
    row_sum = gl.convert_layout(gl.sum(row_sums, 1), promoted.type.layout, assert_trivial=True)
    return row_sum < gl.where(promoted == 0, _WEAK_FIRST_SUM, _WEAK_SUM)


@jit
def lowered(row_max, row_sums, weak, traits: gl.constexpr):
    """After a promotion the row max of `weak` rows may fall, as far as the sums have room."""
    row_sum = gl.convert_layout(gl.sum(row_sums, 1), row_max.shift.type.layout, assert_trivial=True)
    bits = gl.minimum(gl.maximum(_LARGEST_SUM_BITS - gl.log2(row_sum), 0.0), _LARGEST_SUM_BITS)
    drop = bits * LN_2 if traits.biased else bits / row_max.gain
    return RowMax(row_max.max_score - gl.where(weak, drop, 0.0), row_max.gain, row_max.shift)


@jit
def with_values_restored(acc_o, row_sum, params, tile, traits: gl.constexpr):
    """The accumulator as if V had had its scale and its mean. All of a tile's rows share a KV head."""
    means = value_statistics(params.scoring.codes, params.seqs, tile.seq, tile.head, traits.v.dim)
    scale, restored = gl.load(means + traits.v.dim, tile.seq.kv_len > 0, other=0.0), ()
    for i in gl.static_range(len(acc_o)):
        column = traits.acc_edges[i] + gl.arange(
            0, acc_o[i].shape[1], gl.SliceLayout(0, acc_o[i].type.layout)
        )
        restored += (acc_o[i] * scale + per_row(row_sum, acc_o[i]) * gl.load(means + column)[None, :],)
    return restored
