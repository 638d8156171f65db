"""A call that looks like an earlier one skips checking and planning, and replays that one's launches."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from anyhead._api.dispatch import listening
from anyhead._api.dispatch.cpu_replay import CpuReplay, cpu_replay
from anyhead._api.dispatch.forward import Recording, recording
from anyhead._api.dispatch.modes import untraced_mode
from anyhead._api.memory import tensors_in
from anyhead._api.paged import Paged
from anyhead._api.quantized import Quantized
from anyhead._api.torch_ops.library import is_traced
from anyhead._api.torch_ops.symbolic import Function
from anyhead._kernels.cpu import fused
from anyhead._planning import planner
from anyhead._spec.call import Call, Source, span
from anyhead._spec.formats import ElementFormat
from anyhead._spec.plan import BackwardPlan

if TYPE_CHECKING:
    from anyhead._runtime.launcher import Replay

Results = TypeVar("Results", None, Tensor, tuple[Tensor, Tensor | None], tuple[Tensor, ...])

_CAPACITY = 1024
_CONSTANTS = frozenset((bool, int, float, str, torch.dtype, ElementFormat, BackwardPlan))
_CONTAINERS = frozenset((Quantized, Paged, Call, Source))


class _Seen(NamedTuple):
    replay: "Replay"
    layouts: list[tuple[int, torch.Size, tuple[int, ...], torch.dtype]]  # of each new result, with its place
    zeroed: list[int]  # the places of those that begin as zeros
    tuple_size: int  # 0 for a single result
    apart: list[tuple[int, int, int, int]]  # an input that is written, one that is read, and their spans
    is_like_q: bool  # the only result is laid out as the first argument is
    rows: list[listening.Row]  # that a listener was told


class _SeenOnCpu(NamedTuple):
    replay: CpuReplay
    rows: list[listening.Row]


_seen: dict[tuple[Any, ...], _Seen | _SeenOnCpu | Literal[False]] = {}


def tell_of_each_call(listener: Callable[[listening.Row], None]) -> None:
    listening.listener = listener
    _seen.clear()  # those replays have nothing to tell


def replayed(function: Callable[..., Results], *arguments: Any) -> Results:
    """`function(*arguments)`, which gives one result or a tuple, and whose first argument is the queries.

    Outside its kernels the function must change nothing, read no tensor's contents, and make only views that
    begin where their tensors do. It is replayed if it launched once, and copied neither an argument nor a
    result. A replay gives None for a result that is an argument.
    """
    return function(*arguments) if is_traced(arguments[0]) else replayed_untraced(function, arguments)


def replaying(function: Function) -> Function:
    """For a public function: only the arguments that its caller gave are looked at."""

    def with_keywords(*arguments: Any) -> Any:
        *given, names, values = arguments
        return function(*given, **dict(zip(names, values, strict=True)))

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if not arguments or "out" in options or is_traced(arguments[0]):
            return function(*arguments, **options)
        if not options:
            return replayed_untraced(function, arguments)
        return replayed_untraced(with_keywords, (*arguments, tuple(options), tuple(options.values())))

    return cast(Function, call)


def replayed_untraced(function: Callable[..., Results], arguments: tuple[Any, ...]) -> Results:
    """Likewise for a caller that has asked `is_traced` already."""
    if recording.get():
        return function(*arguments)
    cast_to = torch._C._is_any_autocast_enabled() and _autocast_dtypes()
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

    if isinstance(seen, _SeenOnCpu):
        if (found := seen.replay([*tensors_in(arguments)])) is None:
            return function(*arguments)
        for row in seen.rows:
            listening.tell(row)
        return cast(Results, found)

    replay, layouts, zeroed, tuple_size, apart, is_like_q, rows = seen
    for written, read, written_span, read_span in apart:
        if -read_span < addresses[read] - addresses[written] < written_span:  # the checks take a closer look
            return function(*arguments)
    for row in rows:
        listening.tell(row)
    if is_like_q:  # PyTorch parses this call sooner
        addresses.append((result := torch.empty_like(arguments[0])).data_ptr())
        replay(addresses)
        return cast(Results, result)
    results: list[Any] = [None] * (tuple_size or 1)
    for index, shape, strides, dtype in layouts:
        results[index] = result = torch.empty_strided(shape, strides, dtype=dtype, device=replay.device)
        addresses.append(result.data_ptr())
    for index in zeroed:
        results[index].zero_()
    replay(addresses)
    return cast(Results, tuple(results) if tuple_size else results[0])


def _autocast_dtypes() -> tuple[object, ...]:
    return tuple(torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cuda", "cpu"))


def _record(
    key: tuple[Any, ...], function: Callable[..., Results], arguments: tuple[Any, ...], addresses: list[int]
) -> Results:
    token = recording.set(record := Recording(addresses, []))
    rows: list[listening.Row] = []
    steps: list[fused.Step] = []
    overhearing, stepping = listening.overheard.set(rows), fused.steps.set(steps)
    try:
        given = cast(Any, function)(*arguments)
    finally:
        fused.steps.reset(stepping)
        listening.overheard.reset(overhearing)
        recording.reset(token)
    if len(_seen) >= _CAPACITY:
        _seen.clear()
    _seen[key] = False
    if steps and (on_cpu := cpu_replay(steps, [*tensors_in(arguments)], given)):
        _seen[key] = _SeenOnCpu(on_cpu, rows)
    elif len(record.runs) == 1:
        replay, allocated, overwritten, zeros = record.runs[0]
        written = {x.data_ptr() for x in overwritten}
        results: dict[int, Tensor] = {
            index: x
            for index, x in enumerate(given if isinstance(given, tuple) else (given,))
            if x is not None and x.data_ptr() not in written
        }
        if replay and _memory_of(results.values()) == _memory_of(allocated):
            layouts = [(index, x.shape, x.stride(), x.dtype) for index, x in results.items()]
            zeroed = [index for index, x in results.items() if _memory_of([x])[0] in _memory_of(zeros)]
            tuple_size = len(given) if isinstance(given, tuple) else 0
            is_like_q = not (tuple_size or zeroed) and [x[1:] for x in layouts] == [_layout_of(arguments[0])]
            apart = _pairs(arguments, written)
            _seen[key] = _Seen(replay, layouts, zeroed, tuple_size, apart, is_like_q, rows)
    return given


def _layout_of(x: object) -> tuple[torch.Size, tuple[int, ...], torch.dtype] | None:
    return (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else None


def _pairs(arguments: tuple[Any, ...], written: set[int]) -> list[tuple[int, int, int, int]]:
    inputs = [(index, span(x), x.data_ptr() in written) for index, x in enumerate(tensors_in(arguments))]
    return [
        (index, other, own_span, other_span)
        for index, own_span, is_written in inputs
        for other, other_span, is_other_written in inputs
        if is_written and not is_other_written
    ]


def _memory_of(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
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
        elif kind in _CONSTANTS:
            look += (kind, value)  # 1, 1.0 and True are equal, and not equally legal
        elif kind in _CONTAINERS:
            look.append(kind)
            _describe(vars(value).values(), look, addresses)
        elif isinstance(value, (tuple, list)):
            look += (kind, len(value))
            _describe(value, look, addresses)
        else:
            raise TypeError(kind)
