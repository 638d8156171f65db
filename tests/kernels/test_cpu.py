"""The CPU's quick ways: PyTorch's fused kernel, its replays, runs of a batch, and packed groups."""

import math
import random

import pytest
import torch
from inputs import ints, qkv
from reference import assert_right, check, check_gradients, reference

import anyhead
from anyhead._api.dispatch import forward
from anyhead._kernels.cpu import attend, fused


@pytest.fixture
def fused_scores(monkeypatch):
    """How many each run of the fused kernel takes. Nothing may go block by block."""

    def counting(q, k, *others, usual=fused._FORWARD, **options):
        counts.append(q.shape[:3].numel() * k.shape[2])
        return usual(q, k, *others, **options)

    counts = []
    monkeypatch.setattr(fused, "_FORWARD", counting)
    monkeypatch.setattr(attend, "_attend_in_blocks", None)
    return counts


def padding(lengths, keys):
    return (torch.arange(keys) < torch.tensor(lengths)[:, None])[:, None, None]


@pytest.mark.parametrize("q_len", [1, 5, 700])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"causal": True, "q_offset": 0},
        {"window": (30, 7), "q_offset": ints("cpu", [-3, 200])},
        {"causal": True, "kv_lens": ints("cpu", [600, 0])},
        {"mask": padding([400, 0], 600).flip(3)},
        {"mask": torch.linspace(-3, 3, 2400).view(4, 1, 600).half(), "causal": True},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_usual_options_take_the_fused_kernel(q_len, options, fused_scores):
    q, k, v = qkv("cpu", q_len, 600, 16, batch=2, heads=4, kv_heads=2, dtype=torch.float32)
    check(q, k, v, **options)
    assert fused_scores


@pytest.mark.parametrize("by", ["kv_lens", "mask"])
@pytest.mark.parametrize("q_len", [1, 40])
def test_one_long_sequence_pads_no_short_ones(by, q_len, fused_scores):
    lengths = [9] * 20 + [4000] + [14, 5] * 10
    q, k, v = qkv("cpu", q_len, 4000, 32, batch=41, heads=4, dtype=torch.float32)
    out, lse = anyhead.attention(
        q, k, v, return_lse=True, **{by: ints("cpu", lengths) if by == "kv_lens" else padding(lengths, 4000)}
    )
    for i in (0, 19, 20, 21, 40):
        assert_right(
            out[i, None], lse[i, None], q[i, None], k[i, None, : lengths[i]], v[i, None, : lengths[i]]
        )
    assert len(fused_scores) <= 4
    assert sum(fused_scores) < 1.3 * sum(lengths) * q_len * 4


@pytest.mark.parametrize(
    "options", [{}, {"dropout": 0.3}, {"alibi_slopes": torch.rand(3, 8)}], ids=lambda x: " ".join(x)
)
def test_runs_give_the_results_and_gradients_of_the_whole_batch(options, monkeypatch):
    def passes():
        torch.manual_seed(1)
        out = anyhead.attention(*leaves, kv_lens=ints("cpu", [9, 900, 20]), causal=True, **options)
        return out, *torch.autograd.grad(out.sin().sum(), leaves)

    leaves = [x.requires_grad_() for x in qkv("cpu", 30, 900, 32, batch=3, heads=8, dtype=torch.float64)]
    found = passes()
    monkeypatch.setattr("anyhead._kernels.cpu.runs.WORK_OF_A_CALL", 2**50)
    torch.testing.assert_close(found, passes())


@pytest.mark.parametrize("has_own_keys", [False, True])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"softcap": 3.0, "sinks": torch.ones(2)}], ids=str)
def test_many_short_packed_sequences(has_own_keys, options, request):
    counts, lengths = (
        [] if "softcap" in options else request.getfixturevalue("fused_scores"),
        random.Random(0),
    )
    q_lens = [lengths.randint(0, 20) for _ in range(600)] + [300]
    kv_lens = [lengths.randint(0, 20) for _ in q_lens] if has_own_keys else q_lens
    leaves = [x[0].requires_grad_() for x in qkv("cpu", sum(q_lens), sum(kv_lens), 8, dtype=torch.float64)]
    starts = [ints("cpu", [0, *x]).cumsum(0).int() for x in (q_lens, kv_lens)]
    out, lse = anyhead.varlen_attention(*leaves, *starts, return_lse=True, **options)
    assert len(counts) < 260 and sum(counts) < 1.3 * 2 * sum(
        map(math.prod, zip(q_lens, kv_lens, strict=True))
    )
    parts = zip(leaves[0].split(q_lens), *(x.split(kv_lens) for x in leaves[1:]), strict=True)
    exact = [reference(q[None], k[None], v[None], **options) for q, k, v in parts]
    wanted = torch.cat([x[0][0] for x in exact]), torch.cat([x[1][0] for x in exact], 1)
    torch.testing.assert_close((out, lse), wanted)
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), leaves) for x in (out, wanted[0])))


def test_gradients_from_the_fused_kernel(monkeypatch):
    monkeypatch.setattr("anyhead._kernels.cpu.backward._add_gradients_in_blocks", None)
    q, k, v = qkv("cpu", 700, 600, 16, batch=2, heads=4, kv_heads=2, dtype=torch.float32)
    check_gradients(q, k, v, [torch.randn_like(q)], window=(50, 0), mask=padding([600, 300], 600))


@pytest.fixture
def planned(monkeypatch):
    calls = []
    monkeypatch.setattr(forward, "plan_for", lambda *x, usual=forward.plan_for: calls.append(1) or usual(*x))
    return calls


def test_a_decoding_step_is_planned_once_for_all_layers(planned):
    for _ in range(3):
        q, (k, v) = torch.randn(2, 1, 6, 16), torch.randn(2, 2, 2, 11, 16).transpose(2, 3)
        out = anyhead.attention(q, k, v, causal=True)
        assert len(planned) == 1 and out.stride() == q.stride()
        torch.testing.assert_close(out, reference(q, k, v)[0].float())


def test_a_replay_takes_new_numbers_and_still_hides_nan(planned):
    def sdpa(q, k, v, mask):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return anyhead.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(1, 2)

    for lengths in ([9, 4], [2, 7], [0, 9], [3, 3]):
        q, k, v = qkv("cpu", 1, 9, 16, batch=2, heads=4, kv_heads=2, dtype=torch.float32)
        wanted = reference(q, k, v, mask=padding(lengths, 9))[0]
        if lengths == [3, 3]:
            assert len(planned) == 1
            k[:, 3:] = math.nan
        torch.testing.assert_close(sdpa(q, k, v, padding(lengths, 9)), wanted.float())


def test_a_replay_does_not_take_a_slice_of_k_for_q():
    x, y = torch.randn(2, 1, 9, 1, 8)
    for q in (x[:, -1:], y[:, -1:]):
        assert_right(anyhead.attention(q, x, x, window=(0, 0)), None, q, x, x, window=(0, 0))


def test_a_packed_mask_is_wider_than_a_short_sequence(fused_scores):
    (q, k, v), mask = qkv("cpu", 12, 12, 8, dtype=torch.float32), torch.randn(2, 12, 7)
    out = anyhead.varlen_attention(q[0], k[0], v[0], ints("cpu", [0, 5, 12]), mask=mask)
    for own, keys in ((slice(5), 5), (slice(5, 12), 7)):
        assert_right(out[None, own], None, q[:, own], k[:, own], v[:, own], mask=mask[:, own, :keys])
