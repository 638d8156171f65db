"""Each score option, alone, on every family."""

import math

import pytest
import torch
from inputs import DTYPES, ints, qkv
from reference import assert_right, check

import anyhead

# Decoding with split keys, and several tiles of queries.
LENGTHS = pytest.mark.parametrize(("q_len", "kv_len"), [(2, 700), (200, 264)])


@LENGTHS
@pytest.mark.parametrize("offset", [0, -70, 37, 5000, "each"])
def test_q_offset(device, q_len, kv_len, offset):
    offset = ints(device, [-1, 130]) if offset == "each" else offset
    check(*qkv(device, q_len, kv_len, batch=2, heads=1), causal=True, q_offset=offset)


@LENGTHS
@pytest.mark.parametrize("window", [(0, 0), (100, 0), (None, 5), (70, None), (130, 90), (2**40, 2**40)])
def test_window(device, q_len, kv_len, window):
    check(*qkv(device, q_len, kv_len), window=window)


@LENGTHS
@pytest.mark.parametrize("softcap", [1.0, 30.0, 1e6])
def test_softcap(device, q_len, kv_len, softcap):
    check(*qkv(device, q_len, kv_len, peak=8), softcap=softcap, causal=True)


def test_softcap_at_fp32_accuracy(general_device):
    check(*qkv(general_device, 20, 100, dtype=torch.float32), softcap=30.0)


@LENGTHS
@pytest.mark.parametrize("shape", [(4,), (2, 4)])
def test_alibi(device, q_len, kv_len, shape):
    slopes = torch.rand(shape, device=device) / 8
    check(*qkv(device, q_len, kv_len, batch=2, heads=4, kv_heads=2), alibi_slopes=slopes, q_offset=20)


@LENGTHS
def test_sinks(device, q_len, kv_len):
    sinks = torch.tensor([9.0, -3, -math.inf, 200], device=device)
    check(*qkv(device, q_len, kv_len, heads=4, kv_heads=2), sinks=sinks, causal=True, q_offset=-1)


