"""Bad input is refused with the argument's name and its value."""

import math
import sys
from functools import partial

import psutil
import pytest
import torch
from inputs import qkv
from reference import check

import anyhead
from anyhead import Paged, Quantized, attention, ggml, merge, quantize, varlen_attention, write_cache

q, k = torch.zeros(2, 3, 4, 32), torch.zeros(2, 5, 2, 32)
table, bounds = torch.zeros(2, 1, dtype=torch.int32), torch.tensor([0, 3], dtype=torch.int32)
heads_first = q.transpose(1, 2), k.transpose(1, 2), k.transpose(1, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": q[0]}, r"q has shape \(3, 4, 32\).*4 axes"),
        ({"q": q.int()}, "q has dtype torch.int32"),
        ({"k": [1]}, "k is a list"),
        ({"k": k.to("meta")}, "k is on meta"),
        ({"k": k[..., :8]}, "k has head size 8 and q 32"),
        ({"k": k[:1], "v": k[:1]}, "k has a batch of 1 and q of 2"),
        ({"v": k[:, :4]}, r"v \(2, 4, 2, 32\)"),
        ({"v": torch.zeros(2, 5, 2, 1025)}, "v has head size 1025"),
        ({"q": q[:, :, :3]}, "q has 3 heads and k 2"),
        ({"scale": math.nan}, "scale=nan"),
        ({"scale": torch.ones(2)}, r"scale has shape \(2,\)"),
        ({"causal": "yes"}, "causal='yes'"),
        ({"window": 5}, "window=5"),
        ({"window": (-1, 0)}, r"window=\(-1, 0\).*None"),
        ({"q_offset": 1.5}, "q_offset=1.5"),
        ({"q_offset": 2**31}, "q_offset=2147483648"),
        ({"mask": torch.zeros(3, 4)}, r"mask has shape \(3, 4\)"),
        ({"mask": torch.zeros(3, 5, dtype=torch.int64)}, "mask has dtype torch.int64"),
        ({"scale": 10**400}, "scale=1000"),
        ({"v": torch.complex(k, k).conj().imag}, "v is a lazily negated view"),
        ({"softcap": 0}, "softcap=0"),
        ({"alibi_slopes": torch.zeros(2)}, r"alibi_slopes has shape \(2,\)"),
        ({"sinks": torch.zeros(4, device="meta")}, "sinks is on meta"),
        ({"kv_lens": torch.tensor([1, 2])}, "kv_lens has dtype torch.int64"),
        ({"kv_lens": bounds[:1]}, r"kv_lens has shape \(1,\)"),
        ({"kv_indices": torch.zeros(2, 2, 4, dtype=torch.int32)}, r"kv_indices has shape \(2, 2, 4\)"),
    ],
)
def test_attention_refuses(change, message):
    with pytest.raises((TypeError, ValueError), match=message) as refusal:
        attention(**{"q": q, "k": k, "v": k} | change)
    assert "; " in str(refusal.value), "the fix follows a semicolon"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(k, "q3_k"), "format='q3_k'.*q8_0"),
        (lambda: quantize(torch.zeros(2, 72), "q8_0"), r"x is \(2, 72\).*blocks of 32"),
        (lambda: quantize(k, "q8_0", scale=2.0), "scale=2.0"),
        (lambda: quantize(k, "f8_e4m3", scale=torch.ones(3)), r"scale has shape \(3,\)"),
        (lambda: quantize(k, "q8_0")[..., :16], "multiples of 32"),
        (lambda: Quantized(torch.zeros(2, 35, dtype=torch.uint8), "q8_0"), r"data has shape \(2, 35\)"),
        (lambda: Quantized(torch.zeros(35, dtype=torch.uint8)[1:], "q8_0"), "storage offset 1"),
        (lambda: Quantized(k, "q8_0"), "data has dtype torch.float32"),
        (lambda: Paged(k[0], table), r"pages has shape \(5, 2, 32\)"),
        (lambda: Paged(k, table.long()), "table has dtype torch.int64"),
        (lambda: Paged(k.to("meta"), table), "table is on cpu"),
        (lambda: varlen_attention(q[0], k[0], k[0], bounds), "cu_seqlens_k is None.*5 tokens"),
        (lambda: varlen_attention(q[0], k[0], k[0], bounds, bounds[:1]), r"cu_seqlens_k has shape \(1,\)"),
        (lambda: varlen_attention(q[0], *[Paged(k, table[:1])] * 2, bounds), "kv_lens is None"),
        (lambda: varlen_attention(q[0], *[Paged(k, table[:1])] * 2, bounds, bounds), "cu_seqlens_k is given"),
        (lambda: varlen_attention(q[0], q[0], q[0], bounds.flip(0)), r"cu_seqlens_q=tensor\(\[3, 0\]"),
        (lambda: quantize(k, "f8_e4m3", scale=0), "scale=0"),
        (lambda: Quantized.empty((2, -32), "q8_0"), "shape=-32"),
        (lambda: write_cache(k[:1].expand(2, -1, -1, -1), k[0, :2], bounds), r"cache has strides \(0,"),
        (lambda: ggml.flash_attn_ext(q, k, k[:, :4], scale=1), r"k has shape \(2, 5, 2, 32\) and v \(2, 4,"),
        (lambda: ggml.flash_attn_ext(*heads_first, scale=1, max_bias=160), "max_bias=160"),
        (lambda: merge([q, q], [q[..., 0].mT]), "outs has 2 parts and lses 1"),
        (lambda: merge([q], [q[..., 0]]), r"lses\[0\] has shape \(2, 3, 4\)"),
        (lambda: write_cache(k, q[0], bounds), r"slots has shape \(2,\)"),
        (lambda: write_cache(k, q[0, :2], bounds), r"new has shape \(2, 4, 32\)"),
        (lambda: ggml.flash_attn_ext(*heads_first, scale=1, max_bias=8), "mask is None, but max_bias=8"),
        (
            lambda: ggml.flash_attn_ext(*heads_first, torch.zeros(1, 3, 3, 5), scale=1),
            r"mask has shape \(1, 3, 3, 5\)",
        ),
        (lambda: ggml.flash_attn_ext(*heads_first, scale=1, kv_rows=table), "k has shape.*one pool"),
        (lambda: anyhead.explain(q, k, k, target="h100"), "target='h100'.*sm_90"),
        (lambda: anyhead.explain(q, k, k, casual=True), "casual=True"),
        (lambda: anyhead.explain(q.double(), k, k, target="sm_90"), "float64"),
        (lambda: anyhead.use_kernel("flash").__enter__(), "'flash'.*hopper"),
    ],
)
def test_the_rest_refuses(call, message):
    with pytest.raises((TypeError, ValueError), match=message) as refusal:
        call()
    assert "; " in str(refusal.value)


