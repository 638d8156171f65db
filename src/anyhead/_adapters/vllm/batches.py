"""One step's sequences, worked out once for all the layers, and the call that serves them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import CommonAttentionMetadata

from anyhead._api.attention import attention, varlen_attention
from anyhead._api.dispatch.modes import batch_invariant
from anyhead._api.paged import Paged
from anyhead._spec.chunks import cdiv, power_of_two_above

_LONGEST_DRAFT = 32


def in_vllms_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    return batch_invariant()(function) if envs.VLLM_BATCH_INVARIANT else function


def rounded(length: int) -> int:
    """A length only guides the plan, and each new value of it would be planned anew."""
    return length if length <= 16 else power_of_two_above(length)


def on_device(values: Any, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """From pinned memory, so that the host does not wait for the steps before this one."""
    on_host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return on_host.to(device, non_blocking=True)


@dataclass
class Batch:
    """Its tensors are views of vLLM's own buffers, so a CUDA graph reads each later step from them."""

    tokens: int
    q_starts: Tensor
    kv_lens: Tensor
    table: Tensor
    causal: bool | Tensor
    max_q_len: int
    max_kv_len: int
    dense_shape: tuple[int, int] | None = None  # (batch, q_len), where every sequence has that many queries

    @classmethod
    def of(cls, step: CommonAttentionMetadata, count: int | None = None) -> "Batch":
        """The step's first `count` sequences, or all of it with its padding."""
        starts = step.query_start_loc_cpu.numpy()
        if count is None:
            count, tokens, longest = step.num_reqs, step.num_actual_tokens, step.max_query_len
        else:
            tokens, longest = int(starts[count]), int((starts[1 : count + 1] - starts[:count]).max())
        causal = step.causal
        if isinstance(causal, Tensor):  # each flag's low byte, since a copy would go stale in a graph
            causal = causal[:count].view(torch.bool)[:: causal.element_size()]
        # A graph that is captured dense replays only steps of this q_len. Their padding has no keys.
        is_dense = 0 < tokens == starts[count] == count * longest
        return cls(
            tokens, step.query_start_loc[: count + 1], step.seq_lens[:count], step.block_table_tensor[:count],
            causal, rounded(longest), rounded(step.max_seq_len), (count, longest) if is_dense else None,
        )  # fmt: skip


def _table_for(batch: Batch, cache: Paged) -> Tensor:
    """A prompt dequantises its cache at once if the table is narrow enough. A graph needs all of it."""
    if batch.max_q_len <= _LONGEST_DRAFT or isinstance(cache.pages, Tensor):
        return batch.table
    if batch.table.is_cuda and torch.cuda.is_current_stream_capturing():
        return batch.table
    return batch.table[:, : cdiv(batch.max_kv_len, cache.pages.shape[1])]


class CacheAttention:
    """Attends a batch's queries to a paged cache."""

    def __init__(self) -> None:
        self._dense, self._packed = in_vllms_mode(attention), in_vllms_mode(varlen_attention)

    def __call__(self, batch: Batch, q: Tensor, k: Paged, v: Paged, out: Tensor, **options: Any) -> None:
        k.table = v.table = _table_for(batch, k)
        if q.shape[0] > batch.tokens:
            q, out = q[: batch.tokens], out[: batch.tokens]
        if shape := batch.dense_shape:
            q, out = q.view(*shape, *q.shape[1:]), out.view(*shape, *out.shape[1:])
            self._dense(q, k, v, kv_lens=batch.kv_lens, causal=batch.causal, out=out, **options)
        else:
            self._packed(
                q, k, v, batch.q_starts, kv_lens=batch.kv_lens, causal=batch.causal, out=out,
                max_q_len=batch.max_q_len, max_kv_len=batch.max_kv_len, **options,
            )  # fmt: skip


def without_table(pages: Any) -> Paged:
    """Each step gives it its own."""
    return Paged(pages, torch.empty(0, 0, dtype=torch.int32, device=pages.device))
