"""The backward pass on Hopper: its single pass, its options, and its splits."""

import math
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
from inputs import HALVES, ints, meta, qkv
from reference import assert_gradients_right, check_gradients, gradients, reference
from survival import survival_of

import anyhead
from anyhead._api.dispatch import backward, forward
from anyhead._api.explanation import call_of
from anyhead._spec import promotion
from anyhead._spec.target import TARGETS


def plan_for(q, k, v, **options):
    return backward.plan_for(call_of(q, k, v, False, **options), TARGETS["sm_90"])


@pytest.fixture
def redone(hopper, calls, monkeypatch):
    """For each single pass, whether it left a head to the portable kernels, which would hide its faults."""
    from anyhead._kernels.bwd_sm90 import launch

    passes = []

    def cleared(call, plan, usual=launch._cleared):
        passes.append(usual(call, plan))
        return passes[-1]

    monkeypatch.setattr(launch, "_cleared", cleared)
    return lambda: [bool(single.any_exact) for *_, single in passes if single]


@pytest.mark.parametrize(
    "options",
    [{}, {"softcap": 9.0}, {"dropout": 0.1}, {"mask": torch.empty(4096, 4096, device="meta")}],
    ids=lambda options: "".join(options),
)
@pytest.mark.parametrize(("dim", "passes"), [(40, "qkv"), (128, "qkv"), (256, "q kv")])
def test_every_option_runs_on_it(dim, passes, options):
    plan = plan_for(*meta(dim), **options)
    assert (plan.kernel, " ".join(plan.passes)) == ("bwd_sm90", passes)


