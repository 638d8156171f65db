"""K and V travel round the ranks. Each step's transfer runs while the step before is computed."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from anyhead._adapters.distributed.agreement import Group, agree, without_axis
from anyhead._adapters.distributed.layout import Piece, pieces_by_rank
from anyhead._adapters.distributed.parts import needs_positions, placed, settings
from anyhead._api import checks
from anyhead._api.checks.call import checked_call
from anyhead._api.checks.options import sum_dtype
from anyhead._api.dispatch.backward import needs_gradients, sink_gradient
from anyhead._api.dispatch.modes import current_mode
from anyhead._api.entry import attend, autocast
from anyhead._api.merge import merge
from anyhead._api.scales import with_scale_in_q
from anyhead._api.torch_ops.attention import gradients_of
from anyhead._spec.gradients import Upstream
from anyhead._spec.options import Options, Window
from anyhead._spec.score_options import ScoreOptions


class Ring(NamedTuple):
    group: Group
    options: Options  # without the sinks
    queries: list[Piece]  # this rank's
    keys: list[list[Piece]]  # each rank's
    lead: int  # the position of the first query of all

    def holders(self) -> list[int]:
        """Whose keys this rank holds in each step."""
        return [(dist.get_rank(self.group) - step) % len(self.keys) for step in range(len(self.keys))]

    def pairs(self, holder: int) -> Iterator[tuple[slice, slice, Options]]:
        for queries, keys in product(self.queries, self.keys[holder]):
            if options := placed(self.options, queries, keys, self.lead):
                yield queries.tokens, keys.tokens, options

    def pass_on(self, tensors: list[Tensor], holder: int) -> Callable[[], list[Tensor]]:
        """Starts to send these shards on. What it returns waits for those of the holder before."""
        rank, ranks = dist.get_rank(self.group), len(self.keys)
        if ranks == 1:
            return lambda: tensors
        length = self.keys[holder - 1][-1].tokens.stop
        received = [x.new_empty(x.shape[0], length, *x.shape[2:]) for x in tensors]
        transfers = [
            dist.P2POp(move, x, group=self.group, group_peer=(rank + step) % ranks)
            for move, step, moved in ((dist.isend, 1, tensors), (dist.irecv, -1, received))
            for x in moved
            if x.numel()
        ]
        pending = dist.batch_isend_irecv(transfers) if transfers else []

        def finish() -> list[Tensor]:
            while pending:
                pending.pop().wait()
            transfers.clear()  # which kept what was sent alive
            return received

        return finish

    def visit(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each rank's K and V in turn."""
        held, holders = [k.contiguous(), v.contiguous()], self.holders()
        for holder in holders[:-1]:
            arrival = self.pass_on(held, holder)
            yield holder, held[0], held[1]
            held = arrival()
        yield holders[-1], held[0], held[1]


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    scale: float | Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` over whole sequences, of which each rank passes its `shard` and gets that of the result.

    Every rank of the group must call it, and run its backward pass. The gradients of `sinks` and `scale` are
    those from this rank's queries: sum them over the ranks, like any other parameter's.
    """
    q, k, v = autocast(q, k, v)
    options = Options(scale, causal, window, sinks=sinks, score=ScoreOptions(softcap, alibi_slopes))

    def describe() -> tuple[dict[str, Any], tuple[int, int]]:
        nonlocal q, options
        checks.flag("causal", causal)
        q, options = with_scale_in_q(q, options)
        tensors = {"q": q, "k": k, "v": v}
        for name, x in tensors.items():
            checks.tensor(name, x, dtypes=checks.FLOATS)
        checked_call(q, k, v, options._replace(return_lse=return_lse))
        shared: dict[str, Any] = {f"{name}'s shape": without_axis(x.shape, 1) for name, x in tensors.items()}
        shared |= {f"{name}'s dtype": x.dtype for name, x in tensors.items()}
        shared["the need for gradients"] = needs_gradients(q, k, v, options)
        return shared | settings(options), (q.shape[1], k.shape[1])

    q_lengths, kv_lengths = map(list, zip(*agree(describe, group), strict=True))
    queries, keys = (
        pieces_by_rank(name, lengths)
        if needs_positions(options)
        else [[Piece(0, slice(0, n))] for n in lengths]
        for name, lengths in (("q", q_lengths), ("k", kv_lengths))
    )
    of_parts = options._replace(sinks=None, return_lse=True)
    ring = Ring(group, of_parts, queries[dist.get_rank(group)], keys, sum(kv_lengths) - sum(q_lengths))
    out, lse = _RingAttention.apply(q, k, v, sinks, ring)
    return (out, lse) if return_lse else out


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ring: Ring
    ) -> tuple[Tensor, Tensor]:
        batch, q_len, heads, _ = q.shape
        out = q.new_zeros(batch, q_len, heads, v.shape[3], dtype=sum_dtype(q))
        lse = out.new_empty(batch, heads, q_len)
        lse[:] = -math.inf if sinks is None else sinks[:, None]
        for holder, held_k, held_v in ring.visit(k, v):
            for tokens, keys, options in ring.pairs(holder):
                part, part_lse = attend(q[:, tokens], held_k[:, keys], held_v[:, keys], options)
                assert part_lse is not None
                out[:, tokens], lse[..., tokens] = merge(
                    [out[:, tokens], part.to(out.dtype)], [lse[..., tokens], part_lse]
                )
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.ring, ctx.mode = ring, current_mode()
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
        """The sums of K's and V's gradients follow a step behind K and V, and end at home."""
        q, k, v, sinks, out, lse = ctx.saved_tensors
        q_grad, arrival = q.new_zeros(q.shape, dtype=lse.dtype), None
        for holder, held_k, held_v in ctx.ring.visit(k, v):
            sums = [x.new_zeros(x.shape, dtype=lse.dtype) for x in (held_k, held_v)]
            for tokens, keys, options in ctx.ring.pairs(holder):
                pair = (q[:, tokens], held_k[:, keys], held_v[:, keys])
                upstream = Upstream(
                    out[:, tokens], lse[..., tokens], out_grad[:, tokens], lse_grad[..., tokens], True
                )
                totals = (q_grad[:, tokens], sums[0][:, keys], sums[1][:, keys])
                for total, part in zip(totals, gradients_of(*pair, options, upstream, ctx.mode), strict=True):
                    total += part
            if arrival is not None:
                sums = [own.add_(earlier) for own, earlier in zip(sums, arrival(), strict=True)]
            arrival = ctx.ring.pass_on(sums, holder)
        assert arrival is not None
        k_grad, v_grad = arrival()
        sinks_grad = None
        if sinks is not None:
            deltas = (out.to(lse.dtype) * out_grad).sum(3).mT - lse_grad
            sinks_grad = sink_gradient(sinks, lse, deltas).to(sinks.dtype)
        return q_grad.to(q.dtype), k_grad.to(k.dtype), v_grad.to(v.dtype), sinks_grad, None
