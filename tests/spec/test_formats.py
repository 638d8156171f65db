"""K/V formats: their bytes, their values, and attention that reads them in place."""

import io
import struct
import sys
from itertools import accumulate

import gguf
import numpy as np
import pytest
import torch
from inputs import BLOCK_FORMATS, DTYPES, FORMATS, FP8_FORMATS, awkward_rows, qkv, stored_as
from machine import INTERPRETED
from reference import assert_right, check

import anyhead

GGUF_WRITES = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "f16", "bf16", "f32"]


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda" and INTERPRETED:
        pytest.skip("needs a GPU")
    return request.param


def gguf_type(format):
    return gguf.GGMLQuantizationType[format.upper()]


@pytest.mark.parametrize("format", GGUF_WRITES)
def test_bytes_equal_those_of_gguf(place, format):
    rows = awkward_rows()
    expected = gguf.quants.quantize(rows.numpy(), gguf_type(format)).view(np.uint8)
    assert np.array_equal(anyhead.quantize(rows.to(place), format).data.cpu().numpy(), expected)


@pytest.mark.parametrize("format", [*GGUF_WRITES, "iq4_nl"])
def test_values_equal_those_of_gguf(place, format):
    stored = anyhead.quantize(awkward_rows().to(place), format)
    expected = gguf.quants.dequantize(stored.data.cpu().numpy(), gguf_type(format))
    assert np.array_equal(stored.dequantize().cpu().numpy(), expected)


def test_iq4_nl_takes_the_nearest_level(place):
    rows = torch.randn(50, 32)
    stored = anyhead.quantize(rows.to(place), "iq4_nl")
    levels = (
        stored.data[:, :2].cpu().contiguous().view(torch.float16)
        * torch.tensor(gguf.quants.IQ4_NL.kvalues).float()
    )
    best = (rows[..., None] - levels[:, None]).abs().amin(-1)
    torch.testing.assert_close((stored.dequantize().cpu() - rows).abs(), best)
    assert best.norm() < 0.1 * rows.norm()


def test_q1_0_layout(place):
    row = torch.full((128,), -2.0)
    row[[0, 9, 127]] = 2
    stored = anyhead.quantize(row.to(place), "q1_0")
    assert bytes(stored.data.tolist()) == struct.pack("<e", 2) + bytes([1, 2, *[0] * 13, 128])
    assert torch.equal(stored.dequantize().cpu(), row)


def test_q2_0_layout(place):
    row = torch.zeros(64)
    row[:5] = torch.tensor([-3, 1.4, 3, 1.6, -1.6])
    stored = anyhead.quantize(row.to(place), "q2_0")
    assert bytes(stored.data.tolist()) == struct.pack("<e", 3) + bytes(
        [0b10100100, 0b01010100, *[0b01010101] * 14]
    )
    assert stored.dequantize()[:6].tolist() == [-3, 0, 3, 3, -3, 0]


def test_f8_rounds_to_even_and_clamps_to_a_given_scale(place):
    stored = anyhead.quantize(torch.tensor([1e4, -1e4, 17, 19, 1 / 512], device=place), "f8_e4m3", 1.0)
    assert stored.dequantize().tolist() == [448, -448, 16, 20, 1 / 512]


@pytest.mark.parametrize(
    ("peak", "scale"), [(0, 1), (0.02, 1), (448, 1), (449, 2), (896, 2), (1e30, 2.0**91), (1e-6, 2.0**-28)]
)
def test_f8_chooses_a_scale(place, peak, scale):
    x = torch.linspace(-1, 0.5, 96, dtype=torch.float64, device=place).view(2, 3, 16) * peak
    stored = anyhead.quantize(x, "f8_e4m3")
    assert stored.scale.item() == scale
    assert (stored.dequantize(torch.float64) - x).abs().max() <= peak / 16


def test_f8_keeps_what_is_not_finite_out_of_its_scale(place):
    x = torch.tensor([torch.inf, -torch.inf, torch.nan, 1024, 3], device=place)
    values = anyhead.quantize(x, "f8_e4m3").dequantize()
    assert values[:3].isnan().all() and values[3:].tolist() == [1024, 3]


def test_f8_chooses_its_scale_when_compiled(place):
    x = torch.randn(2, 3, 16, device=place) * 1e4
    restore = torch.compile(
        lambda x: anyhead.quantize(x, "f8_e4m3").dequantize(), backend="aot_eager", fullgraph=True
    )
    assert (restore(x) - x).norm() < 0.04 * x.norm()