@LENGTHS
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16], ids=["bool", "additive"])
@pytest.mark.parametrize("axes", ["bhqk", "b__k", "_h_k", "qk", "k", "b_q_"])
def test_masks_broadcast(device, q_len, kv_len, dtype, axes):
    heads = 4 if "h" in axes else 2
    sizes = {"b": 2, "h": heads, "q": q_len, "k": kv_len, "_": 1}
    visible = torch.rand([sizes[axis] for axis in axes], device=device) < 0.7
    mask = (
        visible if dtype == torch.bool else torch.randn_like(visible, dtype=dtype).where(visible, -math.inf)
    )
    check(*qkv(device, q_len, kv_len, batch=2, heads=heads, kv_heads=heads // 2), mask=mask)


@pytest.mark.parametrize("dtype", DTYPES)
def test_masks_of_any_dtype_and_layout(device, dtype):
    q, k, v = qkv(device, 70, 131)
    mask = torch.randn(131, 70, dtype=dtype, device=device).T
    check(q, k, v, mask=mask.expand(1, 2, -1, -1))
    check(q, k, v, mask=mask.contiguous())


@pytest.mark.parametrize("q_len", [3, 400])
@pytest.mark.parametrize("additive", [False, True])
def test_masks_with_hidden_blocks_and_empty_rows(device, q_len, additive):
    visible = torch.ones(2, 1, q_len, 1200, dtype=torch.bool, device=device)
    visible[..., :256] = visible[..., 500:900] = visible[0, :, 1] = visible[1, :, :200] = False
    visible[1, 0, -1, 700] = True
    mask = torch.zeros_like(visible, dtype=torch.float16).where(visible, -math.inf) if additive else visible
    check(*qkv(device, q_len, 1200, batch=2, heads=1), mask=mask)


@pytest.mark.parametrize("q_len", [2, 70])
def test_a_causal_mask_equals_the_flag(device, q_len):
    q, k, v = qkv(device, q_len, 400)
    mask = torch.ones(q_len, 400, dtype=torch.bool, device=device).tril(400 - q_len)
    torch.testing.assert_close(check(q, k, v, mask=mask), check(q, k, v, causal=True), atol=4e-3, rtol=0)


@pytest.mark.parametrize("q_len", [1, 70])
def test_wholly_hidden_blocks_are_never_read(device, q_len):
    q, k, v = qkv(device, q_len, 6144, heads=1)
    mask = torch.ones(6144, dtype=torch.bool, device=device)
    mask[512:5632] = False
    # A CPU takes another way without lse.
    with_lse, without_lse = check(q, k, v, mask=mask), anyhead.attention(q, k, v, mask=mask)
    v[:, 512:5632] = math.nan
    assert torch.equal(anyhead.attention(q, k, v, mask=mask, return_lse=True)[0], with_lse)
    assert torch.equal(anyhead.attention(q, k, v, mask=mask), without_lse)


def all_score_options(device, q_len, kv_len):
    mask = torch.randn(q_len, kv_len, dtype=torch.float16, device=device)
    vector = torch.rand(2, device=device) / 8
    return {"mask": mask, "window": (99, 9), "softcap": 9.0, "alibi_slopes": vector, "sinks": vector}


@pytest.mark.parametrize("dim", [8, 104, 128, 184, 256])
def test_options_at_other_head_sizes(device, dim):
    q, k, v = qkv(device, 70, 200, dim)
    check(q, k, v, mask=torch.rand(200, device=device) < 0.5)
    check(q, k, v, **all_score_options(device, 70, 200))


@pytest.mark.parametrize("dim", [3, 576, 1024])
@pytest.mark.parametrize("q_len", [2, 40])
def test_options_at_odd_and_wide_head_sizes(general_device, dim, q_len):
    check(*qkv(general_device, q_len, 200, dim), **all_score_options(general_device, q_len, 200))


@pytest.mark.parametrize("lists", [1, 5])
@pytest.mark.parametrize("heads", [2, 40])
def test_kv_indices(general_device, lists, heads):
    q, k, v = qkv(general_device, 5, 900, batch=2, heads=heads, kv_heads=2)
    indices = (
        torch.randint(0, 450, (2, lists, 300), dtype=torch.int32, device=general_device) * 2
    )  # with repeats
    indices[0, :, :130], indices[1, -1], indices[0, 0, -3:] = (
        -1,
        900,
        ints(general_device, [2**31 - 1, -(2**31), 0]),
    )
    k[:, 1::2] = v[:, 1::2] = math.nan
    check(q, k, v, kv_indices=indices)
    check(q, k, v, kv_indices=indices, causal=True, q_offset=500, kv_lens=ints(general_device, [502, 900]))


def test_no_kv_indices_select_nothing(general_device):
    q, k, v = qkv(general_device, 3, 10)
    assert not check(q, k, v, kv_indices=ints(general_device, [[[]]])).any()


@pytest.mark.parametrize("packed", [False, True])
def test_merge_joins_disjoint_keys(device, packed):
    q, k, v = qkv(device, 70, 300)
    sinks, cuts = torch.tensor([2.0, -1.0], device=device), [(0, 100), (100, 100), (100, 280), (280, 300)]
    parts = [
        anyhead.attention(
            q,
            k[:, a:b],
            v[:, a:b],
            causal=True,
            q_offset=230 - a,
            sinks=None if a else sinks,
            return_lse=True,
        )
        for a, b in cuts
    ]
    parts[1][0].fill_(math.nan)  # an empty part's values must not matter
    out, lse = anyhead.merge(*([part[i][0] if packed else part[i] for part in parts] for i in range(2)))
    assert_right(out.view_as(q), lse.view(1, 2, 70), q, k, v, causal=True, sinks=sinks)


def test_merging_empty_parts_gives_an_empty_row():
    out, lse = anyhead.merge([torch.zeros(1, 3, 2, 8)] * 2, [torch.full((1, 2, 3), -math.inf)] * 2)
    assert not out.any()
    assert lse.isneginf().all()
