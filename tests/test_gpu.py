"""What only a real GPU can show: large sizes, memory, graphs and streams."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import product

import pytest
import torch
from inputs import HALVES, ints, paged, qkv, stored_as
from reference import assert_right, check

import anyhead


def extra_bytes(run):
    """The most memory that `run` holds at once, beyond its result."""
    run()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = run()
    return torch.cuda.max_memory_allocated() - before - out.nbytes


@pytest.mark.parametrize(
    ("dim", "dtype"),
    [*product([40, 72], HALVES), *product([16, 32, 64, 96, 112, 128, 160, 192, 256], [torch.float16])],
)
def test_more_tiles_than_processors(gpu, dim, dtype):
    """Between them these calls use every tuned config of hopper. The keys grow, so the level must too."""
    q, k, v = qkv(gpu, 1100, 1100, dim, batch=5, heads=12, kv_heads=4, dtype=dtype)
    k *= torch.linspace(0.1, 3, 1100, device=gpu)[:, None, None]
    out = check(q, k, v)
    assert all(torch.equal(anyhead.attention(q, k, v), out) for _ in range(20))
    check(q, k, v, causal=True)
    check(q, k, v, causal=True, q_offset=-500, kv_lens=ints(gpu, [0, 1100, 3, 0, 555]))


@pytest.mark.parametrize("dim", [40, 72])
def test_no_scores_are_stored_and_nothing_is_padded(gpu, dim):
    q, k, v = qkv(gpu, 16384, 16384, dim, heads=16)
    assert extra_bytes(lambda: anyhead.attention(q, k, v)) < 2**20 + 2**16  # the allocator rounds up by 1 MiB


@pytest.mark.parametrize("format", [None, "q8_0", "q4_0", "f8_e4m3"])
@pytest.mark.parametrize("page_size", [None, 16])
def test_decoding_makes_no_copy_of_the_cache(cuda, format, page_size):
    def scratch_for(kv_len):
        q, k, v = qkv(cuda, 1, kv_len, 128, heads=8, kv_heads=2)
        cache = paged((k, v), page_size, format) if page_size else [stored_as(x, format) for x in (k, v)]
        return extra_bytes(lambda: anyhead.attention(q, *cache))

    quarter_of_smallest_k = 2**16 * 2 * 72 / 4
    assert scratch_for(2**16) < quarter_of_smallest_k
    assert scratch_for(2**18) < quarter_of_smallest_k


def test_a_broadcast_mask_is_not_expanded(gpu):
    q, k, v = qkv(gpu, 8192, 8192, heads=16)
    mask = (torch.rand(8192, device=gpu) < 0.5).expand(1, 16, 8192, -1)
    assert extra_bytes(lambda: anyhead.attention(q, k, v, mask=mask)) < 2**20 + 2**16


@pytest.mark.parametrize(("batch", "heads"), [(70_000, 1), (1, 70_000)])
def test_grids_beyond_65535(gpu, batch, heads):
    check(*qkv(gpu, 2, 3, 40, batch=batch, heads=heads))


def test_offsets_beyond_32_bits(gpu):
    q, k, v = qkv(gpu, 70, 70, batch=2)
    storage = torch.empty(2**31 + 2**26, dtype=torch.float16, device=gpu)
    for strides in [(2**31 + 8, 144, 72, 1), (144, 31_200_000, 72, 1), (20_000, 144, 2**31 + 8, 1)]:
        far = storage.as_strided(k.shape, strides)
        check(far.copy_(q), k, v)
        check(q, far.copy_(k), v)
        check(q, k, far.copy_(v))


def test_a_graph_replays_with_new_lengths(gpu):
    q, k, v = qkv(gpu, 70, 900, batch=2)
    lengths = ints(gpu, [900, 900])
    check(q, k, v, kv_lens=lengths, causal=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = anyhead.attention(q, k, v, kv_lens=lengths, causal=True, return_lse=True)
    lengths.copy_(ints(gpu, [5, 333]))
    graph.replay()
    assert_right(out, lse, q, k, v, kv_lens=lengths, causal=True)


def test_a_side_stream_is_used(gpu):
    q, k, v = qkv(gpu, 70, 200)
    expected, late = check(q, k, v), torch.zeros_like(v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        out = anyhead.attention(q, k, late.copy_(v))
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


def test_a_new_thread_replays_on_other_tensors(gpu):
    check(*qkv(gpu, 70, 200))
    q, k, v = qkv(gpu, 70, 200)
    with ThreadPoolExecutor(1) as thread:
        out, lse = thread.submit(copy_context().run, anyhead.attention, q, k, v, return_lse=True).result()
    assert_right(out, lse, q, k, v)


def test_no_call_waits_for_the_gpu(gpu):
    q, k, v = qkv(gpu, 100, 100)
    bounds, mask = ints(gpu, [0, 30, 100]), torch.ones(100, dtype=torch.bool, device=gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        packed = anyhead.varlen_attention(q[0], k[0], v[0], bounds)
        masked = anyhead.attention(q, k, v, mask=mask, kv_lens=bounds[1:2])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(packed[:30], masked[0, :30], atol=4e-3, rtol=0)
