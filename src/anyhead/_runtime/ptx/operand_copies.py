"""One copy of P for all the chunks of V that it multiplies.

From 3.8 on, Triton copies a product's first operand for each product. ptxas 13 keeps all those copies, and
makes the products wait for one another when it runs out of registers. So the later copies are dropped here,
where nothing but the copies touches their source.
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
    first_copies: dict[str, re.Match[str]] = {}
    stand_ins = {}
    for copy in _COPY.finditer(code):
        name, source = copy.groups()
        if name in operands and uses[name] == 2:  # the copy, and one product
            first = first_copies.setdefault(source, copy)
            between = _COPY.sub(r"\1", code[first.end() : copy.start()])
            if first is not copy and source not in _REGISTER.findall(between):
                stand_ins[name] = first[1]

    def with_first_copies(operand: re.Match[str]) -> str:
        return operand[1] + ",".join(stand_ins.get(name, name) for name in operand[2].split(","))

    return _OPERAND.sub(with_first_copies, code)
