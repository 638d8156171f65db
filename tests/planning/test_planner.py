"""`explain` and `use_kernel`."""

import pytest
import torch
from inputs import meta, plan_of

import anyhead
from anyhead._api.checks.call import checked_call
from anyhead._api.dispatch.forward import plan_for, planned_launches
from anyhead._spec.call import Packing
from anyhead._spec.options import Options
from anyhead._spec.target import TARGETS


@pytest.mark.parametrize("causal", [False, True])
def test_hopper_serves_every_multiple_of_8(causal):
    for dim in range(8, 257, 8):
        assert anyhead.explain(*meta(dim), causal=causal, target="sm_90").family == "hopper"
    assert "head size 72 as 80" in anyhead.explain(*meta(), target="sm_90").reason


def test_hoppers_tiles_and_schedule_follow_the_lengths():
    def plan(length, **options):
        return plan_of(*meta(72, length, length), target="sm_90", **options)

    assert plan(256).family == "mma"
    assert [plan(length).config.warpgroups for length in (1024, 1500, 2048)] == [2, 3, 4]
    assert [plan(length).uses_stream_k for length in (2048, 5776)] == [False, True]
    assert plan(5776, causal=True).schedules_dynamically and not plan(5776, causal=True).uses_stream_k


def test_a_wide_head_gets_stream_k_only_where_it_saves_much():
    few_waves, many_waves = (plan_of(*meta(256, q_len, 8192), target="sm_90") for q_len in (2560, 16384))
    assert few_waves.uses_stream_k and not few_waves.schedules_dynamically
    assert many_waves.schedules_dynamically and not many_waves.uses_stream_k


def test_an_empty_batch_with_a_quantised_cache_has_a_plan():
    cache = anyhead.Quantized.empty((0, 512, 16, 256), "q8_0", device="meta")
    assert anyhead.explain(meta(256, 512, batch=0)[0], cache, cache, target="sm_90").family == "hopper"


def test_score_options_stay_on_hopper():
    vector, lengths = torch.empty(16, device="meta"), torch.empty(1, dtype=torch.int32, device="meta")
    mask = torch.empty(4096, dtype=torch.bool, device="meta")
    options = {
        "mask": mask,
        "window": (9, 9),
        "softcap": 5.0,
        "alibi_slopes": vector,
        "sinks": vector,
        "kv_lens": lengths,
    }
    assert anyhead.explain(*meta(), target="sm_90", **options).family == "hopper"


@pytest.mark.parametrize(
    ("inputs", "target", "reason"),
    [
        (meta(), "sm_80", "sm_90"),
        (meta(), "gfx942", "sm_90"),
        (meta(65), "sm_90", "multiples of 8"),
        (meta(264), "sm_90", "up to 256"),
        (meta(dtype=torch.float32), "sm_90", "float32"),
        ([x[..., 1:73] for x in meta(80)], "sm_90", "16-byte"),
    ],
)
def test_what_hopper_refuses_runs_on_mma_for_the_same_reason(inputs, target, reason):
    plan = anyhead.explain(*inputs, target=target)
    assert plan.family == "mma"
    assert reason in plan.reason
    with anyhead.use_kernel("hopper"), pytest.raises(ValueError, match=reason):
        anyhead.explain(*inputs, target=target)


def test_decoding_splits_the_keys_to_fill_the_gpu():
    plan = anyhead.explain(*meta(128, 1, 32768, heads=32, kv_heads=8), target="sm_90")
    assert plan.family == "mma"
    assert plan.splits * 8 > 120
    assert anyhead.explain(*meta(128, 1, 32768, batch=256), target="sm_90").splits == 1


