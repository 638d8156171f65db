"""On a CPU, these calls allocate at most twice what their inputs and result hold."""

import math

import pytest
import torch
from fresh_process import in_a_fresh_process
from pytorch_sdpa import assert_as_pytorch
from reference import assert_right
from torch.profiler import ProfilerActivity, profile

import anyhead
from anyhead import ggml
from anyhead._adapters.sdpa import broadcast


def within_twice(function, *tensors, **options):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        out = function(*tensors, **options)
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    held = sum(x.untyped_storage().nbytes() for x in (*tensors, out))
    assert out.nbytes <= torch.tensor(changes).cumsum(0).max() <= 2 * held
    return out


@pytest.mark.parametrize("q_len", [256, 2560])
def test_a_mask_that_leaves_few_keys(q_len):
    q, (k, v) = torch.randn(1, 2, q_len, 32), torch.randn(2, 1, 1, 4096, 32)
    mask = torch.full((1, 1, q_len, 4096), -math.inf, dtype=torch.float16)
    mask.scatter_(3, torch.randint(4096, (1, 1, q_len, 4)), 0.5)
    mask[..., -1, :9], mask[..., -2, :] = 0, -math.inf  # one row breaks the promise, and one is empty
    out = within_twice(ggml.flash_attn_ext, q, k, v, mask, scale=0.2, n_kv_max=4)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    assert_right(out[:, -200:], None, q[:, -200:], k, v, mask=mask[:, :, -200:], scale=0.2)


@pytest.mark.parametrize(("length", "masked"), [(512, False), (5120, False), (5120, True)])
@pytest.mark.parametrize(
    ("k", "v"),
    [((2, 1), (2, 1)), ((1, 8), (1, 8)), ((2, 1), (1, 8)), ((2, 1), (2, 8)), ("expanded",) * 2],
    ids=str,
)
def test_keys_that_broadcast_over_one_of_two_batch_axes(k, v, length, masked):
    q = torch.randn(2, 8, 2, 3, 32)
    k, v = (
        torch.randn(2, 1, 2, length, 32).expand(2, 8, -1, -1, -1)
        if sizes == "expanded"
        else torch.randn(*sizes, 2, length, 32)
        for sizes in (k, v)
    )
    tensors = (q, k, v, torch.rand(2, 8, 1, 1, length) < 0.9) if masked else (q, k, v)
    assert_as_pytorch(within_twice(anyhead.scaled_dot_product_attention, *tensors), *tensors)


@pytest.mark.parametrize("small_copy", [0, 2**30])
@pytest.mark.parametrize(
    "mask", [(1, 1, 1, 1), (2, 1, 1, 1), (1, 3, 1, 1), (1, 1, 1, 4), (2, 3, 2, 4)], ids=str
)
@pytest.mark.parametrize(("k", "v"), [((2, 1, 1), (2, 1, 1)), ((1, 3, 1), (2, 1, 2))], ids=str)
def test_each_way_round_a_copy_gives_the_same_gradients(k, v, mask, small_copy, monkeypatch):
    monkeypatch.setattr(broadcast, "_SMALL_COPY", small_copy)
    shapes = [(2, 3, 2, 4, 3, 8), (*k, 2, 40, 8), (*v, 2, 40, 5), (*mask, 3, 40)]
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    functions = anyhead.scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention
    outs = [function(*leaves, enable_gqa=True) for function in functions]
    found, exact = ([out, *torch.autograd.grad(out.sin().sum(), leaves)] for out in outs)
    torch.testing.assert_close(found, exact, atol=1e-12, rtol=0)
    assert outs[0].is_contiguous()


def test_the_cpu_needs_no_triton_and_linear_memory():
    script = """
import resource, sys
sys.modules["triton"] = None
import torch, anyhead
x = torch.randn(1, 20_000, 1, 8)
anyhead.attention(x[:, :600], x[:, :600], x[:, :600], causal=True)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
anyhead.attention(x, x, x), anyhead.attention(x, x, x, causal=True)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    assert int(in_a_fresh_process(script)) < 100_000  # KiB; the scores would take 1,600,000
