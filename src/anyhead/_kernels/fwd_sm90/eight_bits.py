"""A consumer's steps with int8 for Q·K and e4m3 for P·V.

A usual step folds the codes' scales into the exponential. Any other first makes scores of its products.
"""

from anyhead._kernels.common.eight_bits import query_factors, value_statistics
from anyhead._kernels.common.layouts import column_pieces, per_row
from anyhead._kernels.common.lazy_softmax import LARGEST_E4M3, any_above, lane_sums, packed
from anyhead._kernels.common.quads import quad_lanes, scaled_by_quads
from anyhead._kernels.common.sm90.wgmma import row_numbers, zeros
from anyhead._kernels.common.softmax import LN_2, RowMax, probabilities
from anyhead._kernels.fwd_sm90.layout import token_and_head
from anyhead._kernels.fwd_sm90.work_descriptor import KEY_SCALES, tile_of
from anyhead._runtime.gluon import gl, jit

_TESTED_TOGETHER = gl.constexpr(32)  # columns, of which a thread has 8
_LARGEST_SUM_BITS = gl.constexpr(24.0)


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
def lazy_step(inputs, row_max, of_rows, of_keys, traits: gl.constexpr):
    """P, each thread's part of its row sums, and whether they stand. `inputs` are logits or else products.

    e4m3 has so little room that the test takes sums of fewer terms than a thread's own.
    """
    if traits.biased:
        p = probabilities(inputs, row_max, False)
    else:
        scale, shift = of_rows[0] * row_max.gain, gl.fma(of_rows[1], row_max.gain, -row_max.shift)
        p = gl.exp2(scaled_by_quads(inputs, scale, of_keys, shift))
    like = lane_sums(p)
    sums = [
        gl.convert_layout(lane_sums(piece), like.type.layout, assert_trivial=True)
        for piece in column_pieces(p, _TESTED_TOGETHER)
    ]
    added, largest = sums[0], sums[0]
    for i in gl.static_range(1, len(sums)):
        added, largest = added + sums[i], gl.maximum(largest, sums[i])
    return packed(p, gl.float8e4nv), added, not any_above(largest, LARGEST_E4M3, 2)


@jit
def lowered(row_max, row_sums, traits: gl.constexpr):
    """After a promotion the row max may fall, as far as the sums have room. Weak keys then keep bits."""
    row_sum = gl.convert_layout(gl.sum(row_sums, 1), row_max.shift.type.layout, assert_trivial=True)
    bits = gl.minimum(gl.maximum(_LARGEST_SUM_BITS - gl.log2(row_sum), 0.0), _LARGEST_SUM_BITS)
    drop = bits * LN_2 if traits.biased else bits / row_max.gain
    return RowMax(row_max.max_score - drop, row_max.gain, row_max.shift)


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
