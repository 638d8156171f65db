"""The persistent kernel's schedulers and dependent launch, with each count of warpgroups."""

import pytest
import torch
from inputs import ints, plan_of, qkv
from machine import on_family
from reference import assert_replays_alike, check

import anyhead
from anyhead._planning import fwd_sm90, fwd_sm90_costs, planner


@pytest.fixture(params=[(40, 2), (40, 3), (40, 4), (72, 3), (72, 4), (128, 2), (128, 3), (256, 2)], ids=str)
def hopper_dim(request, monkeypatch):
    """A head size, for which hopper takes a given count of warpgroups, and stream-K whenever it may."""
    dim, warpgroups = request.param
    monkeypatch.setattr(fwd_sm90, "duration", lambda config, *_: config.warpgroups != warpgroups)
    monkeypatch.setattr(fwd_sm90_costs, "_FIXUP", 0)
    monkeypatch.setattr(fwd_sm90_costs, "_OUT_OF_STEP", 0)
    planner.reread_tables()
    yield from (dim for _ in on_family("hopper"))
    planner.reread_tables()


def test_stream_k(hopper_dim):
    q, k, v = qkv("cuda", 2900, 2100, hopper_dim, heads=13)
    k *= torch.linspace(0.1, 3, 2100, device="cuda")[:, None, None]
    assert plan_of(q, k, v).uses_stream_k
    check(q, k, v, sinks=torch.randn(13, device="cuda"))
    assert_replays_alike(q, k, v)


def test_stream_k_under_a_padding_mask(hopper_dim):
    """The ends of its range are found 32 blocks at a time. A tile's part may be left without a key."""
    q, k, v = qkv("cuda", 2900, 9000, hopper_dim, heads=13)
    key = torch.arange(9000, device="cuda")
    for mask in (key < 6001, key > 4500, (key < 70) | (key > 8900), key == 4600, key < 0, key >= 0):
        assert plan_of(q, k, v, mask=mask).uses_stream_k
        check(q, k, v, mask=mask)
    assert_replays_alike(q, k, v, mask=key < 2000)
    assert not plan_of(q, k, v, mask=mask, causal=True).uses_stream_k


def test_the_dynamic_scheduler_with_uneven_tiles(hopper_dim):
    q, k, v = qkv("cuda", 700, 900, hopper_dim, batch=6, heads=12, kv_heads=4)
    lengths = [0, 900, 1, 0, 333, 640]
    for row, length in enumerate(lengths):
        k[row, length:] = v[row, length:] = torch.nan
    assert plan_of(q, k, v, kv_lens=ints("cuda", lengths), causal=True).schedules_dynamically
    assert_replays_alike(q, k, v, kv_lens=ints("cuda", lengths), causal=True)
    check(q, k, v, kv_lens=ints("cuda", lengths), mask=torch.arange(900, device="cuda") % 400 > 150)


def test_the_dynamic_scheduler_with_equal_tiles_of_a_wide_head(hopper):
    q, k, v = qkv(hopper, 1000, 1100, 256, batch=4, heads=16)
    assert plan_of(q, k, v).schedules_dynamically
    check(q, k, v)
    assert_replays_alike(q, k, v)


@pytest.mark.parametrize(("tokens", "megabytes"), [(1500, 0), (1500, 11), (1500, 1000), (2100, 0)])
def test_causal_heads_in_uneven_sections(hopper, monkeypatch, tokens, megabytes):
    """The last section is larger than the others, and may begin within a batch entry."""
    monkeypatch.setattr("anyhead._kernels.common.scheduler.tiles._SECTION_BYTES", megabytes * 2**20)
    check(*qkv(hopper, tokens, tokens, 128, batch=3, heads=19), causal=True)


@pytest.mark.parametrize("causal", [False, True])
def test_each_call_waits_for_the_one_whose_result_it_takes(hopper_dim, causal):
    q, k, v = qkv("cuda", 1500, 3000, hopper_dim, heads=40) if causal else qkv("cuda", 300, 3000, hopper_dim)
    assert plan_of(q, k, v, causal=causal).schedules_dynamically == causal

    def chain(pause):
        results = [q]
        for _ in range(6):
            results.append(anyhead.attention(results[-1], k, v, scale=4.0, causal=causal))
            pause()
        return results

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = chain(lambda: None)
    graph.replay()
    assert all(map(torch.equal, results, expected))
