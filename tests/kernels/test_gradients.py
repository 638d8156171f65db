"""The backward pass, and dropout."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from inputs import DTYPES, HALVES, amid_nan, ints, paged, qkv, stored_as
from machine import INTERPRETED
from reference import assert_gradients_right, assert_right, check_gradients, gradients, reference
from survival import survival_of
from torch.utils.checkpoint import checkpoint

import anyhead


@pytest.mark.parametrize("dim", [40, 72, 104])
def test_heads_sliced_from_nan(device, dim):
    q, k, v = map(amid_nan, qkv(device, 70, 133, dim))
    check_gradients(q, k, v, [amid_nan(torch.randn_like(q))], causal=dim == 72)


@pytest.mark.parametrize("dtype", DTYPES)
def test_groups_and_a_narrower_v(general_device, dtype):
    check_gradients(
        *qkv(general_device, 33, 70, 46, 17, batch=2, heads=6, kv_heads=2, dtype=dtype), causal=True
    )


@pytest.mark.parametrize(("dim", "v_dim"), [(1, 1), (128, 128), (256, 256), (72, 320), (1024, 40)])
def test_head_sizes(general_device, dim, v_dim):
    check_gradients(*qkv(general_device, 19, 35, dim, v_dim, heads=1, peak=1))


def test_both_gradients_reach_a_k_that_holds_v(general_device):
    q, k, _ = qkv(general_device, 5, 20, 576, heads=2, kv_heads=1)
    assert_gradients_right(
        lambda q, k: anyhead.attention(q, k, k[..., :512], return_lse=True),
        lambda q, k, dtype: reference(q, k, k[..., :512], dtype),
        {"q": q, "k": k},
        [torch.randn_like(q[..., :512])],
    )


@pytest.mark.parametrize("window", [(20, 3), (0, None), (None, 70)], ids=str)
def test_windows_and_offsets(device, window):
    q, k, v = qkv(device, 140, 150, 40, batch=2, heads=1)
    check_gradients(q, k, v, window=window, q_offset=ints(device, [-75, 33]))


def test_score_options(general_device):
    q, k, v = qkv(general_device, 37, 90, 40, batch=2, heads=4, kv_heads=2)
    slopes, sinks = torch.rand(2, 4, device=q.device) / 8, torch.randn(4, device=q.device) * 3
    mask = torch.randn(37, 90, device=q.device)
    check_gradients(q, k, v, softcap=4.0, alibi_slopes=slopes, sinks=sinks, mask=mask, scale=-0.2)


@pytest.mark.parametrize(
    "shape", [(2, 2, 35, 40), (1, 2, 35, 40), (2, 1, 1, 40), (35, 1), (40,), ()], ids=str
)
def test_an_additive_masks_gradient_has_its_shape(general_device, shape):
    q, k, v = qkv(general_device, 35, 40, 40, batch=2)
    check_gradients(q, k, v, mask=torch.randn(shape).to(q), causal=True)


@pytest.mark.parametrize("blocks", [1, 2, 6])
def test_a_shared_masks_gradient_in_any_count_of_parts(general_device, monkeypatch, blocks):
    monkeypatch.setattr("anyhead._api.dispatch.backward._BLOCKS_OF_A_MASK", blocks)
    q, k, v = qkv(general_device, 9, 20, 16, batch=3, heads=3)
    check_gradients(q, k, v, mask=torch.randn(9, 20).to(q))


def test_empty_rows_and_a_stale_cache_give_zeros(device):
    q, k, v = qkv(device, 40, 70, 40, batch=3)
    k[1] = v[1] = k[2, 9:] = v[2, 9:] = math.nan
    mask = torch.rand(40, 70, device=q.device) < 0.7
    mask[5] = False
    found = check_gradients(q, k, v, mask=mask, causal=True, kv_lens=ints(q.device, [70, 0, 9]))
    zeros = [found["q"][:, 5], found["q"][1], found["q"][2, :31], found["k"][1], found["v"][2, 9:]]
    assert not any(part.any() for part in zeros)


@pytest.mark.parametrize("sizes", [(0, 3, 4), (1, 0, 4), (1, 3, 0)], ids=str)
def test_zero_sizes(general_device, sizes):
    q, k, v = qkv(general_device, *sizes[1:], 40, batch=sizes[0])
    found = gradients(
        partial(anyhead.attention, return_lse=True), {"q": q, "k": k, "v": v}, [torch.ones_like(q)]
    )
    assert [x.shape for x in found.values()] == [q.shape, k.shape, v.shape]
    assert not any(x.any() for x in found.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_row_masked_with_the_lowest_number_keeps_its_sum(general_device, dtype):
    q, k, v = qkv(general_device, 4, 70, 40, dtype=dtype)
    mask = torch.zeros(4, 70, dtype=dtype, device=q.device)
    mask[2] = torch.finfo(dtype).min
    upstream = torch.zeros_like(q)
    upstream[:, 2] = 70
    found = gradients(partial(anyhead.attention, q, k, mask=mask, return_lse=True), {"v": v}, [upstream])
    torch.testing.assert_close(found["v"], torch.ones_like(v))


@pytest.mark.parametrize("lead", [14, 300])
def test_rows_that_give_all_their_weight_to_one_key(device, lead):
    """Their gradients are far smaller than the rounding of the result would make them."""
    q, k, v = qkv(device, 20, 40, 40, peak=0.3)
    q[..., 0], k[..., 0] = 40**0.5, 0
    k[:, 7, :, 0] = lead
    check_gradients(q, k, v, [torch.randn_like(q)])


@pytest.mark.parametrize("seed", [44, 45, 46, 94])
def test_among_few_scores_the_rounding_of_the_result_does_not_show(device, seed):
    """With these seeds it would, in a row whose gradients are small beside its neighbours'."""
    torch.manual_seed(seed)
    q, k, v = qkv(device, 4, 6, 64, heads=1)
    check_gradients(q, k * torch.linspace(2, 0.1, 6).to(k)[:, None, None], v)


