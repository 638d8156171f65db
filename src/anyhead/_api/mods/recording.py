"""Writes down a function's operations, with the dtypes that PyTorch would give them.

It runs at every call, since only that finds each captured value as it now is. So it is brief, and plain
enough for torch.compile to follow.
"""

from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyhead._spec.mods.graph import BOOL, DOUBLE, FLOAT, INT, NARROWINGS
from anyhead._spec.mods.traced import MOST_CAPTURED

KINDS = {
    torch.bool: BOOL,
    torch.uint8: INT,
    torch.int8: INT,
    torch.int16: INT,
    torch.int32: INT,
    torch.int64: INT,
    torch.float16: FLOAT,
    torch.bfloat16: FLOAT,
    torch.float32: FLOAT,
    torch.float64: DOUBLE,
}
NARROWING_TO = {dtype: op for op, dtype in NARROWINGS.items()}


class Refusal(Exception):
    """Its text says what the function does, and what to do instead."""


class Value:
    """One number for each score."""

    def __init__(self, recorder: "Recorder", at: int, dtype: torch.dtype) -> None:
        self.recorder, self.at, self.dtype = recorder, at, dtype


class Recorder:
    """A call's functions share its tensors and numbers."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.captured: list[Tensor] = []
        self.ints: list[int] = []
        self.floats: list[float] = []
        self.nodes: list[str] = []

    def add(self, op: str, dtype: torch.dtype, *operands: Value, detail: float = 0) -> Any:
        self.nodes.append(" ".join([op, KINDS[dtype], f"{detail}", *[f"{x.at}" for x in operands]]))
        return Value(self, len(self.nodes) - 1, dtype)

    def text_up_to(self, result: Value) -> str:
        """The next function begins afresh."""
        text, self.nodes = ";".join(self.nodes[: result.at + 1]), []
        return text

    def constant(self, value: float, dtype: torch.dtype) -> Any:
        return self.add("constant", dtype, detail=value)

    def read(self, tensor: Tensor, indices: tuple[Value, ...]) -> Any:
        if tensor.dtype not in KINDS or tensor.layout != torch.strided:
            raise Refusal(f"reads a {tensor.layout} tensor of {tensor.dtype}; make it dense, and of floats")
        places = [place for place, x in enumerate(self.captured) if x is tensor]
        if not places:
            if len(self.captured) == MOST_CAPTURED:
                raise Refusal(f"reads more than {MOST_CAPTURED} tensors; stack some of them")
            places.append(len(self.captured))
            self.captured.append(tensor)
        return self.add("read", tensor.dtype, *indices, detail=places[0])

    def value_of(self, x: Any, dtype: torch.dtype) -> Any:
        """As an operand of this dtype. A number is the kernel's argument, so a new one compiles nothing."""
        value = self._as_it_is(x, dtype)
        if KINDS[value.dtype] == KINDS[dtype]:
            return value if value.dtype == dtype else Value(self, value.at, dtype)
        if dtype == torch.bool:
            return self.add("ne", dtype, value, self.constant(0, value.dtype))
        return self.add("cast", dtype, value)

    def _as_it_is(self, x: Any, wanted: torch.dtype) -> Any:
        if isinstance(x, Value):
            return x
        if isinstance(x, Tensor):
            return self._of_tensor(x)
        dtype = dtype_of(x)
        if dtype == torch.bool:
            return self.constant(1 if x else 0, dtype)
        numbers: list[Any] = self.ints if dtype == torch.int64 else self.floats
        numbers.append(x.item() if isinstance(x, np.generic) else x)
        if dtype != torch.int64:
            dtype = torch.float32 if KINDS[wanted] == FLOAT else torch.float64
        return self.add("number", dtype, detail=len(numbers) - 1)

    def _of_tensor(self, x: Tensor) -> Any:
        if x.numel() != 1:
            raise Refusal(f"computes with a tensor of shape {tuple(x.shape)}; index it down to one element")
        if x.device != self.device and x.is_cpu:  # PyTorch lets such a scalar meet any tensor
            if not (x.requires_grad or torch.compiler.is_compiling()):
                return self.value_of(x.item(), x.dtype)
            x = x.to(self.device)
        return self.read(x if x.ndim == 0 else x.view(()), ())


def dtype_of(x: Any) -> torch.dtype:
    if isinstance(x, (Value, Tensor)):
        return x.dtype
    if isinstance(x, (bool, np.bool_)):
        return torch.bool
    if isinstance(x, (int, Integral, torch.SymInt)):
        return torch.int64
    if isinstance(x, (float, Real, torch.SymFloat)):
        return torch.get_default_dtype()
    raise Refusal(f"computes with a {type(x).__name__}; use numbers, and tensors that are fully indexed")


def promoted(*operands: Any) -> torch.dtype:
    """A Python number counts only if it is of a higher kind than every tensor."""
    dtype, of_numbers = torch.bool, torch.bool
    for x in operands:
        if isinstance(x, (Value, Tensor)):
            dtype = torch.promote_types(dtype, x.dtype)
        else:
            of_numbers = torch.promote_types(of_numbers, dtype_of(x))
    is_raised = dtype == torch.bool or (of_numbers.is_floating_point and not dtype.is_floating_point)
    return of_numbers if is_raised else dtype


def recorder_of(*operands: Any) -> Recorder:
    for x in operands:
        if isinstance(x, Value):
            return x.recorder
    raise Refusal("puts values into a list or a tensor; compute with each by itself")
