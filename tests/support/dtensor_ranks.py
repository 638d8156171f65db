"""What each rank checks of DTensors and context_parallel: torchrun --nproc-per-node 4 dtensor_ranks.py"""

from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from itertools import permutations

import pytest
import torch
import torch.distributed as dist
from inputs import ints, qkv
from reference import assert_right, gradients, reference
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental._attention import (
    _cp_options,
    context_parallel,
    context_parallel_unshard,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import anyhead
from anyhead import flash_attn, ggml
from anyhead._adapters.sdpa import lenient

PYTORCHS = functional.scaled_dot_product_attention
BATCH, TOKENS, HEADS = Shard(0), Shard(1), Shard(2)
assert_same = partial(torch.testing.assert_close, atol=1e-11, rtol=0)


def inputs(batch=4, heads=8, kv_heads=4, q_len=8, dtype=torch.float64):
    return qkv("cpu", q_len, 16, 8, batch=batch, heads=heads, kv_heads=kv_heads, dtype=dtype)


def spread(x, mesh, placements):
    """With a gradient that reaches `x`."""
    whole = dist.tensor.DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
    return whole.redistribute(placements=placements)


def check_attention(mesh, placements, exchanges=False, **sizes):
    q, k, v = inputs(**sizes)
    batch, q_len, heads, _ = q.shape
    leaves = {"q": q, "k": k, "v": v, "scale": torch.tensor(0.3, dtype=q.dtype)}
    leaves |= {"mask": torch.randn(heads, q_len, 16).double(), "sinks": torch.randn(heads).double()}
    leaves["alibi_slopes"] = torch.rand(heads).double()
    options = {"kv_lens": torch.arange(batch).int() + 9, "causal": True}

    def sharded(q, k, v, **others):
        shards = [spread(x, mesh, placements if x.shape[2] > 1 else [Replicate()]) for x in (q, k, v)]
        with CommDebugMode() as traffic:
            out, lse = anyhead.attention(*shards, **others, **options, return_lse=True)
        assert bool(traffic.get_total_counts()) == exchanges
        assert TOKENS in placements or out.placements == tuple(placements)
        return out.full_tensor(), lse.full_tensor()

    upstream = [torch.randn_like(q), torch.randn(batch, heads, q_len)]
    assert_same(sharded(**leaves), reference(**leaves, **options))
    assert_same(*(gradients(f, leaves, upstream) for f in (sharded, partial(reference, **options))))


def check_adapters(mesh, placement):
    q, k, v = inputs(dtype=torch.float32)
    shards = [distribute_tensor(x, mesh, [placement]) for x in (q, k, v)]
    by_head, caches = [x.transpose(1, 2) for x in shards], [x * 0 for x in shards[1:]]
    parts = [
        anyhead.attention(shards[0], *(x[:, keys] for x in shards[1:]), return_lse=True)
        for keys in (slice(5), slice(5, 16))
    ]
    compiled = torch.compile(anyhead.scaled_dot_product_attention, backend="aot_eager", fullgraph=True)
    with anyhead.override_sdpa():
        outs = [
            function(*by_head, enable_gqa=True).transpose(1, 2)
            for function in (functional.scaled_dot_product_attention, PYTORCHS, compiled)
        ]
    outs += [
        flash_attn.flash_attn_kvpacked_func(shards[0], torch.stack(shards[1:], 2)),
        flash_attn.flash_attn_with_kvcache(shards[0], *caches, *shards[1:], cache_seqlens=0),
        ggml.flash_attn_ext(*by_head, scale=8**-0.5),
        anyhead.merge(*zip(*parts, strict=True))[0],
    ]
    if placement == HEADS:
        starts = (ints("cpu", range(0, 5 * length, length)) for length in (8, 16))
        outs.append(anyhead.varlen_attention(*(x.flatten(0, 1) for x in shards), *starts).view(q.shape))
    for out in outs:
        assert out.placements == (placement,)
        assert_right(out.full_tensor(), None, q, k, v)
    assert torch.equal(caches[1].full_tensor(), v)
    with pytest.raises(TypeError, match="k is a Tensor, but q is a DTensor"):
        anyhead.attention(shards[0], k, v)
    with pytest.raises(TypeError, match="v is a DTensor, but"):
        anyhead.attention(q, k, shards[2])


def check_dropout(mesh):
    """Shards draw masks of their own, and replicas the same one."""
    q, v = torch.zeros(1, 4, 2, 32), torch.eye(32)[None, :, None].expand(1, 32, 2, 32)
    out = anyhead.attention(*(spread(x, mesh, [Replicate(), HEADS]) for x in (q, v, v)), dropout=0.5)
    dist.all_gather(masks := [torch.empty(1, 4, 1, 32) for _ in range(4)], out.to_local())
    assert [torch.equal(masks[0], mask) for mask in masks] == [True, False, True, False]


def check_context_parallel(mesh, order, **options):
    q, k, v = (x.transpose(1, 2).contiguous() for x in inputs(q_len=16))
    mask, upstream = torch.randn(1, 1, 16, 16).double(), torch.randn_like(q)
    is_masked, leaves = options.pop("is_masked", False), [x.clone().requires_grad_() for x in (q, k, v)]
    exact = PYTORCHS(*leaves, mask if is_masked else None, enable_gqa=True, **options)
    expected = [exact, *torch.autograd.grad(exact, leaves, upstream)]
    buffers = {"buffers": [q, k, v, mask, upstream], "buffer_seq_dims": [2] * 5}
    blocks = {"parallel": partial(context_parallel, mesh, **buffers), "override": anyhead.override_sdpa}
    with ExitStack() as stack:
        for name in order:
            stack.enter_context(blocks[name]())
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        out = functional.scaled_dot_product_attention(
            *leaves, mask if is_masked else None, enable_gqa=True, **options
        )
        found = [out.detach(), *torch.autograd.grad(out, leaves, upstream)]
        assert_same(context_parallel_unshard(mesh, found, [2] * 4), expected)
    assert functional.scaled_dot_product_attention is PYTORCHS


class Layer(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, width) for width in (32, 16, 16, 32))
        self.attend = attend

    def forward(self, x):
        q, k, v = (project(x).unflatten(2, (-1, 8)) for project in (self.q, self.k, self.v))
        return x + self.out(self.attend(q, k, v, causal=True, return_lse=True)[0].flatten(2))