@pytest.mark.parametrize("seed", range(3))
def test_a_lone_keys_mask_gets_the_gradient_of_lse_alone(general_device, seed):
    torch.manual_seed(seed)
    q, k, v = qkv(general_device, 1, 1, 56, 113, heads=3, dtype=torch.float32, peak=0.3)
    check_gradients(q, k, v, mask=q.new_zeros(1))


def test_equal_huge_scores(device):
    q, k, v = qkv(device, 3, 70, 40)
    attend = partial(anyhead.attention, q.fill_(300), k.fill_(-300), return_lse=True)
    found = gradients(attend, {"v": v}, [torch.full_like(q, 70)])
    torch.testing.assert_close(found["v"], torch.full_like(v, 3))


def test_packed_sequences(device):
    q, k, v = (x[0] for x in qkv(device, 120, 200, 40, heads=4, kv_heads=2))
    bounds = [(0, 2), (20, 9), (20, 50), (30, 50), (115, 190)]
    q_starts, kv_starts = (ints(q.device, starts) for starts in zip(*bounds, strict=True))
    k[190:] = v[:2] = math.nan

    def plainly(q, k, v, sinks, dtype):
        parts = [
            reference(q[None, a:b], k[None, c:d], v[None, c:d], dtype, causal=True, sinks=sinks)
            for (a, c), (b, d) in zip(bounds, [*bounds[1:], (120, 190)], strict=True)
        ]
        return torch.cat([out[0] for out, _ in parts]), torch.cat([lse[0] for _, lse in parts], 1)

    ours = partial(
        anyhead.varlen_attention, cu_seqlens_q=q_starts, cu_seqlens_k=kv_starts, causal=True, return_lse=True
    )
    leaves = {"q": q, "k": k, "v": v, "sinks": torch.randn(4, device=q.device)}
    assert_gradients_right(ours, plainly, leaves, [torch.randn_like(q), torch.randn(4, 120, device=q.device)])


