"""Two-level accumulation for a warpgroup, whose registers hold only the first level.

The second lies in scratch space, or in shared memory. Each thread reads only what it wrote itself, which
needs no barrier.
"""

import torch
from torch import Tensor

from anyhead._kernels.common.arguments import null
from anyhead._kernels.common.layouts import per_row
from anyhead._kernels.common.pipeline.cp_async import own_shared_start
from anyhead._runtime.gluon import constexpr_function, gl, jit

# Triton would start all the loads before any sum, and so spill as many registers as the accumulator has.
_ADD_PROMOTED = gl.constexpr("""{
    .reg .pred p; .reg .f32 a, b; setp.neu.f32 p, $6, 0f00000000; mov.f32 a, 0f00000000; mov.f32 b, a;
    @p ld.global.v2.f32 {a, b}, [$4]; fma.rn.f32 $0, a, $6, $2; fma.rn.f32 $1, b, $6, $3;
}""")
_STORE = gl.constexpr("st.weak.global.v2.f32 [$2], {$4, $5};")
_TWO_OF_EACH = gl.constexpr("=&f,=&f,f,f,l,l,f,f,~{memory}")


def promotion_buffer(warpgroups: int, columns: int, device: torch.device) -> Tensor:
    if not warpgroups:
        return null(torch.float32, device).view(0, 0, 0, 0)
    return torch.empty(1, warpgroups, 64, columns, dtype=torch.float32, device=device)


@jit
def promotion_in_shared(own_shared: gl.constexpr):
    """The CTA's own bytes, in place of a `promotion_buffer`."""
    return own_shared_start(own_shared).to(gl.int64).to(gl.pointer_type(gl.float32))


@constexpr_function
def _addressing(code: str, in_shared: bool) -> str:
    """`one_copy` takes `st.shared` for Triton's scratch, but here each warpgroup has its own place."""
    return code.replace(".global", ".shared") if in_shared else code


@jit
def _pointers(promoted, place, acc):
    """To each pair in each part of the accumulator: one address for each thread, plus constants."""
    columns = 0
    for i in gl.static_range(len(acc)):
        columns += acc[i].shape[1]
    start = promoted + place.to(gl.int64) * (64 * columns)
    pointers = ()
    for i in gl.static_range(len(acc)):
        row = gl.arange(0, 64, gl.SliceLayout(1, acc[i].type.layout))[:, None]
        column = gl.arange(0, acc[i].shape[1], gl.SliceLayout(0, acc[i].type.layout))[None, :]
        pointers += (start + ((row & ~8) * 8 + (column & 6)) + ((row & 8) * 8 + (column >> 3) * 512),)
        start += 64 * acc[i].shape[1]
    return pointers


@jit
def promote(acc, promoted, place, in_shared: gl.constexpr = False):
    """Stores the accumulator, and gives zeros in its place."""
    places = _pointers(promoted, place, acc)
    for i in gl.static_range(len(acc)):
        gl.inline_asm_elementwise(
            _addressing(_STORE, in_shared),
            "=r,=r,l,l,f,f",
            (places[i].to(gl.int64), acc[i]),
            gl.int32,
            False,
            2,
        )
    return [gl.zeros_like(part) for part in acc]


@jit
def with_promoted(acc, factor, promoted, place, in_shared: gl.constexpr = False):
    """The accumulator plus the second level times each row's `factor`, which is 0 if none was stored."""
    code: gl.constexpr = _addressing(_ADD_PROMOTED, in_shared)
    places, whole = _pointers(promoted, place, acc), ()
    for i in gl.static_range(len(acc)):
        operands = (acc[i], places[i].to(gl.int64), per_row(factor, acc[i]))
        whole += (gl.inline_asm_elementwise(code, _TWO_OF_EACH, operands, gl.float32, False, 2),)
    return whole
