"""One loader for each K/V format.

A block format's loader takes int16 pointers to its blocks, shaped (rows, blocks, 1), and returns
(rows, blocks, elements) in `dtype`. An element format's takes pointers to the elements.
Either returns 0 where `ok` is false.
"""

import triton
import triton.language as tl

from anyhead._kernels.parts.arithmetic import multiply_add
from anyhead._spec import codecs

BOTH = tl.constexpr(0x10001)  # times a number, puts it in both halves of a uint32
_IQ4_BYTES = bytes(level + 128 for level in codecs.IQ4_LEVELS)
IQ4_LOW = tl.constexpr(int.from_bytes(_IQ4_BYTES[:8], "little"))
IQ4_HIGH = tl.constexpr(int.from_bytes(_IQ4_BYTES[8:], "little"))


@triton.jit
def _half(block, ok, word: tl.constexpr, dtype: tl.constexpr):
    return tl.load(block + word, ok, other=0).to(tl.float16, bitcast=True).to(dtype)


@triton.jit
def _words(block, ok, first: tl.constexpr, count: tl.constexpr):
    words = tl.load(block + first + tl.arange(0, count)[None, None, :], ok, other=0)
    return words.to(tl.uint16, bitcast=True).to(tl.uint32)


@triton.jit
def _pairs(words, bits: tl.constexpr):
    """Each word cut into codes of `bits` bits, lowest first. Neighbours share a uint32, one in each half."""
    for step in tl.static_range(3):
        if 8 >> step > bits:
            words = tl.interleave(words & (1 << (8 >> step)) - 1, words >> (8 >> step))
    return (words | words << 16 - bits) & ((1 << bits) - 1) * BOTH


@triton.jit
def _nibble_pairs(block, ok, first: tl.constexpr):
    """The 32 codes in 16 bytes: all the low halves, then all the high halves."""
    both = _pairs(_words(block, ok, first, 8), 8)
    halves = tl.join(both & 15 * BOTH, both >> 4 & 15 * BOTH)
    return halves.permute(0, 1, 3, 2).reshape(block.shape[0], block.shape[1], 16)


@triton.jit
def _five_bit_pairs(block, ok, first: tl.constexpr):
    fifth_bits = _words(block, ok, first, 1) | _words(block, ok, first + 1, 1) << 16
    two = fifth_bits >> 2 * tl.arange(0, 16)[None, None, :].to(tl.uint32)
    return _nibble_pairs(block, ok, first + 2) | (two & 1) << 4 | (two & 2) << 19


@triton.jit
def _minus(pairs, zero: tl.constexpr, dtype: tl.constexpr):
    """code - zero. As the mantissa of 1024.0 a code needs no integer conversion, which is slow."""
    pairs |= 0x6400 * BOTH
    halves = tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    return (halves.to(tl.float16, bitcast=True) - (1024.0 + zero)).to(dtype)


@triton.jit
def _iq4_level(code):
    levels = tl.where(code < 8, tl.full([], IQ4_LOW, tl.uint64), tl.full([], IQ4_HIGH, tl.uint64))
    return (levels >> ((code & 7) * 8).to(tl.uint64)).to(tl.uint32) & 255


@triton.jit
def plain(elements, ok, dtype: tl.constexpr):
    return tl.load(elements, ok, other=0.0)


@triton.jit
def f8_e4m3(elements, ok, dtype: tl.constexpr):
    """By integer arithmetic, since only recent cards have the type."""
    byte = tl.load(elements, ok, other=0).to(tl.uint16)
    small = ((byte & 0x80) << 8 | (byte & 0x7F) << 7).to(tl.float16, bitcast=True)
    return tl.where(byte & 0x7F == 0x7F, float("nan"), small * 256.0)


@triton.jit
def q8_0(block, ok, dtype: tl.constexpr):
    return _half(block, ok, 0, dtype) * _minus(_pairs(_words(block, ok, 1, 16), 8) ^ 128 * BOTH, 128, dtype)


@triton.jit
def q4_0(block, ok, dtype: tl.constexpr):
    return _half(block, ok, 0, dtype) * _minus(_nibble_pairs(block, ok, 1), 8, dtype)


@triton.jit
def q4_1(block, ok, dtype: tl.constexpr):
    codes = _minus(_nibble_pairs(block, ok, 2), 0, dtype)
    return multiply_add(_half(block, ok, 0, dtype), codes, _half(block, ok, 1, dtype))


@triton.jit
def q5_0(block, ok, dtype: tl.constexpr):
    return _half(block, ok, 0, dtype) * _minus(_five_bit_pairs(block, ok, 1), 16, dtype)


@triton.jit
def q5_1(block, ok, dtype: tl.constexpr):
    codes = _minus(_five_bit_pairs(block, ok, 2), 0, dtype)
    return multiply_add(_half(block, ok, 0, dtype), codes, _half(block, ok, 1, dtype))


@triton.jit
def iq4_nl(block, ok, dtype: tl.constexpr):
    codes = _nibble_pairs(block, ok, 1)
    return _half(block, ok, 0, dtype) * _minus(
        _iq4_level(codes & 15) | _iq4_level(codes >> 16) << 16, 128, dtype
    )


@triton.jit
def q1_0(block, ok, dtype: tl.constexpr):
    return _half(block, ok, 0, dtype) * _minus(_pairs(_words(block, ok, 1, 8), 1) * 2, 1, dtype)


@triton.jit
def q2_0(block, ok, dtype: tl.constexpr):
    return _half(block, ok, 0, dtype) * _minus(_pairs(_words(block, ok, 1, 8), 2), 1, dtype)


LOADERS = {
    "f32": plain,
    "f16": plain,
    "bf16": plain,
    "f8_e4m3": f8_e4m3,
    "q8_0": q8_0,
    "q4_0": q4_0,
    "q4_1": q4_1,
    "q5_0": q5_0,
    "q5_1": q5_1,
    "iq4_nl": iq4_nl,
    "q1_0": q1_0,
    "q2_0": q2_0,
}
