"""What only a real GPU can show: large sizes, memory, graphs and streams."""

from itertools import product

import pytest
import torch
from inputs import HALVES, ints, paged, plan_of, qkv, stored_as
from machine import on_family
from reference import assert_replays_alike, check

import anyhead
from anyhead._planning import fwd_sm90, fwd_sm90_costs, planner

ALLOCATOR_SLACK = 2 * 2**20  # it rounds the result and the scratch space up by 1 MiB each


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
    """The keys grow, so the level must too."""
    q, k, v = qkv(gpu, 1100, 1100, dim, batch=5, heads=12, kv_heads=4, dtype=dtype)
    k *= torch.linspace(0.1, 3, 1100, device=gpu)[:, None, None]
    out = check(q, k, v)
    assert all(torch.equal(anyhead.attention(q, k, v), out) for _ in range(20))
    check(q, k, v, causal=True)
    check(q, k, v, causal=True, q_offset=-500, kv_lens=ints(gpu, [0, 1100, 3, 0, 555]))


@pytest.mark.parametrize("dim", [40, 72])
def test_no_scores_are_stored_and_nothing_is_padded(gpu, dim):
    q, k, v = qkv(gpu, 16384, 16384, dim, heads=16)
    assert extra_bytes(lambda: anyhead.attention(q, k, v)) < q.nbytes / 2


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


@pytest.fixture(params=[(40, 2), (40, 3), (40, 4), (72, 3), (72, 4), (128, 2), (128, 3), (256, 2)], ids=str)
def hopper_dim(request, monkeypatch):
    """A head size, for which hopper takes a given count of warpgroups, and cuts tiles whenever it may."""
    dim, warpgroups = request.param
    monkeypatch.setattr(fwd_sm90, "duration", lambda config, *_: config.warpgroups != warpgroups)
    monkeypatch.setattr(fwd_sm90_costs, "_FIXUP", 0)
    planner.reread_tables()
    yield from (dim for _ in on_family("hopper"))
    planner.reread_tables()


def test_tiles_that_two_programs_share(hopper_dim):
    q, k, v = qkv("cuda", 2900, 2100, hopper_dim, heads=13)
    k *= torch.linspace(0.1, 3, 2100, device="cuda")[:, None, None]
    assert plan_of(q, k, v).uses_stream_k
    check(q, k, v, sinks=torch.randn(13, device="cuda"))
    assert_replays_alike(q, k, v)


def test_uneven_tiles_that_go_to_whichever_program_is_free(hopper_dim):
    q, k, v = qkv("cuda", 700, 900, hopper_dim, batch=6, heads=12, kv_heads=4)
    lengths = [0, 900, 1, 0, 333, 640]
    for row, length in enumerate(lengths):
        k[row, length:] = v[row, length:] = torch.nan
    assert_replays_alike(q, k, v, kv_lens=ints("cuda", lengths), causal=True)
    check(q, k, v, kv_lens=ints("cuda", lengths), mask=torch.arange(900, device="cuda") % 400 > 150)


def test_each_call_waits_for_the_one_whose_result_it_takes(hopper_dim):
    q, k, v = qkv("cuda", 300, 3000, hopper_dim)

    def chain(pause):
        results = [q]
        for _ in range(6):
            results.append(anyhead.attention(results[-1], k, v, scale=4.0))
            pause()
        return results

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = chain(lambda: None)
    graph.replay()
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("dim", [72, 256])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32])
@pytest.mark.parametrize("planes", [(1, 1), (3, 8)])
def test_full_masks_with_hidden_clear_and_mixed_blocks(gpu, dim, dtype, planes):
    q, k, v = qkv(gpu, 1100, 1200, dim, batch=3, heads=8, kv_heads=4)
    kinds = torch.randint(3, (*planes, 3, 5), device=gpu).repeat_interleave(384, 2).repeat_interleave(256, 3)
    kinds = kinds[:, :, :1100, :1200]
    noise = torch.randn(kinds.shape, device=gpu)
    mask = (kinds == 1) | (kinds == 2) & (noise > 0)
    if dtype != torch.bool:
        mask = torch.where(mask, noise * (kinds == 2), -torch.inf).to(dtype)
    check(q, k, v, mask=mask)
    check(q, k, v, mask=mask, causal=True)


@pytest.mark.parametrize(("k_format", "v_format"), [("q8_0", "q8_0"), ("q4_0", None)])
@pytest.mark.parametrize("lengths", [None, [20_000, 4_100]])
def test_a_long_quantised_prefill(cuda, k_format, v_format, lengths):
    q, k, v = qkv(cuda, 200, 20_000, 128, batch=2, heads=32, kv_heads=8)
    k *= torch.linspace(0.1, 2, 20_000, device=cuda)[:, None, None]
    options = {"kv_lens": lengths and ints(cuda, lengths), "sinks": torch.randn(32, device=cuda)}
    check(q, stored_as(k, k_format), stored_as(v, v_format), causal=True, **options)


@pytest.mark.parametrize("format", [None, "q8_0"])
@pytest.mark.parametrize("q_len", [1, 512, 4096])
def test_scratch_space_stays_bounded_as_the_keys_grow_tenfold(cuda, format, q_len):
    def scratch_for(kv_len):
        q = torch.randn(1, q_len, 16, 128, dtype=torch.float16, device=cuda)
        k = stored_as(torch.randn(1, kv_len, 8, 128, dtype=torch.float16, device=cuda), format)
        return extra_bytes(lambda: anyhead.attention(q, k, k))

    # Both are long enough for sums in two levels, which take a fixed amount.
    assert scratch_for(409_600) <= scratch_for(40_960) + ALLOCATOR_SLACK
