import triton
import triton.language as tl

from anyhead._kernels.common.heads import load_head, store_head
from anyhead._kernels.common.sequences import given


@triton.jit
def dequantize_rows(
    source, out, kv_lens, heads, capacity, first, end,
    head: tl.constexpr, width: tl.constexpr, loader: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    """Tokens `first` to `end` go to `out`, which is (batch, capacity, heads, width)."""
    programs = tl.cdiv((end - first) * heads, block)
    batch, row = tl.program_id(0) // programs, tl.program_id(0) % programs * block + tl.arange(0, block)
    token = first + row // heads
    ok = token < tl.minimum(tl.load(kv_lens + batch, given(kv_lens), other=end), end)
    rows = batch * source.batch_stride + token * source.token_stride + row % heads * source.head_stride
    chunks = load_head(source, source.data + rows, ok, 0, head, loader, out.dtype.element_ty)
    places = out + (batch.to(tl.int64) * capacity * heads + row) * width
    store_head(places, ok, 0, chunks, tl.full([block], 1, out.dtype.element_ty), head)
