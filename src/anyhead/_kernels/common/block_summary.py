"""What a dense mask does to an entry, or to a whole block of entries."""

import triton
import triton.language as tl

EMPTY = tl.constexpr(0)  # every entry is False, or -inf
FULL = tl.constexpr(1)  # every entry is True, or 0
PARTIAL = tl.constexpr(2)


@triton.jit
def kinds_of(entries):
    if entries.dtype == tl.uint8:
        return tl.where(entries != 0, FULL, EMPTY)
    else:
        entries = entries.to(tl.float32)
        return tl.where(entries == float("-inf"), EMPTY, tl.where(entries == 0, FULL, PARTIAL))
