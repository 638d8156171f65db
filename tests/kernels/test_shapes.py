"""Head sizes, lengths, GQA ratios and layouts, on every family."""

import pytest
import torch
from inputs import DTYPES, HALVES, amid_nan, qkv
from reference import assert_right, check

import anyhead


@pytest.mark.parametrize("dim", range(8, 257, 8))
def test_every_multiple_of_8(device, dim):
    q, k, v = qkv(device, 200, 333, dim, heads=1 if device == "cpu" else 3)
    check(q, k, v, causal=True)
    if device == "cuda":
        check(q, k, v)


@pytest.mark.parametrize("dim", [1, 2, 7, 17, 46, 65, 127, 257, 320, 512, 576, 777, 1024])
@pytest.mark.parametrize("q_len", [3, 70])
def test_odd_and_wide_heads(general_device, dim, q_len):
    check(*qkv(general_device, q_len, 100, dim), causal=True)


@pytest.mark.parametrize("dim", [5, 72, 128, 200, 1024])
def test_fp32_is_at_fp32_accuracy(general_device, dim):
    check(*qkv(general_device, 40, 300, dim, dtype=torch.float32))


def test_float64_on_the_cpu():
    q, k, v = qkv("cpu", 40, 700, dtype=torch.float64)
    check(q, k, v)
    check(q, k, v, causal=True, softcap=5.0, sinks=torch.randn(2, dtype=torch.float64))


@pytest.mark.parametrize(("dim", "v_dim"), [(72, 40), (40, 128), (192, 128), (8, 256)])
def test_v_dim_differs(device, dim, v_dim):
    check(*qkv(device, 130, 150, dim, v_dim))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("dim", [40, 72])
@pytest.mark.parametrize("causal", [False, True])
def test_heads_sliced_from_nan(device, dim, dtype, causal):
    check(*map(amid_nan, qkv(device, 131, 197, dim, batch=2, dtype=dtype)), causal=causal)


@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 1), (1, 300), (63, 64), (65, 129), (193, 1), (257, 127)])
@pytest.mark.parametrize("causal", [False, True])
def test_lengths(device, q_len, kv_len, causal):
    check(*qkv(device, q_len, kv_len), causal=causal)


def test_heads_before_tokens_and_fused_projections(device):
    q, k, v = qkv(device, 100, 100, batch=2)
    check(*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)))
    check(*torch.stack([q, k, v], 2).unbind(2))


def test_overlapping_heads(general_device):
    _, k, v = qkv(general_device, 5, 7, 16)
    check(torch.randn(1, 5, 17, device=general_device).half().unfold(2, 16, 1), k, v)


def test_the_cpu_family_ignores_the_default_device():
    q, k, v = qkv("cpu", 5, 7)
    with torch.device("meta"):
        outs = [anyhead.attention(q, k, v, window=(2, 0), softcap=cap) for cap in (None, 3.0)]
    for out, cap in zip(outs, (None, 3.0), strict=True):
        assert_right(out, None, q, k, v, window=(2, 0), softcap=cap)
        assert torch.equal(out, anyhead.attention(q, k, v, window=(2, 0), softcap=cap))


def test_strides_of_zero(device):
    q, k, v = qkv(device, 70, 90, heads=1)
    check(q.expand(3, -1, 4, -1), k.expand(3, -1, 2, -1), v[:, :1].expand(3, 90, 2, -1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_unaligned_and_strided_heads(general_device, dtype):
    q, k, v = qkv(general_device, 70, 90, dtype=dtype)
    check(q, k, v)
    check(*(amid_nan(x, (0, 1, 1, 3)) for x in (q, k, v)))
    check(*(x.mT.contiguous().mT for x in (q, k, v)))


@pytest.mark.parametrize(("dim", "v_dim"), [(576, 512), (192, 128), (320, 256), (512, 512), (72, 30)])
@pytest.mark.parametrize("q_len", [1, 5])
def test_latent_attention(general_device, dim, v_dim, q_len):
    q, k, _ = qkv(general_device, q_len, 290, dim, heads=20, kv_heads=1)
    check(q, k, k[..., :v_dim], causal=True)


@pytest.mark.parametrize(("dim", "v_dim"), [(192, 128), (72, 72), (128, 40)])
def test_v_within_k_with_many_queries(device, dim, v_dim):
    q, k, _ = qkv(device, 150, 700, dim)
    check(q, k, k[..., :v_dim])
