"""A graph's nodes. Most operations have PyTorch's names, and their operands are of one kind."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

BOOL, INT, FLOAT, DOUBLE = KINDS = ("bool", "int", "float", "double")
REAL = (FLOAT, DOUBLE)
INDICES = ("batch", "head", "query", "key")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
ROUNDINGS = ("floor", "ceil", "trunc", "round")
FUNCTIONS: tuple[str, ...] = (
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "sqrt",
    "rsqrt",
    "tanh",
    "sigmoid",
)
FUNCTIONS += ("sin", "cos", "erf")
DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")
LOGIC = ("bitwise_and", "bitwise_or", "bitwise_xor")
SHIFTS = ("bitwise_left_shift", "bitwise_right_shift")
# These give a value as a narrower dtype would hold it.
NARROWINGS = {
    "as_uint8": torch.uint8,
    "as_int8": torch.int8,
    "as_int16": torch.int16,
    "as_int32": torch.int32,
    "as_float16": torch.float16,
    "as_bfloat16": torch.bfloat16,
}


class Node(NamedTuple):
    """`detail` is a constant's value, a number's or a tensor's place among the call's, or (place, axis)."""

    op: str
    kind: str
    args: tuple[int, ...] = ()
    detail: float | tuple[int, int] = 0


class Term(NamedTuple):
    """A node, with operators that add further nodes. A Python number becomes a constant."""

    graph: "Graph"
    at: int

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.at]

    def then(self, op: str, *others: "Term | float") -> "Term":
        operands = (x if isinstance(x, Term) else self.like(x) for x in others)
        return self.graph.add(op, BOOL if op in COMPARISONS else self.node.kind, self, *operands)

    def like(self, value: float) -> "Term":
        return self.graph.add("constant", self.node.kind, detail=value)

    def equals(self, value: float) -> bool:
        return self.node.op == "constant" and self.node.detail == value

    def where(self, condition: "Term", other: "Term | float") -> "Term":
        other = other if isinstance(other, Term) else self.like(other)
        return self.graph.add("where", self.node.kind, condition, self, other)

    def __add__(self, other: "Term | float") -> "Term":  # type: ignore[override]
        return self.then("add", other)

    def __sub__(self, other: "Term | float") -> "Term":
        return self.then("sub", other)

    def __mul__(self, other: "Term | float") -> "Term":  # type: ignore[override]
        return other if self.equals(1) and isinstance(other, Term) else self.then("mul", other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return self.then("div", other)

    def __neg__(self) -> "Term":
        return self.then("neg")

    def __and__(self, other: "Term") -> "Term":
        return other if self.equals(1) else self.then("bitwise_and", other)


class Graph:
    """Each node comes after its operands, and stands only once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._places: dict[Node, int] = {}

    def add(self, op: str, kind: str, *args: Term, detail: float | tuple[int, int] = 0) -> Term:
        node = Node(op, kind, tuple(x.at for x in args), detail)
        if node not in self._places:
            self._places[node] = len(self.nodes)
            self.nodes.append(node)
        return Term(self, self._places[node])

    def needed_for(self, results: Iterable[int]) -> list[int]:
        needed = set(results)
        for at in range(max(needed, default=0), -1, -1):
            if at in needed:
                needed.update(self.nodes[at].args)
        return sorted(needed)
