"""Ranks compare their arguments before they exchange data, so that a mistake is an error and not a hang."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None
Description = tuple[dict[str, Any], Any]  # what all ranks must share, and what is this one's own

_agreed: "WeakKeyDictionary[Any, set[tuple[Any, ...]]]" = WeakKeyDictionary()


def on_device_of(x: Any) -> AbstractContextManager[Any]:
    """NCCL sends objects, and batches of transfers, through the current device."""
    return torch.cuda.device_of(x) if isinstance(x, Tensor) else nullcontext()


def agree(describe: Callable[[], Description], group: Group) -> list[Any]:
    """`describe` checks this rank's arguments. Returns each rank's own part. If one rank raises, all do."""
    return _compare(*_attempt(describe), group)


def agree_once(
    describe: Callable[[], Description], check: Callable[[list[Any]], object], group: Group
) -> None:
    """As `agree`, unless the group has agreed on the same before. `check` takes the ranks' own parts.

    Only the shared part decides, so that all ranks decide alike.
    """
    told, failure = _attempt(describe)
    known = _agreed.setdefault(group or dist.group.WORLD, set())
    if told is None or tuple(told[0].items()) not in known:
        check(_compare(told, failure, group))
        assert told is not None
        known.add(tuple(told[0].items()))


def _attempt(describe: Callable[[], Description]) -> tuple[Description | None, Exception | None]:
    try:
        return describe(), None
    except Exception as error:  # the others are waiting, whatever it is
        return None, error


def _compare(told: Description | None, failure: Exception | None, group: Group) -> list[Any]:
    reports: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(reports, (told, failure and str(failure)), group)
    if failure is not None:
        raise failure
    for rank, (description, complaint) in enumerate(reports):
        if description is None:
            raise ValueError(f"rank {rank} refused its arguments: {complaint}")
    first = reports[0][0][0]
    for rank, ((shared, _), _) in enumerate(reports):
        for name in (name for name in first if shared.get(name) != first[name]):
            raise ValueError(
                f"{name} is {first[name]} on rank 0 and {shared.get(name)} on rank {rank}; "
                "make it the same on all"
            )
    return [own for (_, own), _ in reports]


def without_axis(shape: Any, axis: int) -> tuple[Any, ...]:
    return tuple("any" if index == axis % len(shape) else size for index, size in enumerate(shape))