def huge(*shape, dtype=torch.float16):
    return torch.zeros((), dtype=dtype).expand(shape)


one = huge(1, 1, 1, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attention(huge(1, 2**28 + 1, 1, 8), one, one), "q has shape"),
        (lambda: attention(huge(1, 2**20, 2**10 + 1, 8), one, one), "q has shape"),
        (lambda: attention(one, *[huge(1, 2**28 + 1, 1, 8)] * 2), "k has 268435457 keys"),
        (lambda: attention(one, *[Paged(huge(2**31, 1, 1, 8), table[:1])] * 2), "k has 2147483648 pages"),
        (
            lambda: attention(one, one, one, kv_indices=huge(1, 1, 2**28 + 1, dtype=torch.int32)),
            "kv_indices has",
        ),
        (
            lambda: attention(
                huge(1, 2**22 + 1, 1, 8), one, one, kv_indices=torch.zeros(1, 2**22 + 1, 1).int()
            ),
            "q has 4194305 queries",
        ),
        (
            lambda: varlen_attention(huge(1, 2**20, 8), one[0], one[0], huge(2**10 + 1, dtype=torch.int32)),
            "cu_seqlens_q has",
        ),
        (lambda: write_cache(huge(2**31, 1, 8), one[0], bounds[:1]), "cache has 2147483648 rows"),
    ],
)
def test_sizes_past_the_limits_are_refused_at_once(call, message):
    with pytest.raises(ValueError, match=f"{message}.*over the limit of .*; "):
        call()


def test_a_refused_call_draws_no_seed():
    state = torch.get_rng_state()
    with pytest.raises(ValueError, match="softcap"):
        attention(q, k, k, dropout=0.5, softcap=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.skipif(sys.platform != "linux", reason="it limits the address space")
def test_running_out_of_memory_leaves_the_library_usable(request):
    process = psutil.Process()
    request.addfinalizer(
        partial(process.rlimit, psutil.RLIMIT_AS, limits := process.rlimit(psutil.RLIMIT_AS))
    )
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**34, limits[1]))  # Linux may overcommit
    with pytest.raises(RuntimeError, match="memory"):
        attention(huge(1, 2**28, 4, 8, dtype=torch.float64), one, huge(1, 1, 1, 1024))  # a result of 8 TB
    check(*qkv("cpu", 9, 9))


@pytest.mark.parametrize("rate", [-0.1, 1.5])
def test_dropout_is_a_probability(rate):
    with pytest.raises(ValueError, match=f"dropout={rate} is no probability"):
        attention(q, k, k, dropout=rate)


def test_a_call_that_needs_gradients_is_checked_like_any_other():
    leaf = q.clone().requires_grad_()
    with pytest.raises(TypeError, match="scale='big'"):
        attention(leaf, k, k, scale="big")
    with pytest.raises(TypeError, match="k is a list"):
        attention(leaf, [], k)
    with pytest.raises(TypeError, match="scale=True"):
        attention(leaf, k, k, scale=True)
