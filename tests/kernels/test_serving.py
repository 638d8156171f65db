"""Packed sequences and pages."""

import math
from itertools import accumulate, pairwise

import pytest
import torch
from inputs import ints, paged, qkv
from reference import assert_gradients_right, assert_right, check, check_gradients, reference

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


@pytest.mark.parametrize("window", [None, (20, 9)], ids=str)
def test_causal_for_each_sequence(route, window):
    q, k, v = route.inputs(230, batch=3)
    causal = torch.tensor([True, False, True], device=q.device)
    route.check(q, k, v, causal=causal, window=window)
    if route.has_gradients and window is None:
        check_gradients(q[:, :40], k[:, :50], v[:, :50], causal=causal)


def packed_over(route, q_lens, kv_lens):
    """Packed queries, and a cache with a batch axis."""
    q = route.inputs(1, sum(q_lens) + 2)[0][0]
    _, k, v = route.inputs(max(kv_lens) + 9, batch=len(q_lens))
    return q, *route.store(k, v), starts(q.device, q_lens, first=1), ints(q.device, kv_lens)


def own_keys(x, index):
    if isinstance(x, anyhead.Paged):
        return anyhead.Paged(x.pages, x.table[index : index + 1])
    return x[index : index + 1]


@pytest.mark.parametrize("rows", ["by token", "by sequence", "shared"])
@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_a_mask_within_packed_sequences(route, rows, kind):
    route.skip_unless(route.page_size or not route.v_dim)
    q_lens = [route.q_len, 0, 1, route.q_len // 2 + 1]
    q, k, v, q_starts, kv_lens = packed_over(route, q_lens, [160, 9, 77, 140])
    shape = {"by token": (len(q),), "by sequence": (4, route.heads, route.q_len), "shared": (1, 1, 1)}[rows]
    mask = torch.rand(*shape, 160, device=q.device) < 0.7
    mask[..., 64:128], mask[..., :64] = False, mask[..., :64] | (rows == "by token")  # whole blocks
    if kind == "additive":
        mask = torch.randn(mask.shape).to(q).masked_fill(~mask, -math.inf)
    options = {"kv_lens": kv_lens, "mask": mask, "max_q_len": route.q_len}
    route.assert_reached(q, k, v, q_starts, **options)
    out, lse = anyhead.varlen_attention(q, k, v, q_starts, return_lse=True, **options)

    def inputs_of(i):
        tokens = slice(*q_starts[i : i + 2].tolist())
        own = mask[tokens] if rows == "by token" else mask[i % len(mask), :, : max(q_lens[i], 1)]
        wide = torch.nn.functional.pad(own, (0, k.shape[1] - 160))
        return own_keys(k, i), own_keys(v, i), {"kv_lens": kv_lens[i : i + 1], "mask": wide}

    assert_each_sequence_right(out, lse, q, q_starts, inputs_of)


def test_gradients_through_a_packed_mask_and_causal_flags(device):
    q, k, v = (x[0] for x in qkv(device, 90, 90, 32))
    bounds, causal = [0, 50, 90], torch.tensor([False, True], device=device)
    mask = (torch.rand(90, 50, device=device) < 0.7) | (torch.arange(50, device=device) == 0)

    def plainly(q, k, v, dtype):
        parts = [
            reference(*(x[None, a:b] for x in (q, k, v)), dtype, mask=mask[a:b, : b - a], causal=i == 1)[0][0]
            for i, (a, b) in enumerate(pairwise(bounds))
        ]
        return [torch.cat(parts)]

    def ours(q, k, v):
        return [anyhead.varlen_attention(q, k, v, ints(device, bounds), mask=mask, causal=causal)]

    assert_gradients_right(ours, plainly, {"q": q, "k": k, "v": v}, [torch.randn_like(q)])


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2, 89, 50), "89"), ((3, 2, 50, 50), r"\(3, 2, 50, 50\)"), ((90, 90), "90")],
    ids=["too few rows", "too many sequences", "a column for each packed key"],
)
def test_a_packed_mask_of_another_shape_is_refused(shape, message):
    q, k, v = (x[0] for x in qkv("cpu", 90, 90, 32))
    with pytest.raises(ValueError, match=f"mask.*{message}"):
        anyhead.varlen_attention(q, k, v, ints("cpu", [0, 50, 90]), mask=torch.ones(shape, dtype=torch.bool))
