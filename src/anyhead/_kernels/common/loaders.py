"""One loader for each K/V format.

A block format's loader takes `Units` and returns (rows, units, 32) in `dtype`, less its entry of `SHIFTS` in
the exponent. An element format's takes pointers to the elements. Either returns 0 where `ok` is false.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import SHIFTS, Value
from anyhead._kernels.common.arithmetic import multiply_add, unpaired
from anyhead._spec import codecs

BOTH = tl.constexpr(0x10001)  # times a number, puts it in both halves of a uint32
Q8_0, IQ4_NL, Q5_1, Q5_0, Q4_1, Q4_0, Q2_0 = (
    tl.constexpr(SHIFTS[name]) for name in ("q8_0", "iq4_nl", "q5_1", "q5_0", "q4_1", "q4_0", "q2_0")
)
_WHOLE, _WHOLE_BITS = (
    tl.constexpr(1.5 * 2**23),
    tl.constexpr(0x4B400000),
)  # an fp32 number whose last bit is 1
_IQ4_BYTES = bytes(level + 128 for level in codecs.IQ4_LEVELS)
IQ4_WORDS = tl.constexpr(tuple(int.from_bytes(_IQ4_BYTES[i : i + 4], "little") for i in range(0, 16, 4)))


class Units(NamedTuple):
    """Runs of 32 elements. Pair p stands for elements 2p and 2p + 1 of each half of a run."""

    block: Value  # (rows, units, 1): int16 pointers to the blocks, or their addresses in shared memory
    part: Value  # each unit's number within its block
    pair: Value  # (1, 1, 8)
    ok: Value


@triton.jit
def word_at(units, index):
    if units.block.dtype.is_ptr():
        return tl.load(units.block + index, units.ok, other=0).to(tl.uint16, bitcast=True).to(tl.uint32)
    else:
        return tl.inline_asm_elementwise(
            "ld.shared.u16 $0, [$1];", "=r,r", [units.block + 2 * index], tl.uint32, True, 1
        )


@triton.constexpr_function
def _is_in_gluon(tensor_type: object) -> bool:
    return hasattr(tensor_type, "layout")


@triton.jit
def _half(units, index: tl.constexpr, dtype: tl.constexpr):
    word = word_at(units, index)
    if not _is_in_gluon(word.type):
        return word.to(tl.uint16).to(tl.float16, bitcast=True).to(dtype)
    else:  # Gluon broadcasts only within one layout
        word = tl.broadcast(word, units.pair)[0].to(tl.uint16)
        return (
            tl.interleave(in_order(word, word), in_order(word, word)).to(tl.float16, bitcast=True).to(dtype)
        )


@triton.constexpr_function
def _high_byte(shift: int) -> int:
    """With it, a low byte is the fp16 number (1024 + byte) / 2^shift. That spares a slow conversion."""
    return 0x64 - 4 * shift


@triton.jit
def _in_register(number: tl.constexpr):
    """An instruction holds one constant. Given two, the assembler would load the other anew for each use."""
    hidden: tl.constexpr = """{ .reg .b32 a, b; mov.b32 a, %lanemask_eq; mov.b32 b, %lanemask_lt;
        lop3.b32 $0, a, b, $1, 0xEA; }"""
    return tl.inline_asm_elementwise(hidden, "=r,n", [number], tl.uint32, True, 1)


@triton.jit
def _bytes(units, first: tl.constexpr, shift: tl.constexpr):
    """Each pair's bytes as two fp16 numbers, (1024 + byte) / 2^shift."""
    word = word_at(units, first + units.pair)
    if units.block.dtype.is_ptr():
        return (word | word << 8) & 255 * BOTH | _high_byte(shift) * 256 * BOTH
    else:
        operands = [word, _in_register(_high_byte(shift))]
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, 0x4140;", "=r,r,r", operands, tl.uint32, True, 1
        )


@triton.jit
def in_order(low, high):
    """Each unit's 16 pairs, from those of its halves."""
    return tl.join(low, high).permute(0, 1, 3, 2).reshape(low.shape[0], low.shape[1], 16)


