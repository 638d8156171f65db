"""Weights, values and sums at the ends of their dtypes' ranges."""

from dataclasses import replace

import pytest
import torch
from inputs import BLOCK_FORMATS, HALVES, qkv, stored_as
from machine import INTERPRETED
from reference import as_dense, check, check_gradients, gradients, reference

import anyhead
from anyhead._api.dispatch import forward
from anyhead._planning import fwd_sm90_loads, planner
from anyhead._spec import promotion


@pytest.fixture
def unsplit(monkeypatch, calls):
    """One program sums all of a row's keys, as when other rows fill the GPU."""

    def plan_for(call, target=None, usual=forward.plan_for):
        return replace(usual(call, target), splits=1, whole_tiles=0, balances=False, uses_stream_k=False)

    monkeypatch.setattr(forward, "plan_for", plan_for)


@pytest.fixture
def frequent_promotion(monkeypatch, calls):
    monkeypatch.setattr(promotion, "_TERMS", dict.fromkeys(promotion._TERMS, 256))


def exactly(q, k, v, scale):
    """For one KV head, in little memory."""
    k, v = (as_dense(x)[0][:, :, 0] for x in (k, v))
    parts = [(rows @ k.mT * scale).softmax(-1) @ v for rows in q.double().flatten(1, 2).split(16, 1)]
    return torch.cat(parts, 1).unflatten(1, q.shape[1:3])


def with_scores(route, scores, dtype):
    """Only K's last column counts, which lies in no latent V and in a block with nothing else."""
    q, k, _ = (x.to(dtype) for x in route.inputs(1))
    q.zero_()[..., -1] = 1
    k = k.new_zeros(1, len(scores), 1, route.dim)
    k[0, :, 0, -1] = scores
    return q, k, k[..., : route.v_dim] if route.v_dim else torch.empty_like(k)


def result_and_exact(route, q, k, v, scale=1.0):
    (out, _), stored, _ = route.attend(q, k, v, scale=scale)
    return out, exactly(q, *stored, scale)


def assert_within_roundings(found, exact, roundings, more=0):
    """A rounding is half of the last bit of the largest exact value."""
    bound = roundings * torch.finfo(found.dtype).eps / 2 * exact.abs().max() + more
    assert (found - exact).abs().max() <= bound < torch.inf


@pytest.mark.parametrize("gap", [15, 17.5])
def test_weak_keys_behind_a_strong_one_count(route, unsplit, gap):
    keys = 2**11 if INTERPRETED else 2**15
    q, k, v = with_scores(route, torch.tensor([gap] + [0] * (keys - 1)), torch.float16)
    v.fill_(1024)[:, 0] = 0
    # Each weight is rounded to 2^-30 of the largest, or better.
    assert_within_roundings(*result_and_exact(route, q, k, v), 2, more=keys * 2**-30 * 1024)


@pytest.mark.parametrize("rise", [0, 7, 11, 21])
def test_huge_values_do_not_overflow_under_rising_scores(route, unsplit, rise):
    route.skip_unless(route.takes(torch.bfloat16) and not route.format)
    q, k, v = with_scores(route, torch.linspace(0, rise, 1024), torch.bfloat16)
    v.fill_(1e35)  # 1024 of them just fit fp32
    assert_within_roundings(*result_and_exact(route, q, k, v), 3)
    if route.family != "cpu" and not rise:  # the GPU kernels lower P, so that a plain sum need not fit
        v.fill_(1e37)
        assert_within_roundings(*result_and_exact(route, q, k, v), 3)


@pytest.mark.skipif(INTERPRETED, reason="the drift is that of tensor cores")
@pytest.mark.parametrize("gap", [0, 17])
@pytest.mark.parametrize("dtype", HALVES)
def test_long_sums_do_not_drift(route, unsplit, dtype, gap):
    route.skip_unless(route.takes(dtype) and route.family != "cpu")
    keys = 2**19 if route.v_dim else 2**20
    q, k, v = with_scores(route, torch.randn(keys).mul(0.2).index_fill(0, torch.tensor(0), gap), dtype)
    v.uniform_(1, 1.1)
    # One for the result, one for the weights, and two for a stretch.
    assert_within_roundings(*result_and_exact(route, q, k, v), 4)


@pytest.mark.parametrize("hidden", ["nothing", "the future", "a stretch"])
def test_sums_in_two_levels(route, unsplit, frequent_promotion, hidden):
    q, k, v = route.inputs(800, batch=2)
    k *= torch.linspace(0.5, 1.5, 800, device=k.device)[:, None, None]  # the row max keeps rising
    keys = torch.arange(800, device=k.device)
    options = {"the future": {"causal": True}, "a stretch": {"mask": (keys < 200) | (keys > 530)}}
    route.check(q, k, v, **options.get(hidden, {}))


def test_two_levels_across_fixups(cuda, frequent_promotion, monkeypatch):
    monkeypatch.setattr(fwd_sm90_loads, "_SCRATCH_BYTES", 2**22)
    planner.plan.cache_clear()
    q, k, v = qkv(cuda, 2300, 3300, 96, heads=16)
    check(q, k, v)
    check(q, stored_as(k, "q8_0"), stored_as(v, "q8_0"), causal=True)
    planner.plan.cache_clear()


