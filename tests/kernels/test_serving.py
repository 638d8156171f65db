"""Packed sequences, pages and cache writes."""

import math
from itertools import accumulate, pairwise

import pytest
import torch
from inputs import FORMATS, ints, paged, qkv
from reference import assert_right, check

import anyhead


def starts(device, lengths, first=0):
    return ints(device, list(accumulate(lengths, initial=first)))


def assert_each_sequence_right(out, lse, q, q_starts, inputs_of):
    for index, (a, b) in enumerate(pairwise(q_starts.tolist())):
        k, v, options = inputs_of(index)
        assert_right(out[None, a:b], lse[None, :, a:b], q[None, a:b], k, v, **options)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (20, 3), "softcap": 9.0}], ids=str)
def test_packed_sequences(device, options):
    q_starts, kv_starts = (
        starts(device, [70, 0, 1, 200, 5], first=2),
        starts(device, [90, 7, 130, 200, 0], first=3),
    )
    q, k, v = (x[0] for x in qkv(device, 420, 440, heads=4, kv_heads=2))
    for x in (k, v):
        x[:3] = x[93:100] = x[430:] = math.nan  # the keys of no query
    out, lse = anyhead.varlen_attention(q, k, v, q_starts, kv_starts, return_lse=True, **options)
    keys = [slice(*bounds) for bounds in pairwise(kv_starts.tolist())]
    assert_each_sequence_right(out, lse, q, q_starts, lambda i: (k[None, keys[i]], v[None, keys[i]], options))
    for outside in (slice(0, 2), slice(278, None)):
        assert not out[outside].any()
        assert lse[:, outside].isneginf().all()


@pytest.mark.parametrize("hint", [None, 1, 100_000])
def test_packed_self_attention_whatever_the_length_hints(device, hint):
    bounds = starts(device, [100, 30, 300])
    q, k, v = (x[0] for x in qkv(device, 430, 430))
    slopes, sinks, offsets = (
        torch.rand(3, 2, device=device),
        torch.randn(2, device=device),
        ints(device, [0, 5, -5]),
    )
    out, lse = anyhead.varlen_attention(
        q, k, v, bounds, max_q_len=hint, max_kv_len=hint, causal=True,
        alibi_slopes=slopes, sinks=sinks, q_offset=offsets, return_lse=True,
    )  # fmt: skip

    def inputs_of(i):
        keys = slice(*bounds[i : i + 2].tolist())
        options = {"causal": True, "alibi_slopes": slopes[i], "sinks": sinks, "q_offset": int(offsets[i])}
        return k[None, keys], v[None, keys], options

    assert_each_sequence_right(out, lse, q, bounds, inputs_of)


@pytest.mark.parametrize("layout", ["paged", "padded"])
@pytest.mark.parametrize("selection", [None, "by token", "by sequence"])
def test_a_mixed_batch_of_prefill_and_decode(general_device, layout, selection):
    q_starts, kv_lens = starts(general_device, [1, 40, 0, 2]), ints(general_device, [300, 40, 9, 77])
    q = qkv(general_device, 43, 1, heads=4)[0][0]
    _, k, v = qkv(general_device, 1, 300, batch=4)
    indices = torch.randint(-1, 80, (4, 40, 20), dtype=torch.int32, device=general_device)
    own = [indices[i : i + 1, :n] for i, n in enumerate(q_starts.diff().tolist())]
    given = {None: None, "by token": torch.cat(own, 1)[0], "by sequence": indices}[selection]
    cache = paged((k, v), 16) if layout == "paged" else (k, v)
    out, lse = anyhead.varlen_attention(
        q, *cache, q_starts, kv_lens=kv_lens, kv_indices=given, causal=True, return_lse=True
    )

    def inputs_of(i):
        options = {"kv_lens": kv_lens[i : i + 1], "kv_indices": own[i] if selection else None, "causal": True}
        return k[i : i + 1], v[i : i + 1], options

    assert_each_sequence_right(out, lse, q, q_starts, inputs_of)


@pytest.mark.parametrize("page_size", [1, 5, 16, 256])
@pytest.mark.parametrize("format", [None, "q8_0"])
def test_pages_of_any_size(general_device, page_size, format):
    q, k, v = qkv(general_device, 2, 300, 64, batch=3, heads=4, kv_heads=2)
    check(q, *paged((k, v), page_size, format), kv_lens=ints(general_device, [300, 1, 123]), causal=True)


def test_k_and_v_with_their_own_tables(general_device):
    q, k, v = qkv(general_device, 2, 160)
    (keys,), (values,) = paged((k,), 16), paged((v,), 8)
    values.table[0, 3] = -1
    check(q, keys, values)
    check(q, k, values)


def test_selected_keys_of_a_paged_latent_cache(general_device):
    q, k, _ = qkv(general_device, 3, 320, 576, heads=16, kv_heads=1)
    (cache,) = paged((k,), 64)
    indices = torch.randint(-1, 320, (1, 3, 50), dtype=torch.int32, device=general_device)
    check(q, cache, cache[..., :512], kv_indices=indices, causal=True)


@pytest.mark.parametrize("format", FORMATS)
def test_write_cache_quantises_and_skips(general_device, format):
    before = torch.randn(4, 8, 2, 128, device=general_device)
    cache, new = anyhead.quantize(before, format), torch.randn(5, 2, 128, device=general_device).half()
    anyhead.write_cache(
        anyhead.Paged(cache, ints(general_device, [[0]])), new, ints(general_device, [30, -1, 1, 32, 13])
    )
    before.view(32, 2, 128)[[30, 1, 13]] = new[[0, 2, 4]].float()
    assert torch.equal(cache.data, anyhead.quantize(before, format).data)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float8_e4m3fn])
def test_write_cache_into_a_strided_tensor(general_device, dtype):
    whole = torch.zeros(2, 3, 10, 80, device=general_device).to(dtype)
    new = torch.randn(2, 3, 72, device=general_device).half()
    anyhead.write_cache(whole.transpose(1, 2)[..., :72], new, torch.tensor([12, 3], device=general_device))
    expected = torch.zeros(2, 3, 10, 80, device=general_device)
    expected[[1, 0], :, [2, 3], :72] = new.to(dtype).float()
    assert torch.equal(whole.float(), expected)
