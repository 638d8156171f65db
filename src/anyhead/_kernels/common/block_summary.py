"""What a mask does to an entry, or to a whole block."""

import triton
import triton.language as tl

HIDDEN = tl.constexpr(0)
CLEAR = tl.constexpr(1)  # every entry is True, or 0
MIXED = tl.constexpr(2)


@triton.jit
def states_of(entries):
    if entries.dtype == tl.uint8:
        return tl.where(entries != 0, CLEAR, HIDDEN)
    else:
        entries = entries.to(tl.float32)
        return tl.where(entries == float("-inf"), HIDDEN, tl.where(entries == 0, CLEAR, MIXED))
