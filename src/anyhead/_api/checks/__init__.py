"""Checks of single arguments. Each message names the argument, its value and the fix."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from anyhead._api.dtensor import is_dtensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FP32_MAX = torch.finfo(torch.float32).max


def tensor(
    name: str,
    value: Any,
    *,
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
    fix: str | None = None,
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a torch.Tensor")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} is a nested or sparse tensor; pass a dense one")
    if not torch.compiler.is_compiling() and value.is_neg():
        raise ValueError(
            f"{name} is a lazily negated view, whose memory has the other sign; use .resolve_neg()"
        )
    if value.dtype not in dtypes:
        choices = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} has dtype {value.dtype}; {fix or f'convert it to {choices}'}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the other tensors are on {device}; move it there")
    if device is not None and is_dtensor(value):
        raise TypeError(f"{name} is a DTensor, but the other tensors are not; pass its .to_local()")


def indices(name: str, value: Any, device: torch.device) -> None:
    tensor(name, value, dtypes=(torch.int32,), device=device)


def shape(name: str, value: Tensor, meaning: str, *allowed: tuple[int, ...]) -> None:
    if not any(tuple(value.shape) == sizes for sizes in allowed):  # a compiler's `in` misses symbolic sizes
        choices = " or ".join(map(str, dict.fromkeys(allowed)))
        raise ValueError(f"{name} has shape {tuple(value.shape)}; make it {meaning}: {choices}")


def broadcasts(value: Tensor, full: tuple[int, ...]) -> bool:
    pairs = zip(reversed(value.shape), reversed(full), strict=False)
    return value.ndim <= len(full) and not any(size != wanted and size != 1 for size, wanted in pairs)


def axes(name: str, sizes: torch.Size, *names: str) -> None:
    if len(sizes) != len(names):
        raise ValueError(f"{name} has shape {tuple(sizes)}; give it {len(names)} axes: ({', '.join(names)})")


def finite_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name}={value!r} is a {type(value).__name__}; pass a Python number")
    if not abs(cast(float, value)) <= _FP32_MAX:
        raise ValueError(f"{name}={value} is not finite in float32; pass a finite number")
    return float(value)


def integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral | torch.SymInt):
        raise TypeError(f"{name}={value!r} is a {type(value).__name__}; pass an int")
    number: Any = value if isinstance(value, torch.SymInt) else int(value)
    if not low <= number <= high:
        bounds = f"{low} or more" if high == math.inf else f"{low} to {high}"
        raise ValueError(f"{name}={value} is out of range; use {bounds}")
    return number


def flag(name: str, value: Any) -> bool:
    # A compiler cannot look for a symbolic bool among constants.
    if not (
        isinstance(value, bool | np.bool_ | torch.SymBool) or (isinstance(value, int) and value in (0, 1))
    ):
        raise TypeError(f"{name}={value!r} is not a bool; pass True or False")
    return bool(value)


def precision(value: Any) -> bool:
    """Whether it asks for 8 bits."""
    if value is not None and not (isinstance(value, str) and value == "8bit"):
        raise ValueError(f"precision={value!r} is unknown; pass '8bit', or None for that of q's dtype")
    return value is not None


def not_bools(**numbers: Any) -> None:
    """For a torch op, which would take True for 1. The other checks run inside it."""
    for name, value in numbers.items():
        if isinstance(value, bool):
            raise TypeError(f"{name}={value} is a bool; pass a number")


def floats(**numbers: Any) -> None:
    """For a torch op, which would also read a tensor, and so drop its gradient."""
    not_bools(**numbers)
    for name, value in numbers.items():
        if isinstance(value, Tensor):
            raise TypeError(f"{name} is a tensor, which would get no gradient; pass a Python number")


def flags(**given: Any) -> None:
    """For a torch op, which would take any number or None for a bool."""
    for name, value in given.items():
        if value is None or isinstance(value, int | float):
            flag(name, value)


def device(value: Any) -> torch.device:
    try:
        return torch.device(value)
    except (TypeError, RuntimeError) as cause:
        raise ValueError(f"device={value!r} names no device; pass one, such as 'cpu' or 'cuda'") from cause


def at_most(name: str, count: int, what: str, limit: int, fix: str) -> None:
    if count > limit:
        raise ValueError(f"{name} has {count} {what}, over the limit of {limit}; {fix}")


def no_gradient(**tensors: Any) -> None:
    if forward_ad._current_level >= 0:
        for name, value in tensors.items():
            if isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
                raise tangent_error(name)
    if torch.is_grad_enabled():
        for name, value in tensors.items():
            if isinstance(value, Tensor) and value.requires_grad:
                raise gradient_error(name)


def tangent_error(name: str) -> NotImplementedError:
    return NotImplementedError(f"{name} has a tangent, and anyhead has no forward mode; detach {name}")


def gradient_error(name: str) -> NotImplementedError:
    return NotImplementedError(
        f"{name} has requires_grad=True, and anyhead gives it no gradient here; "
        f"call it under torch.no_grad(), or detach {name}"
    )
