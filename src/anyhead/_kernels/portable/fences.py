"""One fence for all the chunks of a product on sm_90.

Triton 3.9 puts a fence before each chunk's product, to order it after the copies into shared memory. A fence
orders nothing new if only arithmetic and products stand between it and the fence before, so it is dropped.
"""

import re

_FENCE = "fence.proxy.async.shared::cta;"
_IN_REGISTERS = "mov|add|sub|mul|mad|fma|cvt|and|or|xor|shl|shr|bfe|prmt|selp|setp|wgmma"
_HARMLESS = re.compile(rf"\s*(//.*|\.loc\s.*|\$L__tmp\d+:|({_IN_REGISTERS})\.[^;]*;)?\s*")


def without_repeated_fences(ptx: str) -> str:
    kept, is_fenced = [], False
    for line in ptx.splitlines(keepends=True):
        is_fence = line.strip() == _FENCE
        if not (is_fence and is_fenced):
            kept.append(line)
        is_fenced = is_fence or (is_fenced and _HARMLESS.fullmatch(line) is not None)
    return "".join(kept)