@pytest.mark.parametrize("shape", [(4,), (2, 4)], ids=str)
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_gradient_of_the_slopes(device, shape, is_packed):
    q, k, v = qkv(device, 70, 90, 16, batch=2, heads=4, kv_heads=2)
    leaves = {"q": q, "k": k, "v": v, "alibi_slopes": torch.rand(shape, device=q.device) / 20}

    def packed(q, k, v, alibi_slopes):
        starts = (ints(q.device, [0, n, 2 * n]) for n in (70, 90))
        out = anyhead.varlen_attention(
            *(x.flatten(0, 1) for x in (q, k, v)), *starts, alibi_slopes=alibi_slopes
        )
        return [out.view(q.shape)]

    ours = packed if is_packed else partial(anyhead.attention, return_lse=True)
    assert_gradients_right(ours, reference, leaves, [torch.randn_like(q)])


def test_packed_queries_on_a_cache(device):
    q, k, v = qkv(device, 6, 70, 40, batch=2)
    lengths = ints(q.device, [70, 20])

    def ours(q, k, v):
        out = anyhead.varlen_attention(
            q.flatten(0, 1), k, v, ints(q.device, [0, 6, 12]), kv_lens=lengths, causal=True
        )
        return (out.view(q.shape),)

    plainly = partial(reference, kv_lens=lengths, causal=True)
    assert_gradients_right(ours, plainly, {"q": q, "k": k, "v": v}, [torch.randn_like(q)])


def test_through_merge(general_device):
    q, k, v = qkv(general_device, 30, 25, 40, dtype=torch.float32)

    def ours(q, k, v):
        parts = [
            anyhead.attention(q, k[:, a:b], v[:, a:b], causal=True, q_offset=-5 - a, return_lse=True)
            for a, b in ((0, 10), (10, 25))
        ]
        return anyhead.merge(*zip(*parts, strict=True))

    upstream = [torch.randn_like(q), torch.randn(1, 2, 30, device=q.device)]
    assert_gradients_right(ours, partial(reference, causal=True), {"q": q, "k": k, "v": v}, upstream)


def test_float64_passes_gradcheck():
    q, k, v = (x.requires_grad_() for x in qkv("cpu", 4, 5, 3, heads=2, kv_heads=1, dtype=torch.float64))
    mask, sinks = (torch.randn(size, dtype=torch.float64, requires_grad=True) for size in (5, 2))

    def attend(q, k, v, mask, sinks):
        torch.manual_seed(1)
        return anyhead.attention(q, k, v, mask=mask, sinks=sinks, softcap=3.0, dropout=0.3, return_lse=True)

    assert torch.autograd.gradcheck(attend, (q, k, v, mask, sinks))


def test_an_overflow_reaches_the_gradients(device):
    q, k, v = qkv(device, 20, 20, 40)
    attend = partial(anyhead.attention, return_lse=True)
    upstream = torch.randn_like(q)
    upstream[0, 3, 1, 7] = math.inf
    assert not any(
        x.isfinite().all() for x in gradients(attend, {"q": q, "k": k, "v": v}, [upstream]).values()
    )
    huge = gradients(partial(attend, q, k[:, :1]), {"v": v[:, :1]}, [torch.full_like(q, 60_000)])
    assert huge["v"].isinf().all()


