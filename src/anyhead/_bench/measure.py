"""Measures one row: anyhead and each peer, on the same inputs."""

import warnings
from dataclasses import dataclass
from functools import cache, partial

import torch

import anyhead
from anyhead._bench.accuracy import Exact
from anyhead._bench.inputs import make_inputs
from anyhead._bench.peers import peers_for
from anyhead._bench.rows import Row
from anyhead._bench.timing import ceilings, microseconds


class WrongResult(ArithmeticError):
    pass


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


def measure(row: Row, dtype: torch.dtype, device: torch.device) -> Measurement:
    q, stored, plain, options = make_inputs(row, dtype, device)
    out = anyhead.attention(q, *stored[0], **options)
    exact = Exact(q, *plain[0], row.causal, options["kv_indices"])
    error = exact.error_of(out)
    if not error <= exact.limit:
        raise WrongResult(
            f"{row.name}: the error against float64 is {error:.1e}, over {exact.limit:.0e}; not timed"
        )

    exact_for_peers = cache(lambda causal: Exact(q, *plain[0], causal, None))
    peer_calls, left_out = {}, {}
    for peer in peers_for(row, device):
        try:
            with warnings.catch_warnings(action="ignore"):  # a backend lists its objections before it refuses
                peer_error = exact_for_peers(peer.causal).error_of(peer.attend(q, *plain[0]))
        except RuntimeError as refusal:
            left_out[peer.name] = str(refusal).partition("\n")[0]
            continue
        if peer_error <= exact.limit:
            peer_calls[peer.name] = [partial(peer.attend, q, *kv) for kv in plain]
        else:
            left_out[peer.name] = f"its error against float64 is {peer_error:.1e}"

    peers_us = {name: microseconds(calls, device) for name, calls in peer_calls.items()}
    us = microseconds([partial(anyhead.attention, q, *kv, **options) for kv in stored], device)
    if peers_us:  # again after us, since the card's clock drifts
        fastest = min(peers_us, key=peers_us.__getitem__)
        peers_us[fastest] = min(peers_us[fastest], microseconds(peer_calls[fastest], device))

    limits, moved = ceilings(device, dtype), row.bytes_moved(dtype)
    floor_us = limits.floor_us(row.flops, row.scores, moved)
    family = anyhead.explain(q, *stored[0], **options).family
    return Measurement(
        row, family, us, error, floor_us, moved, floor_us == limits.floor_us(0, 0, moved), peers_us, left_out
    )
