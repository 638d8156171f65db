"""TMA descriptors, one for each chunk of a head. TMA fills what lies outside a descriptor with zeros."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from types import SimpleNamespace

import torch
from torch import Tensor

from anyhead._runtime import compat
from anyhead._runtime.gluon import TensorDescriptor, gl
from anyhead._runtime.releases import blamed_on_triton
from anyhead._spec.call import used_strides
from anyhead._spec.chunks import MAX_TMA_CHUNKS

_ADDRESSES_KEPT = 128  # PyTorch's allocator hands out the same few, and a model's layers have one each


@dataclass(frozen=True)
class _Address:
    """Where a descriptor begins, which may be before its tensor does."""

    tensor: Tensor
    lead: int = 0  # in bytes
    box: tuple[int, ...] = ()  # a block's true sizes, if the kernel need not know them; 0 keeps Triton's
    element: torch.dtype | None = None  # if it is not the tensor's

    @property
    def dtype(self) -> torch.dtype:
        return self.element or self.tensor.dtype

    def data_ptr(self) -> int:
        return (self.tensor.data_ptr() - self.lead) % 2**64


def for_queries(q: Tensor, pack: int, edges: tuple[int, ...]) -> list[TensorDescriptor | None]:
    """Axes: batch, token, head, column. A block is `pack` heads of as many tokens as make 64 rows."""
    return _per_chunk(
        _Address(q, box=(1, 64 // pack, pack, 0)), list(q.shape), [*used_strides(q)[:3], 1], 64, edges
    )


def for_keys(keys: Tensor, batch: int, block_k: int, edges: tuple[int, ...]) -> list[TensorDescriptor | None]:
    """Axes: batch, head, end, row, column; the last `block_k` tokens before `end` are the rows.

    A block with n rows too many starts at row n. Its tail then falls outside the descriptor and reads
    as zeros, wherever the sequence ends: stale NaN in a cache never reaches shared memory.
    A block must have a key: given none, TMA touches the descriptor's base, which may not be mapped.
    """
    _, tokens, heads, dim = keys.shape
    batch_stride, token_stride, head_stride, _ = used_strides(keys)
    base = _Address(keys, lead=block_k * token_stride * keys.itemsize)
    shape = [batch, heads, tokens + 1, block_k, dim]
    return _per_chunk(base, shape, [batch_stride, head_stride, token_stride, token_stride, 1], block_k, edges)


def for_transposed(blocks: Tensor, edges: tuple[int, ...]) -> list[TensorDescriptor | None]:
    """Of e4m3. Axes: block, column, key."""
    base = _Address(blocks, element=torch.float8_e4m3fn)
    shape, strides = [*blocks.shape[1:]], [*blocks.stride()[1:]]
    chunks = [
        _per_chunk(base, shape, strides, end - start, (0, shape[2]))[0] for start, end in pairwise(edges)
    ]
    return chunks + [None] * (MAX_TMA_CHUNKS - len(chunks))


def for_runs(pages: Tensor, run: int, edges: tuple[int, ...]) -> list[TensorDescriptor | None]:
    """As `for_keys`, with a page as a batch entry. A block is one run of keys, at most one swizzle wide."""
    widths = (min(end - start, 64) for start, end in pairwise(edges))
    return for_keys(pages, len(pages), run, tuple(accumulate(widths, initial=0)))


def for_stored_rows(rows: Tensor, batch: int, run: int, pitch: int) -> TensorDescriptor:
    """Axes: batch or page, head, token, word. A block is `run` rows of `pitch` bytes, with no swizzle.

    Heads that start within a 16-byte line cannot have an axis. They lie side by side on the last one.
    """
    _, tokens, heads, width = rows.shape
    batch_stride, token_stride, head_stride, _ = (stride * rows.itemsize for stride in used_strides(rows))
    row_bytes = width * rows.itemsize
    if head_stride % 16:
        heads, head_stride, row_bytes = 1, 0, row_bytes + (heads - 1) * head_stride
    base = _Address(rows, box=(1, 1, run, pitch // 4), element=torch.int32)
    shape, steps = (
        [batch, heads, tokens, row_bytes // 4],
        [batch_stride // 4, head_stride // 4, token_stride // 4, 1],
    )
    with blamed_on_triton("to describe a tensor for TMA"):
        return TensorDescriptor(base, shape, steps, [1, 1, 8, 4], gl.NVMMASharedLayout(0, 32, rank=4))


def for_zeros(mapped: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """With the axes of `for_keys`, for blocks that lie wholly outside it."""
    return _per_chunk(_Address(mapped), [1] * 5, [8, 8, 8, 8, 1], rows, (0, columns))[0]


def for_mask(mask: Tensor, block_k: int) -> TensorDescriptor:
    """Axes: batch, head, token, key."""
    entries = mask.view(torch.uint8) if mask.dtype == torch.bool else mask
    return _per_chunk(_Address(entries), list(mask.shape), used_strides(mask), 64, (0, block_k))[0]


def encoder(descriptor: TensorDescriptor, encoding: compat.TmaEncoding) -> Callable[[int], object]:
    """Encodes this descriptor for a tensor at any address. It keeps no tensor alive."""
    fields, lead = vars(descriptor) | {"base": None}, descriptor.base.lead
    if box := descriptor.base.box:
        encoding = compat.with_block_shape(encoding, box)

    @lru_cache(maxsize=_ADDRESSES_KEPT)
    def encode(address: int) -> object:
        torch.cuda.set_device(torch.cuda.current_device())  # a new thread has no context until then
        base = SimpleNamespace(data_ptr=lambda: (address - lead) % 2**64)
        return compat.tensor_map(SimpleNamespace(**fields | {"base": base}), encoding)

    return encode


def _per_chunk(
    base: _Address, shape: list[int], strides: list[int], rows: int, edges: tuple[int, ...]
) -> list[TensorDescriptor | None]:
    blocks = [(1,) * (len(shape) - 2) + (rows, end - start) for start, end in pairwise(edges)]
    with blamed_on_triton("to describe a tensor for TMA"):
        descriptors = [
            TensorDescriptor(base, shape, strides, list(block), _layout(block, base.dtype.itemsize))
            for block in blocks
        ]
    return descriptors + [None] * (MAX_TMA_CHUNKS - len(descriptors))


@cache
def _layout(block: tuple[int, ...], itemsize: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for(list(block), getattr(gl, f"uint{8 * itemsize}"))
