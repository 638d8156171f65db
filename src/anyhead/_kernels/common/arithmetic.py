"""Small operations, most of which need care with Triton's interpreter or its compiler."""

import triton
import triton.language as tl

from anyhead._runtime import compat

INTERPRETED = tl.constexpr(compat.INTERPRETED)


@triton.jit
def convert(x, dtype: tl.constexpr):
    if INTERPRETED and x.dtype != dtype:
        x = x.to(tl.float32)
        if dtype == tl.bfloat16:  # the interpreter truncates
            bits = x.to(tl.uint32, bitcast=True)
            x = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16).to(dtype, bitcast=True)
    return x.to(dtype)


@triton.jit
def dot(a, b, acc, split_fp32: tl.constexpr):
    if a.dtype == tl.int8:
        return tl.dot(a, b, acc, out_dtype=tl.int32)
    else:
        return _dot_of_floats(a, b, acc, split_fp32)


@triton.jit
def _dot_of_floats(a, b, acc, split_fp32: tl.constexpr):
    if INTERPRETED:  # it cannot multiply bf16
        a, b = a.to(tl.float32), b.to(tl.float32)
    if split_fp32:  # tensor cores truncate as they add, and that error must not build up in acc
        return acc + tl.dot(a, b, input_precision="tf32x3")
    else:
        return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def multiply_add(a, b, c):
    """Rounded once."""
    if INTERPRETED:
        return (a.to(tl.float32) * b + c).to(a.dtype)
    else:
        return a * b + c


@triton.jit
def flag(comparison):
    """A scalar comparison that can mask a tensor: the interpreter would broadcast it as an integer."""
    return tl.where(comparison, True, False) if INTERPRETED else comparison


@triton.jit
def anchored(number):
    """The same int32, but what follows from it cannot be computed any earlier. NVIDIA only.

    That keeps a read of shared memory behind its barrier, and a rare branch's work out of a loop's registers.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [number], tl.int32, False, 1)


@triton.jit
def uniform(number):
    """The same int32, which the assembler then knows to be alike in every lane. NVIDIA only.

    It cannot tell that of Triton 3.8's reductions, so a loop that they bound loses its uniform registers.
    """
    return tl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [number], tl.int32, False, 1
    )


@triton.jit
def sum_rows(x, invariant: tl.constexpr):
    """A sum's order follows the layout that Triton chose for this variant, unless it has just two terms."""
    if invariant and x.shape[1] > 2:
        return sum_rows(tl.sum(x.reshape(x.shape[0], 2, x.shape[1] // 2), 1), True)
    else:
        return tl.sum(x, 1)


@triton.jit
def given(pointer):
    """Whether an optional vector is present."""
    return flag(pointer.to(tl.int64) != 0)


@triton.jit
def clamp(x, low, high):
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def divided(count, size):
    """Quotient and remainder. Unsigned, which takes fewer instructions."""
    quotient = (count.to(tl.uint32) // size.to(tl.uint32)).to(tl.int32)
    return quotient, count - quotient * size


@triton.jit
def unravelled(index, middle_size, inner_size):
    """Its place along three axes, the outermost first."""
    rest, inner = divided(index, inner_size)
    outer, middle = divided(rest, middle_size)
    return outer, middle, inner


@triton.jit
def reciprocal(x):
    """Of a number from 1 up. A division would spend four more instructions on other ranges."""
    if INTERPRETED or not compat.compiles_for_nvidia():
        return 1 / x
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def tanh(x):
    """To fp32 accuracy on every target. Near zero the exponential form would cancel."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(flag(square < 0.0625), series, 1 - 2 * reciprocal(tl.exp2(x * 2.8853900817779268) + 1))


@triton.jit
def unpaired(pairs, dtype: tl.constexpr):
    """Each 32-bit word as two 16-bit numbers, the low half first."""
    return tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(dtype, bitcast=True)


@triton.jit
def paired(x):
    """A matrix of 16-bit numbers as 32-bit words, the low half first."""
    low, high = tl.split(x.to(tl.uint16, bitcast=True).reshape(x.shape[0], x.shape[1] // 2, 2))
    return (low.to(tl.uint32) | high.to(tl.uint32) << 16).to(tl.int32, bitcast=True)


@triton.constexpr_function
def _rounding(dtype: tl.dtype, from_sm80: bool) -> str:
    if from_sm80:
        return f"cvt.rn.{'f16' if dtype == tl.float16 else 'bf16'}x2.f32 $0, $2, $1;"
    return "{ .reg .f16 a, b; cvt.rn.f16.f32 a, $1; cvt.rn.f16.f32 b, $2; mov.b32 $0, {a, b}; }"


@triton.jit
def rounded_pairs(x, dtype: tl.constexpr, from_sm80: tl.constexpr = True):
    """Rounds and packs at once. Across a branch, the compiler would keep each half in a whole register."""
    pair = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
    return tl.inline_asm_elementwise(_rounding(dtype, from_sm80), "=r,r,r", pair, tl.int32, False, 1)


_TO_E4M3 = tl.constexpr("""{
    .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
}""")


@triton.jit
def in_fours(x):
    """A thread's four numbers among each 16 columns of a product, each as (rows, columns / 16, threads)."""
    first, second = tl.split(x.reshape(x.shape[0], x.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 4, 2))
    return tl.split(first) + tl.split(second)


@triton.jit
def rounded_quads(x):
    """To e4m3, with each four in one word."""
    words = tl.inline_asm_elementwise(_TO_E4M3, "=r,f,f,f,f", in_fours(x), tl.int32, False, 1)
    return words.reshape(x.shape[0], x.shape[1] // 4)
