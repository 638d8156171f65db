"""Kinds of fault that attention kernels are known for, each on every kernel that it can reach.

Those of graphs, streams and grids are in test_launches.py, and those of plans in test_planning.py.
test_invariance.py and test_memory.py have a kind each.
"""

import math

import pytest
import torch
from inputs import amid_nan, ints, lengths_within, qkv
from reference import FLOOR, as_dense, assert_right, check, check_gradients

import anyhead


def rounding_of(dtype):
    """A mean is rounded four times: in decoding V, in P, in the result, and in the expected value."""
    return 4 * FLOOR[dtype]


def equal_scores(route, values, q_len=None):
    """Q = 0, so the result is the mean of the visible values."""
    q, k, v = route.inputs(len(values), q_len)
    v.copy_(torch.tensor(values)[:, None, None])
    return q.zero_(), k, v


def assert_is(expected, out, route):
    """Exactly, but for the rounding of a block format's scale."""
    expected = torch.as_tensor(expected).to(out)
    assert (out - expected).abs().max() <= (rounding_of(out.dtype) * expected.max() if route.format else 0)


def test_empty_rows(route):
    q, k, v = route.inputs(528, batch=2)
    hidden = torch.zeros(2, 1, route.q_len, 528, dtype=torch.bool, device=q.device)
    hidden[0, :, 1] = hidden[1] = True
    for mask in (~hidden, torch.zeros_like(hidden, dtype=q.dtype).masked_fill(hidden, -math.inf)):
        out = route.check(q, k, v, mask=mask)
        assert not out[0, 1].any() and not out[1].any()
    assert not route.check(q, k[:, :16], v[:, :16], causal=True, q_offset=-1)[:, 0].any()
    assert not route.check(q, k, v, window=(500, 5), q_offset=10_000).any()


def test_more_queries_than_keys_leave_rows_and_gradients_empty(route):
    q, k, v = route.inputs(1, batch=2)
    assert not route.check(q, k, v, causal=True)[:, :-1].any()
    if route.has_gradients:
        q, k, v = route.inputs(3, max(route.q_len, 9))
        assert not check_gradients(q, k, v, causal=True)["q"][:, :-3].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_row_of_the_lowest_number_is_not_empty(route, dtype):
    route.skip_unless(route.takes(dtype))
    q, k, v = route.inputs(1104, min(route.q_len, 17), dtype=dtype)  # no count of splits divides it evenly
    mask = torch.zeros(q.shape[1], 1104, dtype=dtype, device=q.device)
    mask[0] = mask[1, :700] = torch.finfo(dtype).min
    out = route.check(q, k, v, mask=mask)
    if dtype != torch.float16 and not route.format:
        mean = v.double().mean(1)
        assert (out[:, 0] - mean).abs().max() <= rounding_of(dtype) * mean.abs().max()


def test_empty_first_blocks(route):
    q, k, v = route.inputs(400)
    route.check(q, k, v, mask=torch.arange(400, device=q.device) >= 256)
    route.check(q, k, v, window=(100, None))
    if route.selects:
        indices = torch.randint(400, (1, 1, 300), dtype=torch.int32, device=q.device)
        route.check(q, k, v, kv_indices=indices.index_fill(2, torch.arange(256, device=q.device), -1))


def test_masks_that_are_padding_or_nearly_so(route):
    """Each sequence has its own, and it ends within a block."""
    q, k, v = route.inputs(304, batch=6)
    key = torch.arange(304, device=q.device)
    rows = [
        key < 1,
        key < 127,
        key < 303,
        key % 128 < 40,
        (key < 150) | (key == 170),
        (key < 150) & (key != 140),
    ]
    padding = torch.stack(rows)[:, None, None]
    route.check(q, k, v, mask=padding)
    route.check(q, k, v, mask=padding, causal=True, kv_lens=ints(q.device, [304, 100, 300, 140, 304, 129]))
    route.check(q, k, v, mask=padding & (key < 140 + torch.arange(route.q_len, device=q.device)[:, None] % 2))
    route.check(q, k, v, mask=torch.where(padding, 3.0 * (key == 130), -math.inf).to(q.dtype))


def test_empty_splits(route):
    q, k, v = route.inputs(32768, 2, heads=2)
    route.check(q, k, v, kv_lens=ints(q.device, [3]))
    route.check(q, k, v, window=(128, 0))


@pytest.mark.parametrize("causal", [False, True])
def test_a_stale_cache(route, causal):
    q, k, v = route.inputs(528, batch=5)
    lengths = [499, 0, 1, 10**9, -4]
    for sequence, length in enumerate(lengths):
        k[sequence, max(length, 0) :] = v[sequence, max(length, 0) :] = math.nan
    route.check(q, k, v, kv_lens=lengths_within(k, lengths), causal=causal)


