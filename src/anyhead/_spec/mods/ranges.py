"""Bounds on each node's values. They let a GPU compute in 32 bits what PyTorch computes in 64."""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

import torch

from anyhead._spec.mods.graph import BOOL, INT, NARROWINGS, REAL, Node
from anyhead._spec.mods.parsing import Mod
from anyhead._spec.mods.traced import Mods

# Every call counts as at least this large, so that smaller ones share their kernels.
LEAST_LENGTH, LEAST_COUNT = 2**20, 2**10


class Range(NamedTuple):
    low: Any
    high: Any

    @property
    def size(self) -> Any:
        return max(-self.low, self.high)

    def lies_in(self, other: "Range") -> bool:
        return bool(other.low <= self.low and self.high <= other.high)


def range_of_dtype(dtype: torch.dtype) -> Range:
    return Range(torch.iinfo(dtype).min, torch.iinfo(dtype).max)


INT32, INT64, _ANY = range_of_dtype(torch.int32), range_of_dtype(torch.int64), Range(-inf, inf)


def _product(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return Range(min(corners), max(corners))


def _magnitude(a: Range) -> Range:
    return Range(max(a.low, -a.high, 0), a.size)


def _quotient(a: Range, b: Range) -> Range:
    return Range(min(a.low // b.low, 0), max(a.high // b.low, 0)) if b.low > 0 else Range(-a.size, a.size)


def _bits(a: Range, b: Range) -> Range:
    reach = 1 << max(x if x >= 0 else ~x for x in (*a, *b)).bit_length()
    return Range(0 if min(a.low, b.low) >= 0 else -reach, reach - 1)


_Rules = dict[str, Callable[..., Range]]
_OF_NUMBERS: _Rules = {
    "add": lambda a, b: Range(a.low + b.low, a.high + b.high),
    "sub": lambda a, b: Range(a.low - b.high, a.high - b.low),
    "mul": _product,
    "detach": lambda a: a,
    "neg": lambda a: Range(-a.high, -a.low),
    "abs": _magnitude,
    "square": lambda a: _product(_magnitude(a), _magnitude(a)),
    "sign": lambda a: Range(-1, 1),
    "minimum": lambda a, b: Range(*map(min, a, b)),
    "maximum": lambda a, b: Range(*map(max, a, b)),
    "where": lambda condition, a, b: Range(min(a.low, b.low), max(a.high, b.high)),
}
_OF_INTS: _Rules = _OF_NUMBERS | {
    "floor_divide": _quotient,
    "trunc_divide": _quotient,
    "remainder": lambda a, b: Range(min(b.low + 1, 0), max(b.high - 1, 0)),
    "fmod": lambda a, b: Range(-b.size if a.low < 0 else 0, b.size),
    "bitwise_and": lambda a, b: Range(0, b.high) if b.low >= 0 else _bits(a, b),
    "bitwise_or": _bits,
    "bitwise_xor": _bits,
    "bitwise_not": lambda a: Range(~a.high, ~a.low),
    "bitwise_left_shift": lambda a, b: _product(a, Range(0, 1 << min(max(b.high, 0), 64))),
    "bitwise_right_shift": lambda a, b: Range(min(a.low, 0), max(a.high, 0)),
}
_OF_REALS: _Rules = _OF_NUMBERS | {
    "div": lambda a, b: _product(a, Range(1 / b.high, 1 / b.low)) if b.low > 0 or b.high < 0 else _ANY,
    "sigmoid": lambda a: Range(0, 1),
    "exp": lambda a: Range(0, 1 if a.high <= 0 else inf),
    "cast": lambda a: a,
    **dict.fromkeys(("tanh", "sin", "cos", "erf"), lambda a: Range(-1, 1)),
}


def ranges_of(mod: Mod, mods: Mods, indices: dict[str, Range]) -> list[Range]:
    """They hold for the scores that exist, unless one is NaN. Others may overflow, and are hidden."""
    found: list[Range] = []
    for node in mod.graph.nodes:
        bounds = indices.get(node.op) or _range_of(node, mod, mods, [found[x] for x in node.args])
        widest = INT64 if node.kind == INT else _ANY
        found.append(bounds if bounds.lies_in(widest) else widest)
    return found


def _range_of(node: Node, mod: Mod, mods: Mods, operands: list[Range]) -> Range:
    op, kind = node.op, node.kind
    detail: Any = node.detail
    if op == "constant":
        return Range(detail, detail) if kind in REAL else Range(int(detail), int(detail))
    if kind == BOOL:
        return Range(0, 1)
    if op == "number":
        value = (mods.ints if kind == INT else mods.floats)[detail]
        return Range(value, value)
    if kind in REAL:
        return _OF_REALS[op](*operands) if op in _OF_REALS else _ANY
    if op == "size":
        return Range(0, max(mods.captured[detail[0]].shape[detail[1]], LEAST_LENGTH))
    if op == "read":
        return range_of_dtype(mods.captured[detail].dtype)
    if op == "cast":
        return Range(0, 1) if mod.graph.nodes[node.args[0]].kind == BOOL else INT64
    if op in NARROWINGS:
        held = range_of_dtype(NARROWINGS[op])
        return operands[0] if operands[0].lies_in(held) else held
    return _OF_INTS[op](*operands) if op in _OF_INTS else INT64
