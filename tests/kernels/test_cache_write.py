"""Writing into caches. On the families with kernels, one launch rotates, encodes and stores."""

import math

import pytest
import torch
from inputs import BLOCK_FORMATS, FORMATS, FP8_FORMATS, amid_nan, awkward_rows, ints
from machine import INTERPRETED, on_family

import anyhead


@pytest.fixture(params=["cpu", "mma"])
def device(request):
    yield from on_family(request.param)


@pytest.mark.parametrize("format", FORMATS)
def test_it_quantises_and_skips(device, format):
    before = torch.randn(4, 8, 2, 128, device=device)
    cache, new = anyhead.quantize(before, format), torch.randn(5, 2, 128, device=device).half()
    anyhead.write_cache(anyhead.Paged(cache, ints(device, [[0]])), new, ints(device, [30, -1, 1, 32, 13]))
    before.view(32, 2, 128)[[30, 1, 13]] = new[[0, 2, 4]].float()
    assert torch.equal(cache.data, anyhead.quantize(before, format).data)


@pytest.mark.parametrize("format", [*BLOCK_FORMATS, *FP8_FORMATS, "bf16"])
def test_awkward_rows_get_the_bytes_of_quantize(device, format):
    rows = awkward_rows(80 if INTERPRETED else 4000).view(-1, 8, 128).to(device)
    scale = 32.0 if format in FP8_FORMATS else None
    cache = anyhead.Quantized.empty(rows.shape, format, device=device, scale=scale)
    anyhead.write_cache(cache, rows, torch.arange(len(rows), device=device))
    assert torch.equal(cache.data.cpu(), anyhead.quantize(rows.cpu(), format, scale).data)


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_every_fp8_value_and_every_tie(device, format):
    values = anyhead.Quantized(torch.arange(256, dtype=torch.uint8), format).dequantize()
    values = values[values.isfinite()].sort().values
    ties = (values[1:] + values[:-1]) / 2
    new = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])[None, None]
    cache = anyhead.Quantized.empty(new.shape, format, device=device)
    anyhead.write_cache(cache, new.to(device), ints(device, [0]))
    assert torch.equal(cache.data.cpu(), anyhead.quantize(new, format, 1.0).data)


@pytest.mark.parametrize("format", [*BLOCK_FORMATS, "f8_e5m2"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_does_not_become_a_number(device, format, value):
    new = torch.randn(2, 1, 128, device=device)
    new[0, 0, 5] = value
    scale = "token" if format in FP8_FORMATS else None
    cache = anyhead.Quantized.empty((2, 1, 128), format, device=device, scale=scale)
    anyhead.write_cache(cache, new, ints(device, [0, 1]))
    assert not cache.dequantize()[0, 0, 5].isfinite() and cache.dequantize()[1].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float8_e4m3fn])
def test_a_strided_tensor(device, dtype):
    whole = torch.zeros(2, 3, 10, 80, device=device).to(dtype)
    new = torch.randn(2, 3, 72, device=device).half()
    anyhead.write_cache(whole.transpose(1, 2)[..., :72], new, torch.tensor([12, 3], device=device))
    expected = torch.zeros(2, 3, 10, 80, device=device)
    expected[[1, 0], :, [2, 3], :72] = new.to(dtype).float()
    assert torch.equal(whole.float(), expected)


@pytest.mark.parametrize("format", FP8_FORMATS)
def test_on_request_a_value_that_is_too_large_becomes_the_largest(device, format):
    cache = anyhead.Quantized.empty((1, 1, 1, 4), format, device=device, scale=0.5)
    new, slots = torch.tensor([[[1e6, -1e6, 2, math.inf]]], device=device), ints(device, [0])
    anyhead.write_cache(cache, new, slots, saturate=True)
    largest = {"f8_e4m3": 448, "f8_e4m3fnuz": 240, "f8_e5m2": 57344}[format] / 2
    assert cache.dequantize().nan_to_num(7).flatten().tolist() == [largest, -largest, 2, 7]
    with pytest.raises(ValueError, match="saturate=True, but cache is f32"):
        anyhead.write_cache(new[None].clone(), new, slots, saturate=True)


def test_k_and_v_in_different_formats_and_layouts(device):
    keys = anyhead.quantize(torch.zeros(3, 4, 2, 96, device=device), "q8_0")
    values = torch.zeros(2, 20, 6, 72, dtype=torch.bfloat16, device=device).transpose(1, 2)
    for slots in ([7, -1, 0], [1, 11, 99]):  # the second write is a replay
        k, v = (
            torch.randn(3, 2, 96, device=device),
            amid_nan(torch.randn(3, 20, 72, device=device), (1, 1, 3)),
        )
        expected = keys.data.clone(), values.clone(memory_format=torch.contiguous_format)
        for token, slot in enumerate(slots):
            if 0 <= slot < 12:
                expected[0].flatten(0, 1)[slot] = anyhead.quantize(k[token], "q8_0").data
                expected[1].flatten(0, 1)[slot] = v[token]
        anyhead.write_cache((keys, values), (k, v), ints(device, slots))
        assert torch.equal(keys.data, expected[0]) and torch.equal(values, expected[1])