@triton.jit
def _multiply_add(units, a, b, c):
    """From shared memory the halves are paired by hand, since LLVM may swap them and swap them back."""
    if units.block.dtype.is_ptr() or a.dtype != tl.float16:
        return multiply_add(a, b, c)
    else:
        operands = [a, tl.cast(b, tl.float16), tl.cast(c, tl.float16)]
        return tl.inline_asm_elementwise(
            "fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.float16, True, 2
        )


@triton.jit
def _plus(units, codes, offset: tl.constexpr):
    if units.block.dtype.is_ptr():
        return codes + offset
    else:
        operands = [codes, tl.cast(offset, tl.float16)]
        return tl.inline_asm_elementwise("add.rn.f16x2 $0, $1, $2;", "=r,r,r", operands, tl.float16, True, 2)


@triton.jit
def _scaled(units, codes, dtype: tl.constexpr):
    if units.block.dtype.is_ptr() or dtype != tl.float16:
        return _half(units, 0, dtype) * codes.to(dtype)
    else:
        operands = [_half(units, 0, dtype), codes]
        return tl.inline_asm_elementwise("mul.rn.f16x2 $0, $1, $2;", "=r,r,r", operands, tl.float16, True, 2)


@triton.jit
def _scaled_from_minimum(units, codes, shift: tl.constexpr, dtype: tl.constexpr):
    return _multiply_add(units, codes.to(dtype), _half(units, 0, dtype), _half(units, 1, dtype) * 0.5**shift)


@triton.jit
def _nibbles(units, first: tl.constexpr):
    both = _bytes(units, first, 0)
    return in_order(both & 15 * BOTH, both >> 4 & 15 * BOTH)


@triton.jit
def _nibbles_minus(units, first: tl.constexpr, zero: tl.constexpr, shift: tl.constexpr):
    """Each nibble less `zero`. The high ones are scaled by 1/16 where they stand, which spares a shift."""
    both = _bytes(units, first, shift)
    codes = unpaired(in_order(both & 0x7F0F * BOTH, both & 0x7FF0 * BOTH), tl.float16)
    is_high = unpaired(in_order(both * 0, both * 0 + BOTH), tl.int16) != 0
    low: tl.constexpr = -(1024 + zero) * 0.5**shift
    high: tl.constexpr = -(64 + zero) * 0.5**shift
    if units.block.dtype.is_ptr():
        factor, offset = tl.where(is_high, 0.0625, 1.0), tl.where(is_high, high, low)
        return multiply_add(codes, factor.to(tl.float16), offset.to(tl.float16))
    else:  # each register holds only low or only high nibbles, so this choice is made at compile time
        return tl.where(is_high, _multiply_add(units, codes, 0.0625, high), _plus(units, codes, low))


