"""A scale that is a tensor gets its gradient. No other number drops one."""

from functools import partial

import pytest
import torch
from inputs import ints, paged, qkv
from machine import DEVICE
from reference import assert_gradients_right, assert_right, reference

import anyhead
from anyhead import flash_attn, ggml


def dense(q, k, v, scale):
    return anyhead.attention(q, k, v, scale=scale)


def packed(q, k, v, scale):
    starts = (ints(q.device, [0, x.shape[1]]) for x in (q, k))
    return anyhead.varlen_attention(q[0], k[0], v[0], *starts, scale=scale)[None]


def sdpa(q, k, v, scale):
    with anyhead.override_sdpa():
        function = torch.nn.functional.scaled_dot_product_attention
        return function(*(x.transpose(1, 2) for x in (q, k, v)), scale=scale).transpose(1, 2)


def flash(q, k, v, scale):
    return flash_attn.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), softmax_scale=scale)


def appended(q, k, v, scale):
    k, v = k.detach(), v.detach()
    return flash_attn.flash_attn_with_kvcache(q, k * 0, v * 0, k, v, cache_seqlens=0, softmax_scale=scale)


def plainly(q, k, v, scale, dtype):
    return reference(q, k, v, dtype, scale=scale)[:1]


@pytest.mark.parametrize("value", [0.3, 0.0, -0.2])
@pytest.mark.parametrize("use", [dense, packed, sdpa, flash, appended])
def test_a_learnt_scale(use, value):
    q, k, v = qkv(DEVICE, 9, 20, 40, dtype=torch.float32, peak=1)
    scale, upstream = torch.tensor(value, device=DEVICE, requires_grad=True), torch.randn_like(q)
    outs = use(q, k, v, scale), reference(q, k, v, scale=scale)[0]
    assert_right(outs[0], None, q, k, v, scale=value)
    found, exact = (torch.autograd.grad((out * upstream).sum(), scale) for out in outs)
    torch.testing.assert_close(found, exact, atol=0, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_in_16_bits(device, dtype):
    q, k, v = qkv(device, 70, 70, 40, dtype=dtype)
    leaves = {"q": q, "k": k, "v": v, "scale": torch.tensor([0.15], device=device)}
    upstream = [reference(q, k, v, scale=0.15)[0].to(dtype)]
    assert_gradients_right(lambda **given: (dense(**given),), plainly, leaves, upstream)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_later_call_sees_a_new_value(compiled):
    x, scale = qkv(DEVICE, 9, 9, 40, peak=1)[0], torch.tensor(0.1, device=DEVICE)
    attend = anyhead.scaled_dot_product_attention
    attend = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    for value in (0.2, 0.4, 0.8):
        out = attend(*[x.transpose(1, 2)] * 3, scale=scale.mul_(2))
        assert_right(out.transpose(1, 2), None, x, x, x, scale=value)


def test_a_refused_scale_leaves_the_caches_as_they_were():
    q, k, v = qkv(DEVICE, 1, 1, 16)
    keys, values = paged(torch.zeros(2, 1, 8, 2, 16).to(q), 8)
    step = partial(flash_attn.flash_attn_with_kvcache, q, keys.pages, values.pages, k, v, cache_seqlens=0)
    with pytest.raises(NotImplementedError, match="no gradients through such a cache"):
        step(block_table=keys.table, softmax_scale=torch.ones((), device=DEVICE, requires_grad=True))
    with pytest.raises(ValueError, match=r"softmax_scale has shape \(2,\)"):
        step(block_table=keys.table, softmax_scale=torch.ones(2, device=DEVICE))
    assert not keys.pages[keys.table].any()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("function", "name"),
    [
        *((anyhead.attention, name) for name in ("softcap", "dropout")),
        *((flash_attn.flash_attn_func, name) for name in ("softcap", "dropout_p")),
        *((partial(ggml.flash_attn_ext, scale=1.0), name) for name in ("scale", "max_bias", "logit_softcap")),
        (anyhead.scaled_dot_product_attention, "dropout_p"),
    ],
)
def test_other_numbers_that_need_a_gradient_are_refused(function, name, compiled):
    def use(number):
        return function(*[torch.ones(1, 2, 2, 8)] * 3, **{name: number})

    torch.compiler.reset()
    with pytest.raises((TypeError, NotImplementedError), match=name):
        (torch.compile(use, backend="aot_eager") if compiled else use)(torch.tensor(0.5, requires_grad=True))
