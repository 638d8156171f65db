"""`precision="8bit"`. The error is the norm of the difference from float64, over the norm of the result."""

import math
import os
from functools import partial

import pytest
import torch
from inputs import amid_nan, growing, ints, plan_of, qkv
from machine import INTERPRETED
from reference import reference

import anyhead

pytestmark = pytest.mark.parametrize("route", ["mma", "hopper", "sm80"], indirect=True)
attention = partial(anyhead.attention, precision="8bit")
LONG = 150 if INTERPRETED else 1100


def inputs(route, q_len=130, kv_len=LONG, dim=128, v_dim=None, **sizes):
    return qkv(route.device, q_len, kv_len, dim, v_dim, **{"peak": 1} | sizes)


def assert_close(out, lse, q, k, v, **options):
    exact, exact_lse = reference(q, k, v, **options)
    errors = (out.double() - exact).square().sum((1, 3)) / exact.square().sum((1, 3)).clamp(min=1e-300)
    assert errors.max().sqrt() < 0.05
    assert not out[exact_lse.transpose(1, 2) == -math.inf].any()
    torch.testing.assert_close(lse.double(), exact_lse, atol=0.15, rtol=0.01)


def check(q, k, v, **options):
    assert plan_of(q, k, v, precision="8bit", **options).eight_bits
    out, lse = attention(q, k, v, return_lse=True, **options)
    assert_close(out, lse, q, k, v, **options)
    return out


@pytest.mark.parametrize(("dim", "v_dim"), [(128, 128), (40, 40), (72, 72), (256, 256), (192, 128)])
def test_head_sizes(route, dim, v_dim):
    dtype = torch.bfloat16 if dim % 64 == 0 else torch.float16
    q, k, v = inputs(route, dim=dim, v_dim=v_dim, batch=2, heads=4, kv_heads=2, dtype=dtype)
    check(*map(amid_nan, (q, k, v)))


@pytest.mark.parametrize(("dim", "v_dim"), [(9, 17), (576, 512)])
def test_odd_and_wide_heads(route, dim, v_dim):
    if route.family == "hopper":
        pytest.skip("hopper takes neither")
    check(*inputs(route, 40, 140, dim, v_dim))


def test_fp32(route):
    check(*inputs(route, dim=64, dtype=torch.float32))


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"causal": True, "q_offset": -40},
        {"window": (70, 9)},
        {"scale": -0.1},
        {"softcap": 2.0},
    ],
    ids=str,
)
def test_options(route, options):
    check(*inputs(route, 300, batch=2, heads=4, kv_heads=1), **options)


def test_masks_sinks_and_functions(route):
    q, k, v = inputs(route, batch=2)
    check(q, k, v, mask=torch.rand(2, 1, 1, LONG, device=q.device) < 0.7, sinks=torch.randn(2).to(q.device))
    check(q, k, v, mask=torch.randn(130, LONG).to(q), score_mod=lambda s, b, h, i, j: s + j % 3)


def test_keys_past_the_lengths_have_no_part(route):
    q, k, v = inputs(route, batch=3)
    lengths = [LONG - 9, 0, 3]
    for entry, length in enumerate(lengths):
        k[entry, length:], v[entry, length:] = math.nan, 6e4
    check(q, k, v, kv_lens=ints(q.device, lengths))


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences_have_their_own_scales(route, causal):
    starts = [0, 70, 70, 71, 200, 200 + LONG]
    q, k, v = inputs(route, starts[-1], starts[-1], heads=4, kv_heads=2)
    k[:, :70] += 30
    v[:, :70] *= 1000
    v[:, 71:200] /= 1000
    offsets = ints(q.device, starts)
    out, lse = anyhead.varlen_attention(
        q[0], k[0], v[0], offsets, offsets, causal=causal, return_lse=True, precision="8bit"
    )
    for part in map(slice, starts, starts[1:]):
        if part.stop > part.start:
            tensors = (x[:, part] for x in (q, k, v))
            assert_close(out[None, part], lse[None, :, part], *tensors, causal=causal)


def test_a_large_bias_in_a_few_channels(route):
    q, k, v = inputs(route)
    k[..., [3, 40, 99]] += torch.tensor([80.0, -200.0, 50.0]).to(k)
    check(q, k, v)


@pytest.mark.parametrize("factor", [1e-25, 1e25])
def test_the_range_of_bf16(route, factor):
    q, k, v = inputs(route, dtype=torch.bfloat16)
    check(q / factor, k * factor, v * factor)


