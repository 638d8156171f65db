"""`out=`: the result goes there at any strides, and a bad one is refused before anything is written."""

import math

import pytest
import torch
from inputs import ints, qkv
from reference import assert_right

import anyhead

LAYOUTS = {
    "contiguous": lambda whole: whole[:2].flatten()[: 2 * whole[0, 1:-1, :-1, :-16].numel()],
    "sliced": lambda whole: whole[1:, 1:-1, :-1, 8:-8],
    "unaligned": lambda whole: whole[1:, 1:-1, 1:, 3:-13],
}


@pytest.mark.parametrize("layout", [*LAYOUTS, "transposed"])
@pytest.mark.parametrize("kv_len", [70, 1500], ids=["whole", "split"])
def test_any_strides(route, layout, kv_len):
    route.skip_unless(kv_len == 70 or route.device == "cuda" or (layout, route.q_len) == ("transposed", 2))
    q, k, v = route.inputs(kv_len, batch=2)
    shape = (*q.shape[:3], v.shape[3])
    for _ in range(2):  # the second call is a replay
        whole = q.new_full([size + more for size, more in zip(shape, (1, 2, 1, 16), strict=True)], math.inf)
        if layout == "transposed":
            out = whole.flatten()[: math.prod(shape)].view(shape[::-1]).permute(3, 2, 1, 0)
        else:
            out = LAYOUTS[layout](whole).view(shape)
        (found, lse), stored, options = route.attend(q, k, v, causal=True, out=out)
        assert found is options.pop("out") and whole.isfinite().sum() == out.numel()
        assert_right(out, lse, q, *stored, **options)


def test_packed_sequences_beside_their_inputs_in_one_tensor(planned_device):
    whole, bounds = torch.randn(90, 4, 2, 32, device=planned_device).half(), ints(planned_device, [0, 30, 85])
    q, k, v, out = whole.unbind(1)
    expected = anyhead.varlen_attention(q, k, v, bounds)
    assert anyhead.varlen_attention(q, k, v, bounds, out=out) is out
    assert torch.equal(out, expected)


def test_with_no_keys_it_is_zeroed(planned_device):
    q, k, v = qkv(planned_device, 3, 0)
    assert not anyhead.attention(q, k, v, out=torch.ones_like(q)).any()


def test_a_bad_one_is_refused_and_nothing_changes(planned_device):
    whole = torch.randn(5, 1, 8, 2, 16, device=planned_device).half()
    q, k, v, good, _ = whole
    before, mask = whole.clone(), good[0, :, 0, :8]
    anyhead.attention(q, k, v, out=good)  # a replay must not pass over the checks
    whole.copy_(before)
    cases = [
        (good[:, 1:], {}, r"out has shape \(1, 7, 2, 16\); make it like the result: \(1, 8, 2, 16\)"),
        (good.float(), {}, "out has dtype torch.float32; make it torch.float16"),
        (good.to("meta"), {}, "out is on meta"),
        (good[:, :1].expand_as(good), {}, "out has strides .* share memory; clone it"),
        (q, {}, "out shares memory with q; "),
        (q, {"scale": torch.tensor(0.5)}, "out shares memory with q; "),
        (whole.flatten()[3 * 256 - 8 :][:256].view_as(q), {}, "out shares memory with v; "),
        (good, {"mask": mask}, "out shares memory with mask; "),
    ]
    for out, options, message in cases:
        with pytest.raises((ValueError, TypeError), match=message):
            anyhead.attention(q, k, v, out=out, **options)
    with pytest.raises(ValueError, match="out shares memory with k; "):
        anyhead.attention(q, anyhead.Paged(k, ints(q.device, [[0]])), v, out=k)
    with pytest.raises(ValueError, match="out is given, but an input requires a gradient; "):
        anyhead.attention(q.clone().requires_grad_(), k, v, out=good)
    assert torch.equal(whole, before)


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    q, k, v = qkv("cpu", 3, 5, dtype=torch.float32)
    out, weight = torch.ones_like(q), torch.ones(1, requires_grad=True)
    loss = (out * weight).sum()
    anyhead.attention(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_compiled(planned_device):
    q, k, v = qkv(planned_device, 9, 9, 16, batch=2)
    out, causal = torch.empty_like(q), torch.tensor([True, False], device=q.device)
    torch.compile(anyhead.attention, backend="aot_eager", fullgraph=True)(q, k, v, causal=causal, out=out)
    assert_right(out, None, q, k, v, causal=causal)
