"""P·V at V's real width, in one instruction.

The instruction takes any multiple of 8 columns, and Triton only powers of two. So the kernel asks for the
wider product, and its PTX is narrowed here. Without that it would give the same results, more slowly.
"""

import re

from anyhead._kernels.gluon import constexpr_function, gl, jit


@constexpr_function
def _request(wide: int, narrow: int) -> str:
    return f"// narrow P.V from {wide} to {narrow}"


@jit
def ask_to_narrow(wide: gl.constexpr, narrow: gl.constexpr):
    gl.inline_asm_elementwise(_request(wide, narrow), "=r", [], gl.int32, is_pure=False, pack=1)


def narrowed(ptx: str) -> str:
    request = re.search(r"// narrow P\.V from (\d+) to (\d+)", ptx)
    if request is None:  # another thread's kernel
        return ptx
    wide, narrow = request.groups()

    def with_fewer_sums(product: re.Match[str]) -> str:
        sums = ",".join(product["sums"].split(",")[: int(narrow) // 2])
        return f"m64n{narrow}k16{product['types']} {{{sums}}}{product['operands']}"

    # Only P·V ends in 1, which transposes its second operand.
    pattern = rf"m64n{wide}k16(?P<types>\S+) \{{(?P<sums>[^}}]+)\}}(?P<operands>[^;]+, 1;)"
    return re.sub(pattern, with_fewer_sums, ptx)
