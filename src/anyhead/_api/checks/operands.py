"""Checks Q, K and V against one another."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.paged import Paged
from anyhead._api.quantized import Quantized, stored_words
from anyhead._spec.call import MAX_HEAD_DIM, MAX_INDEX, MAX_LENGTH, MAX_ROWS, Source
from anyhead._spec.formats import FORMAT_OF_DTYPE, FORMATS

KeysOrValues = Tensor | Quantized | Paged


def check_queries(q: Any, *axes: str) -> None:
    checks.tensor("q", q, dtypes=checks.FLOATS)
    checks.axes("q", q.shape, *axes)
    if q.device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"q is on {q.device}, where anyhead has no kernel; move it to the CPU or a GPU")
    if q.shape[:-1].numel() > MAX_ROWS or q.shape[-3] > MAX_LENGTH:
        raise ValueError(
            f"q has shape {tuple(q.shape)}, over the limit of {MAX_LENGTH} queries a sequence or "
            f"{MAX_ROWS} rows in all; split the call"
        )


def source_of(name: str, value: Any, device: torch.device, *axes: str) -> Source:
    """`value` must have these axes. Three of them get a batch axis of 1."""
    if not isinstance(value, (Tensor, Quantized, Paged)):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a tensor, a Quantized or a Paged")
    checks.axes(name, value.shape, *axes)
    if isinstance(value, Paged):
        checks.at_most(name, value.pages.shape[0], "pages", MAX_INDEX, "pass those that the table can name")
        return replace(source_of(name, value.pages, device, *axes), table=value.table)
    scale = row_scales = None
    if isinstance(value, Quantized):
        data, format = stored_words(value), FORMATS[value.format]
        checks.tensor(name, data, dtypes=(format.dtype,), device=device)
        if value.scale is not None and value.scale.ndim > 1:
            row_scales = value.scale.expand((1, *data.shape)[-4:-1])
        elif value.scale is not None:
            scale = value.scale.expand(value.shape[-2])
    else:
        checks.tensor(name, value, dtypes=FORMAT_OF_DTYPE, device=device)
        data, format = value, FORMAT_OF_DTYPE[value.dtype]
    return Source(data if data.ndim == 4 else data[None], format, value.shape[-1], None, scale, row_scales)


def check_agreement(q: Tensor, k: KeysOrValues, v: KeysOrValues, batch: int | None) -> None:
    """`batch` is the size that K's first axis must have, if it has such an axis."""
    k_shape, v_shape = tuple(k.shape), tuple(v.shape)
    (q_heads, head_dim), (kv_len, kv_heads, k_dim) = q.shape[-2:], k_shape[-3:]
    if k_shape[:-1] != v_shape[:-1]:
        raise ValueError(f"k has shape {k_shape} and v {v_shape}; make them agree on all but the last axis")
    if batch is not None and k_shape[0] != batch:
        raise ValueError(f"k has a batch of {k_shape[0]} and q of {batch}; make them equal (.expand is free)")
    if k_dim != head_dim:
        raise ValueError(f"k has head size {k_dim} and q {head_dim}; make them equal")
    for name, dim in (("q", head_dim), ("v", v_shape[-1])):
        if not 1 <= dim <= MAX_HEAD_DIM:
            raise ValueError(f"{name} has head size {dim}; use 1 to {MAX_HEAD_DIM}")
    if kv_heads == 0 or q_heads % kv_heads:
        raise ValueError(f"q has {q_heads} heads and k {kv_heads}; make q's a multiple of k's")
    checks.at_most("k", kv_len, "keys", MAX_LENGTH, "split them and use merge")
