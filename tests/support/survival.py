"""Which probabilities dropout kept."""

import torch

import anyhead


def survival_of(q, kv_len, rate, seed):
    """Read off a call whose weights are all equal, and whose V is the identity."""
    v = torch.eye(kv_len).to(q)[None, :, None].expand(len(q), -1, -1, -1)
    torch.manual_seed(seed)
    out = anyhead.attention(q * 0, q.new_zeros(len(q), kv_len, 1, q.shape[3]), v, dropout=rate)
    return (out != 0).transpose(1, 2) / (1 - rate)