@pytest.mark.parametrize("factor", [3.0, 30.0, 1e20])
def test_values_larger_than_any_in_the_sample(route, factor):
    """Two heads each have such a key, in another block. Among so many keys, the sample skips both."""
    q, k, v = inputs(route, kv_len=1100, batch=2, dtype=torch.bfloat16)
    v[0, 1, 1] *= factor
    v[1, 1099, 0] *= -2 * factor
    q[0, :, 1], q[1, :, 0] = q[0, :, 1] + k[0, 1, 1] / 2, q[1, :, 0] + k[1, 1099, 0] / 2
    check(q, k, v)


def test_a_sample_of_zeros_in_a_packed_sequence(route):
    starts = [0, 300, 812, 900]
    q, k, v = inputs(route, starts[-1], starts[-1])
    v[:, 300:812:2] = 0
    offsets = ints(q.device, starts)
    out, lse = anyhead.varlen_attention(q[0], k[0], v[0], offsets, offsets, return_lse=True, precision="8bit")
    for part in map(slice, starts, starts[1:]):
        assert_close(out[None, part], lse[None, :, part], *(x[:, part] for x in (q, k, v)))


@pytest.mark.parametrize("layout", ["heads first", "unaligned", "columns apart"])
def test_layouts_of_the_queries(route, layout):
    q, k, v = inputs(route, dim=72, heads=6, kv_heads=1)
    other = {
        "heads first": lambda: q.transpose(1, 2).contiguous().transpose(1, 2),
        "unaligned": lambda: torch.nn.functional.pad(q, (1, 2), value=math.nan)[..., 1:-2],
        "columns apart": lambda: torch.stack([q, q * math.nan], -1)[..., 0],
    }[layout]()
    check(other, k + 3, v, causal=True)


@pytest.mark.skipif(INTERPRETED, reason="too slow")
def test_a_padding_mask_over_more_tiles_than_processors(route):
    q, k, v = inputs(route, 2900, 9000, heads=10)
    key = torch.arange(9000, device=q.device)
    for mask in (key < 6001, (key < 70) | (key > 8900), key // 64 == 70):
        assert route.family != "hopper" or plan_of(q, k, v, precision="8bit", mask=mask).uses_stream_k
        check(q, k, v, mask=mask)


def test_a_rising_row_max(route):
    q, k, v = inputs(route)
    check(q, growing(k), v)


@pytest.mark.skipif(INTERPRETED, reason="too slow")
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("climb", [0.0, 6.0, -6.0])
def test_peaked_rows_whose_max_moves_between_promotions(route, dim, climb):
    """By so many logits in all. At head size 256, Hopper's second level of sums is in scratch space."""
    rows = 2000  # among fewer, one row with a single strong key decides a head's error
    q, k, v = inputs(route, rows, 9000, dim, peak=2, dtype=torch.bfloat16)
    shares = torch.linspace(0.5, 1.5, 8)  # equal channels would all round the same way in int8
    q[..., :8], k[..., :8] = 4, (torch.linspace(0, climb * dim**0.5 / 32, 9000)[:, None, None] * shares).to(k)
    check(q, k, v)


@pytest.mark.skipif(INTERPRETED, reason="too slow")
@pytest.mark.parametrize("has_sink", [False, True])
def test_131072_keys(route, has_sink):
    """With a sink, one key weighs as much as all others, which are each too weak for e4m3 beside it."""
    q, k, v = inputs(route, 200, 131072, dtype=torch.bfloat16)
    if has_sink:
        q[..., 0], k[..., 0], k[:, 0], k[:, 0, :, 0] = 4, 0, 0, 35
    check(q, k, v)
    check(q, k, v + 1)


@pytest.mark.skipif("ANYHEAD_ACTIVATIONS" not in os.environ, reason="see activations.py")
def test_real_activations(route):
    for tensors in torch.load(os.environ["ANYHEAD_ACTIVATIONS"]).values():
        q, k, v = (x.to(route.device) for x in tensors)
        exact, _ = reference(q, k, v)
        assert (attention(q, k, v) - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("name", "qkv")
def test_nan_shows(route, name):
    tensors = dict(zip("qkv", inputs(route), strict=True))
    tensors[name][0, 5, 1, 7] = math.nan
    out = attention(**tensors)
    assert out[0, 5, 1, 7].isnan()
    assert out[:, :, 0].isfinite().all()


def test_a_repeated_call_finds_new_scales(route):
    q, k, v = inputs(route)
    first = check(q, k, v)
    for _ in range(3):
        assert torch.equal(attention(q, k, v), first)
    check(q / 8, k * 8 + 5, v * 50)