def test_gradients_that_are_not_given_raise():
    q, k, v = qkv("cpu", 3, 16, 32)
    q.requires_grad_()
    for arguments, options, words in [
        ((stored_as(k, "q8_0"), v), {}, "k is Quantized"),
        ((k, *paged((v,), 8)), {}, "v is Paged"),
        ((k.to(torch.float8_e4m3fn), v), {}, "k is torch.float8"),
        ((k, v), {"kv_indices": ints("cpu", [[[1]]]), "mask": q[0, 0, 0, :1]}, "beside kv_indices"),
    ]:
        with pytest.raises(NotImplementedError, match=words):
            anyhead.attention(q, *arguments, **options)
        with torch.no_grad():
            assert not anyhead.attention(q, *arguments, **options).requires_grad
    (first,) = torch.autograd.grad(anyhead.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        first.sum().backward()


def test_dropout_has_the_same_mask_forward_and_backward(general_device):
    q, k, v = qkv(general_device, 70, 72, 40, batch=2, heads=4, kv_heads=2)
    survival = survival_of(q, 72, 0.25, seed=5).double()
    leaves = {"q": q, "k": k, "v": v, "mask": torch.randn(70, 72).to(q)}

    def ours(**leaves):
        torch.manual_seed(5)
        return anyhead.attention(**leaves, causal=True, dropout=0.25, return_lse=True)

    assert_right(*ours(**leaves), **leaves, causal=True, survival=survival)
    assert_gradients_right(
        ours, partial(reference, causal=True, survival=survival), leaves, [torch.randn_like(q)]
    )


def test_packed_sequences_drop_like_a_batch(general_device):
    q, k, v = qkv(general_device, 20, 20, 40, batch=2, dtype=torch.float32)
    leaves, upstream = {"q": q, "k": k, "v": v}, [torch.randn_like(q)]

    def packed(q, k, v):
        tokens = (x.flatten(0, 1) for x in (q, k, v))
        return (anyhead.varlen_attention(*tokens, ints(q.device, [0, 20, 40]), dropout=0.5).view(q.shape),)

    found = []
    for attend in (packed, partial(anyhead.attention, dropout=0.5, return_lse=True)):
        torch.manual_seed(3)
        found.append(gradients(attend, leaves, upstream))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_is_independent_across_rows_keys_and_calls(rate):
    q = torch.ones(4, 256, 4, 8, device="cpu" if INTERPRETED else "cuda")
    first, second = (survival_of(q, 256, rate, seed) * (1 - rate) - (1 - rate) for seed in (0, 1))
    deviation = math.sqrt(rate * (1 - rate))
    assert first.mean().abs() < 4 * deviation / math.sqrt(first.numel())
    for other in (second, *(first.roll(shift, axis) for axis in range(4) for shift in (1, 2))):
        assert (first * other).mean().abs() < 6 * deviation**2 / math.sqrt(first.numel())
    for means, count in ((first.mean(3), 256), (first.mean((0, 1, 2)), 4096)):
        assert 0.85 < means.std() * math.sqrt(count) / deviation < 1.15


def test_dropout_follows_the_generator(general_device):
    q, k, v = qkv(general_device, 9, 30, 40)
    torch.manual_seed(1)
    first, second = (anyhead.attention(q, k, v, dropout=0.5) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(anyhead.attention(q, k, v, dropout=0.5), first) and not torch.equal(first, second)
    assert not anyhead.attention(q, k, v, dropout=1.0).any()


@pytest.mark.parametrize("overridden", [False, True])
@pytest.mark.parametrize("way", ["reentrant", "non-reentrant", "compiled"])
def test_checkpointing_and_compiling_change_no_gradient(way, overridden):
    q, k, v = qkv("cpu" if INTERPRETED else "cuda", 20, 20, 40)

    def block(q, k, v):
        if overridden:
            return torch.nn.functional.scaled_dot_product_attention(q * 2, k, v, dropout_p=0.3)
        return anyhead.attention(q * 2, k, v, dropout=0.3, causal=True)

    wrapped = partial(checkpoint, block, use_reentrant=way == "reentrant")
    if way == "compiled":
        wrapped = torch.compile(block, backend="aot_eager", fullgraph=True)
    found = []
    with anyhead.override_sdpa() if overridden else nullcontext():
        for function in (block, wrapped):
            torch.manual_seed(2)
            leaves = [x.clone().requires_grad_() for x in (q, k, v)]
            function(*leaves).square().sum().backward()
            found.append([x.grad for x in leaves])
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize(
    "dims", [(8, 8), (40, 40), (72, 72), (112, 112), (128, 128), (192, 128), (256, 256)], ids=str
)
@pytest.mark.parametrize("dtype", HALVES)
def test_large_gradients_are_right_and_the_same_every_time(cuda, dims, dtype):
    q, k, v = qkv(cuda, 1100, 1300, *dims, batch=2, heads=8, kv_heads=2, dtype=dtype)
    check_gradients(q, k, v, kv_lens=ints(cuda, [0, 777]), sinks=torch.randn(8, device=cuda))
    upstream = [torch.randn_like(q[..., : dims[1]])]
    first = check_gradients(q, k, v, upstream, causal=True)
    attend = partial(anyhead.attention, causal=True, return_lse=True)
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(10):
            assert all(
                map(
                    torch.equal,
                    gradients(attend, {"q": q, "k": k, "v": v}, upstream).values(),
                    first.values(),
                )
            )
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("kind", ["causal", "bias", "padding", "wide", "portable", "selected", "lengths"])
def test_a_replay_gives_the_gradients_of_its_own_tensors(cuda, kind, monkeypatch):
    for turn in range(5):
        if turn == 3:
            monkeypatch.setattr("anyhead._runtime.launcher.run", None)
        q, k, v = qkv(cuda, 700, 896, 256 if kind == "wide" else 64, batch=2, heads=4, kv_heads=2)
        padding = torch.arange(896, device=cuda) < 800 - 150 * turn
        options = {
            "causal": {"causal": True, "sinks": torch.randn(4, device=cuda)},
            "bias": {"mask": torch.randn(4, 700, 896).to(q)},
            "lengths": {"kv_lens": ints(cuda, [896 - 200 * turn, 300])},
            "selected": {"kv_indices": torch.rand(2, 1, 896, device=cuda).argsort()[..., :64].int()},
        }
        with anyhead.use_kernel("mma") if kind == "portable" else nullcontext():
            check_gradients(q, k, v, [torch.randn_like(q)], **options.get(kind, {"mask": padding}))


@pytest.mark.parametrize("dim", range(16, 257, 16))
def test_every_width_of_the_sm90_backward_pass(hopper, dim):
    """Each is a binary of its own, and the assembler has failed on a single one."""
    check_gradients(*qkv(hopper, 300, 400, dim), causal=dim % 32 == 0)


@pytest.mark.parametrize("kv_heads", [38, 19])
def test_causal_heads_in_uneven_sections(cuda, monkeypatch, kv_heads):
    monkeypatch.setattr("anyhead._kernels.common.scheduler.tiles._SECTION_BYTES", 1)
    check_gradients(*qkv(cuda, 700, 900, 72, batch=7, heads=38, kv_heads=kv_heads), causal=True)


def test_the_backward_pass_stores_no_scores(cuda):
    q, k, v = (x.requires_grad_() for x in qkv(cuda, 16384, 16384, 72, heads=4))
    out = anyhead.attention(q, k, v)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out.backward(out.detach())
    # The three gradients, an fp32 sum of dQ, and a few numbers for each row.
    assert torch.cuda.max_memory_allocated() - before < (3 + 2 + 1) * q.nbytes


def test_a_graph_draws_a_new_mask_for_each_replay(cuda):
    q, k, v = qkv(cuda, 1, 64, 64, heads=1, dtype=torch.float32)
    v = torch.eye(64, device=cuda).view(v.shape).requires_grad_()

    def step():
        out = anyhead.attention(q, k, v, dropout=0.5)
        return out.detach().flatten(), torch.autograd.grad(out.sum(), v)[0][0, :, 0, 0]

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        weights, weights_in_backward = step()
    masks = set()
    for _ in range(3):
        graph.replay()
        torch.testing.assert_close(weights, weights_in_backward, atol=0, rtol=1e-4)
        masks.add(tuple((weights == 0).tolist()))
    assert len(masks) == 3
