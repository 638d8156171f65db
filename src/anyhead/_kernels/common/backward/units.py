"""In fp16, P and dS are rounded in units that keep them within its range.

Among many keys they would fall below it, and with a scaled loss they can pass it. A unit is a power of two.
A row's is guessed from the gradient of its result, and raised if its dS proves larger. dK sums over rows, so
it takes the largest unit among its sequence's rows for that KV head.
"""

import triton
import triton.language as tl

_LEAST = tl.constexpr(2.0**-64)


@triton.constexpr_function
def p_unit(dtype: tl.dtype) -> float:
    return 2.0**-14 if dtype == tl.float16 else 1.0


@triton.jit
def power_above(size):
    """A size that is not finite counts as none: it spoils its own row in any unit."""
    size = tl.where((size > _LEAST) & (size < float("inf")), size, _LEAST)
    return ((size.to(tl.int32, bitcast=True) | 0x7FFFFF) + 1).to(tl.float32, bitcast=True)


@triton.jit
def guessed_unit(largest_gradient):
    """It leaves room for values up to about a hundred."""
    return tl.minimum(power_above(largest_gradient) * 2.0**-7, 1.0)


@triton.jit
def unit_for(largest):
    return power_above(largest) * 2.0**-15


@triton.jit
def inverse(unit):
    """Exact, which a division is not on every target."""
    return (0x7F000000 - unit.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
