"""What a mask does to an entry, or to a whole block of entries."""

import torch
import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Mask, Strided, null
from anyhead._kernels.common.scheduler.tiles import query_grid
from anyhead._runtime.compiler import Stride
from anyhead._spec.call import Call, used_strides
from anyhead._spec.chunks import cdiv
from anyhead._spec.mods import traced

EMPTY = tl.constexpr(traced.EMPTY)  # every entry is False, or -inf
FULL = tl.constexpr(traced.FULL)  # every entry is True, or 0
PARTIAL = tl.constexpr(traced.PARTIAL)


def no_summary(device: torch.device) -> Strided:
    return Strided(null(torch.uint8, device), Stride(0), Stride(0), Stride(0), Stride(0))


def summary_for(mask: Mask, call: Call, shape: tuple[int, ...], tokens_per_block: int, block_k: int) -> Mask:
    """With room for the summary of (batches, heads, tokens, keys) entries."""
    batches, heads, tokens, keys = shape
    runs = cdiv(tokens, tokens_per_block)
    if call.packing is not None:
        batches, runs = 1, query_grid(call, heads, 1, tokens_per_block).tiles
    summary = torch.empty(batches, heads, runs, cdiv(keys, block_k), dtype=torch.uint8, device=call.q.device)
    batch, head, run, block = map(Stride, used_strides(summary))
    return mask._replace(summary=Strided(summary, batch, run, head, block), tokens_per_block=tokens_per_block)


@triton.jit
def kinds_of(entries):
    if entries.dtype == tl.uint8:
        return tl.where(entries != 0, FULL, EMPTY)
    else:
        entries = entries.to(tl.float32)
        return tl.where(entries == float("-inf"), EMPTY, tl.where(entries == 0, FULL, PARTIAL))
