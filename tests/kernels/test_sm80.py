"""The kernels on mma.sync. Their routes take them through every kind of fault as well."""

import math

import pytest
import torch
from inputs import FORMATS, amid_nan, growing, ints, meta, paged, plan_of, qkv, stored_as
from reference import assert_replays_alike, assert_right, check, check_gradients

import anyhead
from anyhead._api.dispatch import backward, forward
from anyhead._api.explanation import call_of
from anyhead._spec.problem import describe
from anyhead._tools.tuning.candidates import candidates

ON_TENSOR_CORES = pytest.mark.parametrize("sm80_device", ["mma", "turing"], indirect=True)


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_120", "sm_121"])
@pytest.mark.parametrize("dim", [9, 40, 72, 128, 256, 512])
def test_these_cards_get_them(target, dim):
    plan = anyhead.explain(*meta(dim), causal=True, target=target)
    assert (plan.family, plan._plan.kernel) == ("turing" if target == "sm_75" else "mma", "fwd_sm80")


@pytest.mark.parametrize("target", ["sm_70", "sm_75", "sm_80", "sm_86"])
@pytest.mark.parametrize("dim", [32, 64, 96, 128, 256])
def test_under_batch_invariant_no_layout_changes_the_tile(target, dim):
    q, *plain = meta(dim)
    table = torch.empty(1, 256, dtype=torch.int32, device="meta")
    pages = [anyhead.Paged(x.view(256, 16, *x.shape[2:]), table) for x in plain]
    with anyhead.batch_invariant():
        plans = [plan_of(q, *caches, target=target) for caches in (plain, pages)]
    assert len({(plan.kernel, plan.config.block_k) for plan in plans}) == 1


@pytest.mark.parametrize("target", ["sm_90", "sm_100", "sm_110", "gfx942"])
def test_other_cards_do_not(target):
    assert plan_of(*meta(), target=target).kernel != "fwd_sm80"


@pytest.mark.parametrize(("target", "dtype"), [("sm_70", torch.float16), ("sm_75", torch.bfloat16)], ids=str)
def test_without_tensor_cores_the_products_are_scalar(target, dtype):
    plan = plan_of(*meta(dtype=dtype), target=target)
    assert (plan.family, plan.kernel, plan.multiply.in_fp32) == ("tile", "fwd_sm80", True)


@pytest.mark.parametrize(
    ("dim", "v_dim"),
    [(1, 3), (8, 8), (40, 40), (65, 17), (80, 80), (104, 24), (128, 128), (192, 128), (256, 256), (512, 320)],
)
def test_head_sizes(sm80_device, dim, v_dim):
    q, k, v = qkv(sm80_device, 150, 333, dim, v_dim, batch=2, heads=2, kv_heads=1)
    q, k, v = map(amid_nan, (q, growing(k), v))
    plan = plan_of(q, k, v)
    assert plan.kernel == "fwd_sm80" or (plan.family == "tile" and dim > 80)
    assert_replays_alike(q, k, v, causal=True)


@pytest.mark.parametrize(("k_format", "v_format"), [*zip(FORMATS[:6], [*FORMATS[7:12], "q8_0"], strict=True)])
def test_formats_with_a_table_each(sm80_device, k_format, v_format):
    q, k, v = qkv(sm80_device, 70, 200, 64, batch=2, heads=2, kv_heads=1)
    k[1, 77:] = v[1, 77:] = math.nan
    (k,), (v,) = paged((k,), 40, k_format), paged((v,), 40, v_format)
    k.table[0, 1], v.table[0, 3] = -1, 10**6
    assert plan_of(q, k, v).kernel == "fwd_sm80"
    check(q, k, v, kv_lens=ints(sm80_device, [200, 77]))


def test_a_scale_for_each_token(sm80_device):
    q, k, v = qkv(sm80_device, 70, 200)
    check(q, *(stored_as(growing(x), "f8_e4m3 by token") for x in (k, v)), causal=True)


