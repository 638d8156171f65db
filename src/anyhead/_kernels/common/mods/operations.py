"""What inlined functions call, where Triton has no such operation or gives it C's meaning."""

import triton
import triton.language as tl

from anyhead._kernels.common.arithmetic import INTERPRETED, flag, reciprocal
from anyhead._kernels.common.softmax import LN_2
from anyhead._runtime.compat import compiles_for_nvidia


def for_dividing_by(divisor: int) -> tuple[int, int]:
    """The multiplier, as an int32, and the shift that `quotient` takes."""
    shift = divisor.bit_length() - 1
    return (2 ** (32 + shift) - 1) // divisor - 2**32, shift


@triton.jit
def quotient(x, multiplier, shift):
    """Of an int32 that is not negative. A division would take some twenty instructions."""
    high = tl.umulhi(x.to(tl.uint32) + 1, multiplier.to(tl.uint32, bitcast=True))
    return (high >> shift.to(tl.uint32)).to(tl.int32)


@triton.jit
def signed_quotient(x, multiplier, shift):
    """Rounded down."""
    sign = x >> 31
    return quotient(x ^ sign, multiplier, shift) ^ sign


@triton.jit
def _is_rounded_up(rest, divisor):
    return flag(rest != 0) & (flag(rest < 0) ^ flag(divisor < 0))


@triton.jit
def remainder(x, divisor):
    rest = x % divisor
    return tl.where(_is_rounded_up(rest, divisor), rest + divisor, rest)


@triton.jit
def floor_divide(x, divisor):
    if x.dtype.is_floating():
        return tl.floor(div(x - remainder(x, divisor), divisor) + 0.5)
    else:
        return x // divisor - _is_rounded_up(x % divisor, divisor).to(x.dtype)


@triton.jit
def trunc_divide(x, divisor):
    if x.dtype.is_floating():
        return trunc(div(x, divisor))
    else:
        return x // divisor


@triton.jit
def div(x, divisor):
    """Rounded correctly."""
    x, divisor = tl.broadcast(x, divisor)
    return tl.div_rn(x, divisor) if x.dtype == tl.float32 else x / divisor


@triton.jit
def bitwise_left_shift(x, count):
    fits = flag(count >= 0) & flag(count < x.dtype.primitive_bitwidth)
    return tl.where(fits, x << tl.where(fits, count, 0), 0)


@triton.jit
def bitwise_right_shift(x, count):
    last: tl.constexpr = x.dtype.primitive_bitwidth - 1
    return x >> tl.where(flag(count >= 0) & flag(count < last), count, last)


@triton.jit
def minimum(a, b):
    return tl.where(flag(a < b) | flag(a != a), a, b)


@triton.jit
def maximum(a, b):
    return tl.where(flag(a > b) | flag(a != a), a, b)


@triton.jit
def sign(x):
    return flag(x > 0).to(x.dtype) - flag(x < 0).to(x.dtype)


@triton.jit
def trunc(x):
    return tl.where(flag(x < 0), tl.ceil(x), tl.floor(x))


@triton.jit
def _is_odd(whole):
    return flag(tl.floor(whole * 0.5) * 2 != whole)


@triton.jit
def nearest(x):
    """A tie goes to the even number."""
    below = tl.floor(x)
    return tl.where(flag(x > below + 0.5) | (flag(x - below == 0.5) & _is_odd(below)), below + 1, below)


@triton.jit
def log2(x, exact: tl.constexpr, is_normal: tl.constexpr = False):
    """The quick form is within 2**-22, relative or absolute."""
    if exact or INTERPRETED or not compiles_for_nvidia():
        return tl.log2(x)
    else:
        text: tl.constexpr = "lg2.approx.ftz.f32 $0, $1;" if is_normal else "lg2.approx.f32 $0, $1;"
        return tl.inline_asm_elementwise(text, "=f,f", [x], tl.float32, True, 1)


@triton.jit
def log(x, exact: tl.constexpr, is_normal: tl.constexpr = False):
    return tl.log(x) if exact else log2(x, False, is_normal) * LN_2


@triton.jit
def log1p(x, exact: tl.constexpr):
    tail = -1 / 4 + x * (1 / 5 + x * (-1 / 6 + x * (1 / 7)))
    series = x + x * x * (-1 / 2 + x * (1 / 3 + x * tail))
    return tl.where(flag(tl.abs(x) < 0.125), series, log(x + 1, exact, True))


@triton.jit
def expm1(x):
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))))
    return tl.where(flag(tl.abs(x) < 0.25), series, tl.exp(x) - 1)


@triton.jit
def sigmoid(x):
    return reciprocal(1 + tl.exp(-x))


@triton.jit
def _multiplied_out(base, count):
    """To the power of the last six bits of `count`."""
    product = tl.where(flag(count & 1 != 0), base, 1)
    for bit in tl.static_range(1, 6):
        base *= base
        product = tl.where(flag(count >> bit & 1 != 0), product * base, product)
    return product


@triton.jit
def power(base, exponent, exact: tl.constexpr):
    base, exponent = tl.broadcast(base, exponent)
    if base.dtype == tl.float32:
        size, is_whole = tl.exp2(exponent * tl.log2(tl.abs(base))), flag(tl.floor(exponent) == exponent)
        of_negative = tl.where(is_whole, tl.where(_is_odd(exponent), -size, size), float("nan"))
        result = tl.where(
            flag(exponent == 0) | flag(base == 1), 1.0, tl.where(flag(base < 0), of_negative, size)
        )
        if exact:
            product = _multiplied_out(base, tl.abs(exponent).to(tl.int32))
            product = tl.where(flag(exponent < 0), div(tl.cast(1, tl.float32), product), product)
            result = tl.where(is_whole & flag(tl.abs(exponent) < 64), product, result)
        return result
    else:  # past an exponent of 63, only 0, 1 and -1 do not overflow
        is_zero = flag(base == 0) & flag(exponent != 0) | flag(exponent < 0) & flag(tl.abs(base) != 1)
        return tl.where(is_zero, 0, _multiplied_out(base, exponent))


@triton.jit
def log10(x, exact: tl.constexpr):
    result = log2(x, exact) * 0.3010299956639812
    if exact:
        result = tl.where(
            flag(power(tl.cast(10, tl.float32), nearest(result), True) == x), nearest(result), result
        )
    return result
