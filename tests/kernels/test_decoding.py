"""Few queries and many keys: the kernels for those, and how they share out the keys."""

import math

import pytest
import torch
from inputs import (
    BLOCK_FORMATS,
    HALVES,
    amid_nan,
    growing,
    ints,
    lengths_within,
    paged,
    plan_of,
    qkv,
    stored_as,
)
from machine import has_capability
from reference import assert_replays_alike, assert_right, check, reference

import anyhead


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("format", [*BLOCK_FORMATS, "f8_e4m3"])
def test_every_format_is_decoded_for_the_tensor_cores(cuda, format, dtype):
    q, k, v = qkv(cuda, 2, 3001, 256 if format == "q1_0" else 128, heads=6, kv_heads=2, dtype=dtype)
    k, v = stored_as(growing(k), format), stored_as(v, format)
    assert plan_of(q, k, v).kernel == "fwd_decode" or not has_capability(89 if format == "f8_e4m3" else 80)
    assert_replays_alike(q, k, v, causal=True)


@pytest.mark.parametrize(("dim", "rows"), [(64, 1), (64, 32), (128, 70), (192, 13), (256, 16), (256, 27)])
@pytest.mark.parametrize("formats", [("q8_0", "q4_0"), ("q5_1", None)], ids=str)
def test_quantised_pages_with_every_option(cuda, dim, rows, formats):
    q, k, v = qkv(cuda, 1, 2500, dim, batch=3, heads=2 * rows, kv_heads=2)
    k[1, 77:] = v[1, 77:] = math.nan
    torch.manual_seed(1)
    (k,) = paged((growing(k),), 16, formats[0])
    (v,) = paged((v,), 16, formats[1])
    k.table[2, 5] = -1
    options = {"kv_lens": ints(cuda, [2500, 77, 1300]), "sinks": torch.randn(2 * rows, device=cuda)}
    mask = torch.randn(3, 1, 1, k.shape[1], dtype=q.dtype, device=cuda)
    check(q, k, v, mask=mask, softcap=20.0, window=(2000, 0), **options)


@pytest.mark.parametrize(
    ("dim", "formats"), [(64, ("q8_0", "q8_0")), (128, ("q8_0", "q4_0")), (128, ("q4_1", "q5_0"))]
)
@pytest.mark.parametrize(("batch", "q_len", "is_packed"), [(17, 1, False), (20, 3, False), (16, 2, True)])
def test_neighbouring_heads_are_read_together(cuda, dim, formats, batch, q_len, is_packed):
    q, k, v = qkv(cuda, q_len, 4100, dim, batch=batch, heads=24, kv_heads=8)
    lengths = torch.randint(4101, (batch,), dtype=torch.int32, device=cuda)
    k[1, lengths[1] :] = v[1, lengths[1] :] = math.nan
    (k,), (v,) = paged((growing(k),), 16, formats[0]), paged((v,), 16, formats[1])
    k.table[0, 2] = -1
    options = {"kv_lens": lengths, "causal": True, "alibi_slopes": torch.rand(24, device=cuda) / 999}
    plan = plan_of(q, k, v, **options)
    assert plan.target != "sm_90" or plan.config.heads > 1
    if is_packed:
        starts = ints(cuda, [*range(0, batch * q_len + 1, q_len)])
        out = anyhead.varlen_attention(q.flatten(0, 1), k, v, starts, max_q_len=q_len, **options)
        assert_right(out.view(q.shape), None, q, k, v, **options)
    else:
        check(q, k, v, sinks=torch.randn(24, device=cuda), **options)


