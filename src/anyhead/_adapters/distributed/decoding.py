"""All ranks have the same few queries, and each its own part of the cache."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anyhead._adapters.distributed.agreement import Group, agree, without_axis
from anyhead._adapters.distributed.layout import Piece, pieces_by_rank
from anyhead._adapters.distributed.parts import needs_positions, placed, settings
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

    lengths, rank = agree(describe, group), dist.get_rank(group)
    own = options._replace(sinks=None, return_lse=True)
    # A part with no keys counts the sinks once, and stands in where a rank sees nothing.
    nothing = q.new_empty(q.shape[0], 0, 1, q.shape[3]), q.new_empty(q.shape[0], 0, 1, v.shape[3])
    parts: list[Any] = [attend(q, *nothing, Options(sinks=sinks if rank == 0 else None, return_lse=True))]
    if is_placed_by_layout():
        parts += _by_pieces(q, k, v, own, pieces_by_rank("k", lengths)[rank], sum(lengths))
    else:
        parts.append(attend(q, k, v, own))
    out, lse = merge([out.to(lse.dtype) for out, lse in parts], [lse for _, lse in parts])
    sent = torch.cat([out, lse.mT[..., None]], 3)
    received = [torch.empty_like(sent) for _ in lengths]
    dist.all_gather(received, sent, group)
    out, lse = merge([x[..., :-1] for x in received], [x[..., -1].mT for x in received])
    return (out.to(q.dtype), lse) if return_lse else out.to(q.dtype)


def _by_pieces(q: Tensor, k: Any, v: Any, options: Options, pieces: list[Piece], length: int) -> list[Any]:
    parts, mask = [], options.mask
    for keys in pieces:
        if own := placed(options, Piece(0, slice(0, q.shape[1])), keys, length - q.shape[1]):
            if mask is not None and mask.ndim and mask.shape[-1] > 1:
                own = own._replace(mask=mask[..., keys.tokens])
            parts.append(attend(q, k[:, keys.tokens], v[:, keys.tokens], own))
    return parts