@pytest.mark.parametrize("scale", [None, 4.0, [1.0, 4.0], "plain"])
def test_write_cache_keeps_an_f8_caches_scale_and_never_saturates(place, scale):
    data = torch.zeros(4, 2, 16, dtype=torch.uint8, device=place)
    given = torch.tensor(scale, device=place) if isinstance(scale, list) else scale
    cache = data.view(torch.float8_e4m3fn) if scale == "plain" else anyhead.Quantized(data, "f8_e4m3", given)
    values = cache.float if scale == "plain" else cache.dequantize
    new, slots = torch.ones(2, 2, 16, device=place), torch.tensor([2, -1], device=place)
    new[0, 1, 5], new[1] = 448 if scale in (None, "plain") else 4 * 448, 1e9  # the second token is skipped
    anyhead.write_cache(cache, new, slots)
    assert torch.equal(values()[2], new[0])
    if place == "cpu":
        with pytest.raises(ValueError, match=r"new holds.*at most.*larger scale"):
            anyhead.write_cache(cache, 2 * new, slots)
        assert torch.equal(values()[2], new[0])
    else:
        anyhead.write_cache(cache, 2 * new, slots)
        assert values().isnan().nonzero().tolist() == [[2, 1, 5]]


def peak_bytes(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        result = function()
    changes = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(x.nbytes() for x in sorted(changes, key=lambda x: x.start_ns()))), result


@pytest.mark.parametrize("shape", [(700, 3, 128), (7000, 3, 128), (2**19,)])
@pytest.mark.parametrize("format", [*BLOCK_FORMATS, "f8_e4m3"])
def test_quantize_needs_little_memory_on_a_cpu(format, shape):
    x = torch.randn(shape, dtype=torch.float16)
    peak, stored = peak_bytes(lambda: anyhead.quantize(x, format))
    assert stored.data.nbytes <= peak <= 2 * (x.nbytes + stored.data.nbytes) - x.nbytes
    end = anyhead.quantize(x.flatten()[-256:], format)
    assert torch.equal(stored.data.flatten()[-len(end.data) :], end.data)
    assert torch.equal(stored.dequantize().flatten()[-256:], end.dequantize())


@pytest.mark.parametrize("format", [*BLOCK_FORMATS, *FP8_FORMATS])
def test_kernels_decode_arbitrary_bytes(general_device, format):
    """With one key, the result is that key's V."""
    data = torch.randint_like(anyhead.Quantized.empty((16, 1, 1, 256), format).data, 256)
    if format in FP8_FORMATS:
        data[0, 0, 0] = torch.arange(256)
    v = anyhead.Quantized(data.to(general_device), format)
    q = torch.zeros(16, 1, 1, 16, device=general_device)
    out, expected = anyhead.attention(q, q, v), v.dequantize()
    finite = expected.isfinite()
    torch.testing.assert_close(out[finite], expected[finite], rtol=1e-6, atol=0)
    assert not out[~finite].isfinite().any()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_reads_each_format(general_device, format, dtype):
    q, k, v = qkv(general_device, 3, 300, 128, heads=4, kv_heads=2, dtype=dtype)
    check(q, stored_as(k, format), stored_as(v, format), causal=True)


@pytest.mark.parametrize(
    ("k_format", "dim", "v_format", "v_dim"),
    [("q8_0", 96, "q4_0", 160), (None, 72, "q5_1", 32), ("q2_0", 192, None, 40), ("q4_1", 1024, "q1_0", 896)],
)
def test_k_and_v_in_different_formats(general_device, k_format, dim, v_format, v_dim):
    q, k, v = qkv(general_device, 70, 100, dim, v_dim)
    check(q, stored_as(k, k_format), stored_as(v, v_format))


def test_a_quantised_latent_cache(general_device):
    q, k, _ = qkv(general_device, 2, 200, 576, heads=20, kv_heads=1)
    cache = anyhead.quantize(k, "q8_0")
    check(q, cache, cache[..., :512], causal=True)


@pytest.mark.parametrize("scale", [0.01, [0.5, -0.02]], ids=["per tensor", "per head"])
def test_f8_with_a_scale(general_device, scale):
    q, k, v = qkv(general_device, 3, 300, heads=4, kv_heads=2)
    scale = torch.tensor(scale, device=general_device) if isinstance(scale, list) else scale
    stored = [anyhead.quantize(x, "f8_e4m3", scale) for x in (k, v)]
    assert (stored[0].dequantize() - k).norm() < 0.04 * k.float().norm()
    check(q, *stored)
    check(q[:, :, 2:], *(x[:, :, 1:] for x in stored))


@pytest.mark.parametrize("step", [0, 2], ids=["shared", "strided"])
def test_f8_scales_are_read_where_they_lie(planned_device, step):
    """A copy would be a launch of its own, and take a tenth of a decoding step."""
    q, k, v = qkv(planned_device, 1, 300, 64, heads=4, kv_heads=2)
    scale = torch.tensor([0.5, 9, 0.02], device=planned_device).as_strided([2 if step else 1], [step])
    stored = [anyhead.quantize(x, "f8_e4m3", scale) for x in (k, v)]
    check(q, *stored)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        anyhead.attention(q, *stored)
    is_on_a_kernel = anyhead.explain(q, *stored).family != "cpu"
    assert not (is_on_a_kernel and "aten::clone" in {event.name for event in profile.events()})


def test_f8_with_a_head_of_zeros_and_so_a_scale_of_zero(general_device):
    q, k, v = qkv(general_device, 3, 100)
    k[:, :, 0] = v[:, :, 1] = 0
    stored = [anyhead.quantize(x, "f8_e4m3", x.abs().amax((0, 1, 3)).float() / 448) for x in (k, v)]
    assert not stored[0].dequantize()[:, :, 0].any()
    check(q, *stored, causal=True)


