"""A row's tensors."""

from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

import anyhead
from anyhead._api.checks.call import checked_call
from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.dispatch.forward import plan_for
from anyhead._spec.call import Call, Packing
from anyhead._spec.chunks import cdiv
from anyhead._spec.options import from_keywords
from anyhead._tools.bench.accuracy import Exact
from anyhead._tools.bench.patterns import RULES, SEQUENCES, WINDOW, visible
from anyhead._tools.bench.rows import Row
from anyhead._tools.bench.timing import CALLS


class Inputs(NamedTuple):
    q: Tensor
    stored: list[tuple[KeysOrValues, KeysOrValues]]  # in the row's format; enough to overflow the L2 cache
    plain: list[tuple[Tensor, Tensor]]  # the same values in q's dtype
    options: dict[str, Any]
    mask: Tensor | None  # the row's pattern, in whatever form the options have it
    packing: Packing | None

    def attend(self, k: Any, v: Any) -> Tensor:
        """The public call."""
        if self.packing is None:
            return anyhead.attention(self.q, k, v, **self.options)
        starts, _, longest, _ = self.packing
        q, k, v = (x.squeeze(0) for x in (self.q, k, v))
        return anyhead.varlen_attention(q, k, v, starts, max_q_len=longest, max_kv_len=longest)[None]

    def calls(self) -> list[Call]:
        options = from_keywords(**self.options)
        if self.packing is None:
            return [checked_call(self.q, k, v, options) for k, v in self.stored]
        return [
            checked_call(self.q[0], k[0], v[0], options._replace(packing=self.packing))
            for k, v in self.stored
        ]

    def family(self) -> str:
        return plan_for(self.calls()[0]).family

    def exact(self) -> Exact:
        """The reference for the first set of K and V."""
        options = from_keywords(**self.options)
        mask = options.mask if self.mask is None else self.mask
        return Exact(self.q, *self.plain[0], options._replace(mask=mask))


def _lengths(row: Row) -> list[int]:
    """Uneven ones fall as 1, 1/2, 1/3 and so on, in a fixed shuffled order."""
    if row.lengths != "uneven":
        return [row.kv_len] * row.batch
    shares = [1 / rank for rank in Random(0).sample(range(1, row.batch + 1), row.batch)]
    return [round(row.batch * row.kv_len * share / sum(shares)) for share in shares]


def make_inputs(row: Row, dtype: torch.dtype, device: torch.device) -> Inputs:
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, dtype=dtype, device=device, generator=generator)
    sets = 1
    if device.type == "cuda":
        sets = min(
            2 * torch.cuda.get_device_properties(device).L2_cache_size // row.kv_bytes(dtype) + 1, CALLS
        )

    capacity = max(_lengths(row)) if row.lengths else row.kv_len
    table = None
    if row.page_size:
        pages = row.batch * cdiv(capacity, row.page_size)
        table = torch.randperm(pages, device=device, generator=generator).view(row.batch, -1).int()
        capacity = table.shape[1] * row.page_size

    def activations(tokens: int, heads: int, dim: int) -> Tensor:
        if row.heads_first:
            return normal(row.batch, heads, tokens, dim).transpose(1, 2)
        return normal(row.batch, tokens, heads, dim)

    def keys_or_values(dim: int) -> tuple[Any, Tensor]:
        values: Any = activations(capacity, row.kv_heads, dim)
        if table is not None:
            values = values.reshape(-1, row.page_size, row.kv_heads, dim)
        plain = values
        if row.kv_format != "f16":
            values = anyhead.quantize(values, row.kv_format)
            plain = values.dequantize(dtype)
        return (
            (values, plain) if table is None else (anyhead.Paged(values, table), plain[table].flatten(1, 2))
        )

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
    q = activations(row.q_len, row.q_heads, row.head_dim)
    options: dict[str, Any] = {"causal": row.causal, "kv_indices": indices}
    if row.window:
        options["window"] = (row.window - 1, 0)
    if row.lengths or capacity != row.kv_len:
        options["kv_lens"] = torch.tensor(_lengths(row), dtype=torch.int32, device=device)
    mask, packing = None, None
    if row.pattern == "dense":
        hidden = torch.full((row.q_len, row.kv_len), -torch.inf, dtype=dtype, device=device)
        options |= {"causal": False, "mask": hidden.triu(row.kv_len - row.q_len + 1)}
        return Inputs(q, stored, plain, options, None, None)
    if row.pattern:
        mask = (
            visible(row.pattern, row.kv_len, device)
            if row.pattern in RULES
            else normal(row.q_len, row.kv_len)
        )
    if row.pattern == "packed":
        length = row.q_len // SEQUENCES
        starts = torch.arange(SEQUENCES + 1, dtype=torch.int32, device=device) * length
        packing = Packing(starts, starts, length, length)
    else:
        options |= {"window": (WINDOW, WINDOW)} if row.pattern == "window" else {"mask": mask}
    return Inputs(q, stored, plain, options, mask, packing)


def meta_call(row: Row, dtype: torch.dtype) -> Call:
    return replace(make_inputs(row, dtype, torch.device("meta")).calls()[0], batch_invariant=row.invariant)
