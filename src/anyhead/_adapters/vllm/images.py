"""Ranges of a prompt whose tokens all see one another, as an image's do in Gemma 3.

A sequence's queries are cut at the ends of its ranges, and each run becomes a sequence of its own over the
same pages, whose keys end where it does. A range's run is not causal. So no mask is built or read.
"""

from typing import NamedTuple

import torch
from vllm.v1.attention.backend import CommonAttentionMetadata

from anyhead._adapters.vllm.batches import Batch, on_device, rounded


class Images(NamedTuple):
    batch: Batch
    longest: int  # of the ranges


class _Run(NamedTuple):
    row: int
    end: int  # among the step's tokens
    later: int  # the sequence's tokens after it
    causal: bool


def images_of(step: CommonAttentionMetadata, whole: Batch) -> Images | None:
    """None if no query of this step lies in a range."""
    if step.max_query_len == 1 or not any((step.mm_req_doc_ranges or {}).values()):
        return None
    starts, lengths = step.query_start_loc_cpu.tolist(), step.seq_lens_cpu_upper_bound.tolist()
    runs, longest = [], 0
    for row in range(step.num_reqs):
        # The host's length is exact for as long as a sequence is within its prompt.
        length, end = lengths[row], starts[row + 1]
        done, cuts = length - (end - starts[row]), []
        for first, last in sorted(step.mm_req_doc_ranges.get(row, ())):
            begin, stop = max(first, done), min(last + 1, length)
            if begin < stop:
                cuts += [(begin, True)] * (begin > done) + [(stop, False)]
                done, longest = stop, max(longest, last + 1 - first)
        cuts += [(length, True)] * (length > done)
        runs += [_Run(row, end - (length - at), length - at, causal) for at, causal in cuts]
    if not longest:
        return None
    if step.causal is not True:
        raise NotImplementedError("anyhead serves bidirectional ranges only within causal sequences")

    device = whole.kv_lens.device
    rows, ends, later, causal = zip(*runs, strict=True)
    index, q_starts = on_device(rows, device), (0, *ends)
    batch = Batch(
        whole.tokens, on_device(q_starts, device), whole.kv_lens[index] - on_device(later, device),
        whole.table[index], on_device(causal, device, torch.bool),
        rounded(max(map(int.__sub__, ends, q_starts))), whole.max_kv_len,
    )  # fmt: skip
    return Images(batch, longest)
