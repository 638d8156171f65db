"""What only a real GPU can show: large sizes, memory, graphs and streams."""

from itertools import product

import pytest
import torch
from inputs import HALVES, ints, paged, plan_of, qkv, stored_as
from reference import check

import anyhead
from anyhead._spec.plan import MAX_SPLITS

SMALL_SCRATCH = 2**16  # flags, counters, a mask's summary, and the alignment of each part


def extra_bytes(run):
    """The most memory that `run` asks for at once, beyond its result, without the allocator's rounding."""
    run()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    out = run()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - out.nbytes


def unfinished_bytes(rows, v_dim):
    """An unfinished row is its accumulator, its max and its sum, in fp32."""
    return rows * (v_dim + 2) * 4


def fixup_bytes(q, k, v, **options):
    """Stream-K may leave a tile unfinished for each CTA."""
    plan = plan_of(q, k, v, **options)
    return unfinished_bytes(
        plan.persistent_ctas * plan.config.block_q if plan.uses_stream_k else 0, v.shape[3]
    )


@pytest.mark.parametrize(
    ("dim", "dtype"),
    [*product([40, 72], HALVES), *product([16, 32, 64, 96, 112, 128, 160, 192, 256], [torch.float16])],
)
def test_more_tiles_than_processors(gpu, dim, dtype):
    """The keys grow, so the row max must too."""
    q, k, v = qkv(gpu, 1100, 1100, dim, batch=5, heads=12, kv_heads=4, dtype=dtype)
    k *= torch.linspace(0.1, 3, 1100, device=gpu)[:, None, None]
    out = check(q, k, v)
    assert all(torch.equal(anyhead.attention(q, k, v), out) for _ in range(20))
    check(q, k, v, causal=True)
    check(q, k, v, causal=True, q_offset=-500, kv_lens=ints(gpu, [0, 1100, 3, 0, 555]))


@pytest.mark.parametrize("dim", [40, 72])
def test_no_scores_are_stored_and_nothing_is_padded(gpu, dim):
    q, k, v = qkv(gpu, 16384, 16384, dim, heads=16)
    assert extra_bytes(lambda: anyhead.attention(q, k, v)) < fixup_bytes(q, k, v) + SMALL_SCRATCH


@pytest.mark.parametrize("format", [None, "q8_0", "q4_0", "f8_e4m3"])
@pytest.mark.parametrize("page_size", [None, 16])
def test_decoding_makes_no_copy_of_the_cache(cuda, format, page_size):
    def scratch_for(kv_len):
        q, k, v = qkv(cuda, 1, kv_len, 128, heads=8, kv_heads=2)
        cache = paged((k, v), page_size, format) if page_size else [stored_as(x, format) for x in (k, v)]
        return extra_bytes(lambda: anyhead.attention(q, *cache))

    assert max(scratch_for(2**16), scratch_for(2**18)) < unfinished_bytes(8 * MAX_SPLITS, 128) + SMALL_SCRATCH


def test_a_broadcast_mask_is_not_expanded(gpu):
    q, k, v = qkv(gpu, 8192, 8192, heads=16)
    mask = (torch.rand(8192, device=gpu) < 0.5).expand(1, 16, 8192, -1)
    most = fixup_bytes(q, k, v, mask=mask) + SMALL_SCRATCH
    assert extra_bytes(lambda: anyhead.attention(q, k, v, mask=mask)) < most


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


@pytest.mark.parametrize("dim", [72, 256])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32])
@pytest.mark.parametrize("planes", [(1, 1), (3, 8)])
def test_full_masks_with_empty_full_and_partial_blocks(gpu, dim, dtype, planes):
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

    # Even in two splits, both need sums in two levels, which take a fixed amount. Only the splits may differ.
    assert scratch_for(819_200) <= scratch_for(81_920) + unfinished_bytes(16 * MAX_SPLITS, 128)
