"""Batches whose work the device lists: prompts beside sequences that decode, in far wider tables."""

import math
from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch
from inputs import ints, plan_of
from machine import INTERPRETED
from reference import assert_right, check

import anyhead
from anyhead._kernels.common.scheduler import work_list
from anyhead._planning import planner, split_kv

CAPACITY = 4096


@pytest.fixture
def listing(route, monkeypatch):
    """The routes that list their work, and each list that a call makes."""
    route.skip_unless(route.family != "cpu" and not route.never_splits and not route.uses_scratch)
    route.skip_unless(route.page_size or not route.v_dim)
    made = []
    monkeypatch.setattr(
        "anyhead._kernels.small.list_work.WorkList",
        lambda *x: made.append(work_list.WorkList(*x)) or made[-1],
    )
    monkeypatch.setattr("anyhead._api.dispatch.replay._seen", {})
    return route, made


def splits_in(work):
    """Of each sequence that has queries."""
    entries = [work_list.Entry(x[:6], *x[6:]) for x in work.entries.view(work.count, -1).tolist()]
    return [entry.splits for entry in entries if entry.tiles]


def check_batch(route, q_lens, kv_lens, **options):
    q = route.inputs(1, sum(q_lens) + 3)[0][0]
    _, k, v = route.inputs(CAPACITY, 1, batch=len(q_lens))
    for index, length in enumerate(kv_lens):
        k[index, length:] = v[index, length:] = math.nan
    (k, v), bounds = route.store(k, v), list(accumulate(q_lens, initial=1))
    given = (q, k, v, ints(q.device, bounds))
    hints = {"kv_lens": ints(q.device, kv_lens), "max_q_len": route.q_len, "max_kv_len": CAPACITY}
    route.assert_reached(*given, **hints, **options)
    assert plan_of(*given, **hints, **options).listing
    out, lse = anyhead.varlen_attention(*given, return_lse=True, **hints, **options)
    assert not out[0].any() and not out[-2:].any()
    for i, (a, b) in enumerate(pairwise(bounds)):
        own = [
            anyhead.Paged(x.pages, x.table[i : i + 1]) if route.page_size else x[i : i + 1] for x in (k, v)
        ]
        lengths = hints["kv_lens"][i : i + 1]
        assert_right(out[None, a:b], lse[None, :, a:b], q[None, a:b], *own, kv_lens=lengths, **options)
    if q.is_cuda:
        assert torch.equal(anyhead.varlen_attention(*given, return_lse=True, **hints, **options)[0], out)


@pytest.mark.parametrize("options", [{}, {"window": (2500, 0), "softcap": 20.0}], ids=str)
def test_one_long_sequence_is_split_and_the_short_ones_are_not(listing, options):
    route, made = listing
    route.skip_unless(not options or not INTERPRETED)
    sinks = torch.randn(route.heads, device=route.device)
    check_batch(route, [1, 5, 0, 2, 1], [4000, 5, 77, 130, 0], causal=True, sinks=sinks, **options)
    assert splits_in(made[0])[1] > 1 and {*splits_in(made[0])[2:]} == {1}


def test_prompts_and_chunks_among_sequences_that_decode(listing):
    route, made = listing
    route.skip_unless(not INTERPRETED)
    q_lens = [1, 300, 1, 3, 200, 1, 1, 70]
    check_batch(route, q_lens, [3000, 300, 1, 2049, 4096, 640, 4095, 2100], causal=True)
    assert splits_in(made[0])[5] > 1 == splits_in(made[0])[2]


def test_a_sequence_is_not_split_once_the_room_is_used_up(listing, monkeypatch):
    route, made = listing
    route.skip_unless(not INTERPRETED or route.q_len == 2)
    monkeypatch.setattr(split_kv, "_MOST_PARTIAL_BYTES", 4)
    planner.reread_tables()
    try:
        check_batch(route, [1, 1], [2100, 9])
    finally:
        planner.reread_tables()
    assert {*splits_in(made[0])} == {1}


@pytest.mark.parametrize("batch", [300, 1100])
def test_more_sequences_than_one_pass_of_the_list_takes(listing, batch):
    route, made = listing
    route.skip_unless(not INTERPRETED or (batch, route.q_len) == (300, 2))
    route = replace(route, page_size=route.page_size or 16, q_len=min(route.q_len, 20))
    q, k, v = route.inputs(2400)
    k, v = (anyhead.Paged(x.pages, x.table.expand(batch, -1)) for x in route.store(k, v))
    lengths = torch.randint(0, 9, (batch,), dtype=torch.int32, device=q.device)
    lengths[[7, -1]] = 2400
    out, lse = anyhead.attention(q.expand(batch, -1, -1, -1), k, v, kv_lens=lengths, return_lse=True)
    assert made
    for length in lengths.unique():
        first = [anyhead.Paged(x.pages, x.table[:1]) for x in (k, v)]
        own = (lengths == length).nonzero()[:, 0]
        assert_right(out[own[-1:]], lse[own[-1:]], q, *first, kv_lens=length[None])
        torch.testing.assert_close(out[own], out[own[-1:]].expand(len(own), -1, -1, -1))


def test_a_graph_follows_lengths_that_change(listing):
    route, _ = listing
    route.skip_unless(not INTERPRETED)
    q, k, v = route.inputs(CAPACITY, batch=3)
    (k, v), lengths = route.store(k, v), ints(q.device, [CAPACITY] * 3)
    given = (q.flatten(0, 1), k, v, ints(q.device, [i * route.q_len for i in range(4)]))
    anyhead.varlen_attention(*given, kv_lens=lengths, causal=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = [anyhead.varlen_attention(*given, kv_lens=lengths, causal=True) for _ in range(3)]
    for now in ([300, 4096, 0], [4000, 250, 3000], [0, 0, 0]):
        lengths.copy_(ints(q.device, now))
        graph.replay()
        assert torch.equal(outs[0], outs[1]) and torch.equal(outs[0], outs[2])
        assert_right(outs[0].unflatten(0, (3, -1)), None, q, k, v, kv_lens=lengths, causal=True)


@pytest.mark.parametrize("group", [3, 5, 7, 12, 71])
def test_any_group_shares_its_tiles(hopper, group):
    q = 3 * torch.randn(2, 75, 2 * group, 64, device=hopper).half()
    k, v = torch.randn(2, 2, 700, 2, 64, device=hopper).half()
    lengths = ints(hopper, [700, 90])
    assert plan_of(q, k, v, kv_lens=lengths).pack == (group if group < 64 else 1)
    check(q, k, v, kv_lens=lengths, causal=True, sinks=torch.randn(2 * group, device=hopper))
    check(q[:, :1], k, v, kv_lens=lengths)