@pytest.mark.parametrize("shape", [(1, 1, 1, 900), (2, 6, 300, 900)], ids=str)
def test_a_mask_with_empty_full_and_partial_blocks(sm80_device, shape):
    q, k, v = qkv(sm80_device, 300, 900, 40, batch=2, heads=6, kv_heads=2)
    mask = torch.ones(shape, dtype=torch.bool, device=sm80_device)
    mask[..., :130] = mask[..., 300:600] = False
    mask[-1, -1, -1, 450], mask[0, shape[1] // 2, shape[2] // 2, 700] = True, False
    check(q, growing(k), v, mask=mask)


@ON_TENSOR_CORES
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16], ids=str)
def test_a_wide_head_under_a_mask_of_many_blocks(sm80_device, dtype):
    q, k, _ = qkv(sm80_device, 9, 12_000, 576, 8, heads=20, kv_heads=1)
    mask = torch.rand(9, 12_000, device=sm80_device) < 0.9
    mask[:, 100:3000], mask[:, 4000:4500], mask[:, 11_000:] = False, True, False
    mask = mask if dtype == torch.bool else torch.randn(9, 12_000).to(q).where(mask, -math.inf)
    with anyhead.batch_invariant():  # so that one CTA walks all the blocks
        check(q, k, k[..., :512], mask=mask)
    check(q, k, k[..., :512], mask=mask, kv_lens=ints(sm80_device, [5001]))


@ON_TENSOR_CORES
@pytest.mark.parametrize(
    ("dim", "v_dim", "format"), [(64, None, "q4_0"), (72, None, "f8_e4m3"), (576, 512, "q8_0")]
)
def test_many_rows_read_a_copy_in_scratch_space(sm80_device, dim, v_dim, format):
    q, k, v = qkv(sm80_device, 130, 320, dim, batch=2, heads=4, kv_heads=1)
    k[1, 177:] = v[1, 177:] = math.nan
    (k,), (v,) = paged((k,), 40, format), paged((v,), 40, format)
    k.table[0, 1], v.table[0, 3] = -1, 10**6
    v = k[..., :v_dim] if v_dim else v
    assert plan_of(q, k, v).scratch_keys == 320
    assert_replays_alike(q, k, v, kv_lens=ints(sm80_device, [320, 177]))


@pytest.mark.parametrize("sm80_device", ["tile"], indirect=True)
@pytest.mark.parametrize(("batch", "heads", "kv_heads"), [(1, 6, 3), (7, 5, 5)])
def test_scalar_products_split_their_last_wave(sm80_device, batch, heads, kv_heads):
    for q_len in range(100, 20_000, 250):
        q, k, v = qkv(sm80_device, q_len, 600, 40, batch=batch, heads=heads, kv_heads=kv_heads)
        if plan_of(q, k, v).whole_tiles:
            break
    assert plan_of(q, k, v).whole_tiles
    check(q, k, v)


@ON_TENSOR_CORES
@pytest.mark.parametrize(("q_len", "heads"), [(1, 16), (1, 20), (32, 20)])
def test_latent_attention(sm80_device, q_len, heads):
    q, k, _ = qkv(sm80_device, q_len, 1500, 576, 8, heads=heads, kv_heads=1)
    k = amid_nan(growing(k))
    assert plan_of(q, k, k[..., :512]).config.teams > 1
    assert_replays_alike(q, k, k[..., :512], causal=True)


def test_the_tuners_candidates_are_right(sm80_device):
    q, k, v = qkv(sm80_device, 300, 300, 40)
    call = call_of(q, k, v, False, causal=True)
    rivals = candidates(forward.plan_for(call), describe(call), forward.gpu_for(q.device))
    assert len(rivals) > 4
    for plan in rivals[:: len(rivals) // 4]:
        assert_right(forward.execute(call, plan)[0], None, q, k, v, causal=True)


@ON_TENSOR_CORES
@pytest.mark.parametrize(("dim", "v_dim"), [(8, 8), (40, 40), (72, 72), (128, 128), (192, 64)])
def test_gradients(sm80_device, dim, v_dim):
    q, k, v = map(amid_nan, qkv(sm80_device, 150, 170, dim, v_dim, batch=2, heads=4, kv_heads=2))
    assert backward.plan_for(call_of(q, k, v, False), forward.gpu_for(q.device)).kernel == "bwd_sm80"
    check_gradients(q, k, v)
    check_gradients(q, k, v, window=(70, 3), kv_lens=ints(sm80_device, [170, 33]))
