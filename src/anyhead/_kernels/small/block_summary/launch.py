import torch
from torch import Tensor

from anyhead._kernels.common.arguments import Mask, Strided, null, strided, used_strides
from anyhead._kernels.small.block_summary import kernel
from anyhead._runtime.compiler import Launch, Stride, pdl_options
from anyhead._spec.call import Call
from anyhead._spec.chunks import cdiv


def has_many_rows(call: Call) -> bool:
    """A single row, as for padding, is too little to read for its alignment to be worth a variant."""
    return call.mask is not None and call.mask.shape[2] > 1


def without_summary(call: Call, use_alignment: bool = False) -> Mask:
    mask, keys = call.mask, call.k.length
    assert mask is not None
    entries = strided(mask.transpose(1, 2), use_alignment and keys * mask.itemsize % 16 == 0)
    if keys == 1:  # needs no variant of its own
        entries = entries._replace(column_stride=None)
    nothing = Strided(null(torch.uint8, mask.device), Stride(0), Stride(0), Stride(0), Stride(0))
    return Mask(entries, mask.shape[0], mask.shape[1], type(entries.token_stride)(keys), nothing, 1)


def with_summary(
    call: Call, tokens_per_block: int, block_k: int, use_alignment: bool, pdl: bool
) -> tuple[Mask, Launch]:
    """The mask with a state for each of its blocks, and the launch that fills them in."""
    mask = call.mask
    assert mask is not None
    batches, heads, tokens, keys = mask.shape
    shape = (batches, heads, cdiv(tokens, tokens_per_block), cdiv(keys, block_k))
    summary = torch.empty(shape, dtype=torch.uint8, device=mask.device)
    batch, head, run, block = map(Stride, used_strides(summary))
    described = without_summary(call, use_alignment)._replace(
        summary=Strided(summary, batch, run, head, block), tokens_per_block=tokens_per_block
    )
    arguments = (described, tokens, cdiv(keys, block_k), 16, block_k, pdl)
    return described, Launch(
        kernel.summarize_blocks, summary.numel(), arguments, pdl_options(pdl), (summary,)
    )


def visible_key_lists(mask: Tensor, max_visible: int) -> tuple[Tensor, Tensor, Launch]:
    """For each (batch, query) of the mask, its visible keys and their count; and the launch to find them."""
    batches, heads, tokens, keys = mask.shape
    capacity = min(max_visible * heads, keys)
    indices = torch.empty(batches, tokens, capacity, dtype=torch.int32, device=mask.device)
    counts = torch.empty(batches, tokens, dtype=torch.int32, device=mask.device)
    arguments = (strided(mask.transpose(1, 2), False), heads, tokens, keys, indices, counts, capacity, 4096)
    options = (("num_warps", 8),)
    return (
        indices,
        counts,
        Launch(kernel.list_visible_keys, counts.numel(), arguments, options, (indices, counts)),
    )
