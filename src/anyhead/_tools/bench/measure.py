"""Measures one row: anyhead and each peer, on the same inputs."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from anyhead._api.dispatch import forward
from anyhead._api.dispatch.modes import batch_invariant
from anyhead._planning import planner
from anyhead._spec.options import Options
from anyhead._spec.problem import describe
from anyhead._spec.target import Gpu
from anyhead._tools.bench.accuracy import Exact
from anyhead._tools.bench.inputs import Inputs, make_inputs
from anyhead._tools.bench.peers import REFUSALS, peers_for
from anyhead._tools.bench.rows import Row
from anyhead._tools.bench.timing import beside_peers, ceilings, microseconds


@dataclass(frozen=True)
class Measurement:
    row: Row
    family: str
    us: float
    error: float
    floor_us: float
    bytes_moved: int
    memory_bound: bool
    peers_us: dict[str, float]
    peers_left_out: dict[str, str]  # with the reason

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers_us, key=self.peers_us.__getitem__, default=None)

    @property
    def speed_up(self) -> float | None:
        return min(self.peers_us.values()) / self.us if self.peers_us else None


Calls = Sequence[Callable[[], object]]
Rivals = tuple[dict[str, Calls], dict[str, str]]  # those to time, and why the others are left out


def measure(row: Row, dtype: torch.dtype, device: torch.device, against: str | None = None) -> Measurement:
    """`against` names anyhead itself as the peer, "untuned" or "invariant", in place of other libraries."""
    inputs = make_inputs(row, dtype, device)
    out = inputs.attend(*inputs.stored[0])
    exact = inputs.exact()
    error = exact.checked_error(out)
    if against is None:
        rivals = checked_peers(row, inputs)
    else:
        rivals = {"untuned": _untuned, "invariant": _invariant}[against](inputs, exact)
    ours: Calls = [partial(inputs.attend, *kv) for kv in inputs.stored]
    return measured(row, inputs.family(), ours, error, rivals, inputs.q)


def measured(row: Row, family: str, ours: Calls, error: float, rivals: Rivals, q: Tensor) -> Measurement:
    """Times calls that have been checked."""
    peer_calls, left_out = rivals
    us, peers_us = beside_peers(ours, peer_calls, partial(microseconds, device=q.device))
    limits, moved = ceilings(q.device, q.dtype), row.bytes_moved(q.dtype)
    floor_us = limits.floor_us(row.flops, row.scores, moved)
    return Measurement(
        row, family, us, error, floor_us, moved, floor_us == limits.floor_us(0, 0, moved), peers_us, left_out
    )


def checked_peers(row: Row, inputs: Inputs) -> Rivals:
    keys = slice(row.window or row.kv_len)  # of uneven lengths they get the mean
    q, plain = inputs.q, [(k[:, keys], v[:, keys]) for k, v in inputs.plain]
    exact_for = cache(lambda causal: Exact(q, *plain[0], Options(causal=causal, mask=inputs.mask)))
    calls: dict[str, Calls] = {}
    left_out = {}
    for peer in peers_for(row, inputs.mask, q.dtype, q.device):
        try:
            with warnings.catch_warnings(action="ignore"):  # a backend lists its objections before it refuses
                error = exact_for(peer.causal).error_of(peer.attend(q, *plain[0]))
        except REFUSALS as refusal:
            left_out[peer.name] = str(refusal).partition("\n")[0]
            continue
        if error <= exact_for(peer.causal).limit:
            calls[peer.name] = [partial(peer.attend, q, *kv) for kv in plain]
        else:
            left_out[peer.name] = f"its error against float64 is {error:.1e}"
    return calls, left_out


def _invariant(inputs: Inputs, exact: Exact) -> Rivals:
    attend = batch_invariant()(inputs.attend)
    exact.checked_error(attend(*inputs.stored[0]))
    return {"invariant": [partial(attend, *kv) for kv in inputs.stored]}, {}


def _untuned(inputs: Inputs, exact: Exact) -> Rivals:
    calls = inputs.calls()
    tuned, target = forward.plan_for(calls[0]), forward.target_for(inputs.q.device)
    if not isinstance(target, Gpu):
        raise ValueError("--against-untuned needs a GPU, and none was found; the cpu family has no tuning")
    plan = planner.replanned(tuned, describe(calls[0]), target, None)
    exact.checked_error(forward.execute(calls[0], plan)[0])
    return {"untuned": [partial(forward.execute, call, plan) for call in calls]}, {}
