"""Times calls, and knows how fast the device can be at best."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

import torch

CALLS, REPLAYS = 16, 7
Work = TypeVar("Work")


class Ceilings(NamedTuple):
    flops: float
    exponentials: float
    bytes: float

    def floor_us(self, flops: int, exponentials: int, bytes: int) -> float:
        return 1e6 * max(flops / self.flops, exponentials / self.exponentials, bytes / self.bytes)


# Fixed, so that shares of the floor compare between runs.
_H100 = Ceilings(798e12, 132 * 16 * 1.98e9, 3.0e12)


def microseconds(
    calls: Sequence[Callable[[], object]], device: torch.device, count: int = CALLS, replays: int = REPLAYS
) -> float:
    """The median time of one call. On a GPU, the calls take turns in a CUDA graph: no host time counts."""
    calls[0]()
    if device.type == "cpu":
        return statistics.median(wall_microseconds(calls[0], device) for _ in range(3))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(count):
            calls[index % len(calls)]()
    graph.replay()
    times = []
    for _ in range(replays):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / count)
    return statistics.median(times)


def beside_peers(
    ours: Work, peers: dict[str, Work], time_of: Callable[[Work], float]
) -> tuple[float, dict[str, float]]:
    """Our time and the peers'. The fastest is timed again after us, since a card's clock drifts."""
    peers_us = {name: time_of(work) for name, work in peers.items()}
    us = time_of(ours)
    if peers_us:
        fastest = min(peers_us, key=peers_us.__getitem__)
        peers_us[fastest] = min(peers_us[fastest], time_of(peers[fastest]))
    return us, peers_us


def wall_microseconds(call: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return (time.perf_counter() - start) * 1e6


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


@cache
def ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    if device_name(device) == "NVIDIA H100 80GB HBM3" and dtype.itemsize == 2:
        return _H100
    side = 8192 if device.type == "cuda" else 512
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    source = torch.randn(2**26, dtype=dtype, device=device)
    copy = torch.empty_like(source)
    flops = 2 * side**3 / microseconds([lambda: matrix @ matrix], device) * 1e6
    moved = 2 * source.nbytes / microseconds([lambda: copy.copy_(source)], device) * 1e6
    return Ceilings(flops, float("inf"), moved)  # nothing measures the exponential unit alone
