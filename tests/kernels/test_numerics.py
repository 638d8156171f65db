"""Scores that strain the online softmax."""

import pytest
import torch
from inputs import DTYPES, HALVES, qkv
from reference import check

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


@pytest.mark.parametrize("scale", [0.0, -0.2, 1.0])
def test_any_scale(device, scale):
    check(*qkv(device, 70, 150), scale=scale, causal=True)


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


@pytest.mark.parametrize("kv_len", [5, 600])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_cpus_quick_path_hides_no_overflow(dtype, bad, kv_len):
    q, k, v = qkv("cpu", 4, kv_len, dtype=dtype)
    q[0, 1, 0, 0] = bad
    broken = ~anyhead.attention(q, k, v).isfinite()
    assert broken[0, 1, 0].all() and broken.sum() == v.shape[3]
