"""One select for a score that several conditions may hide.

LLVM makes a select for each term of a conjunction. Joined again, the terms cost nothing more, since one
comparison can feed the next.
"""

import re
from collections import Counter

_HIDING = re.compile(r"selp\.f32\s+(%r\d+), (%r\d+), 0fFF800000, (%p\d+);")
_PREDICATES = re.compile(r"\.reg \.pred\s+%p<\d+>;")


def with_joined_selects(ptx: str) -> str:
    uses, selects = Counter(re.findall(r"%r\d+", ptx)), _HIDING.findall(ptx)
    sources = {source for result, source, _ in selects if source != result}
    # Each of these is written by one select, and read only by another.
    passed_on = [result for result, _, _ in selects if result in sources and uses[result] == 2]
    pending = {result: f"%pending{number}" for number, result in enumerate(passed_on)}
    if not pending or len(_PREDICATES.findall(ptx)) != 1:
        return ptx

    def joined(select: re.Match[str]) -> str:
        result, source, condition = select.groups()
        text = ""
        if source in pending:
            text, condition = f"and.pred %joined, {pending[source]}, {condition}; ", "%joined"
        if result in pending:
            return f"{text}mov.b32 {result}, {source}; mov.pred {pending[result]}, {condition};"
        return f"{text}selp.f32 {result}, {source}, 0fFF800000, {condition};"

    declared = _PREDICATES.sub(rf"\g<0> .reg .pred %joined, %pending<{len(pending)}>;", ptx)
    return _HIDING.sub(joined, declared)
