import torch
from torch import Tensor

from anyhead._kernels.common.arguments import Head, optional, strided
from anyhead._kernels.common.loaders import LOADERS
from anyhead._kernels.small.dequantize import kernel
from anyhead._runtime.compiler import Launch
from anyhead._spec.call import Call, Source
from anyhead._spec.chunks import cdiv, chunk_edges, padded

_ROWS = 32


def buffer_for(call: Call, source: Source, keys: int) -> Tensor:
    width = padded(source.dim, 32)  # so that no row straddles a sector of the cache
    return call.q.new_empty(call.batch, keys, source.heads, width, dtype=call.product_dtype)


def dequantizing(call: Call, source: Source, first: int, buffer: Tensor) -> Launch:
    """Fills the buffer with the keys from `first` on."""
    stored, capacity = source.format, buffer.shape[1]
    end = min(first + capacity, source.length)
    arguments = (
        strided(source.data, use_alignment=stored.block == 1),
        buffer,
        optional(call.kv_lens, torch.int32, buffer.device),
        source.heads,
        capacity,
        first,
        end,
        Head(source.dim, chunk_edges(source.dim), stored.block, stored.block_bytes // 2),
        buffer.shape[3],
        LOADERS[stored.name],
        _ROWS,
    )
    programs = call.batch * cdiv((end - first) * source.heads, _ROWS)
    return Launch(kernel.dequantize_rows, programs, arguments, scratch=() if first else (buffer,))
