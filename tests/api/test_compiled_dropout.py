"""A compiled backward pass drops the weights that its forward pass dropped."""

from functools import partial

import pytest
import torch
from inputs import qkv
from machine import DEVICE
from reference import reference
from torch._functorch import config
from torch.utils.checkpoint import checkpoint

import anyhead


def twice(q, k, v):
    """Two calls that look alike. Q is made within the graph, so that there is something to recompute."""
    q = q.sin()
    return [anyhead.attention(q, k, v, dropout=0.5) for _ in range(2)]


def check(function, backend):
    torch.compiler.reset()
    q, k, _ = qkv(DEVICE, 6, 16, 16, dtype=torch.float32)
    v = torch.eye(16, device=DEVICE)[None, :, None].repeat(1, 1, 2, 1)  # so the result shows the mask
    leaves = [x.requires_grad_() for x in (q, k, v)]
    compiled, masks = torch.compile(function, backend=backend, fullgraph=True), []
    for _ in range(2):
        outs = compiled(*leaves)
        upstream = [torch.randn_like(out) for out in outs]
        masks += [out.transpose(1, 2) != 0 for out in outs]
        exact = [reference(q.double().sin(), k, v, survival=2 * kept)[0] for kept in masks[-2:]]
        found, expected = (torch.autograd.grad(results, leaves, upstream) for results in (outs, exact))
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    assert len(torch.stack(masks).unique(dim=0)) == 4


@pytest.mark.parametrize("function", [twice, partial(checkpoint, twice, use_reentrant=False)], ids=["", "ac"])
@pytest.mark.parametrize(
    ("backend", "budget"), [("aot_eager", 0.0), ("aot_eager", 1e-4), ("inductor", 0.0), ("inductor", 1e-4)]
)
def test_under_a_memory_budget(function, backend, budget):
    with config.patch(activation_memory_budget=budget, enable_autograd_cache=False):
        check(function, backend)


def test_under_aggressive_recomputation():
    with config.patch(aggressive_recomputation=True):
        check(twice, "aot_eager")


def test_under_the_budget_of_a_region():
    if not hasattr(torch.autograd.graph, "region_activation_memory_budget"):
        pytest.skip("this torch has only the global budget")

    def in_a_region(*tensors):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return twice(*tensors)

    check(in_a_region, "aot_eager")
