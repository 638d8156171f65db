"""Cuts a latent prefill into pieces whose expanded keys fit the memory that vLLM sets aside."""

from collections.abc import Callable
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata

from anyhead._adapters.vllm.batches import on_device, rounded
from anyhead._api.merge import merge


class Piece(NamedTuple):
    """Several whole sequences, or one with a range of its keys."""

    tokens: slice  # among the prefill's queries
    pages: Tensor  # of each key
    rows: Tensor  # within those pages
    q_starts: Tensor
    kv_starts: Tensor
    q_offset: int | None
    max_q_len: int
    max_kv_len: int


def pieces_of(step: CommonAttentionMetadata, first: int, page_size: int, most_keys: int) -> list[Piece]:
    """For the step's sequences from `first` on."""
    starts, lengths = step.query_start_loc_cpu.tolist(), step.seq_lens_cpu_upper_bound.tolist()
    device = step.block_table_tensor.device

    def piece(
        sequences: list[int], counts: list[int], first_key: int = 0, offset: int | None = None
    ) -> Piece:
        q_starts = [starts[sequences[0]], *(starts[i + 1] for i in sequences)]
        kv_starts = on_device([0, *accumulate(counts)], device)
        keys = torch.arange(sum(counts), dtype=torch.int32, device=device)
        owners = torch.searchsorted(kv_starts, keys, right=True) - 1
        positions = keys - kv_starts[owners] + first_key
        pages = step.block_table_tensor[on_device(sequences, device)[owners], positions // page_size]
        return Piece(
            slice(q_starts[0] - starts[first], q_starts[-1] - starts[first]),
            pages.long(), (positions % page_size).long(),
            on_device([start - q_starts[0] for start in q_starts], device), kv_starts, offset,
            rounded(max(starts[i + 1] - starts[i] for i in sequences)), rounded(max(counts)),
        )  # fmt: skip

    groups: list[list[int]] = []
    room = 0
    for i in range(first, step.num_reqs):
        if starts[i + 1] == starts[i]:  # padding
            continue
        if lengths[i] > room:
            groups.append([])
            room = most_keys
        groups[-1].append(i)
        room -= lengths[i]

    pieces = []
    for group in groups:
        if (length := lengths[group[0]]) <= most_keys:
            pieces.append(piece(group, [lengths[i] for i in group]))
            continue
        context = length - (starts[group[0] + 1] - starts[group[0]])
        for key in range(0, length, most_keys):
            pieces.append(piece(group, [min(most_keys, length - key)], key, context - key))
    return pieces


def run(pieces: list[Piece], attend: Callable[..., Any], out: Tensor) -> None:
    """`attend(piece, …)` takes `out` or `return_lse`, as `varlen_attention` does."""
    for tokens, (first, *others) in groupby(pieces, lambda piece: piece.tokens):
        if not others:
            attend(first, out=out[tokens])
            continue
        total, lse = attend(first, return_lse=True)
        for piece in others:
            part, part_lse = attend(piece, return_lse=True)
            total, lse = merge((total, part), (lse, part_lse))
        out[tokens] = total
