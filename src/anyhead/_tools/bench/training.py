"""Times the forward and the backward pass together."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import anyhead
from anyhead._spec.options import Options
from anyhead._tools.bench.accuracy import Exact, WrongResult
from anyhead._tools.bench.inputs import make_inputs
from anyhead._tools.bench.measure import Measurement
from anyhead._tools.bench.peers import peers_for
from anyhead._tools.bench.rows import Row
from anyhead._tools.bench.timing import beside_peers, ceilings, microseconds

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
_CALLS = 4


def measure_training(row: Row, dtype: torch.dtype, device: torch.device) -> Measurement:
    if row.kv_format != "f16" or row.top_k or row.v_in_k or (row.causal and row.q_len != row.kv_len):
        raise ValueError(
            "--backward compares plain attention; leave out --kv-format, --top-k and --v-in-k, "
            "and with --causal --kv-len too"
        )
    inputs = make_inputs(row, dtype, device)
    sets = [(inputs.q, k, v) for k, v in inputs.plain]
    upstream = torch.randn(*inputs.q.shape[:3], row.v_dim, dtype=dtype, device=device)
    error_of, limit = _checker(sets[0], upstream, row.causal)
    ours: Attend = partial(anyhead.attention, causal=row.causal)
    if not (error := error_of(ours)) <= limit:
        raise WrongResult(f"a gradient's error against float64 is {error:.1e}, over {limit:.0e}; not timed")

    peers, left_out = {}, {}
    for peer in peers_for(row, None, dtype, device):
        try:
            with warnings.catch_warnings(action="ignore"):
                if (peer_error := error_of(peer.attend)) <= limit:
                    peers[peer.name] = peer.attend
                else:
                    left_out[peer.name] = f"a gradient's error against float64 is {peer_error:.1e}"
        except RuntimeError as refusal:
            left_out[peer.name] = str(refusal).partition("\n")[0]

    def time_of(attend: Attend) -> float:
        return microseconds(
            [partial(_gradients, attend, tensors, upstream) for tensors in sets], device, _CALLS
        )

    us, peers_us = beside_peers(ours, peers, time_of)
    moved, family = 3 * row.bytes_moved(dtype), inputs.family()
    floor_us = ceilings(device, dtype).floor_us(row.flops, 2 * row.scores, moved)
    return Measurement(row, family, us, error, floor_us, moved, False, peers_us, left_out)


def _gradients(attend: Attend, tensors: tuple[Tensor, ...], upstream: Tensor) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = attend(*leaves)
    return torch.autograd.grad(out, leaves, upstream.view(out.shape))


def _checker(
    tensors: tuple[Tensor, ...], upstream: Tensor, causal: bool
) -> tuple[Callable[[Attend], float], float]:
    """The gradients' largest relative error, from the queries that `Exact` checks; and its limit."""
    q, k, v = (x.detach().requires_grad_() for x in tensors)
    exact = Exact(q, k, v, Options(causal=causal))
    checked = torch.zeros_like(upstream).index_copy_(1, exact.queries, upstream[:, exact.queries])
    expected = torch.autograd.grad(
        exact.out, (q, k, v), upstream[:, exact.queries].view(exact.out.shape).double()
    )

    def error_of(attend: Attend) -> float:
        pairs = zip(_gradients(attend, tensors, checked), expected, strict=True)
        return float(
            torch.stack(
                [(found.float() - wanted).norm() / wanted.float().norm() for found, wanted in pairs]
            ).max()
        )

    return error_of, exact.limit