def test_k_and_v_side_by_side_in_one_tensor(device):
    cache, new = torch.zeros(2, 4, 1, 96, device=device), torch.randn(2, 1, 96, device=device)
    anyhead.write_cache(cache.split(64, -1), new.split(64, -1), ints(device, [6, 1]))
    assert torch.equal(cache[[1, 0], [2, 1]], new) and cache.any(3).sum() == 2
    with pytest.raises(ValueError, match=r"cache\[1\] shares memory with cache\[0\]; "):
        anyhead.write_cache((cache, cache[..., :64]), (new, new[..., :64]), ints(device, [6, 1]))


def test_rows_that_move_within_the_cache(device):
    cache, slots = torch.randn(40, 1, 32, device=device), torch.arange(1, 31, device=device)
    anyhead.write_cache(cache, cache.clone()[:30], slots)  # which a replay could repeat
    expected = torch.cat([cache[:1], cache[1:31].flip(0), cache[31:]])
    anyhead.write_cache(cache, cache[1:31], slots.flip(0))
    assert torch.equal(cache, expected)


@pytest.mark.parametrize("heads", [3, 1], ids=["and head", "alone"])
def test_it_chooses_each_tokens_scale(device, heads):
    new = (
        torch.randn(4, 3, 72, device=device) * torch.tensor([1e-20, 1, 1e20, 0], device=device)[:, None, None]
    )
    whole = torch.ones(2, 4, heads, 5, device=device)
    cache = anyhead.Quantized(
        torch.zeros(2, 4, 3, 72, dtype=torch.uint8, device=device), "f8_e4m3", whole[..., 2]
    )
    anyhead.write_cache(cache, new, ints(device, [5, 0, 2, 7]))
    peaks = new.abs().amax(2) if heads == 3 else new.abs().amax((1, 2))[:, None]
    torch.testing.assert_close(whole.view(8, heads, 5)[[5, 0, 2, 7], :, 2], peaks / 448, rtol=1e-6, atol=0)
    assert (whole != 1).sum() == 4 * heads
    found = cache.dequantize().flatten(0, 1)[[5, 0, 2, 7]]
    assert ((found - new).abs() <= peaks[..., None] / 28).all()


def turned(x, angles, interleaved):
    """As complex numbers, in float64."""
    x, pairs = x.double().clone(), angles.shape[-1]
    real, imaginary = (
        x[..., i : 2 * pairs : 2] if interleaved else x[..., i * pairs :][..., :pairs] for i in (0, 1)
    )
    product = torch.complex(real, imaginary) * torch.exp(1j * angles.double())[:, None]
    real.copy_(product.real), imaginary.copy_(product.imag)
    return x


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [48, 20])
def test_k_is_rotated_and_v_is_not(device, interleaved, pairs):
    angles, positions = 6 * torch.rand(9, pairs, device=device), torch.tensor([8, 0, 3], device=device)
    cos, sin = torch.cat([angles.cos(), angles.sin()], 1).chunk(2, 1)
    rotary = {"rotary_cos": cos, "rotary_sin": sin, "positions": positions, "rotary_interleaved": interleaved}
    k, v = torch.randn(2, 3, 2, 96, device=device)
    keys, values = torch.zeros(2, 3, 2, 96, device=device)
    slots, small = torch.arange(3, device=device), anyhead.Quantized.empty(k.shape, "q8_0", device=device)
    anyhead.write_cache((keys, values), (k, v), slots, **rotary)
    anyhead.write_cache(small, k, slots, **rotary)
    torch.testing.assert_close(keys, turned(k, angles[positions], interleaved).float())
    assert torch.equal(values, v) and torch.equal(small.data, anyhead.quantize(keys, "q8_0").data)

    positions[1] = 9
    if anyhead.explain(k[None], k[None], k[None]).family == "cpu":
        with pytest.raises(ValueError, match="positions has 9, but rotary_cos has 9 rows; use 0 to 8"):
            anyhead.write_cache(keys, k, slots, **rotary)
    else:
        anyhead.write_cache(keys, k, slots, **rotary)
        assert keys[1, :, : 2 * pairs].isnan().all() and keys[::2].isfinite().all()


def test_a_refused_v_leaves_k_as_it_was():
    keys, values = torch.zeros(2, 1, 8), torch.zeros(2, 1, 8).to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="new holds 500"):
        anyhead.write_cache((keys, values), (keys + 1, keys + 500), ints("cpu", [0, 1]))
    assert not keys.any()
