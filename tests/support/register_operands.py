"""Finds wgmma instructions whose left operand stays in registers from one step of a loop to the next.

If the step computes another product's operand, ptxas may give it those registers, and the result is wrong.
"""

import re

_LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ +)?(.*?) ?;", re.MULTILINE)
_BRANCH = re.compile(r"BRA\b.*(\.L_x_\d+)")
_PRODUCT = re.compile(r"HGMMA\S+ R\d+, R(\d+),")
_WRITE = re.compile(r"(\S+) (?:P\w+, )?R(\d+)\b")


def _written(instruction):
    if not (write := _WRITE.match(instruction)):
        return range(0)
    name, first = write[1], int(write[2])
    count = 4 if re.search(r"\.128|M.*88\.4", name) else 2 if re.search(r"\.64|88\.2|CS2R|WIDE", name) else 1
    return range(first, first + count)


def _loops(assembly):
    """The assembler puts slow paths after the last exit, and their jumps back are no loops."""
    code, labels = [], {}
    for label, instruction in _LINE.findall(assembly.rpartition("EXIT")[0]):
        if label:
            labels[label] = len(code)
            continue
        code.append(instruction)
        if (branch := _BRANCH.match(instruction)) and branch[1] in labels:
            yield code[labels[branch[1]] :]


def _is_kept(register, rest_of_step):
    """Whether nothing makes a new operand there for the next step."""
    is_read_last = True
    for instruction in rest_of_step:
        if product := _PRODUCT.match(instruction):
            is_read_last |= int(product[1]) == register
        elif register in _written(instruction):
            is_read_last = False
    return is_read_last


def kept_operands(assembly):
    """Those in loops that compute another operand. One that is only copied or reloaded is neither."""
    found = set()
    for step in _loops(assembly):
        writers, kept, computes = {}, set(), False
        for index, instruction in enumerate(step):
            if not (product := _PRODUCT.match(instruction)):
                writers |= dict.fromkeys(_written(instruction), instruction)
            elif (register := int(product[1])) not in writers and _is_kept(register, step[index:]):
                kept.add(instruction)
            else:
                computes |= not writers.get(register, "").startswith(("LDL", "MOV", "IMAD.MOV"))
        found |= kept if computes else set()
    return sorted(found)