@pytest.mark.parametrize(("dim", "kv_len", "kv_heads"), [(256, 2048, 1), (64, 77, 8)])
def test_few_tiles_of_keys_fill_the_card(dim, kv_len, kv_heads):
    config = plan_for(*meta(dim, 8192 if kv_len < 128 else 2048, kv_len, 2, 8, kv_heads)).configs[-1]
    assert 2 * kv_heads * -(-kv_len // config.block_q) * config.splits > TARGETS["sm_90"].processors * 0.7


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("dim", [40, 64, 72, 128])
def test_the_single_pass(redone, dim, dtype):
    q, k, v = qkv("cuda", 700, 900, dim, batch=2, heads=6, kv_heads=2, dtype=dtype)
    for options in ({}, {"causal": True, "q_offset": -90}, {"window": (200, 70)}):
        check_gradients(q, k, v, kv_lens=ints("cuda", [900, 333]), **options)
    assert redone() == [False] * 3


@pytest.mark.parametrize(("dim", "v_dim"), [(40, 40), (64, 64), (96, 24)])
def test_three_warpgroups_of_keys(redone, dim, v_dim):
    q, k, v = qkv("cuda", 700, 1700, dim, v_dim, batch=2, heads=4, kv_heads=2)
    assert plan_for(q, k, v).configs[0].warpgroups == 3
    check_gradients(q, k, v, kv_lens=ints("cuda", [1700, 333]))
    check_gradients(q, k, v, mask=torch.arange(1700, device="cuda") // 500 != 1)
    assert redone() == [False] * 2


@pytest.mark.parametrize(("dim", "v_dim"), [(192, 128), (72, 232), (256, 256)])
def test_a_pair_of_warpgroups_with_splits_and_long_sums(hopper, monkeypatch, dim, v_dim):
    monkeypatch.setitem(promotion._TERMS, torch.float16, 256)
    q, k, v = qkv("cuda", 1000, 300, dim, v_dim, heads=8, kv_heads=1, dtype=torch.float16)
    config = plan_for(q, k, v).configs[1]
    assert config.is_paired and config.splits > 1
    check_gradients(q, k, v)


@pytest.mark.parametrize(("kv_len", "heads", "dim"), [(4096, 32, 128), (77, 8, 40)])
def test_it_takes_at_most_an_fp32_copy_of_the_gradients(hopper, kv_len, heads, dim):
    leaves = [x.requires_grad_() for x in qkv("cuda", 4096, kv_len, dim, batch=3, heads=heads, kv_heads=8)]
    out = anyhead.attention(*leaves, mask=torch.arange(kv_len, device="cuda") > 2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(out, leaves, out.detach())
    assert torch.cuda.max_memory_allocated() - before <= (1 + 2) * sum(x.nbytes for x in leaves)


def test_more_tiles_than_ctas_give_the_same_bits(redone):
    leaves = dict(zip("qkv", qkv("cuda", 1500, 1500, 64, batch=3, heads=16), strict=True))
    upstream, attend = (
        [torch.randn_like(leaves["q"])],
        partial(anyhead.attention, causal=True, return_lse=True),
    )
    first = check_gradients(*leaves.values(), upstream, causal=True)
    for _ in range(20):
        assert all(map(torch.equal, gradients(attend, leaves, upstream).values(), first.values()))
    assert not any(redone())


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize("kind", ["padding", "documents", "odd rows", "each head", "bias"])
def test_masks(redone, kind, dim):
    keys = 897 if kind == "odd rows" else 896
    q, k, v = qkv("cuda", 700, keys, dim, batch=2, heads=4, kv_heads=2)
    token, key = torch.arange(700, device="cuda")[:, None], torch.arange(keys, device="cuda")
    documents = (token // 150 % 3 == key // 260 % 3) & (token < 650)
    masks = {
        "padding": (key < ints("cuda", [800, 300])[:, None])[:, None, None],
        "each head": torch.stack([documents.roll(200 * head, 1) for head in range(4)]),
        "bias": torch.randn(4, 700, keys).to(q).where(documents, -math.inf),
    }
    check_gradients(q, k, v, mask=masks.get(kind, documents))
    assert not any(redone())


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_softcap_and_slopes(redone, dim):
    q, k, v = qkv("cuda", 300, 500, dim, heads=4, kv_heads=2)
    check_gradients(q, k, v, softcap=4.0, alibi_slopes=torch.rand(4, device="cuda") / 50, window=(150, 0))
    assert not any(redone())


@pytest.mark.parametrize("dim", [64, 256])
def test_dropout(redone, dim):
    leaves = dict(zip("qkv", qkv("cuda", 300, 200, dim, batch=2, heads=4, kv_heads=2), strict=True))
    plainly = partial(reference, survival=survival_of(leaves["q"], 200, 0.25, seed=5).double())

    def ours(**leaves):
        torch.manual_seed(5)
        return anyhead.attention(**leaves, dropout=0.25, return_lse=True)

    assert_gradients_right(ours, plainly, leaves, [torch.randn_like(leaves["q"])])
    assert not any(redone())


def test_packed_documents(redone):
    bounds = [*accumulate([3, 500, 0, 129, 700, 64, 200])]
    leaves = {
        name: x[0] for name, x in zip("qkv", qkv("cuda", 1600, 1600, 64, heads=4, kv_heads=2), strict=True)
    }

    def plainly(dtype, **x):
        parts = [
            reference(*(x[name][None, a:b] for name in "qkv"), dtype, causal=True)[0][0]
            for a, b in pairwise(bounds)
        ]
        return [torch.cat(parts)]

    def ours(**x):
        return [anyhead.varlen_attention(**x, cu_seqlens_q=ints("cuda", bounds), causal=True)[3 : bounds[-1]]]

    assert_gradients_right(ours, plainly, leaves, [torch.randn_like(leaves["q"][3 : bounds[-1]])])
    assert redone() == [True]  # the document of 64


def test_offsets_that_overlap_do_not_hang_it(redone):
    q, k, v = (x[0].requires_grad_() for x in qkv("cuda", 2000, 2000, 64))
    anyhead.varlen_attention(q, k, v, ints("cuda", [0, 1500, 300, 2000]), causal=True).sum().backward()
    assert redone() == [True]


@pytest.mark.parametrize("cause", ["one key", "lowest number", "overflow"])
def test_a_head_that_it_cannot_trust_is_redone(redone, cause):
    q, k, v = qkv("cuda", 300, 400, 64, dtype=torch.float16, peak=0.3)
    options, upstream = {}, [torch.randn_like(q)]
    if cause == "one key":
        q[..., 0], k[..., 0] = 8, 0
        k[:, 7, :, 0] = 14
    elif cause == "lowest number":
        options["mask"] = (
            torch.zeros(300, 400).to(q).index_fill(0, ints("cuda", [70]).long(), torch.finfo(q.dtype).min)
        )
    else:
        q, k, v, upstream = q * 2**-3, k * 2**-3, v * 2**13, [upstream[0] * 2**-6]
        q[..., 0], k[..., 0] = 8, 0
        k[:, 7, :, 0] = 6
    check_gradients(q, k, v, upstream, **options)
    assert redone() == [True]


@pytest.mark.parametrize("dim", [64, 256])
def test_the_last_waves_tiles_are_split(redone, monkeypatch, dim):
    few = replace(TARGETS["sm_90"], processors=7)
    monkeypatch.setattr(forward, "target_of", lambda device: few)
    q, k, v = qkv("cuda", 900, 1000, dim, heads=4, kv_heads=2)
    config = backward.plan_for(call_of(q, k, v, False), few).configs[-1]
    assert config.whole_tiles and config.splits > 1
    check_gradients(q, k, v)
    check_gradients(q, k, v, mask=torch.arange(900, device="cuda")[:, None] // 300 != 1)
    assert not any(redone())


def test_it_ends_on_a_few_sms(redone, monkeypatch):
    few = replace(TARGETS["sm_90"], processors=3)
    monkeypatch.setattr(forward, "target_of", lambda device: few)
    check_gradients(*qkv("cuda", 900, 900, 64, heads=4, kv_heads=1), causal=True)
    assert redone() == [False]
