"""Operations that need care with Triton's interpreter or its compiler."""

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
    if INTERPRETED:  # it has no product of bf16
        a, b = a.to(tl.float32), b.to(tl.float32)
    if split_fp32:  # tensor cores truncate as they add, which must not build up in acc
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

    It cannot tell with Triton 3.8's reductions, and a loop that they bound loses its uniform registers.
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
