"""A consumer's usual steps in 8 bits. Each instruction for a score slows the products, so they have few.

- An int32 from 0 to 2**23 is also the subnormal float of so many units. So a product needs no conversion,
  only a lead that makes it positive; and the result of a multiply-add is a rounded integer again.
- 1024 × (x + 15), read as fp16, is 2**x joined by straight lines between whole x. That is within 4%, less
  than the rounding to e4m3, and takes no exponential.
- A row that outgrows e4m3 but not fp16 is halved until it fits, within the step.

Any other step first makes scores of its products.
"""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import in_fours, rounded_quads
from anyhead._kernels.common.layouts import column_pieces, per_row
from anyhead._kernels.common.lazy_softmax import LARGEST_E4M3, any_above, lane_sums
from anyhead._kernels.common.quads import scaled_by_quads
from anyhead._kernels.common.sm90.wgmma import as_product
from anyhead._kernels.common.softmax import RowMax, probabilities
from anyhead._runtime.gluon import gl, jit

_TESTED_TOGETHER = gl.constexpr(32)  # columns, of which a thread has 8
_LEAD = gl.constexpr(2**22)  # more than 256 products of codes can reach
_OCTAVE = gl.constexpr(1024 * 2.0**-149)  # in fp16's bits, as a subnormal fp32
_EXPONENT_BIAS = gl.constexpr(15 - 0.0575)  # fp16's, less the lines' mean excess
_LARGEST_TO_HALVE = gl.constexpr(32000.0)
# A negative number's sign makes it saturate at -0, and a huge one or NaN saturates at NaN.
_TO_PAIR = gl.constexpr("cvt.pack.sat.s16.s32 $0, $2, $1;")
_TO_WORD = gl.constexpr("""{
    .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, $1; cvt.rn.satfinite.e4m3x2.f16x2 high, $2;
    mov.b32 $0, {low, high};
}""")
_FROM_PAIR = gl.constexpr("""{
    .reg .b32 sums; .reg .b16 low, high; mov.b32 sums, 0x78007800; min.f16x2 sums, $2, sums;
    mov.b32 {low, high}, sums; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high;
}""")  # at most 32768, which also stands for NaN


class ToBits(NamedTuple):
    """From a row's products to the bits of P in fp16."""

    gain: Value
    exponent: Value  # of a product of 0, when the row max was last set
    halvings: Value  # since then


@jit
def as_subnormal(products):
    return as_product((products + _LEAD).to(gl.float32, bitcast=True))


@jit
def from_subnormal(products):
    return gl.fma(products * 2.0**126, gl.full_like(products, 2.0**23), gl.full_like(products, -_LEAD))


@jit
def factors_of_bits(of_rows, row_max):
    exponent = gl.fma(of_rows[1], row_max.gain, -row_max.shift) + _EXPONENT_BIAS
    return ToBits(of_rows[0] * (1024 * row_max.gain), exponent, gl.zeros_like(exponent))


@jit
def with_halvings(row_max, promoted, of_bits):
    """The row max, and the second level's factor, as the usual steps have left the first level."""
    halvings = of_bits.halvings
    raised = RowMax(row_max.max_score + halvings / row_max.gain, row_max.gain, row_max.shift + halvings)
    return raised, promoted * gl.exp2(-halvings)


@jit
def _add_pairs(a, b):
    return gl.inline_asm_elementwise("add.f16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.int32, True, 1)


@jit
def _sum_and_largest(sums):
    """e4m3 has so little room that the bound on a term is a sum of fewer than a thread's own."""
    added, largest = sums[0], sums[0]
    for i in gl.static_range(1, len(sums)):
        added, largest = added + sums[i], gl.maximum(largest, sums[i])
    return added, largest


@jit
def _sums_of_pairs(pairs, like):
    pieces, sums = column_pieces(_add_pairs(pairs[0], pairs[1]), _TESTED_TOGETHER // 2), ()
    for i in gl.static_range(len(pieces)):
        pair = gl.reduce(pieces[i].reshape(64, 4, 4), 1, _add_pairs)
        pair = gl.convert_layout(pair, like.type.layout, assert_trivial=True)
        sums += gl.inline_asm_elementwise(_FROM_PAIR, "=f,=f,r", [pair], (gl.float32, gl.float32), True, 1)
    return sums


@jit
def _as_codes(pairs):
    return gl.inline_asm_elementwise(_TO_WORD, "=r,r,r", pairs, gl.int32, False, 1)


@jit
def _halved(pairs, halvings):
    factor = per_row((15 - halvings) * 0x04000400, pairs)
    return gl.inline_asm_elementwise("mul.f16x2 $0, $1, $2;", "=r,r,r", [pairs, factor], gl.int32, True, 1)


@jit
def step_from_products(products, acc_o, row_sums, of_bits, of_keys):
    """P; each thread's part of its row sums; the next three arguments anew; and whether the step stands."""
    gain, exponent, halvings = of_bits
    shift = (exponent - halvings) * gl.full_like(exponent, _OCTAVE)
    bits = scaled_by_quads(products, gain, of_keys, shift, _LEAD * _OCTAVE / 1024)
    fours = in_fours(bits.to(gl.int32, bitcast=True))
    pairs = [
        gl.inline_asm_elementwise(_TO_PAIR, "=r,r,r", fours[i : i + 2], gl.int32, True, 1) for i in (0, 2)
    ]
    pairs = [x.reshape(64, products.shape[1] // 4) for x in pairs]
    added, largest = _sum_and_largest(_sums_of_pairs(pairs, row_sums))
    p, stands = _as_codes(pairs), gl.to_tensor(True)
    if any_above(largest, LARGEST_E4M3, 2):
        stands = not any_above(largest, _LARGEST_TO_HALVE, 2)
        if stands:
            top = gl.convert_layout(gl.max(largest, 1), gain.type.layout, assert_trivial=True)
            more = gl.maximum((top.to(gl.int32, bitcast=True) >> 23) - 132, 0)  # until it is under 64
            factor = ((127 - more) << 23).to(gl.float32, bitcast=True)
            p = _as_codes((_halved(pairs[0], more), _halved(pairs[1], more)))
            acc_o = [part * per_row(factor, part) for part in acc_o]
            added, row_sums = added * per_row(factor, added), row_sums * per_row(factor, row_sums)
            halvings += more.to(gl.float32)
    return p, added, acc_o, row_sums, ToBits(gain, exponent, halvings), stands


@jit
def step_from_logits(logits, row_max):
    """P, each thread's part of its row sums, and whether they stand."""
    p = probabilities(logits, row_max, False)
    like = lane_sums(p)
    sums = [
        gl.convert_layout(lane_sums(piece), like.type.layout, assert_trivial=True)
        for piece in column_pieces(p, _TESTED_TOGETHER)
    ]
    added, largest = _sum_and_largest(sums)
    return rounded_quads(p), added, not any_above(largest, LARGEST_E4M3, 2)
