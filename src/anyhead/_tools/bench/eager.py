"""Rows that are timed by the clock on the wall, host time and all, beside PyTorch's SDPA."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import anyhead
from anyhead._tools.bench.accuracy import LIMITS, WrongResult
from anyhead._tools.bench.inputs import make_inputs
from anyhead._tools.bench.rows import Row
from anyhead._tools.bench.timing import REPLAYS, wall_microseconds

_CALLS_IN_A_BURST = 200  # fewer than the GPU's queue holds, so that the host never waits
_TURNS_OF_BURSTS = 51  # the host's speed drifts within a tenth of a second
_STEPS_IN_A_TURN = 3
_LAYERS_MARGIN = 10  # on one call's limit of error, for a whole model

Figures = tuple[float, float | None, float]  # our time, SDPA's, and the error


class EagerRow(NamedTuple):
    name: str
    group: str
    figures: Callable[[torch.dtype, torch.device], Figures]


@dataclass(frozen=True)
class EagerMeasurement:
    name: str
    us: float
    sdpa_us: float | None
    error: float  # against float64; for a model, against its result with SDPA

    @property
    def speed_up(self) -> float | None:
        return None if self.sdpa_us is None else self.sdpa_us / self.us


@torch.no_grad()
def measure_eager(row: EagerRow, dtype: torch.dtype, device: torch.device) -> EagerMeasurement:
    return EagerMeasurement(row.name, *row.figures(dtype, device))


def _model(name: str, dtype: torch.dtype, device: torch.device) -> Figures:
    on = getattr(import_module("anyhead._tools.bench.models"), name)(
        dtype, device
    )  # transformers is an extra
    ours, theirs = (on(backend)().double() for backend in ("anyhead", "sdpa"))
    error, limit = float((ours - theirs).norm() / theirs.norm()), _LAYERS_MARGIN * LIMITS[dtype]
    if not error <= limit:
        raise WrongResult(f"the result is {error:.1e} from that with SDPA, over {limit:.0e}; not timed")

    times: dict[str, list[float]] = {"anyhead": [], "sdpa": []}
    for _ in range(REPLAYS if ours.is_cuda else 1):  # in turns, since the host's speed drifts
        for backend, samples in times.items():
            step = on(backend)
            step()
            samples += [wall_microseconds(step, device) for _ in range(_STEPS_IN_A_TURN)]
    return statistics.median(times["anyhead"]), statistics.median(times["sdpa"]), error


def _host(shape: Row, drop_in: bool, dtype: torch.dtype, device: torch.device) -> Figures:
    inputs = make_inputs(shape, dtype, device)
    q, (k, v) = inputs.q, inputs.plain[0]
    heads_first, grouped = (
        (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)),
        shape.q_heads != shape.kv_heads,
    )
    ours: Callable[[], Tensor] = partial(anyhead.attention, q, k, v)
    if drop_in:
        ours = partial(anyhead.scaled_dot_product_attention, *heads_first, enable_gqa=grouped)
    ours()  # the later calls are replays, and it is those that are checked and timed
    error = inputs.exact().checked_error(ours().transpose(1, 2) if drop_in else ours())

    count = _CALLS_IN_A_BURST if q.is_cuda else 1

    def burst(call: Callable[[], Tensor]) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) * 1e6 / count

    theirs: Callable[[], Tensor] = partial(scaled_dot_product_attention, *heads_first, enable_gqa=grouped)
    theirs()
    turns = [(burst(ours), burst(theirs)) for _ in range(_TURNS_OF_BURSTS if q.is_cuda else 1)]
    us, sdpa_us = map(statistics.median, zip(*turns, strict=True))
    return us, sdpa_us, error


def _first_call(dtype: torch.dtype, device: torch.device) -> Figures:
    """At a head size that no other row has, with an empty disk cache, after one call at another."""
    length = 4096 if device.type == "cuda" else 256
    known, new = (
        make_inputs(Row("", "", 1, 16, 16, length, length, dim, dim), dtype, device) for dim in (72, 88)
    )
    anyhead.attention(known.q, *known.stored[0])
    call = partial(anyhead.attention, new.q, *new.stored[0])
    with TemporaryDirectory() as empty, patch.dict(os.environ, TRITON_CACHE_DIR=empty):
        us = wall_microseconds(call, device)
    return us, None, new.exact().checked_error(call())


_SMALL_ENCODER, _SMALL_DECODE = (
    Row("", "", 1, 8, 8, 128, 128, 72, 72),
    Row("", "", 1, 32, 8, 1, 1024, 128, 128),
)
EAGER_ROWS = [
    EagerRow("gemma3-tower", "models", partial(_model, "gemma3_tower")),
    EagerRow("qwen3-vl-tower", "models", partial(_model, "qwen3_vl_tower")),
    EagerRow("llama-decoding", "models", partial(_model, "llama_decoding")),
    EagerRow("llama-repeated", "models", partial(_model, "llama_repeated")),
    EagerRow("host-encoder", "host", partial(_host, _SMALL_ENCODER, False)),
    EagerRow("host-decode", "host", partial(_host, _SMALL_DECODE, False)),
    EagerRow("host-drop-in", "host", partial(_host, _SMALL_ENCODER, True)),
    EagerRow("first-call", "host", _first_call),
]