@pytest.mark.parametrize("lengths", [[2300, 0, 1, 300], [0, 0, 0, 0], [9999, -5, 2049, 2300]], ids=str)
def test_splits_follow_the_lengths(general_device, lengths):
    q, k, v = qkv(general_device, 2, 2300, 32, batch=4, heads=2, kv_heads=1)
    for row, length in enumerate(lengths):
        k[row, max(length, 0) :] = v[row, max(length, 0) :] = math.nan
    options = {"kv_lens": lengths_within(k, lengths), "sinks": torch.randn(2, device=general_device)}
    plan = plan_of(q, k, v, **options)
    assert plan.balances or plan.family == "cpu"
    check(q, k, v, causal=True, **options)


@pytest.mark.parametrize("format", [None, "q8_0"])
def test_one_long_sequence_takes_most_of_the_splits(cuda, format):
    q, k, v = qkv(cuda, 1, 40_000, 64, batch=9, heads=4, kv_heads=1)
    lengths = ints(cuda, [3, 500, 0, 40_000, 17, 256, 257, 1, 4000])
    assert_replays_alike(q, stored_as(growing(k), format), stored_as(v, format), kv_lens=lengths)


def gapped_mask(shape, dtype, device):
    """Long hidden runs at both ends and in the middle, with a few keys that only one row sees."""
    keys = shape[-1]
    mask = torch.zeros(shape, dtype=torch.bool, device=device)
    mask[..., keys // 4 : keys // 3] = mask[..., keys // 2 : keys // 2 + 700] = True
    mask[0, -1, -1, 130] = mask[-1, 0, 0, keys - 200] = mask[0, -1, 0, keys // 3 + 900] = True
    return (
        mask
        if dtype == torch.bool
        else torch.where(mask, torch.randn(shape, device=device), -math.inf).to(dtype)
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16])
@pytest.mark.parametrize(("batch", "mask_heads"), [(1, 1), (150, 4)])
def test_hidden_runs_of_a_mask_are_skipped_and_nothing_else(cuda, dtype, batch, mask_heads):
    q, k, v = qkv(cuda, 3, 9000, 64, batch=batch, heads=4, kv_heads=2, peak=0.3)
    check(
        q, stored_as(k, "q8_0"), stored_as(v, "q8_0"), mask=gapped_mask((1, mask_heads, 3, 9000), dtype, cuda)
    )


def latent(device, q_len, kv_len, dim=576, v_dim=512, **sizes):
    q, k, _ = qkv(device, q_len, kv_len, dim, 8, **{"heads": 20, "kv_heads": 1} | sizes)
    k = amid_nan(growing(k))
    assert plan_of(q, k, k[..., :v_dim]).kernel == "fwd_latent_sm90"
    return amid_nan(q), k, k[..., :v_dim]


@pytest.mark.parametrize(("dim", "v_dim"), [(576, 512), (512, 512), (320, 256), (288, 256)])
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 1), (7, 130), (32, 3001), (100, 70)])
def test_latent_sizes(hopper, dim, v_dim, q_len, kv_len):
    assert_replays_alike(*latent(hopper, q_len, kv_len, dim, v_dim), causal=True)


@pytest.mark.parametrize("dtype", HALVES)
def test_latent_tiles_past_the_last_whole_wave_are_split(hopper, dtype):
    q, k, v = latent(hopper, 230, 4000, batch=2, dtype=dtype)
    assert plan_of(q, k, v).whole_tiles
    assert_replays_alike(q, k, v, causal=True, sinks=torch.randn(20, device=hopper))


@pytest.mark.parametrize("page_size", [16, 48, 64])
def test_latent_pages(hopper, page_size):
    q, k, _ = qkv(hopper, 3, 2500, 576, 8, batch=4, heads=20, kv_heads=1)
    k[1, 70:] = k[2] = math.nan
    (k,) = paged((growing(k),), page_size)
    k.table[0, 0], k.table[3, 7], k.table[1, 5:] = -1, 10**6, -7
    assert_replays_alike(q, k, k[..., :512], causal=True, kv_lens=ints(hopper, [2500, 70, 0, 2001]))


