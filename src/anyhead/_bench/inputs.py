"""A row's tensors."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import anyhead
from anyhead._bench.accuracy import Exact
from anyhead._bench.rows import Row
from anyhead._bench.timing import CALLS
from anyhead._interface.layouts import dense_call
from anyhead._interface.options import Options
from anyhead._spec.call import Call


class Inputs(NamedTuple):
    q: Tensor
    stored: list[tuple[Any, Any]]  # sets of K and V in the row's format, enough to overflow the L2 cache
    plain: list[tuple[Tensor, Tensor]]  # the same values in q's dtype
    options: dict[str, Any]

    def calls(self) -> list[Call]:
        return [dense_call(self.q, k, v, Options(**self.options)) for k, v in self.stored]

    def exact(self) -> Exact:
        """The reference for the first set of K and V."""
        return Exact(self.q, *self.plain[0], **self.options)


def make_inputs(row: Row, dtype: torch.dtype, device: torch.device) -> Inputs:
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, dtype=dtype, device=device, generator=generator)
    sets = 1
    if device.type == "cuda":
        sets = min(
            2 * torch.cuda.get_device_properties(device).L2_cache_size // row.kv_bytes(dtype) + 1, CALLS
        )

    def keys_or_values(dim: int) -> tuple[Any, Tensor]:
        values = normal(row.batch, row.kv_len, row.kv_heads, dim)
        if row.kv_format == "f16":
            return values, values
        quantized = anyhead.quantize(values, row.kv_format)
        return quantized, quantized.dequantize(dtype)

    stored, plain = [], []
    for _ in range(sets):
        k, plain_k = keys_or_values(row.head_dim)
        v, plain_v = (
            (k[..., : row.v_dim], plain_k[..., : row.v_dim]) if row.v_in_k else keys_or_values(row.v_dim)
        )
        stored.append((k, v))
        plain.append((plain_k, plain_v))
    indices = None
    if row.top_k:
        ranks = torch.rand(row.batch, row.q_len, row.kv_len, device=device, generator=generator)
        indices = ranks.topk(row.top_k).indices.int()
    q = normal(row.batch, row.q_len, row.q_heads, row.head_dim)
    return Inputs(q, stored, plain, {"causal": row.causal, "kv_indices": indices})


def meta_call(row: Row, dtype: torch.dtype) -> Call:
    return make_inputs(row, dtype, torch.device("meta")).calls()[0]
