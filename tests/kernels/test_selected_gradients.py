"""Gradients through `kv_indices`."""

import math
from functools import partial

import pytest
import torch
from inputs import DTYPES, ints, qkv
from reference import assert_gradients_right, check_gradients, gradients, reference
from survival import survival_of

import anyhead


def lists_for(q, kv_len, lists, count):
    """With repeats, padding, and keys past the end."""
    return torch.randint(-2, kv_len + 2, (len(q), lists, count), dtype=torch.int32).to(q.device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("lists", [1, 5])
def test_a_list_for_each_query_or_for_all(general_device, lists, dtype):
    q, k, v = qkv(general_device, 5, 90, 72, 40, batch=2, heads=6, kv_heads=2, dtype=dtype)
    check_gradients(q, k, v, kv_indices=lists_for(q, 90, lists, 45))


def test_every_option(general_device):
    q, k, v = qkv(general_device, 6, 70, 24, batch=2, heads=4, kv_heads=2)
    indices = lists_for(q, 70, 6, 40)
    indices[0, 2], k[1, 50:], v[1, 50:] = -1, math.nan, math.nan
    per_head = {"sinks": torch.randn(4).to(q.device), "alibi_slopes": torch.rand(2, 4).to(q.device) / 9}
    options = {"window": (40, 0), "softcap": 5.0, "mask": torch.randn(6, 70).to(q), "scale": -0.3}
    check_gradients(q, k, v, kv_indices=indices, kv_lens=ints(q.device, [70, 50]), **options, **per_head)


def test_a_latent_cache(general_device):
    q, k, _ = qkv(general_device, 2, 50, 136, heads=20, kv_heads=1)
    options = {"kv_indices": lists_for(q, 50, 2, 20)}
    assert_gradients_right(
        lambda q, k: [anyhead.attention(q, k, k[..., :128], **options)],
        lambda q, k, dtype: reference(q, k, k[..., :128], dtype, **options),
        {"q": q, "k": k},
        [torch.randn_like(q[..., :128])],
    )


def test_packed_sequences(general_device):
    q, k, v = qkv(general_device, 3, 40, 16, batch=2, heads=2, kv_heads=1)
    indices, starts = lists_for(q, 40, 3, 20), [ints(q.device, [0, n, 2 * n]) for n in (3, 40)]

    def ours(**x):
        packed = (x[name].flatten(0, 1) for name in "qkv")
        return [anyhead.varlen_attention(*packed, *starts, kv_indices=indices.flatten(0, 1)).view(q.shape)]

    assert_gradients_right(
        ours, partial(reference, kv_indices=indices), {"q": q, "k": k, "v": v}, [torch.randn_like(q)]
    )


def test_dropout(general_device):
    q, k, v = qkv(general_device, 4, 40, 16)
    indices = torch.rand(1, 4, 40).argsort()[..., :25].int().to(q.device)
    plainly = partial(reference, kv_indices=indices, survival=survival_of(q, 40, 0.25, seed=5).double())

    def ours(**leaves):
        torch.manual_seed(5)
        return [anyhead.attention(**leaves, kv_indices=indices, dropout=0.25)]

    assert_gradients_right(ours, plainly, {"q": q, "k": k, "v": v}, [torch.randn_like(q)])


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_a_sequences_gradients_keep_their_precision_beside_far_larger_ones(general_device, size):
    q, k, v = qkv(general_device, 3, 40, 16, batch=2, dtype=torch.bfloat16)
    indices, upstream = lists_for(q, 40, 3, 20), torch.randn_like(q)
    upstream[1] *= size
    attend = partial(anyhead.attention, return_lse=True)
    both = gradients(partial(attend, kv_indices=indices), {"q": q, "k": k, "v": v}, [upstream])
    for own in (slice(1), slice(1, 2)):
        alone = check_gradients(q[own], k[own], v[own], [upstream[own]], kv_indices=indices[own])
        assert all(torch.equal(both[name][own], alone[name]) for name in "qkv")


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_shows_only_where_it_is_seen(general_device, name):
    leaves = dict(zip("qkv", qkv(general_device, 3, 20, 16), strict=True))
    leaves[name][:, 1] = math.nan
    indices, upstream = ints(general_device, [[[0, 1, 2, 3]]]), [torch.ones_like(leaves["q"])]
    mask = torch.ones(3, 20, dtype=torch.bool, device=general_device)
    seen = gradients(lambda **x: [anyhead.attention(**x, kv_indices=indices, mask=mask)], leaves, upstream)
    assert seen["q"][:, 1].isnan().all() and seen["k"][:, :4].isnan().all()
    mask[1] = mask[:, 1] = False
    if name != "v":  # the result itself multiplies a hidden V by 0
        hidden = gradients(
            lambda **x: [anyhead.attention(**x, kv_indices=indices, mask=mask)], leaves, upstream
        )
        assert all(x.isfinite().all() for x in hidden.values())


def test_many_queries_give_the_same_bits(cuda):
    q, k, v = qkv(cuda, 600, 700, 64, heads=16, kv_heads=1)
    indices, upstream = lists_for(q, 700, 600, 128), [torch.randn_like(q)]
    first = check_gradients(q, k, v, upstream, kv_indices=indices)
    attend = partial(anyhead.attention, kv_indices=indices, return_lse=True)
    for _ in range(10):
        assert all(
            map(torch.equal, gradients(attend, {"q": q, "k": k, "v": v}, upstream).values(), first.values())
        )
