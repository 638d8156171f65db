"""Runs a function on stand-ins for its arguments, and hands what it does with them to a recorder.

The stand-ins are meta tensors under a `TorchFunctionMode`, which torch.compile can follow. It hides a few
operations from the mode. What those give is a meta tensor too, but with no meaning, and is refused.
An operation on captured tensors alone runs as usual, and its result is captured in turn.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyhead._api.mods.operations import CONVERSIONS, OPERATIONS, converted
from anyhead._api.mods.recording import KINDS, Recorder, Refusal, Value, dtype_of
from anyhead._spec.mods.graph import INT

_META = torch.device("meta")
_QUESTIONS = ("__get__", "__len__", "dim", "size", "numel", "is_floating_point")
_READINGS = ("__index__", "__int__", "__float__", "item", "tolist", "numpy", "__array__")
_BRANCHES = ("__bool__", "is_nonzero")


class Row(NamedTuple):
    """A captured tensor, with the indices of its first axes."""

    tensor: Tensor
    indices: tuple[Value, ...]


class Interceptor(TorchFunctionMode):
    def __init__(self, recorder: Recorder, operands: tuple[Any, ...]) -> None:
        super().__init__()
        self.recorder, self.operands = recorder, operands
        self.meanings: dict[Tensor, Value | Row] = {}
        self.shared: list[Tensor] = []  # stand-ins for a value and for its detached view
        self.has_gradients, self.has_tangents = torch.is_grad_enabled(), _has_tangents()

    def stand_in_for(self, meaning: Value | Row) -> Tensor:
        if isinstance(meaning, Row):
            shape, dtype = tuple(meaning.tensor.shape[len(meaning.indices) :]), meaning.tensor.dtype
        else:
            shape, dtype = (), meaning.dtype
        stand_in = torch.empty(shape, dtype=dtype, device=_META)
        if torch.compiler.is_dynamo_compiling() and dtype.is_floating_point:
            # Unless it requires a gradient, torch.compile takes only the forward of an autograd.Function.
            leaves = [
                x for x in (*self.operands, *self.recorder.captured) if getattr(x, "requires_grad", False)
            ]
            if leaves:
                stand_in = stand_in + leaves[0][None][:0].sum().to(_META, dtype)
        self.meanings[stand_in] = meaning
        return stand_in

    def meaning_of(self, x: Any) -> Any:
        meaning = self.meanings.get(x, x) if isinstance(x, Tensor) else x
        if isinstance(meaning, Row):
            shape = tuple(meaning.tensor.shape)
            raise Refusal(f"computes with a part of a tensor of shape {shape}; give each axis an index")
        return self._captured(meaning) if isinstance(meaning, Tensor) else meaning

    def _captured(self, x: Tensor) -> Tensor:
        if x.is_meta and self.recorder.device != _META:
            raise Refusal("uses a meta tensor, or a value that was not traced; use torch's own operations")
        return x

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, f"{function.__name__}"  # torch.compile then knows it for a string
        if not self._has_stand_in([*args, *kwargs.values()]):
            for x in (*args, *kwargs.values()):
                self.meaning_of(x)  # it refuses a value that got past the mode
            return function(*map(self._placed, args), **{key: self._placed(x) for key, x in kwargs.items()})
        if self.has_tangents and not _has_tangents():
            raise Refusal("uses an autograd.Function, whose backward cannot be inlined; write it with detach")
        if name in _QUESTIONS:
            like = torch.empty(args[0].shape, dtype=args[0].dtype, device=self.recorder.device)
            if isinstance(answer := function(like, *args[1:], **kwargs), Tensor):
                raise Refusal("takes a view of a value, such as .T or .data; use the value itself")
            return answer
        if name in ("__getitem__", "getitem"):
            return self.stand_in_for(self._as_recorded(self._indexed(args[0], args[1])))
        first = self.meanings.get(args[0], args[0]) if args and isinstance(args[0], Tensor) else None
        if name in CONVERSIONS and isinstance(first, (Tensor, Row)):
            return self._conversion_of(first, function, args[1:], kwargs)
        return self._operation(function, name, args, kwargs)

    def _operation(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
        operands, named = (
            [self.meaning_of(x) for x in args],
            {k: self.meaning_of(x) for k, x in kwargs.items()},
        )
        if name == "where" and function is not torch.where and len(operands) > 1:  # self is the first choice
            operands = [operands[1], operands[0], *operands[2:]]
        bare = name.strip("_")
        if bare not in OPERATIONS and bare[:1] == "r" and bare[1:] in OPERATIONS:
            name, operands = bare[1:], operands[::-1]
        is_augmented = bare not in OPERATIONS and bare[:1] == "i" and bare[1:] in OPERATIONS
        is_in_place = name == f"{bare}_" and bare not in ("and", "or")  # those two are the operator module's
        if is_augmented or is_in_place or named.pop("inplace", False):
            if args[0] not in self.meanings:
                raise Refusal("changes a captured tensor in place; make a new value instead")
            return self._changed(args[0], _applied(bare[1:] if is_augmented else bare, operands, named))
        result, first = _applied(name, operands, named), operands[0] if operands else None
        is_same = isinstance(first, Value) and (result.at, result.dtype) == (first.at, first.dtype)
        if is_same and bare in (*CONVERSIONS, "pos", "positive", "contiguous"):
            return args[0]
        stand_in = self.stand_in_for(self._as_recorded(result))
        if name == "detach":
            self.shared += [args[0], stand_in]
        return stand_in

    def _changed(self, stand_in: Tensor, result: Value) -> Tensor:
        if any(stand_in is x for x in self.shared) or self.has_gradients != torch.is_grad_enabled():
            raise Refusal("changes a value in place that is also detached; make a new value instead")
        self.meanings[stand_in] = (
            result if result.dtype == stand_in.dtype else converted(result, stand_in.dtype)
        )
        return stand_in

    def _as_recorded(self, meaning: Value | Row) -> Value | Row:
        """What a function computes under `torch.no_grad()` passes no gradient on."""
        if torch.is_grad_enabled() or not self.has_gradients:
            return meaning
        if isinstance(meaning, Row):
            return Row(meaning.tensor.detach(), meaning.indices)
        return OPERATIONS["detach"](meaning) if meaning.dtype.is_floating_point else meaning

    def _conversion_of(
        self, captured: Tensor | Row, function: Any, args: Any, kwargs: dict[str, Any]
    ) -> Tensor:
        """It runs on the whole tensor. A stand-in gives only its dtype and the call's device."""
        given = [
            torch.empty(0, dtype=x.dtype, device=self.recorder.device)
            if self._has_stand_in(x)
            else self._placed(x)
            for x in args
        ]
        named = {key: self._placed(x) for key, x in kwargs.items()}
        if isinstance(captured, Tensor):
            return function(captured, *given, **named)
        return self.stand_in_for(Row(function(captured.tensor, *given, **named), captured.indices))

    def _placed(self, x: Any) -> Any:
        """torch.compile reads a stand-in's device by itself."""
        return self.recorder.device if isinstance(x, torch.device) and x == _META else x

    def _has_stand_in(self, x: Any) -> bool:
        if isinstance(x, slice):
            x = (x.start, x.stop, x.step)
        if isinstance(x, (tuple, list)):
            return any(self._has_stand_in(member) for member in x)
        return isinstance(x, Tensor) and x in self.meanings

    def _indexed(self, tensor: Tensor, key: Any) -> Value | Row:
        row = self.meanings[tensor] if tensor in self.meanings else Row(self._captured(tensor), ())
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


def _has_tangents() -> bool:
    """Forward mode is off within an `autograd.Function`, and not under `no_grad`."""
    return torch.compiler.is_dynamo_compiling() or torch._C._is_fwd_grad_enabled()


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
