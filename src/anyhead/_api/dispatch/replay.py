"""A call that looks like an earlier one skips checking and planning, and replays that one's launches."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from anyhead._api.dispatch.forward import Recording, recording
from anyhead._api.dispatch.modes import untraced_mode
from anyhead._api.paged import Paged
from anyhead._api.quantized import Quantized
from anyhead._api.torch_ops.library import is_traced
from anyhead._planning import planner

if TYPE_CHECKING:
    from anyhead._runtime.launcher import Replay

Results = TypeVar("Results", Tensor, tuple[Tensor, Tensor | None])

_CAPACITY = 1024
_SCALARS = frozenset((bool, int, float, str))


class _Seen(NamedTuple):
    replay: "Replay"
    device: torch.device
    layouts: list[tuple[torch.Size, tuple[int, ...], torch.dtype]]  # of out, and of lse if there is one
    is_pair: bool


_seen: dict[tuple[Any, ...], _Seen | Literal[False]] = {}


def replayed(function: Callable[..., Results], *arguments: Any) -> Results:
    """`function(*arguments)`, which gives `out` or `(out, lse)`, and whose first argument is the queries.

    The function must change nothing, read no tensor's contents, and make only views that begin where their
    tensors do. It is replayed if it made one attention call, and copied neither an argument nor a result.
    """
    return function(*arguments) if is_traced(arguments[0]) else replayed_untraced(function, arguments)


def replayed_untraced(function: Callable[..., Results], arguments: tuple[Any, ...]) -> Results:
    """Likewise for a caller that has asked `is_traced` already."""
    if recording.get():
        return function(*arguments)
    cast_to = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    look: list[Any] = [function, untraced_mode(), planner.generation, cast_to]
    addresses: list[int] = []
    try:
        _describe(arguments, look, addresses)
    except (TypeError, RuntimeError):  # an argument that rules out a replay
        look.clear()
    if not look:
        return function(*arguments)
    look += map(addresses.index, addresses)  # which tensors start at the same place
    seen = _seen.get(key := tuple(look))
    if seen is None:
        return _record(key, function, arguments, addresses)
    if seen is False:  # the attention call within it may still be replayed
        return function(*arguments)

    replay, device, layouts, is_pair = seen
    results: list[Tensor | None] = [None, None]
    for index, (shape, strides, dtype) in enumerate(layouts):
        results[index] = result = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        addresses.append(result.data_ptr())
    replay(addresses)
    return cast(Results, tuple(results) if is_pair else results[0])


def _record(
    key: tuple[Any, ...], function: Callable[..., Results], arguments: tuple[Any, ...], addresses: list[int]
) -> Results:
    token = recording.set(record := Recording(addresses, []))
    try:
        given = function(*arguments)
    finally:
        recording.reset(token)
    if len(_seen) >= _CAPACITY:
        _seen.clear()
    _seen[key] = False
    if len(record.runs) == 1:
        replay, written = record.runs[0]
        results = [x for x in (given if isinstance(given, tuple) else (given,)) if x is not None]
        if replay and _memory_of(results) == _memory_of(written):
            layouts = [(x.shape, x.stride(), x.dtype) for x in results]
            _seen[key] = _Seen(replay, results[0].device, layouts, isinstance(given, tuple))
    return given


def _memory_of(tensors: list[Tensor]) -> list[tuple[int, int]]:
    return [(x.data_ptr(), x.nbytes) for x in tensors]


def _describe(values: Iterable[Any], look: list[Any], addresses: list[int]) -> None:
    """Adds to `look` all that the checks, the plan and the launches can depend on, but the addresses."""
    for value in values:
        if value is None or value is False:  # most options are off
            look.append(value)
        elif (kind := type(value)) is Tensor or kind is Parameter:
            addresses.append(address := value.data_ptr())
            if value.requires_grad and torch.is_grad_enabled():
                raise RuntimeError("autograd must see the call")
            look += (value.shape, value.stride(), value.dtype, value.device, address % 16, value.is_neg())
        elif kind in _SCALARS:
            look += (kind, value)  # 1, 1.0 and True are equal, and not equally legal
        elif kind is Quantized or kind is Paged:
            look.append(kind)
            _describe(vars(value).values(), look, addresses)
        elif isinstance(value, (tuple, list)):
            look += (kind, len(value))
            _describe(value, look, addresses)
        else:
            raise TypeError(kind)
