"""TMA loads that follow one another are issued in one burst.

In a warpgroup, Triton makes the warps meet before each load into the same buffer, and elects a thread anew.
A barrier orders nothing new if only arithmetic stands between it and the load before, so it is dropped.
"""

import re

_LOAD = re.compile(r"\s*@(%p\d+) cp\.async\.bulk\.tensor\.\dd\.shared::\w+\.global\b.*\s*")
_BARRIER = re.compile(r"\s*bar\.sync\s+\d+, 128;\s*")
_IN_REGISTERS = "mov|add|sub|mul|mad|cvt|and|or|xor|shl|shr|selp|setp|elect|redux"
_HARMLESS = re.compile(rf"\s*(//.*|\.loc\s.*|\$L__tmp\d+:|({_IN_REGISTERS})\.[^;]*;)?\s*")
_ELECTED = re.compile(r"elect\.sync\s+%r\d+\|(%p\d+), -1;\s+and\.pred\s+(%p\d+), (%p\d+), \1;")


def in_bursts(ptx: str) -> str:
    conditions = {guard: condition for _, guard, condition in _ELECTED.findall(ptx)}
    done: list[str] = []
    between: list[str] = []  # since the last load
    leader = ""  # that load's guard, while the burst lasts
    for line in ptx.splitlines(keepends=True):
        if load := _LOAD.fullmatch(line):
            if leader in conditions and conditions[leader] == conditions.get(load[1]):
                between = [x for x in between if not _BARRIER.fullmatch(x)]
                line = line.replace(load[1], leader, 1)
            else:
                leader = load[1]
            done, between = [*done, *between, line], []
        else:
            between.append(line)
            leader = leader if _HARMLESS.fullmatch(line) or _BARRIER.fullmatch(line) else ""
    return "".join(done + between)
