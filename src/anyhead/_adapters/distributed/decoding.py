"""All ranks have the same few queries, and each its own part of the cache."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anyhead._adapters.distributed.agreement import Group, agree_once, on_device_of, without_axis
from anyhead._adapters.distributed.layout import cuts_of, pieces_by_rank
from anyhead._adapters.distributed.parts import needs_positions, settings
from anyhead._api import checks
from anyhead._api.checks.call import checked_call
from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.entry import attend, autocast
from anyhead._api.merge import merge
from anyhead._api.paged import Paged
from anyhead._api.scales import with_scale_in_q
from anyhead._spec.options import Options, Window
from anyhead._spec.score_options import ScoreOptions


def sharded_attention(
    q: Tensor,
    k: KeysOrValues,
    v: KeysOrValues,
    *,
    group: Group = None,
    scale: float | Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    mask: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_lens: Tensor | None = None,
    kv_indices: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` over all the ranks' keys. Each gets the whole result, and there are no gradients.

    `mask`, `kv_lens`, `kv_indices` and `q_offset` refer to this rank's keys. Where positions matter and
    there is no `q_offset`, K and V must come from `shard`, and the last query lies on the last key of all.

    Only the first call with given shapes and options compares the ranks' arguments, and waits for the host.
    """
    q, k, v = autocast(q, k, v)
    options = Options(
        scale,
        causal,
        window,
        q_offset,
        mask,
        sinks,
        kv_lens,
        kv_indices,
        score=ScoreOptions(softcap, alibi_slopes),
    )

    def is_placed_by_layout() -> bool:
        without_causal = options._replace(causal=causal and q.shape[1] > 1)  # the last query sees every key
        return q_offset is None and needs_positions(without_causal)

    def describe() -> tuple[dict[str, Any], int]:
        nonlocal q, options
        checks.no_gradient(scale=scale)
        checks.flag("causal", causal)
        q, options = with_scale_in_q(q, options)
        checked_call(q, k, v, options._replace(return_lse=return_lse))
        checks.no_gradient(
            q=q,
            k=getattr(k, "pages", k),
            v=getattr(v, "pages", v),
            mask=mask,
            sinks=sinks,
            alibi_slopes=alibi_slopes,
        )
        has_own_layout = (
            isinstance(k, Paged) or isinstance(v, Paged) or kv_lens is not None or kv_indices is not None
        )
        if is_placed_by_layout() and has_own_layout:
            raise ValueError(
                "q_offset is None, but this rank's keys have no known positions; "
                "pass the first query's position among them"
            )
        shapes = {
            "q's shape": tuple(q.shape),
            "k's shape": without_axis(k.shape, 1),
            "v's shape": without_axis(v.shape, 1),
        }
        return shapes | settings(options) | {
            "q's dtype": q.dtype,
            "whether q_offset is given": q_offset is not None,
        }, k.shape[1]

    def check(lengths: list[int]) -> None:
        if is_placed_by_layout():
            pieces_by_rank("k", lengths)

    with on_device_of(q):
        agree_once(describe, check, group)
        own, first = options._replace(sinks=None, return_lse=True), dist.get_rank(group) == 0
        # A part with no keys counts the sinks once, and stands in where a rank sees nothing.
        nothing = q.new_empty(q.shape[0], 0, 1, q.shape[3]), q.new_empty(q.shape[0], 0, 1, v.shape[3])
        parts: list[Any] = [attend(q, *nothing, Options(sinks=sinks if first else None, return_lse=True))]
        parts += _by_pieces(q, k, v, own, group) if is_placed_by_layout() else [attend(q, k, v, own)]
        out, lse = merge([out.to(lse.dtype) for out, lse in parts], [lse for _, lse in parts])
        received = _from_all(torch.cat([out, lse.mT[..., None]], 3), group)
    out, lse = merge([x[..., :-1] for x in received], [x[..., -1].mT for x in received])
    return (out.to(q.dtype), lse) if return_lse else out.to(q.dtype)


def _from_all(x: Tensor, group: Group) -> list[Tensor]:
    received = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    dist.all_gather(received, x, group)
    return received


def _by_pieces(q: Tensor, k: Any, v: Any, options: Options, group: Group) -> list[Any]:
    """Only the device learns the other ranks' lengths, and so the positions of this one's keys.

    The two pieces differ by one key at most. So the key in the middle of an odd shard is a part of its own.
    """
    count, rank, ranks = k.shape[1], dist.get_rank(group), dist.get_world_size(group)
    lengths = torch.cat(_from_all(torch.full((1,), count, device=q.device), group))
    length, half, mask = lengths.sum(), count // 2, options.mask
    early, early_end, late, late_end = cuts_of(torch.arange(ranks, device=q.device), ranks, length)
    is_sharded = (early_end - early + late_end - late == lengths).all()
    middle = torch.where(early_end - early > half, early + half, late)
    parts = []
    for keys, positions in (
        (slice(half), early),
        (slice(half, count - half), middle),
        (slice(count - half, count), late_end - half),
    ):
        if range(count)[keys]:
            offset = (length - q.shape[1] - positions[rank]).int().expand(len(q))
            has_keys = mask is not None and mask.ndim and mask.shape[-1] > 1
            own = options._replace(
                q_offset=offset, mask=mask[..., keys] if mask is not None and has_keys else mask
            )
            out, lse = attend(q, k[:, keys], v[:, keys], own)
            assert lse is not None
            parts.append((out, lse.where(is_sharded, math.nan)))
    return parts