def check_training(mesh, keeps_dtensors):
    """FSDP2 over the mesh's first axis, and tensor parallelism over its second."""
    models = []
    for attend in (anyhead.attention, lambda *x, return_lse, **options: reference(*x, **options)):
        torch.manual_seed(1)
        models.append(nn.Sequential(Layer(attend), Layer(attend)).double())
    spread_out, whole = models
    plan = {name: ColwiseParallel(use_local_output=not keeps_dtensors) for name in "qkv"} | {
        "out": RowwiseParallel()
    }
    for layer in spread_out:
        fully_shard(parallelize_module(layer, mesh["heads"], plan), mesh=mesh["batch"])
    fully_shard(spread_out, mesh=mesh["batch"])
    x = torch.randn(4, 9, 32).double()
    found, exact = spread_out(x.chunk(2)[mesh.get_local_rank("batch")]), whole(x)
    assert_same(found, exact.chunk(2)[mesh.get_local_rank("batch")])
    for out in (found, exact):
        out.square().mean().backward()
    assert_same([x.grad.full_tensor() for x in spread_out.parameters()], [x.grad for x in whole.parameters()])


def check_max_logit(mesh):
    q, k, v = inputs()
    found = anyhead.attention(*(spread(x, mesh, [BATCH, HEADS]) for x in (q, k, v)), return_max_logit=True)[1]
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(2, 2)) * 8**-0.5
    assert_same(found.full_tensor(), scores.amax((0, 2, 3)))


def check_blocks_that_overlap(mesh):
    def parallel():
        return context_parallel(mesh, buffers=[torch.ones(8)], buffer_seq_dims=[0])

    with parallel():
        override = anyhead.override_sdpa()
    assert functional.scaled_dot_product_attention is lenient.scaled_dot_product_attention
    with parallel():
        wrapper = functional.scaled_dot_product_attention
        override.__exit__()
        assert functional.scaled_dot_product_attention is wrapper
    assert functional.scaled_dot_product_attention is PYTORCHS


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    line, square = (
        init_device_mesh("cpu", (4,)),
        init_device_mesh("cpu", (2, 2), mesh_dim_names=("batch", "heads")),
    )
    torch.manual_seed(0)
    for placement in (BATCH, HEADS):
        check_attention(line, [placement])
        check_adapters(line, placement)
    for placements in ([BATCH, HEADS], [HEADS, HEADS], [Replicate(), BATCH]):
        check_attention(square, placements)
    check_attention(line, [BATCH], batch=7)
    check_attention(line, [HEADS], heads=7, kv_heads=7)
    check_attention(line, [HEADS], kv_heads=1)
    check_attention(line, [HEADS], exchanges=True, heads=12, kv_heads=6)
    check_attention(line, [BATCH], exchanges=True, batch=5)
    check_attention(line, [TOKENS], exchanges=True)
    check_dropout(square)
    check_max_logit(square)
    for keeps_dtensors in (False, True):
        check_training(square, keeps_dtensors)
    for order in permutations(("parallel", "override")):
        for _cp_options.enable_load_balance in (False, True):
            for options in ({}, {"is_causal": True}, {"is_masked": True}):
                check_context_parallel(line, order, **options)
    check_blocks_that_overlap(line)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
