"""Times the forward and the backward pass together."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from anyhead._tools.bench.accuracy import LIMITS, WrongResult
from anyhead._tools.bench.inputs import Inputs, make_inputs
from anyhead._tools.bench.measure import Calls, Measurement
from anyhead._tools.bench.peers import REFUSALS, peers_for
from anyhead._tools.bench.rows import Row
from anyhead._tools.bench.timing import beside_peers, ceilings, microseconds

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
_CALLS = 4


class Step(NamedTuple):
    """A row's training step, through any attention."""

    inputs: Inputs
    upstream: Tensor
    learnt: tuple[Tensor, ...]  # the mask, if it is additive
    queries: Tensor  # those that `Exact` checks
    expected: tuple[Tensor, ...]  # the gradients from those

    def ours(self, dropout: float) -> Attend:
        options = self.inputs.options | {"dropout": dropout}
        return lambda q, k, v: self.inputs._replace(q=q, options=options).attend(k, v)

    def calls(self, attend: Attend) -> Calls:
        return [partial(self._gradients, attend, kv, self.upstream) for kv in self.inputs.plain]

    def error_of(self, attend: Attend) -> float:
        """The largest relative error among the gradients."""
        checked = torch.zeros_like(self.upstream).index_copy_(1, self.queries, self.upstream[:, self.queries])
        pairs = zip(self._gradients(attend, self.inputs.plain[0], checked), self.expected, strict=True)
        errors = [(found.float() - wanted).norm() / wanted.float().norm() for found, wanted in pairs]
        return float(torch.stack(errors).max())

    def _gradients(self, attend: Attend, kv: tuple[Tensor, Tensor], upstream: Tensor) -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_() for x in (self.inputs.q, *kv)]
        out = attend(*leaves)
        return torch.autograd.grad(out, [*leaves, *self.learnt], upstream.view(out.shape))


def step_of(row: Row, dtype: torch.dtype, device: torch.device) -> Step:
    inputs = make_inputs(row, dtype, device)
    upstream = torch.randn(*inputs.q.shape[:3], row.v_dim, dtype=dtype, device=device)
    learnt = (inputs.options["mask"].requires_grad_(),) if row.pattern == "additive" else ()
    q, k, v = (x.detach().requires_grad_() for x in (inputs.q, *inputs.plain[0]))
    exact = inputs._replace(q=q, plain=[(k, v)]).exact()
    given = upstream[:, exact.queries].view(exact.out.shape).double()
    return Step(
        inputs, upstream, learnt, exact.queries, torch.autograd.grad(exact.out, (q, k, v, *learnt), given)
    )


def measure_training(row: Row, dtype: torch.dtype, device: torch.device) -> Measurement:
    """Each way has dropout masks of its own, so it is checked without dropout."""
    if row.kv_format != "f16" or row.top_k or row.v_in_k or (row.causal and row.q_len != row.kv_len):
        raise ValueError(
            "--backward compares plain attention; leave out --kv-format, --top-k and --v-in-k, "
            "and with --causal --kv-len too"
        )
    step, limit = step_of(row, dtype, device), LIMITS[dtype]
    if not (error := step.error_of(step.ours(0.0))) <= limit:
        raise WrongResult(f"a gradient's error against float64 is {error:.1e}, over {limit:.0e}; not timed")

    peers, left_out = {}, {}
    for peer in peers_for(row, step.inputs.mask, dtype, device):
        try:
            with warnings.catch_warnings(action="ignore"):
                peer_error = step.error_of(peer.attend)
                timed = partial(peer.attend, dropout_p=row.dropout) if row.dropout else peer.attend
                step.calls(timed)[0]()
        except REFUSALS as refusal:
            left_out[peer.name] = str(refusal).partition("\n")[0]
            continue
        if peer_error <= limit:
            peers[peer.name] = step.calls(timed)
        else:
            left_out[peer.name] = f"a gradient's error against float64 is {peer_error:.1e}"

    time_of = partial(microseconds, device=device, count=_CALLS)
    us, peers_us = beside_peers(step.calls(step.ours(row.dropout)), peers, time_of)
    moved = 3 * row.bytes_moved(dtype)
    floor_us = ceilings(device, dtype).floor_us(row.flops, 2 * row.scores, moved)
    return Measurement(row, step.inputs.family(), us, error, floor_us, moved, False, peers_us, left_out)
