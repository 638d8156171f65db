"""K and V travel round the ranks. Each step's transfer runs while the step before is computed."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from anyhead._adapters.distributed.agreement import Group, agree, on_device_of, without_axis
from anyhead._adapters.distributed.layout import Piece, pieces_by_rank
from anyhead._adapters.distributed.parts import (
    needs_positions,
    placed,
    settings,
    share_a_document,
    within_documents,
)
from anyhead._api import checks
from anyhead._api.checks.call import checked_call
from anyhead._api.checks.options import sum_dtype
from anyhead._api.dispatch.backward import needs_gradients, sink_gradient
from anyhead._api.dispatch.modes import Mode, current_mode, in_mode
from anyhead._api.entry import attend, autocast
from anyhead._api.merge import merge
from anyhead._api.scales import with_scale_in_q
from anyhead._api.torch_ops.attention import gradients_of
from anyhead._spec.gradients import Upstream
from anyhead._spec.options import Options, Window
from anyhead._spec.score_options import ScoreOptions

_SPARE_SMS = 8


class Ring(NamedTuple):
    group: Group
    options: Options  # without the sinks
    queries: list[Piece]  # this rank's
    keys: list[list[Piece]]  # each rank's
    lead: int  # the position of the first query of all
    documents: tuple[Tensor, list[int]] | None  # their offsets, on the device and on the host
    mode: Mode

    def holders(self) -> list[int]:
        """Whose keys this rank holds in each step."""
        return [(dist.get_rank(self.group) - step) % len(self.keys) for step in range(len(self.keys))]

    def pairs(self, holder: int) -> Iterator[tuple[slice, slice, Options]]:
        for queries, keys in product(self.queries, self.keys[holder]):
            options = placed(self.options, queries, keys, self.lead)
            if options and self.documents is None:
                yield queries.tokens, keys.tokens, options
            elif options and self.documents and share_a_document(queries, keys, self.documents[1]):
                yield queries.tokens, keys.tokens, within_documents(options, queries, keys, self.documents[0])

    def is_alone(self) -> bool:
        return len(self.keys) == 1

    def pass_on(self, tensors: list[Tensor], holder: int) -> Callable[[], list[Tensor]]:
        """Starts to send these shards on. What it returns waits for those of the holder before."""
        rank, ranks = dist.get_rank(self.group), len(self.keys)
        if self.is_alone():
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
    cu_seqlens: Tensor | None = None,
    spare_sms: int = _SPARE_SMS,
    return_lse: bool = False,
) -> Any:
    """`attention` over whole sequences, of which each rank passes its `shard` and gets that of the result.

    Every rank of the group must call it, and run its backward pass. The gradients of `sinks`, `scale` and
    `alibi_slopes` are those from this rank's queries: sum them over the ranks, like any other parameter's.

    `cu_seqlens` has the offsets of packed documents within the whole sequence, whose batch must be 1.
    The kernels leave `spare_sms` of the GPU's SMs to the transfers.
    """
    q, k, v = autocast(q, k, v)
    options = Options(scale, causal, window, sinks=sinks, score=ScoreOptions(softcap, alibi_slopes))

    starts: list[int] = []

    def describe() -> tuple[dict[str, Any], tuple[int, int]]:
        nonlocal q, options
        checks.flag("causal", causal)
        q, options = with_scale_in_q(q, options)
        tensors = {"q": q, "k": k, "v": v}
        for name, x in tensors.items():
            checks.tensor(name, x, dtypes=checks.FLOATS)
        checked_call(q, k, v, options._replace(return_lse=return_lse))
        checks.integer("spare_sms", spare_sms, 0)
        starts.extend([] if cu_seqlens is None else _checked_offsets(cu_seqlens, q))
        shared: dict[str, Any] = {f"{name}'s shape": without_axis(x.shape, 1) for name, x in tensors.items()}
        shared |= {f"{name}'s dtype": x.dtype for name, x in tensors.items()}
        shared["the need for gradients"] = needs_gradients(q, k, v, options)
        return shared | settings(options) | {"cu_seqlens": starts or None}, (q.shape[1], k.shape[1])

    with on_device_of(q):
        q_lengths, kv_lengths = map(list, zip(*agree(describe, group), strict=True))
        if starts and not starts[-1] <= sum(q_lengths) == sum(kv_lengths):
            raise ValueError(
                f"cu_seqlens ends at {starts[-1]}, and all ranks have {sum(q_lengths)} queries and "
                f"{sum(kv_lengths)} keys; give q and k the same tokens, and keep the offsets within them"
            )
        queries, keys = (
            pieces_by_rank(name, lengths)
            if needs_positions(options) or starts
            else [[Piece(0, slice(0, n))] for n in lengths]
            for name, lengths in (("q", q_lengths), ("k", kv_lengths))
        )
        ring = Ring(
            group, options._replace(sinks=None, return_lse=True), queries[dist.get_rank(group)], keys,
            sum(kv_lengths) - sum(q_lengths), None if cu_seqlens is None else (cu_seqlens, starts),
            current_mode()._replace(spare_processors=spare_sms),
        )  # fmt: skip
        ring = ring._replace(mode=current_mode()) if ring.is_alone() else ring
        out, lse = _RingAttention.apply(q, k, v, sinks, alibi_slopes, ring)
    return (out, lse) if return_lse else out


def _checked_offsets(offsets: Tensor, q: Tensor) -> list[int]:
    checks.indices("cu_seqlens", offsets, q.device)
    if len(q) != 1:
        raise ValueError(f"cu_seqlens is given, but q has a batch of {len(q)}; pack it into a batch of 1")
    starts: list[int] = offsets.tolist() if offsets.ndim == 1 else []
    if not starts or starts[0] < 0 or starts != sorted(starts):
        raise ValueError(f"cu_seqlens={offsets} is no running sum; pass that of the lengths, starting with 0")
    return starts


def _operands(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor, Options]:
    if options.packing is None:
        return q, k, v, options
    slopes = options.score.alibi_slopes
    return (
        q[0],
        k[0],
        v[0],
        options._replace(
            score=options.score._replace(alibi_slopes=None if slopes is None else slopes.view(-1))
        ),
    )


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, slopes: Tensor | None, ring: Ring
    ) -> tuple[Tensor, Tensor]:
        batch, q_len, heads, _ = q.shape
        out = q.new_zeros(batch, q_len, heads, v.shape[3], dtype=sum_dtype(q))
        lse = out.new_empty(batch, heads, q_len)
        lse[:] = -math.inf if sinks is None else sinks[:, None]
        for holder, held_k, held_v in ring.visit(k, v):
            for tokens, keys, options in ring.pairs(holder):
                with in_mode(ring.mode):
                    part, part_lse = attend(
                        *_operands(q[:, tokens], held_k[:, keys], held_v[:, keys], options)
                    )
                assert part_lse is not None
                out[:, tokens], lse[..., tokens] = merge(
                    [out[:, tokens], part.to(out.dtype)], [lse[..., tokens], part_lse]
                )
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, sinks, slopes, out, lse)
        ctx.ring = ring
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
        """The sums of K's and V's gradients follow a step behind K and V, and end at home."""
        q, k, v, sinks, slopes, out, lse = ctx.saved_tensors
        q_grad, arrival = q.new_zeros(q.shape, dtype=lse.dtype), None
        slopes_grad = torch.zeros_like(slopes, dtype=lse.dtype) if ctx.needs_input_grad[4] else None
        for holder, held_k, held_v in ctx.ring.visit(k, v):
            sums = [x.new_zeros(x.shape, dtype=lse.dtype) for x in (held_k, held_v)]
            for tokens, keys, options in ctx.ring.pairs(holder):
                pair = _operands(q[:, tokens], held_k[:, keys], held_v[:, keys], options)
                upstream = Upstream(
                    out[:, tokens], lse[..., tokens], out_grad[:, tokens], lse_grad[..., tokens], True
                )
                found = gradients_of(*pair, upstream, ctx.ring.mode, slopes_grad is not None)
                for total, part in zip(
                    (q_grad[:, tokens], sums[0][:, keys], sums[1][:, keys], slopes_grad), found, strict=True
                ):
                    if total is not None:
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
        return q_grad.to(q.dtype), k_grad.to(k.dtype), v_grad.to(v.dtype), sinks_grad, slopes_grad, None
