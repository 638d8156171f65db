from torch import Tensor

from anyhead._kernels.common.arguments import strided
from anyhead._kernels.small.cache_write import kernel
from anyhead._runtime.compiler import Launch


def launches(cache: Tensor, rows: Tensor, slots: Tensor) -> list[Launch]:
    pages, page_size, heads, width = cache.shape
    target = strided(cache, use_alignment=False)
    contents = rows.contiguous().view(target.data.dtype)
    arguments = (target, contents, slots.contiguous(), pages, page_size, heads, width, 1024)
    return [Launch(kernel.write_cache_rows, rows.shape[0], arguments)]