def test_neighbouring_memory(route):
    q, k, v = map(amid_nan, route.inputs(131, batch=2))
    v = k[..., : route.v_dim] if route.v_dim else v
    route.check(q, k, v)
    if route.has_gradients:
        check_gradients(
            q[:1, :35], k[:1, :40], v[:1, :40], [amid_nan(torch.randn_like(q[:1, :35, :, : v.shape[3]]))]
        )


@pytest.mark.parametrize("is_biased", [False, True])
@pytest.mark.parametrize("score", [-2e5, 3e9, -7e12])
def test_equal_huge_scores_give_the_mean_of_v(route, score, is_biased):
    q, k, v = route.inputs(560, min(route.q_len, 20))
    q.zero_()[..., -1] = 400
    k[..., -32:] = math.copysign(500, score)
    options = {"alibi_slopes": torch.zeros(route.heads, device=q.device)} if is_biased else {}
    (out, _), (_, v), _ = route.attend(q, k, v, scale=abs(score) / 2e5, **options)
    mean = as_dense(v)[0].mean(1, keepdim=True)
    assert (out - mean).abs().max() <= rounding_of(q.dtype) * mean.abs().max()


def test_products_and_sums_beyond_the_range_of_fp16(route):
    q, k, v = route.inputs(4096, 2)
    q.fill_(300), k.fill_(300), v.fill_(100)
    assert (route.attend(q, k, v)[0][0] - 100).abs().max() <= 100 * 2**-10


def test_a_sink_counts_once(route):
    q, k, v = equal_scores(route, [1] * 2048, q_len=2)
    sinks = torch.zeros(route.heads, device=q.device)
    assert_is(0.75, route.attend(q, k, v, sinks=sinks, kv_lens=ints(q.device, [3]))[0][0], route)
    assert_is(0.5, route.attend(q, k, v, sinks=sinks + math.log(2048))[0][0], route)


def test_softcap_does_not_bring_back_hidden_keys(route):
    q, k, v = equal_scores(route, [1] * 65 + [9] * 15)
    assert_is(1, route.attend(q, k[:, :65], v[:, :65], softcap=2.0)[0][0], route)
    mask = torch.arange(80, device=q.device) < 65
    assert_is(1, route.attend(q, k, v, softcap=2.0, mask=mask)[0][0], route)


def test_causal_alignment(route):
    inputs = equal_scores(route, [1, 2, 3, 4, 5], q_len=2)
    for offset, means in ((None, [2.5, 3]), (0, [1, 1.5])):
        out = route.attend(*inputs, causal=True, q_offset=offset)[0][0]
        assert_is(torch.tensor(means)[:, None, None], out, route)


@pytest.mark.parametrize("position", [4, 64, 129])
def test_window_edges(route, position):
    values = [100] * (position - 2) + [1, 2, 6, 100]
    out = route.attend(*equal_scores(route, values, q_len=1), window=(2, 0), q_offset=position)[0][0]
    assert_is(3, out, route)


def test_packed_sequences_with_an_empty_one_and_rows_of_none(route):
    route.skip_unless(route.kernel != "fwd_latent_sm90" or route.page_size)
    n = route.q_len
    q, k, v = route.inputs(80, batch=3)
    lengths, bounds = ints(q.device, [80, 30, 7]), ints(q.device, [0, n, n, 2 * n - 1])
    k[1] = v[1] = k[2, 7:] = v[2, 7:] = math.nan
    stored = route.store(k, v)
    out, lse = anyhead.varlen_attention(
        q.flatten(0, 1), *stored, bounds, kv_lens=lengths, max_q_len=n, causal=True, return_lse=True
    )
    k, v = (as_dense(x)[0] for x in stored)
    assert_right(out[None, :n], lse[None, :, :n], q[:1], k[:1], v[:1], causal=True)
    last = slice(n, 2 * n - 1)
    assert_right(out[None, last], lse[None, :, last], q[1:2, :-1], k[2:, :7], v[2:, :7], causal=True)
    assert not out[last.stop :].any() and lse[:, last.stop :].isneginf().all()


@pytest.mark.parametrize(("batch", "q_len", "kv_len"), [(0, 5, 16), (2, 0, 16), (2, 5, 0)])
def test_zero_sizes(device, batch, q_len, kv_len):
    q, k, v = qkv(device, q_len, kv_len, 32, batch=batch)
    for cache in ((k, v), (anyhead.quantize(k, "q8_0"), v)):
        out, lse = anyhead.attention(q, *cache, causal=True, return_lse=True)
        assert (out.shape, lse.shape) == (q.shape, (batch, 2, q_len))
        assert not out.any() and lse.isneginf().all()
    starts = [torch.arange(batch + 1, dtype=torch.int32, device=device) * n for n in (q_len, kv_len)]
    packed = anyhead.varlen_attention(*(x.flatten(0, 1) for x in (q, k, v)), *starts)
    assert torch.equal(packed, out.flatten(0, 1))


