"""A decoding step on a GPU: one launch rotates and appends the new tokens, and attention follows at once."""

from dataclasses import replace

import torch
from torch import Tensor

from anyhead._api.cache import apart_from_caches
from anyhead._api.checks.call import checked_call
from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.checks.writes import checked_target
from anyhead._api.dispatch.backward import needs_gradients
from anyhead._api.dispatch.forward import execute, gpu_for
from anyhead._api.memory import shares_memory, tensors_in
from anyhead._api.torch_ops.library import is_traced
from anyhead._spec.call import Source
from anyhead._spec.formats import FORMAT_OF_DTYPE
from anyhead._spec.options import Options
from anyhead._spec.writes import Rotary, Write


def can_step(q: Tensor, caches: tuple[KeysOrValues, KeysOrValues], k: Tensor, options: Options) -> bool:
    """Other calls need PyTorch's operations between the write and the attention."""
    if is_traced(q) or torch._C._is_any_autocast_enabled() or isinstance(options.scale, Tensor):
        return False
    keys, values = (next(tensors_in(cache)) for cache in caches)
    return (
        bool(gpu_for(q.device) and q.numel() and k.numel() and keys.numel() and values.numel())
        and q.dtype != torch.float64
        and not needs_gradients(q, *caches, options)
        and not shares_memory(keys, values)
    )


def append_and_attend(
    q: Tensor,
    caches: tuple[KeysOrValues, KeysOrValues],
    new: tuple[Tensor, Tensor],
    rotary: Rotary | None,
    q_advances: bool,
    options: Options,
) -> tuple[Tensor, Tensor | None]:
    """`options.kv_lens` counts the tokens before the new ones. A sequence with no room for them gives NaN."""
    from anyhead._kernels.small.cache_write import appending

    call, gpu = checked_call(q, *caches, options), gpu_for(q.device)
    assert gpu is not None
    keys, values = (checked_target(*pair) for pair in zip(caches, new, strict=True))
    writes = apart_from_caches([Write(keys, new[0], rotary), Write(values, new[1])])
    overwritten = [x for write in writes for x in write.overwritten]
    if rotary is not None:
        turned = Source(q.new_empty(q.shape), FORMAT_OF_DTYPE[q.dtype], q.shape[3])
        writes.append(Write(turned, q, rotary, q_advances))
        call = replace(call, q=turned.data)
    lengths = options.kv_lens
    assert lengths is not None
    call = replace(call, kv_lens=lengths.new_empty(len(q)), lost=lengths.new_empty(len(q), dtype=torch.bool))
    return execute(call, before=[appending(writes, lengths, call, gpu.has_pdl)], overwritten=overwritten)
