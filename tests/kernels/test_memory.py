"""No kernel reads or writes outside its tensors, each of which here is an allocation of its own.

The interpreter checks each access. On a GPU, scripts/memcheck runs this file under compute-sanitizer.
"""

from dataclasses import replace

import pytest
import torch
from bounds import checked_accesses
from inputs import ints, qkv
from machine import INTERPRETED, device_for
from reference import check, check_gradients

import anyhead

EXTREMES = [2**31 - 1, -(2**31)]


@pytest.mark.parametrize("kv_len", [1, 67, 125, 577])
def test_odd_sizes(route, kv_len):
    q, k, v = route.inputs(kv_len, route.q_len + 1)
    route.check(q, k, v, causal=kv_len == 67, sinks=torch.randn(route.heads, device=q.device))


def test_the_last_rows_of_each_option(route):
    q, k, v = route.inputs(67, route.q_len + 1, batch=2)
    slopes, mask = (
        torch.rand(2, route.heads).to(q.device) / 8,
        torch.randn(2, route.heads, q.shape[1], 67).to(q),
    )
    route.check(q, k, v, mask=mask, alibi_slopes=slopes, q_offset=ints(q.device, [3, 70]))
    if not route.page_size:
        route.check(q, k, v, mask=mask[..., :1] > 0)


@pytest.mark.parametrize("masked", [False, True])
def test_gradients_at_odd_sizes(route, masked):
    route.skip_unless(route.has_gradients)
    q, k, v = route.inputs(67, min(route.q_len, 34) + 1, heads=2)
    check_gradients(q, k, v, **{"mask": torch.randn(q.shape[1], 67).to(q)} if masked else {})


@pytest.mark.parametrize(("dim", "kv_len"), [(40, 1537), (72, 197), (128, 197), (256, 197)])
def test_gradients_in_each_of_hoppers_forms(hopper, dim, kv_len):
    q, k, v = qkv(hopper, 131, kv_len, dim, batch=2, heads=4, kv_heads=2)
    check_gradients(q, k, v, kv_lens=ints(hopper, [kv_len, 33]))
    check_gradients(q, k, v, mask=torch.randn(131, kv_len).to(q), causal=True)


@pytest.mark.parametrize("route", ["mma", "sm80", "hopper"], indirect=True)
@pytest.mark.parametrize("bounds", [[0, 67, 67, 131], [-5, 9, 999, EXTREMES[0]], [30, 9, EXTREMES[1], 20]])
def test_codes_of_8_bits(route, bounds):
    q, k, v = qkv(route.device, 131, 131, peak=1)
    out = anyhead.attention(q, k, v, precision="8bit")
    assert (out - check(q, k, v)).norm() < 0.05 * out.norm()
    out = anyhead.varlen_attention(q[0], k[0], v[0], ints(q.device, bounds), precision="8bit")
    assert bounds[0] > 0 or out[:9].isfinite().all()


def test_indices_out_of_range(route):
    q, k, v = route.inputs(160, batch=2)
    if route.family != "cpu":
        assert not route.check(q, k, v, kv_lens=ints(q.device, EXTREMES))[1].any()
    route.check(q, k, v, q_offset=ints(q.device, EXTREMES), causal=True)
    if route.selects:
        indices = ints(q.device, [[[*EXTREMES, 160, -1, 159, 0, 0]], [[*EXTREMES, 160, -1, -2, 161, 2**30]]])
        assert not route.check(q, k, v, kv_indices=indices)[1].any()


def test_table_entries_out_of_range(route):
    route.skip_unless(route.page_size or route.family != "hopper")
    q, k, v = route.inputs(160, batch=2)
    k, v = replace(route, page_size=16).store(k, v)
    k.table[0, :4], k.table[1] = ints(q.device, [-1, k.pages.shape[0], *EXTREMES]), 10**6
    assert not check(q, k, v)[1].any()


@pytest.mark.parametrize("bounds", [[-5, 9, 999, EXTREMES[0]], [30, 9, EXTREMES[1], 20]], ids=str)
def test_offsets_out_of_range_or_out_of_order(route, bounds):
    """A GPU's offsets are not checked. Falling ones give no result worth having."""
    route.skip_unless(
        route.family != "cpu" and not route.page_size and route.has_gradients and not route.v_dim
    )
    q, k, v = (x[0].requires_grad_() for x in route.inputs(37, 37))
    out = anyhead.varlen_attention(q, k, v, ints(q.device, bounds))
    out.backward(torch.ones_like(out))
    if bounds == sorted(bounds):
        assert torch.equal(out, anyhead.varlen_attention(q, k, v, ints(q.device, [0, 9, 37, 37])))


@pytest.mark.parametrize("bounds", [[-5, 9, 999, EXTREMES[0]], [30, 9, EXTREMES[1], 20]], ids=str)
def test_a_listed_batch_with_offsets_and_lengths_out_of_range(route, bounds):
    route.skip_unless(route.family != "cpu" and (route.page_size or not route.v_dim))
    q, k, v = route.inputs(2048, 37, batch=3)
    given, lengths = (q[0], *route.store(k, v)), ints(q.device, [70, *EXTREMES])
    out = anyhead.varlen_attention(*given, ints(q.device, bounds), kv_lens=lengths, causal=True)
    if bounds[0] < 0:
        starts = ints(q.device, [0, 9, 37, 37])
        clean = anyhead.varlen_attention(*given, starts, kv_lens=lengths, causal=True)
        assert torch.equal(out[:9], clean[:9]) and out[:9].any()


def test_slots_out_of_range(cuda):
    cache, new = (
        anyhead.quantize(torch.zeros(3, 5, 1, 96, device=cuda), "q8_0"),
        torch.ones(5, 1, 96, device=cuda),
    )
    anyhead.write_cache(cache, new, ints(cuda, [*EXTREMES, 15, -1, 14]))
    assert cache.dequantize().flatten(0, 1).any(2).nonzero().tolist() == [[14, 0]]


@pytest.mark.skipif(not INTERPRETED, reason="it tests the interpreter's checker")
def test_the_checker_sees_one_row_too_many(monkeypatch):
    from anyhead._kernels.common import arguments

    q, k, v = qkv("cpu", 1, 9, 16)
    monkeypatch.setattr(
        arguments, "sequences", lambda call, usual=arguments.sequences: usual(call)._replace(kv_len=8)
    )
    device_for("mma")
    with anyhead.use_kernel("mma"):
        with checked_accesses():
            anyhead.attention(q, k[:, :8], v[:, :8])
            with pytest.raises(Exception, match="out of bounds"):
                anyhead.attention(q, k[:, :7], v[:, :7])
