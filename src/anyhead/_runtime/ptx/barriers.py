"""No barrier where the kernel says that its warps need none.

Triton makes a partition's warps meet around each use of an mbarrier. PTX that has anything but arithmetic
between the kernel's word and the barrier keeps that, and gives the same results more slowly.
"""

import re

from anyhead._runtime.gluon import gl, jit

_WORD = gl.constexpr("// the warps need not meet")
_ARITHMETIC = r"(?:(?!\b(?:bra|bar|barrier|mbarrier|wgmma|ld\w*|st\w*|atom|red|cp|fence)\b|\$L__BB).)*"
_BARRIER = re.compile(rf"({_WORD.value}{_ARITHMETIC})bar\.sync\s+\d+, 128;", re.DOTALL)


@jit
def spare_next_barrier():
    gl.inline_asm_elementwise(_WORD, "=r,~{memory}", [], gl.int32, is_pure=False, pack=1)


def without_spared_barriers(ptx: str) -> str:
    return _BARRIER.sub(r"\1", ptx)
