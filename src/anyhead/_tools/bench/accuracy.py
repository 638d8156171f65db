"""Checks a result against float64 before it is timed."""

import math

import torch
from torch import Tensor

from anyhead._spec.options import Options

_CHECKED_QUERIES = 128
LIMITS = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-5}


class WrongResult(ArithmeticError):
    pass


class Exact:
    """Attention in float64 for queries spread evenly from the first to the last, on every head."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
        (batch, q_len, _, head_dim), (kv_len, kv_heads) = q.shape, k.shape[1:3]
        kv_indices, kv_lens, mask = options.kv_indices, options.kv_lens, options.mask
        self.limit = LIMITS[q.dtype]
        self.queries = (
            torch.linspace(0, q_len - 1, min(q_len, _CHECKED_QUERIES), device=q.device).round().long()
        )
        visible = torch.ones(batch, len(self.queries), kv_len, dtype=torch.bool, device=q.device)
        if kv_indices is not None:
            visible = torch.zeros_like(visible).scatter_(2, kv_indices[:, self.queries].long(), True)
        lengths = kv_len if kv_lens is None else kv_lens[:, None, None]
        key, position = torch.arange(kv_len, device=q.device), lengths - q_len + self.queries[:, None]
        visible &= key <= (position if options.causal else lengths - 1)
        if options.window and (left := options.window[0]) is not None:
            visible &= key >= position - left
        added = q.new_zeros(())
        if mask is not None:
            entries = mask.expand(q_len, kv_len)[self.queries]
            visible, added = (visible & entries, added) if mask.dtype == torch.bool else (visible, entries)
        outs = []
        for sequence in range(batch):
            grouped = q[sequence, self.queries].double().unflatten(1, (kv_heads, -1))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, k[sequence].double()) * head_dim**-0.5 + added
            weights = scores.where(visible[sequence], -math.inf).softmax(-1).nan_to_num()
            outs.append(torch.einsum("hgqk,khd->qhgd", weights, v[sequence].double()))
        self.out = torch.stack(outs)

    def error_of(self, out: Tensor) -> float:
        """‖out − exact‖ / ‖exact‖, or infinity if any element at all is not finite."""
        if not out.isfinite().all():
            return math.inf
        return float((out[:, self.queries].reshape(self.out.shape) - self.out).norm() / self.out.norm())

    def checked_error(self, out: Tensor) -> float:
        if not (error := self.error_of(out)) <= self.limit:
            raise WrongResult(f"the error against float64 is {error:.1e}, over {self.limit:.0e}; not timed")
        return error
