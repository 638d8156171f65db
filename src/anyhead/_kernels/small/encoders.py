"""One encoder for each K/V format. They give the bytes of `_spec.codecs`, if no product is fused into a sum.

A block format's encoder takes fp32 (blocks, elements), a column of int16 pointers to the blocks, and `ok`.
"""

import triton
import triton.language as tl

from anyhead._spec import codecs

IQ4_LEVELS = tl.constexpr(codecs.IQ4_LEVELS)


@triton.jit
def fp8_bytes(x, format: tl.constexpr):
    """Rounded to the nearest even, by integer arithmetic, since only recent cards have the types."""
    dropped: tl.constexpr = 23 - format.mantissa_bits
    size = tl.minimum(tl.abs(x), format.largest)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1)) >> dropped
    normal -= 127 - format.bias << format.mantissa_bits
    # Beside this number, fp32's last bit is the format's smallest step.
    anchor = tl.full(x.shape, format.smallest_normal * 2**dropped, tl.float32)
    subnormal = (size + anchor).to(tl.int32, bitcast=True) - anchor.to(tl.int32, bitcast=True)
    code = tl.where(size < format.smallest_normal, subnormal, normal)
    code |= x.to(tl.int32, bitcast=True) >> 24 & 0x80
    if format.nan == 0x80:  # it has no negative zero
        code = tl.where(code == 0x80, 0, code)
    return tl.where(tl.abs(x) < float("inf"), code, format.nan).to(tl.uint8)


@triton.jit
def divide(x, y):
    """Rounded once. Triton's operator may be off in the last two bits."""
    x, y = tl.broadcast(tl.cast(x, tl.float32), tl.cast(y, tl.float32))
    return tl.div_rn(x, y)


@triton.jit
def _inverse(step):
    inverse = divide(1.0, step)
    return tl.where(tl.abs(inverse) < float("inf"), inverse, 0.0)


@triton.jit
def _largest(x):
    return tl.max(tl.abs(x), 1)[:, None]


@triton.jit
def _signed_extreme(x):
    place = tl.arange(0, x.shape[1])[None, :]
    first = tl.min(tl.where(tl.abs(x) == _largest(x), place, x.shape[1]), 1)[:, None]
    bits = tl.sum(tl.where(place == first, x.to(tl.int32, bitcast=True), 0), 1)  # which keeps a zero's sign
    return bits.to(tl.float32, bitcast=True)[:, None]


@triton.jit
def _round_half_away(x):
    whole = x.to(tl.int32)
    return whole + (2 * (x - whole.to(tl.float32))).to(tl.int32)


@triton.jit
def _store_half(to, number, x, ok):
    """Triton's maximum passes over NaN, so the block is searched for one."""
    is_finite = tl.min((tl.abs(x) < float("inf")).to(tl.int32), 1)[:, None] != 0
    tl.store(to, tl.where(is_finite, number, float("nan")).to(tl.float16).to(tl.int16, bitcast=True), ok)


@triton.jit
def _store_fields(to, codes, bits: tl.constexpr, ok):
    """Neighbouring codes share a word, the first in its lowest bits."""
    per_word: tl.constexpr = 16 // bits
    fields = (codes & (1 << bits) - 1).reshape(codes.shape[0], codes.shape[1] // per_word, per_word)
    words = tl.sum(fields << bits * tl.arange(0, per_word)[None, None, :], 2)
    tl.store(to + tl.arange(0, words.shape[1])[None, :], words.to(tl.int16), ok)


@triton.jit
def _store_codes(to, codes, bits: tl.constexpr, ok):
    """The fifth bits, if any, and then the nibbles: code e shares a byte with code e + 16."""
    if bits == 5:
        _store_fields(to, codes >> 4, 1, ok)
    halves = (codes & 15).reshape(codes.shape[0], 2, 16) << 4 * tl.arange(0, 2)[None, :, None]
    _store_fields(to + 2 * (bits - 4), tl.sum(halves, 1), 8, ok)


@triton.jit
def _as_code(x, bits: tl.constexpr):
    return tl.minimum(tl.maximum(x, 0.0), (1 << bits) - 1.0).to(tl.int32)


@triton.jit
def _centred(x, to, ok, bits: tl.constexpr):
    zero: tl.constexpr = 1 << bits - 1
    step = _signed_extreme(x) * (-1 / zero)
    _store_half(to, step, x, ok)
    _store_codes(to + 1, _as_code(x * _inverse(step) + (zero + 0.5), bits), bits, ok)


@triton.jit
def _ranged(x, to, ok, bits: tl.constexpr):
    least = tl.min(x, 1)[:, None]
    step = divide(tl.max(x, 1)[:, None] - least, (1 << bits) - 1.0)
    _store_half(to, step, x, ok)
    _store_half(to + 1, least, x, ok)
    _store_codes(to + 2, _as_code((x - least) * _inverse(step) + 0.5, bits), bits, ok)


@triton.jit
def q8_0(x, to, ok):
    step = divide(_largest(x), 127.0)
    _store_half(to, step, x, ok)
    _store_fields(to + 1, _round_half_away(x * _inverse(step)), 8, ok)


@triton.jit
def q4_0(x, to, ok):
    _centred(x, to, ok, 4)


@triton.jit
def q4_1(x, to, ok):
    _ranged(x, to, ok, 4)


@triton.jit
def q5_0(x, to, ok):
    _centred(x, to, ok, 5)


@triton.jit
def q5_1(x, to, ok):
    _ranged(x, to, ok, 5)


@triton.jit
def iq4_nl(x, to, ok):
    step = divide(_signed_extreme(x), 1.0 * IQ4_LEVELS[0]).to(tl.float16).to(tl.float32)
    scaled, codes = x * _inverse(step), tl.zeros(x.shape, tl.int32)
    for i in tl.static_range(15):
        codes += (scaled > (IQ4_LEVELS[i] + IQ4_LEVELS[i + 1]) / 2).to(tl.int32)
    _store_half(to, step, x, ok)
    _store_codes(to + 1, codes, 4, ok)


@triton.jit
def q1_0(x, to, ok):
    _store_half(to, (tl.sum(tl.abs(x).to(tl.float64), 1)[:, None] / 128).to(tl.float32), x, ok)
    _store_fields(to + 1, (x >= 0).to(tl.int32), 1, ok)


@triton.jit
def q2_0(x, to, ok):
    _store_half(to, _largest(x), x, ok)
    _store_fields(to + 1, _round_half_away(x * _inverse(_largest(x))) + 1, 2, ok)


ENCODERS = {
    "q8_0": q8_0,
    "q4_0": q4_0,
    "q4_1": q4_1,
    "q5_0": q5_0,
    "q5_1": q5_1,
    "iq4_nl": iq4_nl,
    "q1_0": q1_0,
    "q2_0": q2_0,
}
