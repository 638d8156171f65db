"""The PyTorch operations that a function may use, in terms of a graph's. Their parameters are PyTorch's."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyhead._api.mods.recording import KINDS, NARROWING_TO, Refusal, Value, promoted, recorder_of
from anyhead._spec.mods.graph import BOOL, COMPARISONS, DIVISIONS, FUNCTIONS, LOGIC, ROUNDINGS, SHIFTS

_ON_BOOLS = {"add": "bitwise_or", "maximum": "bitwise_or", "mul": "bitwise_and", "minimum": "bitwise_and"}
_ON_BOOLS |= {op: op for op in (*LOGIC, "bitwise_not")}
_MOST_SPELT_OUT = 8  # of a power; so each of these exponents has kernels of its own


def _in(dtype: torch.dtype, op: str, *operands: Any) -> Any:
    recorder = recorder_of(*operands)
    if dtype == torch.bool and op not in _ON_BOOLS:
        raise Refusal(f"applies {op} to bools; convert them with .int()")
    if dtype.is_floating_point and op.startswith("bitwise"):
        raise Refusal(f"applies {op} to {dtype}; convert it with .int() or .bool()")
    op = _ON_BOOLS[op] if dtype == torch.bool else op
    result = recorder.add(op, dtype, *[recorder.value_of(x, dtype) for x in operands])
    wraps = dtype in NARROWING_TO and not dtype.is_floating_point  # halves are computed in fp32
    return recorder.add(NARROWING_TO[dtype], dtype, result) if wraps else result


def _real(*operands: Any) -> torch.dtype:
    dtype = promoted(*operands)
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def _unary(op: str) -> Callable[..., Any]:
    return lambda input: _in(input.dtype, op, input)


def _function(op: str) -> Callable[..., Any]:
    return lambda input: _in(_real(input), op, input)


def _rounding(op: str) -> Callable[..., Any]:
    return lambda input: _in(input.dtype, op, input) if input.dtype.is_floating_point else input


def _binary(op: str) -> Callable[..., Any]:
    return lambda input, other: _in(promoted(input, other), op, input, other)


def _logical(op: str) -> Callable[..., Any]:
    return lambda input, other: _in(torch.bool, op, input, other)


def _sum(op: str) -> Callable[..., Any]:
    def added(input: Any, other: Any, *, alpha: Any = None) -> Any:
        dtype = promoted(input, other)
        if alpha is not None:
            other = _in(dtype, "mul", recorder_of(input, other).value_of(other, dtype), alpha)
        return _in(dtype, op, input, other)

    return added


def _comparison(op: str) -> Callable[..., Any]:
    def compared(input: Any, other: Any) -> Any:
        recorder, dtype = recorder_of(input, other), promoted(input, other)
        dtype = dtype if dtype.is_floating_point else torch.int64
        operands = [recorder.value_of(x, dtype) for x in (input, other)]
        if dtype in NARROWING_TO:  # a bf16 0.3 is not greater than 0.3
            operands = [recorder.add(NARROWING_TO[dtype], dtype, x) for x in operands]
        return recorder.add(op, torch.bool, *operands)

    return compared


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _in(_real(input, other), "div", input, other)
    if rounding_mode not in ("floor", "trunc"):
        raise Refusal(f"divides with rounding_mode={rounding_mode!r}; use None, 'floor' or 'trunc'")
    return _in(promoted(input, other), f"{rounding_mode}_divide", input, other)


def _pow(input: Any, exponent: Any) -> Any:
    dtype = promoted(input, exponent)
    if isinstance(exponent, (int, float)) and dtype != torch.bool:
        base = recorder_of(input).value_of(input, dtype)
        if exponent < 0 and not dtype.is_floating_point:
            raise Refusal(f"raises an integer to the power {exponent}; convert it with .float()")
        if abs(exponent) == 0.5:
            return _in(dtype, "sqrt" if exponent > 0 else "rsqrt", base)
        if 0 < abs(exponent) <= _MOST_SPELT_OUT and exponent == int(exponent):
            power = _spelt_out(base, int(abs(exponent)))
            return power if exponent > 0 else _reciprocal(power)
    return _in(dtype, "pow", input, exponent)


def _spelt_out(base: Any, exponent: int) -> Any:
    if exponent == 1:
        return base
    even = _in(base.dtype, "square", _spelt_out(base, exponent // 2))
    return _in(base.dtype, "mul", even, base) if exponent % 2 else even


def _where(condition: Any, input: Any, other: Any) -> Any:
    recorder, dtype = recorder_of(condition, input, other), promoted(input, other)
    choices = [recorder.value_of(x, dtype) for x in (input, other)]
    return recorder.add("where", dtype, recorder.value_of(condition, torch.bool), *choices)


def _masked_fill(input: Any, mask: Any, value: Any) -> Any:
    return _where(mask, recorder_of(input, mask, value).value_of(value, input.dtype), input)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    """A real that equals its bound keeps the whole gradient, which `maximum` would halve."""
    for bound, op, passes in ((min, "maximum", "lt"), (max, "minimum", "gt")):
        if bound is not None:
            recorder, dtype = recorder_of(input, bound), promoted(input, bound)
            input, limit = recorder.value_of(input, dtype), recorder.value_of(bound, dtype)
            if dtype.is_floating_point:
                input = _where(_comparison(passes)(input, limit), limit, input)
            else:
                input = _in(dtype, op, input, limit)
    return input


def _relu(input: Any) -> Any:
    zero = input.recorder.constant(0, input.dtype)
    return _where(_comparison("le")(input, zero), zero, input)


def _softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    dtype = _real(input)
    steep = _in(dtype, "mul", input, beta)
    soft = _in(dtype, "log1p", _in(dtype, "exp", _clamp(steep, None, threshold)))
    return _where(_comparison("gt")(steep, threshold), input, _div(soft, beta))


def _reciprocal(input: Any) -> Any:
    return _div(input.recorder.constant(1, _real(input)), input)


def converted(input: Any, dtype: torch.dtype) -> Any:
    if dtype not in KINDS:
        raise Refusal(f"converts to {dtype}; use bool, a signed integer, or a float of 16 bits or more")
    value = input.recorder.value_of(input, dtype)
    is_held = dtype == input.dtype or dtype not in NARROWING_TO or KINDS[input.dtype] == BOOL
    return value if is_held else input.recorder.add(NARROWING_TO[dtype], dtype, value)


def _to(input: Any, *targets: Any, dtype: torch.dtype | None = None, device: Any = None) -> Any:
    """A device changes nothing: all of the function runs in the kernel."""
    for target in targets:
        if isinstance(target, (torch.dtype, Value, Tensor)):
            dtype = target if isinstance(target, torch.dtype) else target.dtype
    return input if dtype is None else converted(input, dtype)


def _conversion(dtype: torch.dtype) -> Callable[..., Any]:
    return lambda input: converted(input, dtype)


def _full(input: Any, fill_value: Any, *, dtype: torch.dtype | None = None, device: Any = None) -> Any:
    return input.recorder.value_of(fill_value, dtype or input.dtype)


def _new_full(input: Any, size: Any, fill_value: Any, **kind: Any) -> Any:
    if size not in ((), []):
        raise Refusal(f"makes a tensor of size {size}; give it no axes")
    return _full(input, fill_value, **kind)


CONVERSIONS = (
    "to",
    "type",
    "type_as",
    "as_tensor",
    "bool",
    "int",
    "long",
    "half",
    "bfloat16",
    "float",
    "double",
)
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{op: _unary(op) for op in ("neg", "abs", "sign", "square", "bitwise_not")},
    **{op: _function(op) for op in FUNCTIONS},
    **{op: _rounding(op) for op in ROUNDINGS},
    **{op: _binary(op) for op in ("mul", "minimum", "maximum", *LOGIC, *SHIFTS)},
    **{op: _binary(op) for op in DIVISIONS if op != "trunc_divide"},
    **{op: _comparison(op) for op in COMPARISONS},
    **{op.replace("bitwise", "logical"): _logical(op) for op in LOGIC},
    "logical_not": lambda input: _in(torch.bool, "bitwise_not", input),
    "add": _sum("add"),
    "sub": _sum("sub"),
    "div": _div,
    "pow": _pow,
    "reciprocal": _reciprocal,
    "where": _where,
    "masked_fill": _masked_fill,
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "relu": _relu,
    "softplus": _softplus,
    "isnan": lambda input: _comparison("ne")(input, input),
    "isinf": lambda input: _comparison("eq")(_in(_real(input), "abs", input), math.inf),
    "isfinite": lambda input: _comparison("lt")(_in(_real(input), "abs", input), math.inf),
    "to": _to,
    "bool": _conversion(torch.bool),
    "int": _conversion(torch.int32),
    "long": _conversion(torch.int64),
    "half": _conversion(torch.float16),
    "bfloat16": _conversion(torch.bfloat16),
    "float": _conversion(torch.float32),
    "double": _conversion(torch.float64),
    "clone": lambda input: input,
    "detach": lambda input: input.recorder.add("detach", input.dtype, input),
    "full_like": _full,
    "zeros_like": lambda input, **kind: _full(input, False, **kind),
    "ones_like": lambda input, **kind: _full(input, True, **kind),
    "new_full": _new_full,
    "new_zeros": lambda input, size, **kind: _new_full(input, size, False, **kind),
    "new_ones": lambda input, size, **kind: _new_full(input, size, True, **kind),
}
_SYNONYMS = {  # those of operators are without their underscores
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide true_divide truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "neg": "negative",
    "abs": "absolute",
    "minimum": "min",
    "maximum": "max",
    "clamp": "clip",
    "clone": "pos positive contiguous",
    "to": "type type_as as_tensor",
    "full_like": "new_tensor",
    "bitwise_not": "invert",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_left_shift": "lshift",
    "bitwise_right_shift": "rshift",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "ne": "not_equal",
}
OPERATIONS |= {other: OPERATIONS[name] for name, others in _SYNONYMS.items() for other in others.split()}
