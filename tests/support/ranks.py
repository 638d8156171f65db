"""What each rank checks: torchrun --nproc-per-node N ranks.py"""

from datetime import timedelta
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from inputs import ints, paged, qkv
from reference import assert_right, gradients, reference
from torch.profiler import ProfilerActivity, profile

import anyhead
from anyhead._adapters.distributed import ring
from anyhead.distributed import ring_attention, shard, sharded_attention, unshard


def check_ring(q_len, kv_len, group=None, **options):
    q, k, v = qkv("cpu", q_len, kv_len, 40, 24, batch=2, heads=4, kv_heads=2, dtype=torch.float64)
    leaves = {"q": q, "k": k, "v": v, "sinks": torch.randn(4, dtype=q.dtype)}
    upstream = [torch.randn(2, q_len, 4, 24), torch.randn(2, 4, q_len)]
    if "alibi_slopes" in options:
        leaves["alibi_slopes"] = options.pop("alibi_slopes").double()

    def in_a_ring(q, k, v, **learnt):
        shards = (shard(x, group=group) for x in (q, k, v))
        out, lse = ring_attention(*shards, group=group, return_lse=True, **options, **learnt)
        return unshard(out, group=group), unshard(lse, 2, group=group)

    plainly = partial(reference, **options)
    torch.testing.assert_close(in_a_ring(**leaves), plainly(**leaves), atol=1e-12, rtol=0)
    found = gradients(in_a_ring, leaves, upstream)
    for part in found.values():
        dist.all_reduce(part, group=group)
    torch.testing.assert_close(found, gradients(plainly, leaves, upstream), atol=1e-11, rtol=0)


def check_documents(bounds, length=61, **options):
    """Tokens outside the bounds belong to none."""
    leaves = dict(
        zip("qkv", qkv("cpu", length, length, 8, heads=4, kv_heads=2, dtype=torch.float64), strict=True)
    )
    document = torch.bucketize(torch.arange(length), torch.tensor(bounds), right=True)
    mask = (document[:, None] == document) & (document > 0) & (document < len(bounds))

    def in_a_ring(**whole):
        return [
            unshard(ring_attention(*map(shard, whole.values()), cu_seqlens=ints("cpu", bounds), **options))
        ]

    plainly, upstream = partial(reference, mask=mask, **options), [torch.randn_like(leaves["q"])]
    torch.testing.assert_close(in_a_ring(**leaves)[0], plainly(**leaves)[0], atol=1e-12, rtol=0)
    found = gradients(in_a_ring, leaves, upstream)
    for part in found.values():
        dist.all_reduce(part)
    torch.testing.assert_close(found, gradients(plainly, leaves, upstream), atol=1e-11, rtol=0)


def check_a_growing_cache(rank):
    """Each new key changes the length on one rank alone. After the first call none compares anything."""
    q, k, v = qkv("cpu", 2, 40, 24)
    options = {"causal": True, "window": (19, 0), "alibi_slopes": torch.rand(2)}
    sharded_attention(q, shard(k), shard(v), **options)
    with patch.object(dist, "all_gather_object", side_effect=AssertionError):
        for length in range(2, 20):
            cache = k[:, :length], v[:, :length]
            assert_right(sharded_attention(q, *map(shard, cache), **options), None, q, *cache, **options)
        assert sharded_attention(q, *(x[:, : 3 + 9 * (rank == 1)] for x in (k, v)), **options).isnan().all()


def check_learnt_scale():
    q, k, v = qkv("cpu", 20, 20, 8, dtype=torch.float64)
    scale = torch.tensor(0.3, dtype=q.dtype, requires_grad=True)
    outs = ring_attention(*map(shard, (q, k, v)), scale=scale), reference(q, k, v, scale=scale)[0]
    (found,), (exact,) = (torch.autograd.grad(out.square().sum(), scale) for out in outs)
    dist.all_reduce(found)
    torch.testing.assert_close(found, exact)
    with pytest.raises(NotImplementedError, match="scale has requires_grad"):
        sharded_attention(q, k, v, scale=scale)
    torch.testing.assert_close(sharded_attention(q, shard(k), shard(v), scale=scale.detach()), outs[1])


def check_shards_of_any_lengths(rank, ranks):
    q, k, v = qkv("cpu", 50, 50, 40)
    cuts = [*[0, 0, 7, 30][:ranks], 50]
    own = slice(cuts[rank], cuts[rank + 1])
    out = ring_attention(q[:, own], k[:, own], v[:, own])
    torch.testing.assert_close(out.double(), reference(q, k, v)[0][:, own], atol=4e-3, rtol=0)


