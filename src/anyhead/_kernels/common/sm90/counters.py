"""Counters in global memory, by which CTAs take turns."""

from anyhead._runtime.gluon import gl, jit

_AWAIT = gl.constexpr("""{
    .reg .pred waits; .reg .b32 seen;
    AGAIN: ld.acquire.gpu.global.b32 seen, [$1]; setp.ne.s32 waits, seen, $2; @waits bra.uni AGAIN;
}""")


@jit
def await_count(counter, count):
    """Each thread then sees what was stored before the counter was set to it."""
    gl.inline_asm_elementwise(_AWAIT, "=r,l,r,~{memory}", [counter.to(gl.int64), count], gl.int32, False, 1)
