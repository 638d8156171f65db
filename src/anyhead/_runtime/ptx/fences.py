"""One fence for all the chunks of a product on sm_90.

Triton 3.9 puts a fence before each chunk's product, to order it after the copies into shared memory. A fence
orders nothing new if only arithmetic and products stand between it and the fence before, so it is dropped.
PTX is left alone unless every fence has the expected form, and a product follows each one that would go.
"""

import re
from itertools import takewhile

_FENCE = "fence.proxy.async.shared::cta;"
_IN_REGISTERS = "mov|add|sub|mul|mad|fma|cvt|and|or|xor|shl|shr|bfe|prmt|selp|setp|wgmma"
_HARMLESS = re.compile(rf"\s*(//.*|\.loc\s.*|\$L__tmp\d+:|({_IN_REGISTERS})\.[^;]*;)?\s*")


def without_repeated_fences(ptx: str) -> str:
    lines = ptx.splitlines(keepends=True)
    fences = [index for index, line in enumerate(lines) if line.strip() == _FENCE]
    guarded = {index: list(takewhile(_HARMLESS.fullmatch, lines[index + 1 :])) for index in fences}
    repeats = {index + len(code) + 1 for index, code in guarded.items()} & set(fences)
    products = sum("wgmma.mma_async" in "".join(guarded[index]) for index in repeats)
    if len(fences) != ptx.count("fence.proxy") or products != len(repeats):
        return ptx
    return "".join(line for index, line in enumerate(lines) if index not in repeats)
