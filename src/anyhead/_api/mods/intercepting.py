"""Runs a function on stand-ins for its arguments, and hands what it does with them to a recorder.

The stand-ins are tensors under a `TorchFunctionMode`, which torch.compile can follow. They have no elements,
so whatever gets past the mode has none either, and is refused. An operation on captured tensors alone runs as
usual, and its result is captured in turn.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyhead._api.mods.operations import OPERATIONS, converted
from anyhead._api.mods.recording import KINDS, Recorder, Refusal, Value, dtype_of
from anyhead._spec.mods.graph import INT

_QUESTIONS = ("__get__", "dim", "size", "numel", "is_floating_point")
_READINGS = ("__index__", "__int__", "__float__", "item", "tolist", "numpy", "__array__")
_BRANCHES = ("__bool__", "is_nonzero")


class Row(NamedTuple):
    """A captured tensor, with the indices of its first axes."""

    tensor: Tensor
    indices: tuple[Value, ...]


class Interceptor(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.meanings: dict[Tensor, Value | Row] = {}

    def stand_in_for(self, meaning: Value | Row) -> Tensor:
        dtype = meaning.tensor.dtype if isinstance(meaning, Row) else meaning.dtype
        stand_in = torch.empty(0, dtype=dtype, device=self.recorder.device)
        self.meanings[stand_in] = meaning
        return stand_in

    def meaning_of(self, x: Any) -> Any:
        meaning = self.meanings.get(x, x) if isinstance(x, Tensor) else x
        if isinstance(meaning, Row):
            shape = tuple(meaning.tensor.shape)
            raise Refusal(f"computes with a part of a tensor of shape {shape}; give each axis an index")
        return meaning

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._has_stand_in([*args, *kwargs.values()]):
            return function(*args, **kwargs)
        name = f"{function.__name__}"  # torch.compile then knows it for a string
        if name in ("__getitem__", "getitem"):
            return self.stand_in_for(self._indexed(args[0], args[1]))
        operands, named = (
            [self.meaning_of(x) for x in args],
            {k: self.meaning_of(x) for k, x in kwargs.items()},
        )
        if name in _QUESTIONS:
            answer = function(args[0].new_empty(()), *args[1:], **kwargs)
            if not isinstance(answer, Tensor):
                return answer
            name = "a view, such as .T or .data"
        if name == "where" and function is not torch.where and len(operands) > 1:  # self is the first choice
            operands = [operands[1], operands[0], *operands[2:]]
        bare = name.strip("_")
        if bare not in OPERATIONS and bare[:1] == "r" and bare[1:] in OPERATIONS:
            return self.stand_in_for(_applied(bare[1:], operands[::-1], named))
        is_augmented = bare not in OPERATIONS and bare[:1] == "i" and bare[1:] in OPERATIONS
        is_in_place = name == f"{bare}_" and bare not in ("and", "or")  # those two are the operator module's
        if is_augmented or is_in_place or named.pop("inplace", False):
            if args[0] not in self.meanings:
                raise Refusal(f"changes a captured tensor with {name}; make a new value instead")
            result = _applied(bare[1:] if is_augmented else bare, operands, named)
            self.meanings[args[0]] = (
                result if result.dtype == args[0].dtype else converted(result, args[0].dtype)
            )
            return args[0]
        return self.stand_in_for(_applied(name, operands, named))

    def _has_stand_in(self, x: Any) -> bool:
        if isinstance(x, slice):
            x = (x.start, x.stop, x.step)
        if isinstance(x, (tuple, list)):
            return any(self._has_stand_in(member) for member in x)
        return isinstance(x, Tensor) and x in self.meanings

    def _indexed(self, tensor: Tensor, key: Any) -> Value | Row:
        row = self.meanings.get(tensor, Row(tensor, ()))
        if not isinstance(row, Row):
            raise Refusal("indexes a single number; leave the index out")
        indices = row.indices
        for x in key if isinstance(key, tuple) else (key,):
            if x is None or x is Ellipsis or isinstance(x, (slice, list)) or KINDS.get(dtype_of(x)) != INT:
                raise Refusal("indexes a tensor with a slice, a bool or a float; give each axis one integer")
            indices += (self.recorder.value_of(self.meaning_of(x), torch.int64),)
        if len(indices) > row.tensor.ndim:
            shape = tuple(row.tensor.shape)
            raise Refusal(f"gives {len(indices)} indices to a tensor of shape {shape}; give each axis one")
        is_whole = len(indices) == row.tensor.ndim
        return self.recorder.read(row.tensor, indices) if is_whole else Row(row.tensor, indices)


def _applied(name: str, operands: list[Any], named: dict[str, Any]) -> Value:
    if name in _BRANCHES:
        raise Refusal("branches on a value; use torch.where, and &, | and ~ in place of and, or and not")
    if name in _READINGS:
        raise Refusal(f"takes a value out with {name}; use torch's operations, and index only tensors")
    if name.strip("_") not in OPERATIONS:
        raise Refusal(f"uses {name}, which cannot be inlined; use operations on single numbers")
    try:
        return OPERATIONS[name.strip("_")](*operands, **named)
    except (TypeError, AttributeError) as cause:
        raise Refusal(f"uses {name} in a form that cannot be inlined; use its elementwise form") from cause
