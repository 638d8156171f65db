"""Each head's largest logit."""

import math

import pytest
import torch
from inputs import growing, ints, qkv
from machine import DEVICE
from reference import as_dense, assert_gradients_right, assert_right, reference

import anyhead


def largest_logits(q, k, visible, bias=0.0):
    k = as_dense(k)[0][:, : visible.shape[-1]].repeat_interleave(q.shape[2] // k.shape[2], 2)
    logits = torch.einsum("bqhd,bkhd->bhqk", q.double(), k) * q.shape[3] ** -0.5 + bias
    return logits.where(visible, -math.inf).amax((0, 2, 3))


@pytest.mark.parametrize("kv_len", [80, 1200])
@pytest.mark.parametrize("is_biased", [False, True])
def test_on_every_kernel(route, kv_len, is_biased):
    """Rising scores would leave a lazy row max behind, and many keys are split."""
    q, k, v = route.inputs(kv_len)
    k.copy_(growing(k))
    token, key = torch.arange(q.shape[1], device=q.device)[:, None], torch.arange(kv_len, device=q.device)
    bias = torch.randn(kv_len).to(q) if is_biased else 0.0
    options = {"causal": True, "sinks": torch.full((q.shape[2],), 99.0, device=q.device)} | (
        {"mask": bias} if is_biased else {}
    )
    (out, lse, largest), stored, options = route.attend(q, k, v, return_max_logit=True, **options)
    del options["return_max_logit"]
    assert_right(out, lse, q, *stored, **options)
    exact = largest_logits(q, stored[0], key <= token + kv_len - len(token), bias)
    assert largest.dtype == torch.float32
    torch.testing.assert_close(largest.double(), exact, rtol=2e-3 if route.format else 2e-5, atol=0)


def test_it_has_no_gradient_and_changes_none(general_device):
    q, k, v = qkv(general_device, 40, 70, 16)

    def ours(**leaves):
        out, lse, largest = anyhead.attention(**leaves, return_lse=True, return_max_logit=True)
        assert not largest.requires_grad
        return out, lse

    upstream = [torch.randn_like(q), torch.randn(1, 2, 40, device=q.device)]
    assert_gradients_right(ours, reference, {"q": q, "k": k, "v": v}, upstream)


def test_packed_sequences_and_a_head_that_sees_nothing(general_device):
    q, k, v = qkv(general_device, 30, 30, 16, heads=3)
    document, heads = torch.arange(30, device=q.device) >= 12, ints(q.device, [1, 0, 1]).bool()[:, None, None]
    out, largest = anyhead.varlen_attention(
        q[0], k[0], v[0], ints(q.device, [0, 12, 30]), mask=heads, return_max_logit=True
    )
    assert out.shape == q.shape[1:]
    torch.testing.assert_close(
        largest.double(), largest_logits(q, k, (document[:, None] == document) & heads), rtol=2e-5, atol=0
    )


@pytest.mark.parametrize(("q_len", "kv_len"), [(0, 5), (5, 0)])
def test_with_no_scores_it_is_minus_infinity(q_len, kv_len):
    options = {"sinks": torch.ones(2, device=DEVICE), "return_max_logit": True}
    assert anyhead.attention(*qkv(DEVICE, q_len, kv_len), **options)[1].tolist() == [-math.inf] * 2


def test_within_a_compiled_training_step():
    q, k, v = (x.requires_grad_() for x in qkv(DEVICE, 20, 20, 16, dtype=torch.float32))

    def step(q, k, v):
        out, largest = anyhead.attention(q, k, v, causal=True, return_max_logit=True)
        return out.square().sum(), largest

    results = [f(q, k, v) for f in (step, torch.compile(step, backend="aot_eager", fullgraph=True))]
    torch.testing.assert_close(
        *[(largest, torch.autograd.grad(loss, (q, k, v))) for loss, largest in results]
    )
