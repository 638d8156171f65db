"""A graph's derivatives, by one sweep from its result. At kinks they are PyTorch's."""

import math
from collections.abc import Callable

from anyhead._spec.mods.graph import REAL, Term

_LN_2 = math.log(2)


def _of_extreme(wins: str) -> Callable[..., tuple[Term, ...]]:
    """Equal operands share the gradient."""

    def rule(g: Term, y: Term, a: Term, b: Term) -> tuple[Term, ...]:
        share = (g * 0.5).where(a.then("eq", b), g)
        return g.like(0).where(b.then(wins, a), share), g.like(0).where(a.then(wins, b), share)

    return rule


def _of_power(g: Term, y: Term, a: Term, b: Term) -> tuple[Term, ...]:
    of_base = (g * b * a.then("pow", b - 1)).where(b.then("ne", 0), 0)
    return of_base, g.like(0).where(a.then("eq", 0) & b.then("ge", 0), g * y * a.then("log"))


# From the result's gradient, the result and the operands, to each operand's gradient.
_RULES: dict[str, Callable[..., tuple[Term | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g * y / b)),
    "remainder": lambda g, y, a, b: (g, -(g * a.then("floor_divide", b))),
    "fmod": lambda g, y, a, b: (g, -(g * a.then("trunc_divide", b))),
    "pow": _of_power,
    "maximum": _of_extreme("gt"),
    "minimum": _of_extreme("lt"),
    "where": lambda g, y, condition, a, b: (None, g.where(condition, 0), g.like(0).where(condition, g)),
    "cast": lambda g, y, x: (g.graph.add("cast", x.node.kind, g),),
    "as_float16": lambda g, y, x: (g,),
    "as_bfloat16": lambda g, y, x: (g,),
    "neg": lambda g, y, x: (-g,),
    "abs": lambda g, y, x: (g * x.then("sign"),),
    "square": lambda g, y, x: (g * (x * 2),),
    "exp": lambda g, y, x: (g * y,),
    "exp2": lambda g, y, x: (g * y * _LN_2,),
    "expm1": lambda g, y, x: (g * (y + 1),),
    "log": lambda g, y, x: (g / x,),
    "log2": lambda g, y, x: (g / (x * _LN_2),),
    "log10": lambda g, y, x: (g / (x * math.log(10)),),
    "log1p": lambda g, y, x: (g / (x + 1),),
    "sqrt": lambda g, y, x: (g / (y * 2),),
    "rsqrt": lambda g, y, x: (g * y * y.then("square") * -0.5,),
    "tanh": lambda g, y, x: (g * (y.like(1) - y.then("square")),),
    "sigmoid": lambda g, y, x: (g * y * (y.like(1) - y),),
    "sin": lambda g, y, x: (g * x.then("cos"),),
    "cos": lambda g, y, x: (-(g * x.then("sin")),),
    "erf": lambda g, y, x: (g * (-x.then("square")).then("exp") * (2 / math.sqrt(math.pi)),),
}


def derivatives_of(result: Term) -> dict[int, Term]:
    """With respect to each node on which it depends smoothly."""
    graph, found = result.graph, {result.at: result.like(1)}
    for at in range(result.at, -1, -1):
        node = graph.nodes[at]
        if at in found and node.op in _RULES:
            operands = [Term(graph, x) for x in node.args]
            for x, part in zip(operands, _RULES[node.op](found[at], Term(graph, at), *operands), strict=True):
                if part is not None and x.node.kind in REAL:
                    found[x.at] = found[x.at] + part if x.at in found else part
    return found