def test_strides_of_zero(route):
    q, k, v = route.inputs(96)
    route.check(q[:, :, :1].expand(3, -1, route.heads, -1), k.expand(3, -1, -1, -1), v.expand(3, -1, -1, -1))
    route.check(q[:, :1].expand_as(q), k[:, :1].expand_as(k), v[:, :1].expand_as(v), causal=True)


@pytest.mark.parametrize("dim", [46, 65, 72])
@pytest.mark.parametrize("q_len", [2, 70])
def test_the_same_shapes_with_other_strides_and_alignment(planned_device, dim, q_len):
    """No plan or launch of one layout may serve another."""
    tensors = qkv(planned_device, q_len, 90, dim, heads=1)
    mask = torch.randn(q_len, 90).to(tensors[0])

    def shifted(x):
        return x.new_full((x.numel() + 1,), math.nan)[1:].view(x.shape).copy_(x)

    check(*tensors, mask=mask)
    check(*tensors, mask=shifted(mask))
    for place, layout in enumerate(
        (lambda x: x.transpose(1, 3).contiguous().transpose(1, 3), shifted, shifted)
    ):
        check(*tensors[:place], layout(tensors[place]), *tensors[place + 1 :], mask=mask)
    if planned_device == "cuda":
        check(*(x.cpu() for x in tensors), mask=mask.cpu())


@pytest.mark.parametrize(("heads", "kv_heads"), [(28, 4), (20, 1), (71, 1)])
def test_odd_groups(route, heads, kv_heads):
    q_len = 1 if route.kernel == "fwd_decode" and route.format else min(route.q_len, 3)
    route.skip_unless(route.kernel != "fwd_decode" or route.format or heads // kv_heads * q_len <= 32)
    route.check(*route.inputs(144, q_len, batch=2, heads=heads, kv_heads=kv_heads), causal=True)


def test_any_layout_of_the_results_gradient(route):
    route.skip_unless(route.has_gradients)
    q, k, v = route.inputs(30, min(route.q_len, 20), batch=2)
    shape = (*q.shape[:3], v.shape[3])
    check_gradients(q, k, v, [torch.randn(shape[::-1]).to(q).permute(3, 2, 1, 0)])
    check_gradients(
        q,
        k,
        v,
        [
            torch.randn(shape[2:]).to(q).expand(shape),
            torch.ones((), device=q.device).expand(2, *shape[2:0:-1]),
        ],
    )
    check_gradients(q, k[:1].expand_as(k), v[:1].expand_as(v), [torch.ones(()).to(q).expand(shape)])


@pytest.mark.parametrize("axis", range(3))
def test_tensors_that_reach_past_32_bits(route, axis):
    """The room between the rows is never touched, so on a CPU it takes no memory."""
    q, k, v = route.inputs(32, min(route.q_len, 17), batch=2, heads=2 * route.heads, kv_heads=2)
    mask = torch.rand(2, q.shape[2], q.shape[1], 32, device=q.device) < 0.8
    (keys, values), spread_out = route.store(k, v), Room(q.device).spread_out
    far_keys = spread_out(keys, axis)
    far_values = far_keys[..., : route.v_dim] if route.v_dim else spread_out(values, axis)
    far = spread_out(q, axis), far_keys, far_values
    route.assert_reached(*far, mask=mask)
    assert_right(
        *anyhead.attention(*far, mask=spread_out(mask, axis), return_lse=True), q, keys, values, mask=mask
    )
    if route.has_gradients:
        check_gradients(*far, [spread_out(torch.randn(*q.shape[:3], v.shape[3]).to(q), axis)])


class Room:
    """Over 4 GB, in stripes of 16 MB. Each tensor gets its own MB of each stripe."""

    def __init__(self, device):
        self.stripes, self.lanes = (
            torch.empty(300, 16, 2**20, dtype=torch.uint8, device=device),
            iter(range(16)),
        )

    def spread_out(self, x, axis):
        """The same values, with the last along an axis more than 2³² bytes from the first."""
        if isinstance(x, anyhead.Paged):
            return anyhead.Paged(self.spread_out(x.pages, axis), x.table)
        if isinstance(x, anyhead.Quantized):
            return anyhead.Quantized(self.spread_out(x.data, axis), x.format)
        slices = x.movedim(axis, 0)
        lane = self.stripes[:: 256 // (len(slices) - 1) + 1, next(self.lanes)].view(x.dtype)
        return lane[: len(slices), : slices[0].numel()].view(slices.shape).copy_(slices).movedim(0, axis)
