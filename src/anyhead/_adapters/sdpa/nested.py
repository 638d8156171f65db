"""Jagged nested tensors, which are packed sequences."""

from typing import Any

import torch
from torch import Tensor

from anyhead._api.entry import attend
from anyhead._spec.call import Packing
from anyhead._spec.options import Options


def attend_nested(query: Any, key: Any, value: Any, options: Options, enable_gqa: bool) -> Tensor:
    if options.mask is not None:
        raise ValueError("attn_mask is given, but the tensors are nested; leave it out, as PyTorch asks too")
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim != 4 or x._ragged_idx != 2 or x.lengths() is not None:
            raise ValueError(
                f"{name} is nested with shape {tuple(x.shape)}; make it (batch, heads, ragged length, dim), "
                "with no gaps between its sequences"
            )
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise ValueError(f"query has {query.shape[1]} heads and key {key.shape[1]}; pass enable_gqa=True")
    q, k, v = (x.values().transpose(0, 1) for x in (query, key, value))
    packing = Packing(query.offsets().int(), key.offsets().int(), None, None)
    out = attend(q, k, v, options._replace(packing=packing))[0]
    return torch.nested.nested_tensor_from_jagged(
        out[0], query.offsets(), min_seqlen=query._maybe_min_seqlen, max_seqlen=query._maybe_max_seqlen
    ).transpose(1, 2)
