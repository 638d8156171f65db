"""A BlockMask of which one block covers each warpgroup's step: its square.

The producer looks up each square's kind, and leaves it in a lane of the step's descriptor. A consumer then
needs only the mask's function.
"""

from anyhead._kernels.common.arguments import rows_in
from anyhead._kernels.common.arithmetic import anchored, clamp
from anyhead._kernels.common.block_summary import EMPTY, PARTIAL
from anyhead._kernels.common.lanes import from_lane
from anyhead._kernels.common.mods.inlining import inlined
from anyhead._kernels.common.mods.operations import quotient
from anyhead._runtime.gluon import gl, jit

_FIRST_LANE = gl.constexpr(16)
_HIDDEN_BITS = gl.constexpr(-(2**23))  # of -inf


@jit
def warpgroup_lanes(descriptor, warpgroups: gl.constexpr):
    """The warpgroup for which each lane looks."""
    return clamp(gl.arange(0, 32, descriptor.type.layout) - _FIRST_LANE, 0, warpgroups - 1)


@jit
def square_kinds(mask, seq, token, head, key):
    """By each square's first token and key, of which one is a vector. One that does not exist is empty."""
    rows = rows_in(mask.entries, mask, seq, quotient(seq.offset + token, *mask.blocks.of_position), head)
    exists = (token < seq.q_len) & (key < seq.kv_len)
    return gl.load(rows + quotient(key, *mask.blocks.of_key), exists, other=EMPTY).to(gl.int32)


@jit
def with_square_kinds(descriptor, mask, seq, token, head, key):
    """The token or the key follows from `warpgroup_lanes`."""
    is_for_kinds = gl.arange(0, 32, descriptor.type.layout) >= _FIRST_LANE
    return gl.where(is_for_kinds, square_kinds(mask, seq, token, head, key), descriptor)


@jit
def masked_square(scores, mask, at, descriptor, warpgroup):
    kind = from_lane(descriptor, _FIRST_LANE + warpgroup)
    if kind == PARTIAL:
        scores = gl.where(inlined(mask.mod, None, at, mask.blocks.captured), scores, float("-inf"))
    if kind == EMPTY:  # anchored, or this branch would become a select for each score
        scores = gl.zeros_like(scores) + anchored(_HIDDEN_BITS).to(gl.float32, bitcast=True)
    return scores
