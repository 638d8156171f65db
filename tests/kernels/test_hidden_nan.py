"""What a mask keeps out of the result stays out of the gradients."""

import pytest
import torch
from inputs import ints, qkv
from reference import assert_gradients_right, gradients, reference

import anyhead


def check_with_spoilt(spoilt, bad, q, k, v, **options):
    """`spoilt` maps names to the tokens that hold `bad`."""
    leaves = {"q": q, "k": k, "v": v}

    def ours(**clean):
        for name, tokens in spoilt.items():
            change = torch.zeros_like(clean[name])
            change[:, tokens] = bad
            clean[name] = clean[name] + change
        out = anyhead.attention(**clean, **options)
        assert out.isfinite().all()
        return [out]

    def plainly(dtype, **clean):
        return reference(**clean, dtype=dtype, **options)

    assert_gradients_right(ours, plainly, leaves, [torch.randn_like(q)])


@pytest.mark.parametrize(("bad", "softcap"), [(torch.nan, None), (torch.nan, 20.0), (torch.inf, None)])
def test_keys_and_queries_behind_a_mask(device, bad, softcap):
    mask = torch.ones(70, 100, dtype=torch.bool, device=device)
    mask[:, 80:], mask[60:] = False, False
    spoilt = {"k": slice(80, None), "q": slice(60, None)}
    check_with_spoilt(spoilt, bad, *qkv(device, 70, 100, 40), mask=mask, softcap=softcap)


@pytest.mark.parametrize("additive", [False, True])
def test_values_in_blocks_that_the_result_skips(device, additive):
    mask = torch.arange(640, device=device) < 100
    mask = torch.zeros(640, device=device).masked_fill(~mask, -torch.inf) if additive else mask
    spoilt = dict.fromkeys("kv", slice(512, None))
    check_with_spoilt(spoilt, torch.nan, *qkv(device, 70, 640, 40, heads=1), mask=mask)


@pytest.mark.parametrize(
    ("spoilt", "options"),
    [
        ({"k": slice(70, None)}, {"causal": True, "q_offset": 0}),
        ({"k": slice(20)}, {"window": (10, 0)}),
        ({"q": slice(20)}, {"causal": True, "q_offset": -20}),
    ],
    ids=["future keys", "keys before the window", "queries before the keys"],
)
def test_rows_outside_every_window(device, spoilt, options):
    check_with_spoilt(spoilt, torch.nan, *qkv(device, 70, 100, 40), **options)


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("hider", ["mask", "bias", "window"])
def test_hoppers_single_pass(hopper, hider, name):
    """It gets no copies without NaN, so it must find out what to do again."""
    token, key = torch.arange(384, device=hopper)[:, None], torch.arange(1100, device=hopper)
    options = {
        "mask": {"mask": (token < 380) & (key < 1000)},
        "bias": {"mask": torch.randn(384, 1100, device=hopper).half().where(key < 130, -torch.inf)},
        "window": {"causal": True, "q_offset": -10},
    }[hider]
    rows = {"mask": slice(380, None), "bias": slice(0), "window": slice(10)}[hider]
    spoilt = {name: rows if name == "q" else slice(1024, None)}
    check_with_spoilt(spoilt, torch.nan, *qkv(hopper, 384, 1100, 64, heads=4, kv_heads=2), **options)


def test_queries_before_a_short_sequences_keys(device):
    lengths = ints(device, [50])
    check_with_spoilt({"q": slice(20)}, torch.nan, *qkv(device, 70, 70, 40), causal=True, kv_lens=lengths)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_later_key_spares_the_earlier_queries(device, dtype):
    q, k, v = qkv(device, 150, 150, 40, dtype=dtype)
    spoilt, q, later = k.clone(), q[:, :140], q[:, 140:]
    spoilt[:, 140] = torch.nan

    def ours(q):
        return [anyhead.attention(torch.cat([q, later], 1), spoilt, v, causal=True)[:, :140]]

    def plainly(q, dtype):
        return reference(q, k[:, :140], v[:, :140], dtype, causal=True)

    assert_gradients_right(ours, plainly, {"q": q}, [torch.randn_like(q)])


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_that_is_not_hidden_shows(device, name):
    leaves = dict(zip("qkv", qkv(device, 70, 100, 40), strict=True))
    leaves[name][:, 5] = torch.nan
    mask, upstream = torch.arange(100, device=device) < 90, [torch.ones_like(leaves["q"])]
    found = gradients(lambda **x: [anyhead.attention(**x, mask=mask)], leaves, upstream)
    assert found["q"][:, 5].isnan().all() and found["k"][:, :90].isnan().all()