@pytest.mark.parametrize(
    ("format", "dtype"),
    zip(FP8_FORMATS, (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2), strict=True),
)
def test_each_fp8_format_has_the_bytes_of_its_dtype_and_fits_any_range(place, format, dtype):
    x, info = torch.randn(3, 2, 64, device=place), torch.finfo(dtype)
    assert torch.equal(anyhead.quantize(x, format).data, x.to(dtype).view(torch.uint8))
    for scale in (None, "token"):
        for factor in (1e-9, 1e9):
            error = anyhead.quantize(x * factor, format, scale).dequantize() / factor - x
            assert error.abs().max() <= info.eps / 2 * x.abs().max()


@pytest.mark.parametrize("heads", [2, 1], ids=["and head", "alone"])
def test_a_scale_for_each_token(general_device, heads):
    q, k, v = qkv(general_device, 3, 150, 64, batch=2, heads=4, kv_heads=2)
    sizes = torch.logspace(-3, 0, 150, device=general_device)[:, None, None]
    stored = []
    for x in (k * sizes, v * sizes.flip(0)):
        scale = x.abs().amax(-1, keepdim=True).amax(2, keepdim=True) / 448 if heads == 1 else "token"
        stored.append(anyhead.quantize(x, "f8_e4m3", scale))
        assert stored[-1].scale.shape == (2, 150, heads)
        assert ((stored[-1].dequantize() - x).norm(dim=-1) < 0.05 * x.norm(dim=-1)).all()
    check(q, *stored, causal=True)
    check(q[1:, :, 2:], *(x[1:, 7:, 1:] for x in stored))
    assert torch.equal(stored[0][1:, 7:, 1:].dequantize(), stored[0].dequantize()[1:, 7:, 1:])


def test_v_within_ks_bytes_keeps_its_own_scales(general_device):
    q, k, _ = qkv(general_device, 3, 70, 64)
    keys = anyhead.quantize(k, "f8_e4m3", "token")
    check(q, keys, keys[..., :32])
    check(q, keys, anyhead.Quantized(keys.data[..., :32], "f8_e4m3", keys.scale.flip(1)))


@pytest.mark.parametrize("scale", [None, 0.25, "token"])
def test_fp8_queries(planned_device, scale):
    q, k, v = qkv(planned_device, 5, 70, 64, dtype=torch.bfloat16)
    small = anyhead.quantize(q, "f8_e4m3", scale)
    given = small if scale else small.data.view(torch.float8_e4m3fn)
    assert_right(anyhead.attention(given, k, v), None, small.dequantize(torch.bfloat16), k, v)
    k, v, out = k.half(), v.half(), torch.empty_like(q, dtype=torch.float16)
    assert_right(anyhead.attention(given, k, v, out=out), None, small.dequantize(torch.float16), k, v)


def test_plain_tensors_of_other_dtypes(general_device):
    q, k, v = qkv(general_device, 3, 100)
    check(q, k.to(torch.float8_e4m3fn), v.float())


def test_slicing_counts_elements():
    stored = anyhead.quantize(torch.randn(2, 5, 3, 128), "q4_0")
    assert stored.shape == (2, 5, 3, 128)
    assert stored.data.shape == (2, 5, 3, 72)
    rows = torch.tensor([1, 0])
    for index in [
        1,
        (slice(None), slice(1, 4)),
        (..., slice(32, 96)),
        (None, rows),
        (0, ..., 2, slice(-32, None)),
    ]:
        assert torch.equal(stored[index].dequantize(), stored.dequantize()[index])
    assert stored[..., :64].data.data_ptr() == stored.data.data_ptr()
    assert stored[:, :0].dequantize().shape == (2, 0, 3, 128)


@pytest.mark.parametrize("is_released", [False, True], ids=["this version", "0.1.0"])
def test_a_saved_cache_opens(is_released, monkeypatch):
    """0.1.0 saved the same attributes, under the names of its private modules."""
    cache = anyhead.Paged(
        anyhead.quantize(torch.randn(2, 4, 1, 32), "q8_0"), torch.zeros(1, 2, dtype=torch.int32)
    )
    names = {
        kind: f"anyhead._interface.{kind.__name__.lower()}" if is_released else "anyhead"
        for kind in (anyhead.Quantized, anyhead.Paged)
    }
    with monkeypatch.context() as as_released:
        for kind, module in names.items() if is_released else ():
            as_released.setattr(kind, "__module__", module)
            as_released.setitem(sys.modules, module, anyhead)
        torch.save(cache, file := io.BytesIO())
    with torch.serialization.safe_globals(
        [(kind, f"{module}.{kind.__name__}") for kind, module in names.items()]
    ):
        loaded = torch.load(io.BytesIO(file.getvalue()))
    assert torch.equal(loaded.pages.dequantize(), cache.pages.dequantize()) and torch.equal(
        loaded.table, cache.table
    )
