"""Where the accumulator is small, each warp keeps its keys for P·V too, as a split of its own.

The warps then share neither P nor a row max, and meet only to combine their results at the end.
"""

from anyhead._kernels.common.arithmetic import rounded_pairs, unpaired
from anyhead._kernels.common.layouts import column_pieces, doublings
from anyhead._kernels.common.softmax import LOWEST
from anyhead._kernels.fwd_decode.mma import decoded_keys
from anyhead._runtime.gluon import constexpr_function, gl, jit, mma_v2


@constexpr_function
def split_layout(warps: int):
    """Of (warps, V's columns, rows)."""
    return gl.NVMMADistributedLayout(version=[2, 0], warps_per_cta=[warps, 1, 1], instr_shape=[1, 16, 8])


@constexpr_function
def _value_layout(warps: int):
    """Of (keys, one unit, pairs). Each warp has 16 keys."""
    registers, lanes = [[1, 0, 0], [8, 0, 0]], doublings(0, 2, 8) + doublings(2, 1, 8)
    return gl.DistributedLinearLayout(registers, lanes, doublings(0, 16, 16 * warps), [], [16 * warps, 1, 8])


@constexpr_function
def _combining_layout(warps: int):
    """Of (splits, rows, columns). A thread has one place of every split's result."""
    return gl.BlockedLayout([1, 1, 1], [1, 1, 32], [1, warps, 1], [2, 1, 0])


@jit
def by_warp(scores, warps: gl.constexpr):
    """From (rows, keys) to (warps × rows, a warp's keys). Nothing moves."""
    rows: gl.constexpr = scores.shape[0]
    keys: gl.constexpr = scores.shape[1] // warps
    return scores.reshape(rows, keys // 16, warps, 16).permute(2, 0, 1, 3).reshape(warps * rows, keys)


@jit
def per_column(factors, traits: gl.constexpr):
    """One number for each of `by_warp`'s rows, to multiply a chunk of the accumulator."""
    layout: gl.constexpr = gl.SliceLayout(1, split_layout(traits.warps))
    factors = gl.convert_layout(factors.reshape(traits.warps, traits.block_q), layout, assert_trivial=True)
    return factors[:, None, :]


@jit
def _as_operands(p, traits: gl.constexpr):
    """P, for 16 of a warp's keys at a time. The product wants each square of 8 × 8 transposed."""
    transpose: gl.constexpr = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
    pairs = rounded_pairs(p.permute(1, 0), traits.dtype)
    moved = unpaired(gl.inline_asm_elementwise(transpose, "=r,r", [pairs], gl.uint32, False, 1), traits.dtype)
    moved = moved.reshape(p.shape[1] // 8, 8, p.shape[0] // 8, 8).permute(2, 1, 0, 3).reshape(p.shape)
    parts = [x.reshape(traits.warps, traits.block_q, 16).permute(0, 2, 1) for x in column_pieces(moved, 16)]
    right: gl.constexpr = gl.DotOperandLayout(1, split_layout(traits.warps), 2)
    return [gl.convert_layout(part, right, assert_trivial=True) for part in parts]


@jit
def add_own_pv(acc_o, staged, p, traits: gl.constexpr, loader: gl.constexpr):
    """Adds (P·V)ᵀ to the accumulator. It has a chunk for each unit, whose columns are out of order."""
    left: gl.constexpr = gl.DotOperandLayout(0, split_layout(traits.warps), 2)
    operands = _as_operands(p, traits)
    for i in gl.static_range(len(operands)):
        added = ()
        for unit in gl.static_range(len(acc_o)):
            v = decoded_keys(
                staged, 16 * traits.warps * i, unit, _value_layout(traits.warps),
                gl.constexpr(traits.v), loader, traits.dtype, traits.heads,
            )  # fmt: skip
            v = v.reshape(traits.warps, 16, 2, 8, 2).permute(0, 2, 4, 3, 1).reshape(traits.warps, 32, 16)
            added += (mma_v2(gl.convert_layout(v, left, assert_trivial=True), operands[i], acc_o[unit]),)
        acc_o = added
    return acc_o


@jit
def combine_warps(acc_o, max_score, row_sum, traits: gl.constexpr):
    """The accumulator's chunks as (rows, columns), the rows' max logits, and their sums."""
    layout: gl.constexpr = _combining_layout(traits.warps)
    splits: gl.constexpr = traits.warps // traits.heads
    rows: gl.constexpr = traits.heads * traits.block_q
    max_score, row_sum = [
        gl.convert_layout(x.reshape(splits, rows), gl.SliceLayout(2, layout)) for x in (max_score, row_sum)
    ]
    top = gl.maximum(gl.max(max_score, 0), LOWEST)
    factors, chunks = gl.exp(max_score - top[None, :]), ()
    for i in gl.static_range(len(acc_o)):
        ordered = acc_o[i].reshape(traits.warps, 2, 2, 8, traits.block_q).permute(0, 4, 1, 3, 2)
        ordered = gl.convert_layout(ordered.reshape(splits, rows, 32), layout)
        chunks += (gl.sum(ordered * factors[:, :, None], 0),)
    return chunks, top, gl.sum(row_sum * factors, 0)