def check_decoding(rank, ranks):
    q, k, v = qkv("cpu", 3, 101, 32, batch=2, heads=4, kv_heads=2)
    sinks, mask = torch.randn(4), torch.rand(3, 101) < 0.8
    for options in ({}, {"causal": True}, {"window": (30, 0), "alibi_slopes": torch.rand(4)}):
        found = sharded_attention(
            q, shard(k), shard(v), sinks=sinks, mask=shard(mask), return_lse=True, **options
        )
        assert_right(*found, q, k, v, sinks=sinks, mask=mask, **options)

    first, end = 96 // ranks * rank, 96 // ranks * (rank + 1)
    lengths, quantised = ints("cpu", [96, 5]), [anyhead.quantize(x, "q8_0") for x in (k, v)]
    cache = paged((k[:, first:end], v[:, first:end]), 8, "q8_0")
    own = {"kv_lens": (lengths - first).clamp(0, end - first), "q_offset": lengths - 3 - first}
    assert_right(
        sharded_attention(q, *cache, causal=True, **own), None, q, *quantised, causal=True, kv_lens=lengths
    )


def check_errors(rank):
    q, k, v = qkv("cpu", 8, 8, 16)
    is_odd_one = rank == 1
    for attend in (ring_attention, sharded_attention):
        with pytest.raises(ValueError, match=r"q's shape is .* on rank 1"):
            attend(*qkv("cpu", 8, 8, 24 if is_odd_one else 16))
        with pytest.raises(ValueError, match="causal is False on rank 0 and True on rank 1"):
            attend(q, k, v, causal=is_odd_one)
        with pytest.raises(ValueError, match="k has head size 8"):
            attend(q, k[..., :8] if is_odd_one else k, v)
        with pytest.raises(ValueError, match=r"cut it with shard\(\)"):
            attend(q, *(x[:, : 2 if is_odd_one else 8] for x in (k, v)), causal=True)
    with pytest.raises(ValueError, match="the need for gradients"):
        ring_attention(q.requires_grad_(is_odd_one), k, v)
    for offsets, words in (
        ([0, 9, 4], "no running sum"),
        ([0, 99], "ends at 99"),
        ([0, 4 + rank], "on rank 1"),
    ):
        with pytest.raises(ValueError, match=words):
            ring_attention(k, k, v, cu_seqlens=ints("cpu", offsets))
    with pytest.raises(ValueError, match="x's dtype"):
        unshard(k.float() if is_odd_one else k)


def check_balance_and_overlap(ranks):
    """Each step after the first has two pairs of pieces, and starts its transfer before it computes."""
    events = []

    def noting(name, function):
        return lambda *arguments: events.append(name) or function(*arguments)

    with (
        patch.object(ring, "attend", noting("attend", ring.attend)),
        patch.object(dist, "batch_isend_irecv", noting("send", dist.batch_isend_irecv)),
    ):
        ring_attention(*map(shard, qkv("cpu", 64, 64, 8)), causal=True)
    assert events == [
        "send",
        *["attend"] * 3,
        *["send", "attend", "attend"] * (ranks - 2),
        "attend",
        "attend",
    ]


def peak_bytes(group):
    leaves = [
        shard(x, group=group).requires_grad_()
        for x in qkv("cpu", 128, 128, 256, heads=8, dtype=torch.float32)
    ]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        ring_attention(*leaves, causal=True, group=group).sum().backward()
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max()) + sum(x.nbytes for x in leaves)


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    check_ring(64, 64)
    check_ring(61, 61, causal=True)
    check_ring(3, 3, causal=True)
    check_ring(30, 53, window=(11, 4), softcap=5.0, alibi_slopes=torch.rand(4), scale=0.3)
    check_shards_of_any_lengths(rank, ranks)
    check_documents([0, 61], causal=True)
    check_documents([0, 7, 7, 30, 31, 61], causal=True)
    check_documents([3, 20, 58], window=(9, 2), alibi_slopes=torch.rand(4))
    check_documents([0, 16, 40, 61])
    check_a_growing_cache(rank)
    check_learnt_scale()
    check_decoding(rank, ranks)
    check_errors(rank)
    check_balance_and_overlap(ranks)
    torch.manual_seed(0)
    half, _ = dist.new_subgroups(ranks // 2)
    check_ring(21, 21, half, causal=True)
    peaks = [peak_bytes(group) for group in (half, None)]
    assert peaks[1] < 0.8 * peaks[0], peaks
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