def test_a_quantised_latent_cache_is_dequantised_once_for_many_queries(hopper):
    q, k, _ = qkv(hopper, 40, 3000, 576, 8, batch=2, heads=20, kv_heads=1)
    k = stored_as(growing(k), "q8_0")
    assert_replays_alike(q, k, k[..., :512], causal=True, kv_lens=ints(hopper, [3000, 1111]))


@pytest.mark.parametrize("lengths", [None, [9000]])
@pytest.mark.parametrize("format", [None, "q8_0"])
def test_hopper_splits_the_keys_of_few_tiles(hopper, format, lengths):
    q, k, v = qkv(hopper, 41, 70_000, 128, heads=16, kv_heads=2)
    k, v = stored_as(growing(k), format), stored_as(v, format)
    plan = plan_of(q, k, v)
    assert plan.splits > 1 and plan.scratch_keys < 35_000
    options = {"kv_lens": lengths and ints(hopper, lengths), "sinks": torch.randn(16, device=hopper)}
    assert_replays_alike(q, k, v, causal=True, **options)


def test_wide_rows_that_straddle_sectors_are_realigned(hopper):
    q, k, v = qkv(hopper, 4100, 4100, 232, heads=5)
    assert plan_of(q, k, v).scratch_keys
    assert_replays_alike(q, amid_nan(k), amid_nan(v))


def test_latent_options(hopper):
    q, k, v = latent(hopper, 5, 5000, batch=3, heads=32, kv_heads=2, peak=0.5)
    for dtype, heads in [(torch.bool, 32), (torch.float16, 1)]:
        check(q, k, v, mask=gapped_mask((3, heads, 5, 5000), dtype, hopper))
    k[1, 70:] = k[2] = math.nan
    lengths, slopes = ints(hopper, [5000, 70, 0]), torch.rand(32, device=hopper) / 99
    check(q, k, v, kv_lens=lengths, causal=True)
    check(q, k, v, kv_lens=lengths, softcap=9.0, alibi_slopes=slopes, window=(999, 1))


@pytest.mark.parametrize(("q_len", "group"), [(1, 64), (3, 128), (17, 4), (50, 6), (70, 32)])
@pytest.mark.parametrize("dim", [72, 128])
def test_a_group_shares_hoppers_tiles(hopper, q_len, group, dim):
    q, k, v = qkv(hopper, q_len, 700, dim, batch=3, heads=2 * group, kv_heads=2)
    assert plan_of(q, k, v).pack > 1
    per_head = torch.rand(2 * group, device=hopper)
    check(amid_nan(q), k, v, causal=True, sinks=per_head, kv_lens=ints(hopper, [700, 5, 333]))
    check(q, k, v, alibi_slopes=per_head / 9, mask=torch.rand(3, 1, q_len, 700, device=hopper) < 0.5)


def test_the_last_waves_tiles_are_split(general_device):
    q, k, v = qkv(general_device, 1, 1100, 32, batch=5 if general_device == "cpu" else 270, kv_heads=1)
    check(q, k, v)


@pytest.mark.parametrize(("dim", "v_dim"), [(576, 512), (320, 256)])
@pytest.mark.parametrize("factor", [1e-25, 1.0, 1e25])
def test_latent_partial_results_in_fp16_keep_the_range_of_bf16(hopper, dim, v_dim, factor):
    q, k, _ = qkv(hopper, 5, 3000, dim, heads=20, kv_heads=1, dtype=torch.bfloat16)
    k[..., v_dim // 2 : v_dim] *= 1e-9  # each half of a row has its own scale
    q, k = q / factor, k * factor
    assert plan_of(q, k, k[..., :v_dim]).splits > 1
    out, (exact, _) = anyhead.attention(q, k, k[..., :v_dim]), reference(q, k, k[..., :v_dim])
    for found, wanted in zip(out.double().chunk(2, -1), exact.chunk(2, -1), strict=True):
        assert (found - wanted).norm() < 2**-8 * wanted.norm()  # P and the result are each rounded to 8 bits