@triton.jit
def _narrow_codes(units, first, bits: tl.constexpr):
    """Codes of 1 or 2 bits, which are stored lowest first."""
    if bits == 1:
        low, high = word_at(units, first), word_at(units, first + 1)
    else:
        low, high = word_at(units, first + units.pair // 4), word_at(units, first + 2 + units.pair // 4)
    shift = (2 * bits * units.pair & 15).to(tl.uint32)
    two = in_order(low >> shift, high >> shift) & (1 << 2 * bits) - 1
    return two * (1 + (1 << 16 - bits)) & ((1 << bits) - 1) * BOTH


@triton.jit
def _five_bits(units, first: tl.constexpr):
    return _nibbles(units, first + 2) | _narrow_codes(units, first, 1) << 4


@triton.jit
def _minus(units, pairs, zero: tl.constexpr, shift: tl.constexpr):
    codes = unpaired(pairs | _high_byte(shift) * 256 * BOTH, tl.float16)
    return _plus(units, codes, -(1024 + zero) * 0.5**shift)


@triton.jit
def _iq4_level(code):
    low = tl.where(code & 4 == 0, IQ4_WORDS[0], IQ4_WORDS[1])
    high = tl.where(code & 4 == 0, IQ4_WORDS[2], IQ4_WORDS[3])
    return tl.where(code & 8 == 0, low.to(tl.uint32), high.to(tl.uint32)) >> (code & 3) * 8 & 255


@triton.jit
def _iq4_levels(units):
    if units.block.dtype.is_ptr():
        codes = _nibbles(units, 1)
        return _iq4_level(codes) | _iq4_level(codes >> 16) << 16
    else:  # four look-ups at a time, in each half of the table; a code's top bit then picks the half
        look_up: tl.constexpr = """{ .reg .b32 place, low, high; and.b32 place, $1, 0x7777;
            prmt.b32 low, $2, $3, place; prmt.b32 high, $4, $5, place;
            shr.u32 place, $1, 1; lop3.b32 place, place, 0x4444, 0x3210, 0xEA;
            prmt.b32 $0, low, high, place; }"""
        given = [word_at(units, 1 + units.pair), IQ4_WORDS[0], IQ4_WORDS[1], IQ4_WORDS[2], IQ4_WORDS[3]]
        levels = tl.inline_asm_elementwise(look_up, "=r,r,r,r,r,r", given, tl.uint32, True, 1)
        return in_order(levels & 255 * BOTH, levels >> 8 & 255 * BOTH)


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
def f8_e4m3fnuz(elements, ok, dtype: tl.constexpr):
    byte = tl.load(elements, ok, other=0).to(tl.uint16)
    small = ((byte & 0x80) << 8 | (byte & 0x7F) << 7).to(tl.float16, bitcast=True)
    return tl.where(byte == 0x80, float("nan"), small * 128.0)


@triton.jit
def f8_e5m2(elements, ok, dtype: tl.constexpr):
    return (tl.load(elements, ok, other=0).to(tl.uint16) << 8).to(tl.float16, bitcast=True)


@triton.jit
def _signed_byte_in_fp32(words, byte: tl.constexpr):
    """One integer product takes the byte out and adds it to the last bits of _WHOLE."""
    operands = [words, 1 << 8 * byte, _in_register(_WHOLE_BITS)]
    return tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,n,r", operands, tl.int32, True, 1)


@triton.jit
def q8_0(units, dtype: tl.constexpr):
    if units.block.dtype.is_ptr() or dtype == tl.float16:
        codes = unpaired(in_order(_bytes(units, 1, Q8_0), _bytes(units, 9, Q8_0)) ^ 128 * BOTH, tl.float16)
        return _scaled(units, _plus(units, codes, -(1024 + 128) * 0.5**Q8_0), dtype)
    else:
        words = in_order(word_at(units, 1 + units.pair), word_at(units, 9 + units.pair))
        raised = tl.interleave(_signed_byte_in_fp32(words, 0), _signed_byte_in_fp32(words, 1))
        step = _half(units, 0, dtype) * 0.5**Q8_0
        return tl.fma(raised.to(tl.float32, bitcast=True), step, step * -_WHOLE)


@triton.jit
def q4_0(units, dtype: tl.constexpr):
    return _scaled(units, _nibbles_minus(units, 1, 8, Q4_0), dtype)


@triton.jit
def q4_1(units, dtype: tl.constexpr):
    return _scaled_from_minimum(units, _nibbles_minus(units, 2, 0, Q4_1), Q4_1, dtype)


@triton.jit
def q5_0(units, dtype: tl.constexpr):
    return _scaled(units, _minus(units, _five_bits(units, 1), 16, Q5_0), dtype)


@triton.jit
def q5_1(units, dtype: tl.constexpr):
    return _scaled_from_minimum(units, _minus(units, _five_bits(units, 2), 0, Q5_1), Q5_1, dtype)


@triton.jit
def iq4_nl(units, dtype: tl.constexpr):
    return _scaled(units, _minus(units, _iq4_levels(units), 128, IQ4_NL), dtype)


@triton.jit
def q1_0(units, dtype: tl.constexpr):
    return _scaled(units, _minus(units, _narrow_codes(units, 1 + 2 * units.part, 1) * 2, 1, 0), dtype)


@triton.jit
def q2_0(units, dtype: tl.constexpr):
    return _scaled(units, _minus(units, _narrow_codes(units, 1 + 4 * units.part, 2), 1, Q2_0), dtype)


LOADERS = {
    "f32": plain,
    "f16": plain,
    "bf16": plain,
    "f8_e4m3": f8_e4m3,
    "f8_e4m3fnuz": f8_e4m3fnuz,
    "f8_e5m2": f8_e5m2,
    "q8_0": q8_0,
    "q4_0": q4_0,
    "q4_1": q4_1,
    "q5_0": q5_0,
    "q5_1": q5_1,
    "iq4_nl": iq4_nl,
    "q1_0": q1_0,
    "q2_0": q2_0,
}
