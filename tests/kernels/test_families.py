"""The interface in brief, on the families that share mma's kernel, and on older targets' code.

With ANYHEAD_TEST_TRANSLATE=sm_75 (or sm_70, sm_80, sm_86), "planned" is the code made for that target.
"""

import math

import pytest
import torch
from inputs import amid_nan, ints, paged, qkv, stored_as
from machine import INTERPRETED, TRANSLATED, on_family
from reference import assert_right, check, check_gradients

import anyhead


@pytest.fixture(params=["tile", "turing", "planned"])
def family_device(request):
    if request.param != "planned":
        yield from on_family(request.param)
    elif INTERPRETED or not TRANSLATED:
        pytest.skip("needs a GPU, and a target to translate from")
    else:
        assert anyhead.explain(*qkv("cuda", 1, 1)).target == TRANSLATED
        yield "cuda"


@pytest.mark.parametrize("dim", [40, 72])
def test_heads_sliced_from_nan(family_device, dim):
    q, k, v = map(amid_nan, qkv(family_device, 70, 197, dim))
    check(q, k, v)
    check(q, k, v, causal=True, q_offset=-3)


def test_decoding_with_split_keys(family_device):
    q, k, v = qkv(family_device, 1, 1100, 128, batch=2, heads=2, kv_heads=1)
    k[1, 70:] = v[1, 70:] = math.nan
    options = {"kv_lens": ints(family_device, [1100, 70]), "sinks": torch.randn(2, device=family_device)}
    assert anyhead.explain(q, k, v, **options).splits > 1
    check(q, k, v, **options)


def test_score_options(family_device):
    mask = torch.randn(7, 200, dtype=torch.float16, device=family_device)
    mask[:, 64:128] = mask[3] = -math.inf
    slopes = torch.rand(2, device=family_device) / 8
    check(*qkv(family_device, 7, 200, 33), mask=mask, softcap=9.0, alibi_slopes=slopes, window=(150, 2))


def test_selected_keys_of_a_paged_latent_cache(family_device):
    q, k, _ = qkv(family_device, 2, 128, 576, heads=20, kv_heads=1)
    (cache,) = paged((k,), 16)
    indices = torch.randint(-1, 128, (1, 2, 50), dtype=torch.int32, device=family_device)
    check(q, cache, cache[..., :512], kv_indices=indices)


def test_the_widest_head(family_device):
    check(*qkv(family_device, 3, 70, 1024, heads=1))


@pytest.mark.parametrize("formats", [("q8_0", "q5_1"), ("f8_e4m3", "f16")], ids="-".join)
def test_formats(family_device, formats):
    q, k, v = qkv(family_device, 4, 100, 64)
    check(q, stored_as(k, formats[0]), stored_as(v, formats[1]))


@pytest.mark.parametrize("family_device", ["tile", "planned"], indirect=True)
def test_values_wider_than_q(family_device):
    """They multiply in fp32, which turing does not."""
    q, k, v = qkv(family_device, 4, 100, 64)
    check(q, stored_as(k, "f8_e4m3"), stored_as(v, "bf16"))


@pytest.mark.parametrize("dim", [40, 72])
def test_gradients(family_device, dim):
    q, k, v = map(amid_nan, qkv(family_device, 35, 70, dim, kv_heads=1))
    mask = {"mask": torch.randn(35, 70).to(q), "softcap": 9.0} if dim == 40 else {}
    check_gradients(q, k, v, causal=True, **mask)


def test_packed_sequences(family_device):
    q, k, v = qkv(family_device, 150, 150)
    out = anyhead.varlen_attention(q[0], k[0], v[0], ints(family_device, [0, 20, 20, 150]), causal=True)
    for part in (slice(0, 20), slice(20, 150)):
        assert_right(out[None, part], None, q[:, part], k[:, part], v[:, part], causal=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_other_dtypes(family_device, dtype, request):
    inputs = qkv(family_device, 9, 600, 40, dtype=dtype)
    if "turing" in request.node.name:
        with pytest.raises(ValueError, match="turing multiplies in float16"):
            anyhead.attention(*inputs)
    else:
        check(*inputs)
