"""Inputs for the tests."""

import math

import torch

import anyhead
from anyhead._api.checks.lengths import is_readable

HALVES = [torch.float16, torch.bfloat16]
DTYPES = [*HALVES, torch.float32]
BLOCK_FORMATS = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl", "q1_0", "q2_0"]
FP8_FORMATS = ["f8_e4m3", "f8_e4m3fnuz", "f8_e5m2"]
FORMATS = [*BLOCK_FORMATS, *FP8_FORMATS, "f16", "bf16", "f32"]


def qkv(
    device, q_len, kv_len, dim=72, v_dim=None, *, batch=1, heads=2, kv_heads=None, dtype=torch.float16, peak=3
):
    """Scores have a deviation of `peak`, so that a missing rescale shows."""
    q = torch.randn(batch, q_len, heads, dim) * peak
    k, v = (torch.randn(batch, kv_len, kv_heads or heads, width) for width in (dim, v_dim or dim))
    return tuple(x.to(device, dtype) for x in (q, k, v))


def plan_of(*inputs, **options):
    """The whole plan, of which `explain` shows a part."""
    return anyhead.explain(*inputs, **options)._plan


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def lengths_within(x, values):
    """Those out of range stay so for the kernels that clamp them. The cpu family would refuse them."""
    lengths = ints(x.device, values)
    return lengths.clamp(0, x.shape[1]) if is_readable(lengths) else lengths


def amid_nan(x, margins=(1, 3, 1, 8)):
    """The same values, as a slice of a tensor that is larger on every axis and full of NaN."""
    whole = x.new_full([size + 2 * margin for size, margin in zip(x.shape, margins, strict=True)], math.nan)
    inside = whole[tuple(slice(margin, margin + size) for size, margin in zip(x.shape, margins, strict=True))]
    return inside.copy_(x)


def growing(k):
    """The row max must then rise from block to block."""
    return k * torch.linspace(0.1, 2, k.shape[1], device=k.device).to(k.dtype)[:, None, None]


def stored_as(x, format):
    """An fp8 format may be followed by " by token"."""
    name, _, scale = (format or "").partition(" by ")
    return x if format is None else anyhead.quantize(x, name, scale or None)


def awkward_rows(count=4000):
    rows = torch.randn(count, 128) * torch.logspace(-6, 3, count)[:, None]
    rows[0], rows[1], rows[2] = 0, 1.5, -2
    rows[3:40] = torch.randint(-8, 9, (37, 128)) / 2  # ties for the extreme, and for rounding
    rows[40] = torch.tensor([127, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, 0]).repeat(16)
    return rows


def paged(tensors, page_size, format=None):
    """Each (batch, kv_len, heads, dim) tensor in shuffled pages of a pool that is otherwise NaN."""
    batch, kv_len = tensors[0].shape[:2]
    per_sequence = -(-kv_len // page_size)
    count = batch * per_sequence + 3
    table = torch.randperm(count)[: batch * per_sequence].view(batch, -1).to(tensors[0].device, torch.int32)
    pools = []
    for x in tensors:
        pool = x.new_full((count, page_size, *x.shape[2:]), math.nan)
        filled = torch.nn.functional.pad(
            x, (0, 0, 0, 0, 0, per_sequence * page_size - kv_len), value=math.nan
        )
        pool[table.flatten()] = filled.view(-1, *pool.shape[1:])
        pools.append(anyhead.Paged(stored_as(pool, format), table))
    return pools


def meta(dim=72, q_len=4096, kv_len=4096, batch=1, heads=16, kv_heads=16, dtype=torch.float16):
    shapes = [(batch, q_len, heads, dim)] + [(batch, kv_len, kv_heads, dim)] * 2
    return [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]


def latent_plan(q_len, target):
    q, k, _ = meta(576, q_len, 8192, heads=20, kv_heads=1)
    return plan_of(q, k, k[..., :512], target=target)