def test_each_kind_of_decoding_gets_its_kernel():
    def kernel(q, k, v, target="sm_90"):
        return plan_of(q, k, v, target=target).kernel

    q, k, v = meta(128, 1, 32768, heads=32, kv_heads=8)
    cache = anyhead.Quantized.empty(k.shape, "q4_0", device="meta")
    assert kernel(q, k, v) == kernel(q, cache, cache, "gfx942") == "fwd_portable"
    assert kernel(q, cache, cache) == kernel(q, cache, v, "sm_86") == "fwd_decode"
    q, k, _ = meta(576, 32, 8192, heads=20, kv_heads=1)
    assert kernel(q, k, k[..., :512]) == "fwd_latent_sm90"
    assert kernel(q, k, k[..., :512], "sm_80") == "fwd_sm80"
    pages = anyhead.Paged(k.view(-1, 16, 1, 576), torch.empty(1, 512, dtype=torch.int32, device="meta"))
    assert kernel(q[:, :1, :16], pages, pages[..., :512]) == "fwd_decode"
    assert kernel(q[:, :1, :16], pages, pages[..., :512], "sm_86") == "fwd_sm80"


def test_packed_latent_keys_stay_off_hopper():
    q, k, _ = (x[0] for x in meta(576, 512, 512, heads=20, kv_heads=1))
    starts = torch.empty(4, dtype=torch.int32, device="meta")
    call = checked_call(q, k, k[..., :512], Options(packing=Packing(starts, starts, None, None)))
    plan = plan_for(call, TARGETS["sm_90"])
    assert plan.family == "mma"
    assert "packed" in plan.reason


def test_a_few_queries_of_a_large_group_share_hoppers_tiles_and_split_its_keys():
    plan = plan_of(*meta(128, 16, 32768, heads=64, kv_heads=2), target="sm_90")
    assert (plan.family, plan.pack) == ("hopper", 32)
    assert plan.splits > 8


def test_use_kernel_nests_and_ends():
    with anyhead.use_kernel("mma"):
        with pytest.raises(ValueError, match="needs CPU tensors"), anyhead.use_kernel("cpu"):
            anyhead.explain(*meta(), target="sm_90")
        assert anyhead.explain(*meta(), target="sm_90").family == "mma"
    assert anyhead.explain(*meta(), target="sm_90").family == "hopper"


def test_cpu_tensors_run_on_the_cpu_family():
    x = torch.zeros(1, 100, 1, 72, dtype=torch.float16)
    assert anyhead.explain(x, x, x).family == "cpu"
    with anyhead.use_kernel("hopper"), pytest.raises(ValueError, match="needs GPU tensors"):
        anyhead.attention(x, x, x)


def test_v_within_k_is_read_once():
    pytest.importorskip("triton")
    for dim, v_dim, q_len in [(576, 512, 1), (576, 512, 512), (320, 256, 4), (512, 512, 1), (192, 128, 1)]:
        q, k, other = meta(dim, q_len, heads=20, kv_heads=1)
        for v, shared in ((k[..., :v_dim], True), (other[..., :v_dim], False)):
            launch = planned_launches(checked_call(q, k, v, Options()), TARGETS["sm_90"])[0]
            is_latent = "latent" in launch.kernel.fn.__module__  # that kernel is not given V at all
            assert (is_latent or any(getattr(shape, "v_in_k", False) for shape in launch.arguments)) == shared


def test_rows_that_are_copied_first_are_not_planned_for_tma():
    """Their tokens lie 368 bytes apart, but those of the copy 360."""
    rows = torch.empty(1, 256, 368, dtype=torch.uint8, device="meta")[..., :365].unflatten(2, (5, 73))
    q, cache = meta(72, 9, heads=5)[0], anyhead.Quantized(rows[..., :72], "f8_e4m3")
    with anyhead.batch_invariant():
        plan = plan_of(q, cache, cache, target="sm_90")
    assert plan.kernel == "fwd_sm90" and not plan.stored_by_tma


@pytest.mark.parametrize(
    ("options", "pack"), [({}, 1), ({"causal": True}, 4), ({"window": (500, 0)}, 4)], ids=str
)
def test_heads_share_a_tile_whose_keys_would_be_partly_hidden(options, pack):
    assert plan_of(*meta(128, 6144, 6144, heads=32, kv_heads=8), target="sm_90", **options).pack == pack


@pytest.mark.parametrize("causal", [False, True])
def test_a_whole_group_shares_the_tiles_of_a_few_queries(causal):
    assert plan_of(*meta(128, 4, 8192, heads=64, kv_heads=1), target="sm_90", causal=causal).pack == 64
