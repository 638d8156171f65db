"""Ranks compare their arguments before they exchange data, so that a mistake is an error and not a hang."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

Group = dist.ProcessGroup | None


def agree(describe: Callable[[], tuple[dict[str, Any], Any]], group: Group) -> list[Any]:
    """`describe` checks this rank's arguments, and gives what all must share and what is its own.

    Returns each rank's own part. If one rank raises, all do.
    """
    failure, told = None, None
    try:
        told = describe()
    except Exception as error:  # the others are waiting, whatever it is
        failure = error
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
