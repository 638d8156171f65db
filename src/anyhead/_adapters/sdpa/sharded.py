"""DTensors, sharded over batch axes, heads or the sequence."""

import torch
from torch import Tensor

from anyhead._adapters.sdpa.broadcast import attend_broadcast, result_shape
from anyhead._adapters.sdpa.context_parallel import balances_load
from anyhead._api.dtensor import Axes, Sharding, grouped
from anyhead._spec.options import Options


def attend_sharded(query: Tensor, key: Tensor, value: Tensor, options: Options, enable_gqa: bool) -> Tensor:
    """Where the queries are split, each rank gathers all the keys."""
    count = len(result_shape(query, key, value, options.mask, enable_gqa))
    leading: Axes = (*(f"batch {axis}" for axis in range(count - 3)), "head")
    rows, keys = (*leading, "query", None)[-count:], (*grouped(leading), None, None)
    operands = {"query": (query, rows), "key": (key, keys), "value": (value, keys)}
    sharding = Sharding(operands | {"mask": (options.mask, rows), "scale": (options.scale, ())}, operands)
    q, k, v, mask, scale = sharding.shards().values()
    options = options._replace(mask=mask, scale=scale, shard=sharding.index)
    rank, ranks = sharding.place_along("query")
    if ranks > 1 and (options.causal or mask is not None) and balances_load():
        return sharding.joined(_attend_both_ends(q, k, v, options, enable_gqa, rank, ranks), rows)
    if options.causal:
        first = key.shape[-2] - query.shape[-2] if options.q_offset is None else 0
        options = options._replace(q_offset=first + rank * q.shape[-2])
    return sharding.joined(attend_broadcast(q, k, v, options, enable_gqa), rows)


def _attend_both_ends(
    q: Tensor, k: Tensor, v: Tensor, options: Options, enable_gqa: bool, rank: int, ranks: int
) -> Tensor:
    """Of 2 × `ranks` pieces of the sequence, a rank holds number `rank` from either end."""
    for name, length in (("query", q.shape[-2]), ("key", k.shape[-2] // ranks)):
        if length % 2:
            raise ValueError(f"{name} has {length} tokens a rank, but context_parallel halves them; pad it")
    k, v = (_in_order(x, ranks) for x in (k, v))
    half, parts = q.shape[-2] // 2, []
    for start, piece in ((0, rank), (half, 2 * ranks - 1 - rank)):
        mask, first = options.mask, k.shape[-2] - 2 * ranks * half if options.q_offset is None else 0
        if mask is not None and mask.ndim > 1 and mask.shape[-2] > 1:
            mask = mask.narrow(-2, start, half)
        own = options._replace(mask=mask, q_offset=first + piece * half if options.causal else None)
        parts.append(attend_broadcast(q.narrow(-2, start, half), k, v, own, enable_gqa))
    return torch.cat(parts, -2)


def _in_order(gathered: Tensor, ranks: int) -> Tensor:
    pieces = gathered.chunk(2 * ranks, -2)
    return torch.cat([*pieces[::2], *pieces[::-2]], -2)
