"""A wide head fills the registers of several warps. So teams of warps share out its columns.

A team's Q·K is only a part of the sum. The teams exchange those, and each then computes all of P.
"""

from anyhead._kernels.common.lanes import own_thread, own_warp
from anyhead._kernels.common.layouts import range_along
from anyhead._kernels.common.sm80.products import read_shared
from anyhead._runtime.gluon import barrier, gl, jit


@jit
def own_team(traits: gl.constexpr):
    """A scalar that differs between warps."""
    return own_warp() // (traits.warps.count // traits.teams) if traits.teams > 1 else 0


@jit
def over_teams(scores, start, traits: gl.constexpr):
    """The sum of the teams' parts. It is added in pairs, so all get the same bits."""
    threads: gl.constexpr = 32 * traits.warps.count
    squares: gl.constexpr = scores.shape[1] // 8
    row, column = range_along(scores, 0)[:, None], range_along(scores, 1)[None, :]
    offsets = (row % traits.warps.rows // 16 * squares + column // 8) * (16 * threads)
    store: gl.constexpr = "st.shared.v4.f32 [$4], {$8, $9, $10, $11};"
    operands = [start + 16 * own_thread() + offsets, scores]
    gl.inline_asm_elementwise(store, "=r,=r,=r,=r,r,r,r,r,f,f,f,f", operands, gl.int32, False, 4)
    barrier()
    places = [start + 16 * (own_thread() ^ other * threads // traits.teams) + offsets for other in (1, 2, 3)]
    total = scores + read_shared(places[0], 4)
    return total if traits.teams == 2 else total + (read_shared(places[1], 4) + read_shared(places[2], 4))
