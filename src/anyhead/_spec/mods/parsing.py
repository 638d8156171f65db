"""From a traced function's text to its graph, with guarded reads and with its derivatives.

The text has a node between each two semicolons: its operation, its kind, its detail, and its operands'
places. The last is the result. Exported programs hold such texts, so no name in them may change its meaning.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from anyhead._spec.mods.derivatives import derivatives_of
from anyhead._spec.mods.graph import BOOL, DIVISIONS, INDICES, INT, REAL, Graph, Term


class Read(NamedTuple):
    """One place at which a function reads a captured tensor. But for `tensor`, these are nodes."""

    tensor: int
    indices: tuple[int, ...]  # as the user gave them
    ok: int  # whether they lie within the tensor
    element: int  # that they name, if the tensor were contiguous
    fills_block: bool  # it differs both between rows and between keys
    derivative: int | None  # of the result, with respect to what was read


@dataclass(frozen=True, eq=False)
class Mod:
    graph: Graph
    result: int
    valid: int  # no read lies outside its tensor, and no integer is divided by zero
    valid_at_known_lengths: int  # the host has then checked the reads that a query or a key indexes directly
    faults_show: bool  # whatever is not valid gives NaN by itself
    derivative: int | None  # with respect to the score; None if it is 1
    reads: tuple[Read, ...]
    divisors: tuple[int, ...]  # among the call's ints
    operations: int  # for each score


@lru_cache(maxsize=256)
def parsed(text: str) -> Mod:
    graph = Graph()
    valid, may_fail = graph.add("constant", BOOL, detail=1), set()
    unchecked = valid
    terms: list[Term] = []
    reads: dict[int, Read] = {}
    divisors = []
    for op, kind, detail, *places in map(str.split, text.split(";")):
        args = [terms[int(place)] for place in places]
        if op == "read":
            term, read = _read(graph, kind, int(detail), args)
            reads[term.at] = read
            if any(x.node.op not in ("batch", "head") for x in args):  # the host checks those two
                valid = valid & Term(graph, read.ok)
                may_fail.add(term.at)
            if any(x.node.op not in INDICES for x in args):
                unchecked = unchecked & Term(graph, read.ok)
        else:
            if op in DIVISIONS and kind == INT and args[1].node.op == "number":
                divisors.append(int(args[1].node.detail))  # type: ignore[arg-type]
            elif op in DIVISIONS and kind == INT:
                is_divisor = args[1].then("ne", 0)
                args[1], valid = args[1].where(is_divisor, 1), valid & is_divisor
                unchecked = unchecked & is_divisor
                may_fail.add(args[1].at)
            term = graph.add(op, kind, *args, detail=float(detail) if op == "constant" else int(detail))
        terms.append(term)
    result, derivative = terms[-1], None
    faults_show = may_fail <= _spoiling(result)
    if result.node.kind in REAL:
        found = derivatives_of(result)
        of_score = next((x for at, x in found.items() if graph.nodes[at].op == "score"), result.like(0))
        derivative = None if of_score.equals(1) else of_score.at
        reads |= {at: read._replace(derivative=found[at].at) for at, read in reads.items() if at in found}
    nodes = result.at, valid.at, unchecked.at
    operations = sum(_fills_block(graph, at) for at in graph.needed_for([result.at]))
    return Mod(graph, *nodes, faults_show, derivative, tuple(reads.values()), tuple(divisors), operations)


def _spoiling(term: Term) -> set[int]:
    """The reals whose NaN is sure to reach this one."""
    found = {term.at} if term.node.kind in REAL else set()
    for at in range(term.at, -1, -1):
        if at in found and (node := term.graph.nodes[at]).op in ("add", "sub", "mul", "div", "neg", "cast"):
            found.update(x for x in node.args if term.graph.nodes[x].kind in REAL)
    return found


def _read(graph: Graph, kind: str, tensor: int, indices: list[Term]) -> tuple[Term, Read]:
    """Its operands are whether it lies within the tensor, and then indices that count from the start."""
    ok, element, from_start = graph.add("constant", BOOL, detail=1), graph.add("constant", INT), []
    for axis, index in enumerate(indices):
        size = graph.add("size", INT, detail=(tensor, axis))
        from_start.append(index := (index + size).where(index.then("lt", 0), index))
        ok, element = ok & index.then("ge", 0) & index.then("lt", size), element * size + index
    term = graph.add("read", kind, ok, *from_start, detail=tensor)
    indexing = tuple(x.at for x in indices)
    return term, Read(tensor, indexing, ok.at, element.at, _fills_block(graph, term.at), None)


def _fills_block(graph: Graph, node: int) -> bool:
    inputs = {graph.nodes[at].op for at in graph.needed_for([node])}
    return "score" in inputs or ("key" in inputs and not inputs.isdisjoint(("query", "head")))
