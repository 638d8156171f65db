"""Scores that strain the online softmax."""

import pytest
import torch
from inputs import DTYPES, HALVES, qkv
from reference import FLOOR, check

import anyhead


def with_scores(device, scores, dtype=torch.float16, q_len=70):
    """Inputs whose every query has these scores at a scale of 1."""
    q, k, v = qkv(device, q_len, len(scores), dtype=dtype)
    q.zero_()[..., 0] = 1
    k[..., 0] = scores.to(k)[:, None]
    return q, k, v


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "scores",
    [
        torch.linspace(-40, 40, 600),
        torch.linspace(40, -40, 600),
        torch.cat([torch.zeros(590), torch.full((10,), 300.0)]),
        torch.linspace(-30, 30, 600).sin() * 400,
        torch.zeros(600),
    ],
    ids=["climbing", "falling", "late jump", "spanning hundreds", "flat"],
)
def test_score_profiles(device, scores, dtype):
    check(*with_scores(device, scores, dtype), scale=1.0)


@pytest.mark.parametrize("score", [-2e5, 3e9, -7e12])
@pytest.mark.parametrize("softmax_is_fused", [True, False])
def test_equal_huge_scores_give_the_mean_of_v(device, score, softmax_is_fused):
    q, k, v = with_scores(device, torch.full((300,), 500.0 if score > 0 else -500.0))
    options = {} if softmax_is_fused else {"alibi_slopes": torch.zeros(2, device=device)}
    out = anyhead.attention(q * 400, k, v, scale=abs(score) / 2e5, causal=True, **options)
    means = (v.double().cumsum(1) / torch.arange(1, 301, device=device)[:, None, None])[:, -70:]
    assert (out - means).abs().max() <= 4 * FLOOR[q.dtype] * means.abs().max()


def test_sums_beyond_the_range_of_fp16(device):
    q, k, v = (
        torch.full_like(x, value) for x, value in zip(qkv(device, 2, 4096), (300, 300, 100), strict=True)
    )
    assert (anyhead.attention(q, k, v) - 100).abs().max() <= 100 * 2**-10


@pytest.mark.parametrize("scale", [0.0, -0.2, 1.0])
def test_any_scale(device, scale):
    check(*qkv(device, 70, 150), scale=scale, causal=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("q_len", [1, 70])
def test_a_row_masked_with_finfo_min_is_not_empty(general_device, dtype, q_len):
    q, k, v = qkv(general_device, q_len, 1100, dtype=dtype)
    mask = torch.zeros(q_len, 1100, dtype=dtype, device=general_device)
    mask[0] = torch.finfo(dtype).min
    out = check(q, k, v, mask=mask)
    if dtype != torch.float16:
        mean = v.double().mean(1)
        assert (out[:, 0] - mean).abs().max() <= 4 * FLOOR[dtype] * mean.abs().max()


def test_finfo_min_with_many_queries(device):
    q, k, v = qkv(device, 70, 200, dtype=torch.bfloat16)
    mask = torch.zeros(70, 200, dtype=torch.bfloat16, device=device)
    mask[3], mask[:, :150] = torch.finfo(torch.bfloat16).min, torch.finfo(torch.bfloat16).min
    check(q, k, v, mask=mask)


def test_finfo_min_after_hidden_keys(device):
    q, k, v = qkv(device, 70, 300)
    mask = torch.zeros(70, 300, device=device)
    mask[3, :128], mask[3, 128:] = -torch.inf, torch.finfo(torch.float32).min
    check(q, k, v, mask=mask)
