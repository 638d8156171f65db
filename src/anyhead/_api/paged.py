"""K or V in pages."""

from typing import Any

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.quantized import Quantized
from anyhead._api.torch_ops.symbolic import Container, is_symbolic


class Paged(Container):
    """A pool of pages, (n_pages, page_size, kv_heads, dim), and each sequence's list of them.

    `table` is (batch, pages per sequence) int32. An entry out of range hides the keys of its page.
    """

    __module__ = "anyhead"  # the name under which it is pickled

    def __init__(self, pages: Tensor | Quantized, table: Tensor) -> None:
        self.pages, self.table = pages, table
        if is_symbolic(pages, table):
            return
        if not isinstance(pages, Tensor | Quantized):
            raise TypeError(f"pages is a {type(pages).__name__}; pass a tensor or a Quantized")
        if len(pages.shape) != 4 or pages.shape[1] == 0:
            raise ValueError(
                f"pages has shape {tuple(pages.shape)}; make it (n_pages, page_size >= 1, kv_heads, dim)"
            )
        checks.indices("table", table, pages.device)
        if table.ndim != 2:
            raise ValueError(f"table has shape {tuple(table.shape)}; make it (batch, pages per sequence)")

    @property
    def shape(self) -> torch.Size:
        """As if it were one (batch, kv_len, kv_heads, dim) tensor."""
        _, page_size, heads, dim = self.pages.shape
        return torch.Size([self.table.shape[0], self.table.shape[1] * page_size, heads, dim])

    @property
    def device(self) -> torch.device:
        return self.pages.device

    def __getitem__(self, index: Any) -> "Paged":
        if not (
            isinstance(index, tuple) and len(index) == 2 and index[0] is ... and isinstance(index[1], slice)
        ):
            raise IndexError(
                f"index {index} is not of the form [..., a:b]; slice .pages or .table for the rest"
            )
        return Paged(self.pages[index], self.table)

    def __repr__(self) -> str:
        return f"Paged(shape={tuple(self.shape)}, page_size={self.pages.shape[1]}, device={self.device})"
