"""Named barriers between warpgroups, and the ping-pong that is built on them.

Of the 16 barriers, Triton takes the first few, one for each partition. A kernel may use 8 to 11, and also 12
to 15 unless its consumers share one copy of their code.
"""

from anyhead._runtime.gluon import gl, jit

FIRST_FREE_BARRIER = gl.constexpr(8)


@jit
def named_arrive(name, warpgroups: gl.constexpr):
    """`warpgroups` counts those that arrive and those that wait."""
    gl.inline_asm_elementwise(
        "bar.arrive $1, $2;", "=r,r,n,~{memory}", [name, 128 * warpgroups], gl.int32, False, 1
    )


@jit
def named_sync(name, warpgroups: gl.constexpr):
    gl.inline_asm_elementwise(
        "bar.sync $1, $2;", "=r,r,n,~{memory}", [name, 128 * warpgroups], gl.int32, False, 1
    )


@jit
def ping_pong_wait(warpgroup):
    """The warpgroups use the tensor cores in turn, so that one's products overlap the others' softmax.

    All must take the same count of turns, between `ping_pong_begin` and `ping_pong_end`.
    """
    named_sync(FIRST_FREE_BARRIER + warpgroup, 2)


@jit
def ping_pong_arrive(warpgroup, warpgroups: gl.constexpr):
    named_arrive(FIRST_FREE_BARRIER + (warpgroup + 1) % warpgroups, 2)


@jit
def ping_pong_begin(warpgroup, warpgroups: gl.constexpr):
    if warpgroup == warpgroups - 1:
        ping_pong_arrive(warpgroup, warpgroups)


@jit
def ping_pong_end(warpgroup):
    """Consumes the last arrival, so that no barrier is left half full."""
    if warpgroup == 0:
        ping_pong_wait(warpgroup)
