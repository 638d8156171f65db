"""P·V at V's real width, in one instruction.

The instruction takes any multiple of 8 columns, and Triton only powers of two. So the kernel asks for the
wider product, and its PTX is narrowed here. PTX with any other count of such products than the kernel
announced is left alone, and gives the same results more slowly.
"""

import re

from anyhead._runtime.gluon import constexpr_function, gl, jit

_REQUEST = re.compile(r"// narrow (\d+) products from (\d+) to (\d+)")


@constexpr_function
def _request(count: int, wide: int, narrow: int) -> str:
    return f"// narrow {count} products from {wide} to {narrow}"


@jit
def ask_to_narrow(count: gl.constexpr, wide: gl.constexpr, narrow: gl.constexpr):
    gl.inline_asm_elementwise(_request(count, wide, narrow), "=r", [], gl.int32, is_pure=False, pack=1)


def narrowed(ptx: str) -> str:
    requests = _REQUEST.findall(ptx)  # one for each consumer
    if len(set(requests)) != 1:
        return ptx
    count, wide, narrow = map(int, requests[0])

    def with_narrow_accumulator(product: re.Match[str]) -> str:
        acc = ",".join(product["acc"].split(",")[: narrow // 2])
        return f"m64n{narrow}{product['types']} {{{acc}}}{product['operands']}"

    # Only P·V takes its first operand from registers, and ends in 1.
    acc = rf"(?P<acc>(?:[^,}}]+,){{{wide // 2 - 1}}}[^,}}]+)"
    pattern = rf"m64n{wide}(?P<types>k\d+\.f32\S+) \{{{acc}\}}(?P<operands>, \{{[^;]+, 1;)"
    changed, matches = re.subn(pattern, with_narrow_accumulator, ptx)
    return changed if matches == count * len(requests) else ptx
