"""Products read P where it is.

From 3.8 on, Triton copies a product's first operand for each product. ptxas 13 keeps those copies, and makes
the products wait for one another when it runs out of registers. So a product takes the copy's source, if
nothing touches that before the next wait.
"""

import re
from collections import Counter

_COPY = re.compile(r"^\s*mov\.b32 (%r\d+), (%r\d+);$", re.MULTILINE)
_OPERAND = re.compile(r"(wgmma\.mma_async\S+ \{[^}]+\}, \{)([^}]+)")
_REGISTER = re.compile(r"%r\d+")
_FLOW_OR_WAIT = re.compile(r"(^\$L__BB\d+_\d+:|\bbra\b|\bbrx\b|wgmma\.wait_group)", re.MULTILINE)


def without_operand_copies(ptx: str) -> str:
    uses = Counter(_REGISTER.findall(ptx))
    return "".join(_in_straight_code(code, uses) for code in _FLOW_OR_WAIT.split(ptx))


def _in_straight_code(code: str, uses: Counter[str]) -> str:
    operands = {name for _, names in _OPERAND.findall(code) for name in names.split(",")}
    sources = {
        copy[1]: copy[2]
        for copy in _COPY.finditer(code)
        if copy[1] in operands
        and uses[copy[1]] == 2  # the copy, and one product
        and copy[2] not in _REGISTER.findall(_COPY.sub(r"\1", code[copy.end() :]))
    }

    def with_sources(operand: re.Match[str]) -> str:
        return operand[1] + ",".join(sources.get(name, name) for name in operand[2].split(","))

    return _OPERAND.sub(with_sources, code)