def test_two_levels_keep_a_row_invariant(general_device, frequent_promotion):
    q, k, v = qkv(general_device, 40, 600, 40, heads=1)
    with anyhead.batch_invariant():
        together = anyhead.attention(q, k, v, causal=True, q_offset=230)
        for token in (3, 39):  # in the first stretch, and past it
            seen = slice(230 + token + 1)
            alone = anyhead.attention(q[:, token, None], k[:, seen], v[:, seen])
            assert torch.equal(alone, together[:, token, None])


@pytest.mark.parametrize("dim", [40, 72] if INTERPRETED else [40, 72, 256])
def test_gradients_in_two_levels(device, frequent_promotion, dim):
    check_gradients(*qkv(device, 150, 330, dim, kv_heads=1), causal=dim == 72)


@pytest.mark.parametrize("long_axis", ["keys", "queries"])
def test_long_sums_of_gradients_do_not_drift(gpu, long_axis):
    lengths = (128, 2**20) if long_axis == "keys" else (2**20, 128)
    q, k, v = qkv(gpu, *lengths, 64, heads=1, peak=0.1)
    k += v.mean(-1, keepdim=True) * 8  # so that the terms of Q's gradient have one sign
    leaves, upstream = {"q": q, "k": k, "v": v}, [torch.full_like(q, 1.1)]
    found = gradients(lambda q, k, v: [anyhead.attention(q, k, v)], leaves, upstream)
    exact = gradients(lambda q, k, v: [exactly(q, k, v, 1 / 8)], leaves, upstream, torch.float64)
    name = "q" if long_axis == "keys" else "v"
    assert_within_roundings(found[name], exact[name], 4)


@pytest.mark.parametrize("wide", ["k", "v"])
@pytest.mark.parametrize("format", ["f32", "bf16", *BLOCK_FORMATS])
@pytest.mark.parametrize("q_len", [2] if INTERPRETED else [2, 300])
def test_keys_and_values_past_the_range_of_q(planned_device, q_len, format, wide):
    q, k, v = qkv(planned_device, q_len, 400, 128, heads=4, dtype=torch.float32, peak=0.1)
    scale, large = 1 / 8, 6e4 if format in ("q1_0", "q2_0") else 2.0**17  # which a block's scale must hold
    if wide == "k":
        k, scale = k.clamp(-1, 4) * large / 4, scale * 4 / large
    else:
        v[:, ::16] = v[:, ::16].clamp(-0.9, 2) * large / 2
    q, k, v = q.half(), stored_as(k, format), stored_as(v, format)
    # K and V are rounded as they are decoded, and then come the weights and the result.
    assert_within_roundings(anyhead.attention(q, k, v, scale=scale), reference(q, k, v, scale=scale)[0], 4)


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_small_values_of_a_block_format(planned_device, format):
    q, k, v = qkv(planned_device, 2, 40, 128)
    v = stored_as(v * 1e-3, format)
    assert_within_roundings(anyhead.attention(q, k, v), reference(q, k, v)[0], 4, more=2**-18)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("name", "sizes", "gradient"),
    [
        ("q", (2**-8, 2**8, 1), 2**-16),
        ("k", (2**8, 2**-8, 1), 2**-16),
        ("q", (2**8, 2**-8, 16), 2**13),
        ("k", (2**-8, 2**8, 16), 2**13),
        ("q", (2**8, 2**-8, 2**13), 1),
    ],
)
def test_gradients_that_fit_fp16_though_those_of_the_scores_do_not(device, name, sizes, gradient, masked):
    inputs = qkv(device, 70, 200, 40, peak=2)
    leaves = {leaf: x * size for leaf, x, size in zip("qkv", inputs, sizes, strict=True)}
    mask = torch.rand(200, device=device) < 0.9 if masked else None
    upstream = [torch.randn_like(inputs[0]) * gradient]
    found = gradients(lambda **x: [anyhead.attention(**x, mask=mask)], leaves, upstream)
    exact = gradients(lambda **x: reference(**x, mask=mask), leaves, upstream, torch.float64)
    assert_within_roundings(found[name], exact[name], 6)


def test_weak_weights_reach_the_gradients_of_k_and_v(device):
    q, k, v = qkv(device, 128, 130, 40, heads=1)
    q.zero_()[..., 0] = 64
    k[..., 0], k[:, 0, :, 0] = 0, 18 / 64
    leaves, upstream = {"q": q, "k": k, "v": v}, [torch.full_like(q, 256)]
    found = gradients(lambda **x: [anyhead.attention(**x, scale=1.0)], leaves, upstream)
    exact = gradients(lambda **x: reference(**x, scale=1.0), leaves, upstream, torch.float64)
    for name in "kv":
        assert_within_roundings(found[name][:, 1:], exact[name][:, 1:], 6)


@pytest.mark.parametrize("dim", [40, 72, 128])
@pytest.mark.parametrize("row", [0, 37, 191])
def test_one_row_of_huge_scores_among_usual_ones(device, dim, row):
    """Its lse is too coarse to tell how many keys share its weight."""
    q, k, v = qkv(device, 192, 70, dim, heads=1)
    q[..., 0], k[..., 0] = 0, 2048
    q[:, row], q[:, row, :, 0] = 0, 2048
    upstream = [torch.randn_like(q).index_fill(1, torch.tensor(row, device=device), 70)]
    found = gradients(lambda v: [anyhead.attention(q, k, v)], {"v": v}, upstream)
    exact = gradients(lambda v: reference(q, k, v), {"v": v}, upstream, torch.float64)
    assert_within_roundings(found["v"], exact["v"], 3)
