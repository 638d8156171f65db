"""Four axes, heads first, with the result's laid out in memory as PyTorch's callers expect."""

import torch
from torch import Tensor

from anyhead._api.entry import attend
from anyhead._spec.options import Options


def attend_like_query(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """Callers view the result as they would PyTorch's, whose axes lie in the order of the query's."""
    batch, head, token = (q.stride(axis) if q.shape[axis] > 1 else 0 for axis in range(3))
    if batch != 0 and (batch < head or batch < token) and v.shape[3] == q.shape[3]:
        return torch.empty_like(q).copy_(_attend(q, k, v, options))
    return _attend(q, k, v, options) if 0 < head < token else attend_contiguous(q, k, v, options)


def _attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), options)[0].transpose(1, 2)


def attend_contiguous(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """The kernels write the heads innermost. Where each head can pass as a sequence, that saves a copy."""
    (batch, heads, _, _), mask = q.shape, options.mask
    folds = batch == 1 or (mask is None and all(x.stride(0) == heads * x.stride(1) for x in (q, k, v)))
    # On a CPU the count of heads bears on the bits, so it must not follow the batch.
    if not folds or heads != k.shape[1] or q.is_cpu:
        return _attend(q, k, v, options._replace(in_any_layout=True)).contiguous()
    return attend_folded(q, k, v, options)


def attend_folded(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    (batch, heads, q_len, _), mask = q.shape, options.mask
    q, k, v = (x.flatten(0, 1)[:, None] for x in (q, k, v))
    out = _attend(q, k, v, options if mask is None else options._replace(mask=mask.transpose(0, 1)))
    return out.view(batch, heads, q_len, v.shape[3])
