"""Writes a graph as a Triton function of (score, batch, head, query, key, captured).

The first five broadcast to a block. `captured` is a flat tuple of all that may change between calls. So the
text follows only the graph, the tensors' dtypes, and which of its integers need a sign or 64 bits.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import triton.language as tl

from anyhead._kernels.common import arithmetic
from anyhead._kernels.common.mods import operations
from anyhead._runtime.compiler import Stride
from anyhead._runtime.generated import function_from
from anyhead._spec.call import Call, span
from anyhead._spec.mods.graph import (
    BOOL,
    COMPARISONS,
    DIVISIONS,
    DOUBLE,
    FLOAT,
    FUNCTIONS,
    INDICES,
    INT,
    NARROWINGS,
    REAL,
    ROUNDINGS,
    Node,
)
from anyhead._spec.mods.parsing import Mod
from anyhead._spec.mods.ranges import INT32

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "fmod": "%", "bitwise_and": "&", "bitwise_or": "|"}
_OPERATORS |= {"bitwise_xor": "^", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_OF_TRITON = ("abs", "exp", "exp2", "rsqrt", "sin", "cos", "erf", "floor", "ceil")
_FORMS = {"neg": "-{0}", "square": "{0} * {0}", "detach": "{0}", "where": "tl.where({0}, {1}, {2})"}
_FORMS |= {"round": "nearest({0})"}
# A real's last bit can change what these give.
_JUMPS = (*ROUNDINGS, *COMPARISONS, *DIVISIONS, "cast", "sign")
_TYPES = {BOOL: "tl.int1", FLOAT: "tl.float32", DOUBLE: "tl.float64"}
_GLOBALS = {"tl": tl, "flag": arithmetic.flag, "convert": arithmetic.convert, "tanh": arithmetic.tanh}
_GLOBALS |= {name: x for name, x in vars(operations).items() if not name.startswith("_")}


@lru_cache(maxsize=1024)
def _function(body: str) -> Any:
    return function_from("score, batch, head, query, key, captured", body, f"{__name__}:_GLOBALS")


class Inliner:
    """The functions that it writes for one mod share its `arguments`."""

    def __init__(self, call: Call, mod: Mod) -> None:
        assert call.mods is not None
        self._mods, self._mod, self._nodes = call.mods, mod, mod.graph.nodes
        self._ranges = call.ranges_in(mod)
        self._arguments: dict[object, tuple[int, object]] = {}
        are_known = call.known_positions is not None and call.known_keys is not None
        self._valid = mod.valid_at_known_lengths if are_known else mod.valid
        used = (self._nodes[at] for at in mod.graph.needed_for([mod.result, mod.valid]))
        jumps = (x for x in used if x.op in _JUMPS and not (x.op == "cast" and x.kind in REAL))
        self._exact = set(mod.graph.needed_for(at for x in jumps for at in x.args))

    @property
    def arguments(self) -> tuple[object, ...]:
        return tuple(value for _, value in self._arguments.values())

    def result(self) -> Any:
        """Where it is not valid, a score is NaN and a key is hidden."""
        mod = self._mod
        if mod.faults_show or self._nodes[self._valid].op == "constant":
            return self.function_for("{0}", [mod.result])
        is_mask = self._nodes[mod.result].kind == BOOL
        return self.function_for(
            "{0} & {1}" if is_mask else "tl.where({1}, {0}, float('nan'))", [mod.result, self._valid]
        )

    def function_for(self, returned: str, results: Sequence[int]) -> Any:
        """`returned` is a format for the results' names."""
        lines = [f"v{at} = {self._expression(at)}" for at in self._mod.graph.needed_for(results)]
        return _function("\n".join([*lines, "return " + returned.format(*(f"v{at}" for at in results))]))

    def _argument(self, name: object, value: object) -> str:
        return f"captured[{self._arguments.setdefault(name, (len(self._arguments), value))[0]}]"

    def _type(self, at: int) -> str:
        if (kind := self._nodes[at].kind) == INT:
            return "tl.int32" if self._ranges[at].lies_in(INT32) else "tl.int64"
        return _TYPES[kind]

    def _as(self, at: int, wanted: str) -> str:
        return f"v{at}" if self._type(at) == wanted else f"v{at}.to({wanted})"

    def _expression(self, at: int) -> str:
        node, own = self._nodes[at], self._type(at)
        detail: Any = node.detail
        if node.op in ("score", *INDICES):
            return node.op
        if node.op == "constant":
            return f"tl.cast({f'float({str(detail)!r})' if node.kind in REAL else int(detail)}, {own})"
        if node.op == "number" and node.kind == DOUBLE:  # Triton would round a float to fp32
            bits = Stride(*struct.unpack("q", struct.pack("d", self._mods.floats[detail])))
            return f"{self._argument(at, bits)}.to(tl.float64, bitcast=True)"
        if node.op in ("number", "size"):
            return f"tl.cast({self._argument(at, self._number(node, own))}, {own})"
        if node.op == "read":
            return self._read(node, own)
        if node.op == "cast":
            return self._as(node.args[0], own)
        if node.op in NARROWINGS:
            narrow, x = node.op.replace("as_", "tl."), f"v{node.args[0]}"
            held = f"convert({x}.to(tl.float32), {narrow})" if node.kind in REAL else f"{x}.to({narrow})"
            return f"{held}.to({own})"
        return self._shortcut(at, node) or self._within_reach(node) or self._operation(at, node)

    def _number(self, node: Node, own: str) -> object:
        detail: Any = node.detail
        if node.kind in REAL:
            return float(self._mods.floats[detail])
        value = (
            self._mods.ints[detail]
            if node.op == "number"
            else self._mods.captured[detail[0]].shape[detail[1]]
        )
        return Stride(value) if own == "tl.int64" else int(value)

    def _read(self, node: Node, own: str) -> str:
        slot: Any = node.detail
        tensor, (ok, *indices) = self._mods.captured[slot], node.args
        is_small = span(tensor) < 2**31 and max(tensor.stride(), default=0) < 2**31
        steps = []
        for axis, index in enumerate(indices):
            step, stride = self._as(index, "tl.int32" if is_small else "tl.int64"), tensor.stride(axis)
            if axis < tensor.ndim - 1 or stride != 1:
                step += f" * {self._argument(('stride', slot, axis), stride if is_small else Stride(stride))}"
            steps.append(step)
        pointer = self._argument(("data", slot), tensor.view(torch.uint8) if node.kind == BOOL else tensor)
        loaded = (
            f"tl.load({pointer} + ({' + '.join(steps)}), v{ok}, other=0)" if steps else f"tl.load({pointer})"
        )
        if node.kind == BOOL:
            return f"flag({loaded} != 0)"
        return (
            f"tl.where(v{ok}, {loaded}.to({own}), float('nan'))"
            if node.kind in REAL
            else f"{loaded}.to({own})"
        )

    def _shortcut(self, at: int, node: Node) -> str | None:
        """For an index that cannot be negative, and for a divisor that is a number."""
        if len(node.args) != 2:
            return None
        (x, y), second = node.args, self._nodes[node.args[1]]
        is_natural = self._nodes[x].kind == INT and self._ranges[x].low >= 0
        # "ge" has no such shortcut: a key of -1, or a row that does not exist, must still fail its bounds.
        if node.op == "lt" and second.op == "constant" and second.detail == 0 and is_natural:
            return "tl.cast(0, tl.int1)"
        while second.op == "cast":
            second = self._nodes[second.args[0]]
        if node.op == "div" and node.kind == FLOAT and second.op == "number" and at not in self._exact:
            return f"v{x} * div(tl.cast(1, tl.float32), v{y})"
        is_narrow = self._type(x) == self._type(y) == "tl.int32"
        if node.op in ("floor_divide", "remainder") and second.op == "number" and is_narrow:
            if (divisor := self._ranges[y].low) > 0:
                # They go by value, so that `i // width` and `i % width` share their quotient.
                numbers = enumerate((*operations.for_dividing_by(divisor), -divisor))
                *given, negated = (self._argument(("divisor", divisor, i), n) for i, n in numbers)
                whole = f"{'quotient' if is_natural else 'signed_quotient'}(v{x}, {', '.join(given)})"
                return whole if node.op == "floor_divide" else f"v{x} + {whole} * {negated}"
        return None

    def _within_reach(self, node: Node) -> str | None:
        """|a - b| <= reach, as windows and neighbourhoods have it, in two instructions for each score."""
        if node.op not in ("le", "lt") or (size := self._nodes[node.args[0]]).op != "abs":
            return None
        difference, reach = self._nodes[size.args[0]], node.args[1]
        if difference.op != "sub" or difference.kind != INT or self._ranges[reach].low < (node.op == "lt"):
            return None
        if any(self._ranges[x].size >= 2**29 for x in (*difference.args, reach)):
            return None
        (a, b), most = difference.args, f"(v{reach} - {int(node.op == 'lt')})"
        return f"flag((v{a} + {most} - v{b}).to(tl.uint32) <= (2 * {most}).to(tl.uint32))"

    def _operation(self, at: int, node: Node) -> str:
        """Integers are as wide as the widest among its operands and its result."""
        op, own, is_exact = node.op, self._type(at), at in self._exact
        ints = [x for x in (at, *node.args) if self._nodes[x].kind == INT]
        wide = max(map(self._type, ints), default=own)
        x = [self._as(arg, wide) if arg in ints else f"v{arg}" for arg in node.args]
        if is_rounded := node.kind == DOUBLE and op in (*FUNCTIONS, "pow"):
            x = [f"{operand}.to(tl.float32)" for operand in x]
        if op in _OPERATORS:
            text = f"{x[0]} {_OPERATORS[op]} {x[1]}"
        elif op == "bitwise_not":
            text = f"{x[0]} == 0" if node.kind == BOOL else f"-1 - {x[0]}"
        elif op == "div" and not is_exact:
            text = f"{x[0]} / {x[1]}"
        elif op == "sqrt":
            text = f"tl.sqrt_rn({x[0]})" if is_exact else f"tl.sqrt({x[0]})"
        elif op in ("log", "log2", "log10", "log1p", "pow"):
            text = f"{'power' if op == 'pow' else op}({', '.join(x)}, {is_exact})"
        elif op in _FORMS:
            text = _FORMS[op].format(*x)
        elif op in _OF_TRITON or (op in ("minimum", "maximum") and ints):
            text = f"tl.{op}({', '.join(x)})"
        else:
            assert op in _GLOBALS, op
            text = f"{op}({', '.join(x)})"
        if node.kind == BOOL:
            return f"flag({text})"
        return f"({text}).to({own})" if is_rounded or (node.kind == INT and wide != own) else text
