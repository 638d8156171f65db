"""Many sequences that each fit one step."""

import math

import pytest
import torch
from bounds import checked_accesses
from inputs import HALVES, amid_nan, plan_of, qkv
from machine import INTERPRETED, on_family
from reference import assert_right, check, check_gradients

import anyhead
from anyhead._api.explanation import call_of
from anyhead._planning import fwd_short, planner
from anyhead._spec.problem import describe
from anyhead._spec.target import TARGETS


@pytest.fixture
def short_device(monkeypatch):
    """A few sequences then count as many, and a program has several."""
    monkeypatch.setattr(fwd_short, "_FEWEST_TILES", 1)
    monkeypatch.setattr(fwd_short, "_WARPS_PER_PROCESSOR", 8 if INTERPRETED else 1)
    planner.reread_tables()
    yield from on_family("mma")
    planner.reread_tables()


def check_short(q, k, v, **options):
    assert plan_of(q, k, v, **options).kernel == "fwd_short"
    if INTERPRETED:
        with checked_accesses():
            return check(q, k, v, **options)
    return check(q, k, v, **options)


BATCH = 5 if INTERPRETED else 150


@pytest.mark.parametrize(
    ("q_len", "kv_len", "dim", "v_dim"),
    [(49, 49, 32, 32), (64, 64, 128, 128), (9, 1, 40, 72), (17, 50, 9, 24)],
)
def test_sizes(short_device, q_len, kv_len, dim, v_dim):
    tensors = qkv(
        short_device, q_len, kv_len, dim, v_dim, batch=BATCH, heads=4, kv_heads=2, dtype=HALVES[dim % 3 % 2]
    )
    check_short(*map(amid_nan, tensors))


@pytest.mark.parametrize("shape", [(2, 49, 49), (BATCH, 1, 1, 49), (BATCH, 2, 49, 49), (49, 1)], ids=str)
@pytest.mark.parametrize("is_additive", [False, True])
def test_masks(short_device, shape, is_additive):
    q, k, v = qkv(short_device, 49, 49, 32, batch=BATCH)
    mask = torch.rand(shape, device=q.device) < 0.7
    check_short(q, k, v, mask=torch.randn(shape).to(q).where(mask, -math.inf) if is_additive else mask)


@pytest.mark.parametrize("q_offset", [None, -3, 0])
def test_the_score_options(short_device, q_offset):
    q, k, v = qkv(short_device, 30, 60, 32, batch=BATCH)
    table, slopes = torch.randn(BATCH, 60, device=q.device), torch.rand(BATCH, 2, device=q.device)
    options = {
        "softcap": 9.0,
        "alibi_slopes": slopes,
        "sinks": torch.randn(2, device=q.device),
        "window": (20, 0),
    }
    check_short(q, k, v, q_offset=q_offset, score_mod=lambda s, b, h, i, j: s + table[b, j], **options)


def test_keys_that_no_query_reaches_are_not_read(short_device):
    q, k, v = qkv(short_device, 49, 64, 32, batch=BATCH)
    k[:, 49:] = v[:, 49:] = math.nan
    assert plan_of(q, k, v, causal=True, q_offset=0).kernel == "fwd_short"
    results = anyhead.attention(q, k, v, causal=True, q_offset=0, return_lse=True)
    assert_right(*results, q, k[:, :49], v[:, :49], causal=True)


def test_out_the_largest_logit_and_gradients(short_device):
    q, k, v = qkv(short_device, 49, 49, 32, batch=BATCH)
    out = q.new_empty(BATCH, 2, 49, 64)[..., ::2].transpose(1, 2)
    largest = anyhead.attention(q, k, v, out=out, return_max_logit=True)[1]
    assert_right(out, None, q, k, v)
    logits = torch.einsum("bqhd,bkhd->hbqk", q.double(), k.double()) / math.sqrt(32)
    assert torch.allclose(largest.double(), logits.amax((1, 2, 3)), rtol=1e-5)
    check_gradients(q, k, v, mask=torch.randn(2, 49, 49).to(q))


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_swins_windows_get_it(target):
    x = torch.empty(4096, 49, 4, 32, dtype=torch.bfloat16, device="meta")
    call = call_of(x, x, x, False, mask=x.new_empty(4, 49, 49))
    assert planner.plan(describe(call), TARGETS[target]).kernel == "fwd_short"
