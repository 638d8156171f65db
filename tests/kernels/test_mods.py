"""`score_mod` and `BlockMask` on each kernel, in both passes, beside the other options."""

import math
from functools import partial
from itertools import pairwise

import pytest
import torch
from inputs import HALVES, ints, qkv
from machine import INTERPRETED
from random_mods import RandomMods, eager_flex
from reference import FLOOR, assert_gradients_right, assert_right, check, check_gradients, reference
from survival import survival_of
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import anyhead


def striped(b, h, i, j):
    """It has empty, full and partial blocks, and rows that see nothing."""
    return (((j - i).abs() < 150 + 9 * h) | (j // 7 % 9 == b) & (j < 100)) & (i % 101 != 5)


def blocks_for(q, k, mod=striped, size=128):
    return create_block_mask(mod, len(q), q.shape[2], k.shape[1], k.shape[1], q.device, BLOCK_SIZE=size)


def test_a_score_mod_on_each_forward_kernel(route):
    q, k, v = route.inputs(208, batch=2)
    table = torch.randn(2, route.heads, 9, device=q.device)
    options = {"softcap": 9.0, "alibi_slopes": torch.rand(route.heads, device=q.device) / 9, "causal": True}
    route.check(q, k, v, score_mod=lambda s, b, h, i, j: s * 0.7 + table[b, h, (i - j) % 18 - 9], **options)


@pytest.mark.parametrize(("size", "offset"), [(128, None), (128, 192), ((48, 20), None)], ids=str)
def test_a_block_mask_on_each_forward_kernel(route, size, offset):
    """Only `fwd_sm90` has a way of its own for queries that begin at a multiple of 64."""
    route.skip_unless(route.kernel not in ("fwd_decode", "fwd_latent_sm90"))
    route.skip_unless(offset is None or route.kernel == "fwd_sm90")
    q, k, v = route.inputs(448, batch=2)
    stored, mask = route.store(k, v), blocks_for(q, k, size=size)
    route.assert_reached(q, *stored, mask=mask, q_offset=offset)
    check(q, *stored, mask=mask, q_offset=offset)


def test_both_functions_reach_a_kernel_with_dropout(route):
    """Triton 3.6 has lost them where no later argument was None. The rate is too low to drop anything."""
    route.skip_unless(route.kernel not in ("fwd_decode", "fwd_latent_sm90"))
    q, k, v = route.inputs(448)
    stored, options = route.store(k, v), {"mask": blocks_for(q, k), "score_mod": lambda s, *_: s / 2}
    route.assert_reached(q, *stored, dropout=1e-12, **options)
    results = anyhead.attention(q, *stored, dropout=1e-12, return_lse=True, **options)
    assert_right(*results, q, *stored, **options)


@pytest.mark.parametrize("seed", range(6 if INTERPRETED else 40))
def test_random_functions_match_eager_flex_attention(device, seed):
    check_random_functions(device, seed, torch.float32 if INTERPRETED else HALVES[seed % 2])


@pytest.mark.parametrize("seed", range(100, 140))
def test_and_in_float64(seed):
    check_random_functions("cpu", seed, torch.float64)


def check_random_functions(device, seed, dtype):
    mods = RandomMods(seed)
    real, condition, captured = mods.real(3), mods.condition(2), mods.captured(device)
    q_len, kv_len = (mods.random.randint(1, 150) for _ in range(2))
    tensors = qkv(
        device, q_len, kv_len, mods.random.choice([24, 64]), batch=2, kv_heads=1, dtype=dtype, peak=1
    )
    ids = {"ids": captured.pop("ids")}
    leaves = {name: x.transpose(1, 2) for name, x in zip("qkv", tensors, strict=True)}
    leaves |= {name: x.to(torch.promote_types(dtype, torch.float32)) for name, x in captured.items()}

    def mask_mod(b, h, i, j):
        return condition(ids, None, b, h, i, j)

    def score_mod(tables, s, b, h, i, j):  # every table gets a gradient, if only one of zeros
        return real(tables | ids, s, b, h, i, j) + 0 * (
            tables["row"][h] + tables["table"][b, 0] + tables["scalar"]
        )

    def ours(q, k, v, **tables):
        mask = create_block_mask(
            mask_mod, 2, 2, q_len, kv_len, device, BLOCK_SIZE=[128, 32, (5, 64)][seed % 3]
        )
        return anyhead.flex_attention(
            q, k, v, partial(score_mod, tables), mask, enable_gqa=True, return_lse=True
        )

    def theirs(q, k, v, dtype, **tables):
        return eager_flex(q, k, v, partial(score_mod, tables), mask_mod)

    wide = {name: x.double() for name, x in leaves.items()}
    found, plain, exact = ours(**leaves)[0], theirs(**leaves, dtype=None)[0], theirs(**wide, dtype=None)[0]
    assert (found - exact).abs().max() <= 2 * (plain - exact).abs().max() + FLOOR[dtype] * exact.abs().max()
    assert_gradients_right(
        ours, theirs, leaves, [torch.randn_like(found), torch.randn(found.shape[:3], device=device)]
    )


@pytest.mark.parametrize("dim", [64, 256])
@pytest.mark.parametrize("size", [128, (48, 20)], ids=str)
def test_gradients_through_blocks(device, dim, size):
    if INTERPRETED and dim > 64:
        pytest.skip("only Hopper has other passes for wide heads")
    q, k, v = qkv(device, 400, 400, dim, heads=2, kv_heads=1)
    check_gradients(
        q, k, v, mask=blocks_for(q, k, size=size), score_mod=lambda s, b, h, i, j: 5 * (s / 5).tanh()
    )


@pytest.mark.parametrize("factor", [-1.0, 1e-4, 300.0])
def test_fp16_gradients_keep_their_range_under_any_derivative(device, factor):
    q, k, v = qkv(device, 80, 200, 64)
    check_gradients(q, k, v, scale=abs(1 / 8 / factor), score_mod=lambda s, b, h, i, j: s * factor)


def test_a_function_may_be_undefined_where_it_is_hidden(device):
    """And on zeros, which is what the scores of rows past the last are."""
    q, k, v = (x.abs() for x in qkv(device, 70, 70, 64, dtype=torch.bfloat16))
    leaves = dict(zip("qkv", (q, k, v), strict=True))

    def decay(s, distance):
        return s / s.sqrt() * (1 + distance).rsqrt()

    ours = partial(
        anyhead.attention, causal=True, return_lse=True, score_mod=lambda s, b, h, i, j: decay(s, i - j)
    )
    plainly = partial(reference, causal=True, score_mod=lambda s, b, h, i, j: decay(s, (i - j).abs()))
    assert_gradients_right(ours, plainly, leaves, [torch.randn_like(q)])


@pytest.mark.parametrize("factor", [-1.0, 0.5], ids=["falling", "rising"])
def test_dropout_and_sinks(device, factor):
    leaves = dict(zip("qkv", qkv(device, 104, 104, 64, dtype=torch.bfloat16), strict=True))
    leaves |= {"sinks": torch.randn(2, device=device), "bias": torch.randn(199, device=device)}
    mask = blocks_for(leaves["q"], leaves["k"], size=32)
    survival = survival_of(leaves["q"], 104, 0.25, seed=5).double()

    def attend(function, bias, **given):
        torch.manual_seed(5)
        return function(**given, mask=mask, score_mod=lambda s, b, h, i, j: bias[i - j] + factor * s)

    ours = partial(attend, anyhead.attention, dropout=0.25, return_lse=True)
    plainly = partial(attend, reference, survival=survival)
    assert_gradients_right(ours, plainly, leaves, [torch.randn_like(leaves["q"])])


def test_the_lists_decide_and_not_only_the_function(device):
    q, k, v = qkv(device, 200, 200, 64)
    partial_blocks, full = [[0, 9], [3, 0], [0, 0]], [[0, 0], [1, 0], [2, -1]]
    lists = [ints(device, x) for x in ([2, 1, 0], partial_blocks, [0, 1, 2], full)]
    sizes = {"BLOCK_SIZE": (70, 50), "seq_lengths": (200, 200), "compute_q_blocks": False}
    mask = BlockMask.from_kv_blocks(*lists, mask_mod=lambda b, h, i, j: j % 2 == 0, **sizes)
    dense = torch.zeros(200, 200, dtype=torch.bool, device=device)
    dense[:70, :50:2] = dense[70:140, 150::2] = dense[70:140, 50:100] = dense[140:, 100:150] = True
    ours = partial(anyhead.attention, mask=mask, return_lse=True)
    assert_right(*ours(q, k, v), q, k, v, mask=dense)
    leaves = dict(zip("qkv", (q, k, v), strict=True))
    assert_gradients_right(ours, partial(reference, mask=dense), leaves, [torch.randn_like(q)])


def test_empty_blocks_are_never_read_and_full_ones_never_masked(general_device):
    q, k, v = (x.requires_grad_() for x in qkv(general_device, 256, 1280, 16))
    mask = create_block_mask(lambda b, h, i, j: j < 512, None, None, 256, 1280, q.device)
    mask.mask_mod = lambda b, h, i, j: j < 0
    spoilt = v.detach().index_fill(1, torch.arange(512, 1280, device=q.device), math.nan)
    out, lse = anyhead.attention(q, k, spoilt, mask=mask, q_offset=0, return_lse=True)
    assert_right(out, lse, q, k[:, :512], v[:, :512])
    assert all(x.isfinite().all() for x in torch.autograd.grad(out.sum(), (q, k)))


@pytest.mark.parametrize("made_for", [320, 150])
def test_decoding_takes_each_sequences_own_rows(planned_device, made_for):
    """Past the mask's lengths its function decides."""
    q, k, v = qkv(planned_device, 3, 320, 64, batch=3, heads=4, kv_heads=2)
    mask = create_block_mask(striped, 3, 4, made_for, made_for, q.device, BLOCK_SIZE=64)
    check(
        q,
        k,
        v,
        mask=mask,
        kv_lens=ints(q.device, [320, 2, 201]),
        score_mod=lambda s, b, h, i, j: s + i % 3 * j / 99,
    )


def test_selected_keys(general_device):
    q, k, v = qkv(general_device, 9, 300, 32)
    indices = torch.randint(-1, 300, (1, 9, 40), device=q.device, dtype=torch.int32)
    options = {"mask": blocks_for(q, k), "score_mod": lambda s, b, h, i, j: s * (1 + j % 3) / 3}
    check(q, k, v, kv_indices=indices, **options)
    options["kv_indices"] = indices
    check_gradients(q, k, v, **options)
    ours = partial(anyhead.attention, dropout=1e-12, return_lse=True, **options)
    assert_gradients_right(
        ours, partial(reference, **options), {"q": q, "k": k, "v": v}, [torch.randn_like(q)]
    )


def test_packed_sequences_count_their_own_positions(device):
    bounds, tensors = [0, 70, 70, 330, 400], qkv(device, 400, 400, 64)
    leaves = {name: x[0] for name, x in zip("qkv", tensors, strict=True)} | {
        "bias": torch.randn(4, 8, device=device)
    }
    mask = create_block_mask(lambda b, h, i, j: (i - j).abs() < 80, None, None, 200, 200, device)

    def ours(bias, **x):
        mod = {"score_mod": lambda s, b, h, i, j: s + bias[b, (i + 2 * j) % 8]}
        return [anyhead.varlen_attention(**x, cu_seqlens_q=ints(device, bounds), mask=mask, **mod)]

    def plainly(dtype, bias, **x):
        parts = []
        for row, (start, end) in zip(bias, pairwise(bounds), strict=True):
            mod = {"score_mod": lambda s, b, h, i, j, row=row: s + row[(i + 2 * j) % 8]}
            parts += [reference(*(x[name][None, start:end] for name in "qkv"), dtype, mask=mask, **mod)[0][0]]
        return [torch.cat(parts)]

    assert_gradients_right(ours, plainly, leaves, [torch.randn_like(leaves["q"])])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("used", [torch.neg, lambda x: x > 0], ids=["added", "compared"])
def test_an_index_past_a_tensor_reads_nothing(route, dtype, used):
    q, k, v = route.inputs(208)
    table = torch.ones(9, device=q.device).to(dtype)

    def attend(stride):
        return route.attend(q, k, v, score_mod=lambda s, b, h, i, j: s + used(table[(h * stride) * (j + 1)]))[
            0
        ][0]

    for stride in (9, -10, 2**32):
        if route.family == "cpu":
            with pytest.raises(IndexError, match="score_mod indexes past a captured tensor"):
                attend(stride)
        else:
            out = attend(stride)
            assert out[:, :, 0].isfinite().all() and out[:, :, 1].isnan().all()
