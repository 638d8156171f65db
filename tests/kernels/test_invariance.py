"""Under `batch_invariant()`, a sequence gives the same bits alone and in any batch, and in any chunks."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, pairwise, product

import pytest
import torch
from ggml_inputs import arguments as ggml_arguments
from inputs import amid_nan, ints, meta, paged, plan_of, qkv, stored_as
from machine import INTERPRETED, on_family
from reference import assert_gradients_right, assert_right, check_gradients, gradients, reference
from torch.utils.checkpoint import checkpoint

import anyhead
import anyhead.ggml
from anyhead._api.dispatch.modes import current_mode
from anyhead._api.torch_ops import attention
from anyhead._spec.target import TARGETS

attend = partial(anyhead.attention, return_lse=True)
Q_LENS, KV_LENS = [37, 1, 70], [150, 1100, 70]


@pytest.fixture(params=["cpu", "mma", "turing", "hopper", *([] if INTERPRETED else ["tile"])])
def device(request):
    for device in on_family(request.param):
        with anyhead.batch_invariant():
            yield device


def assert_same_bits(found, expected):
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(found, expected, strict=True))


def alone(q, k, v, index, store=lambda x: x, **options):
    own = q[index, None, : Q_LENS[index]], *(store(x[index, None, : KV_LENS[index]].clone()) for x in (k, v))
    out, lse = attend(*own, **options)
    assert_right(out, lse, *own, **options)
    return out[0], lse[0]


def padded_batch(device):
    q, k, v = qkv(device, max(Q_LENS), 1120, 32, batch=3, heads=2, kv_heads=1)
    for index, length in enumerate(KV_LENS):
        k[index, length:] = v[index, length:] = math.nan
    return q, k, v


@pytest.mark.parametrize(
    ("format", "options"), [(None, {"causal": True}), ("q8_0", {"window": (600, 9), "softcap": 9.0})], ids=str
)
def test_a_padded_a_packed_and_a_paged_batch(device, format, options):
    (q, k, v), store = padded_batch(device), partial(stored_as, format=format)
    options = options | {"sinks": torch.randn(2, device=device)}
    kv_lens, q_lens = ints(device, KV_LENS), ints(device, Q_LENS)
    q_starts, kv_starts = ([0, *accumulate(lengths)] for lengths in (Q_LENS, KV_LENS))
    tokens, keys, values = (
        torch.cat([x[i, :n] for i, n in enumerate(lengths)])
        for x, lengths in ((q, Q_LENS), (k, KV_LENS), (v, KV_LENS))
    )
    varlen = partial(
        anyhead.varlen_attention, cu_seqlens_q=ints(device, q_starts), return_lse=True, **options
    )
    packed = varlen(tokens, store(keys), store(values), cu_seqlens_k=ints(device, kv_starts))
    served = varlen(tokens, *paged((k, v), 16, format), kv_lens=kv_lens, max_q_len=70)
    out, lse = attend(q, store(k), store(v), kv_lens=kv_lens, q_offset=kv_lens - q_lens, **options)
    assert_same_bits(served, packed)
    for index, length in enumerate(Q_LENS):
        expected, own = alone(q, k, v, index, store, **options), slice(*q_starts[index : index + 2])
        assert_same_bits((out[index, :length], lse[index, :, :length]), expected)
        assert_same_bits((packed[0][own], packed[1][:, own]), expected)


CHUNKED = [
    (torch.float16, 64, None, {}),
    (torch.bfloat16, 128, None, {"window": (3000, 0)}),
    (torch.float16, 128, "q8_0", {}),
    (torch.bfloat16, 72, "f8_e4m3", {"softcap": 20.0}),
    (torch.float16, 256, None, {}),
]


@pytest.mark.parametrize(
    ("dtype", "dim", "format", "options"), CHUNKED[:2] if INTERPRETED else CHUNKED, ids=str
)
def test_a_token_has_the_same_bits_prefilled_whole_in_chunks_or_decoded(device, dtype, dim, format, options):
    if current_mode().family == "turing" and dtype != torch.float16:
        pytest.skip("turing takes only fp16")
    length = 6500 if device == "cuda" else 700 if current_mode().family == "cpu" else 150
    q, k, v = qkv(device, length, length, dim, heads=6, kv_heads=2, dtype=dtype)
    k *= 1 + 3 * (
        torch.rand(length, 1, 1, device=device) < 0.01
    )  # each row must raise its max at its own times
    options = options | {"causal": True, "sinks": torch.randn(6, device=device)}
    store = partial(stored_as, format=format)
    out, lse = attend(q, store(k), store(v), **options)
    assert_right(out[:, -40:], lse[..., -40:], q[:, -40:], store(k), store(v), **options)

    ends = [length * part // 100 for part in (3, 31, 32, 63, 97)] + [length - 1, length]
    chunks = [*pairwise([0, *ends]), *((end - 1, end) for end in ends)]
    for start, end in chunks:
        found = attend(q[:, start:end], store(k)[:, :end], store(v)[:, :end], **options)
        assert_same_bits(found, (out[:, start:end], lse[..., start:end]))
    tokens = torch.cat([torch.arange(*chunk) for chunk in chunks])
    bounds, lengths = [0, *accumulate(b - a for a, b in chunks)], [end for _, end in chunks]
    for page_size in (16, 5) if device == "cuda" else (16,):
        caches = (
            anyhead.Paged(x.pages, x.table.expand(len(chunks), -1)) for x in paged((k, v), page_size, format)
        )
        found = anyhead.varlen_attention(
            q[0, tokens],
            *caches,
            ints(device, bounds),
            kv_lens=ints(device, lengths),
            return_lse=True,
            **options,
        )
        assert_same_bits(found, (out[0, tokens], lse[0, :, tokens]))


def test_no_layout_bears_on_the_bits(device):
    q, k, v = qkv(device, 9, 100, 32)
    awkward = [amid_nan(x, (1, 1, 1, 3)) for x in (q, k, v)]
    assert_same_bits(attend(*awkward), attend(q, k, v))
    assert_same_bits(attend(q, *paged((k,), 4), v), attend(q, k, v))


def test_padding_that_a_bool_mask_hides(device):
    q, k, v = (x.nan_to_num() for x in padded_batch(device))
    out, lse = attend(
        q, k, v, mask=torch.arange(1120, device=device) < ints(device, KV_LENS).view(3, 1, 1, 1)
    )
    for index, length in enumerate(Q_LENS):
        assert_same_bits((out[index, :length], lse[index, :, :length]), alone(q, k, v, index))


@pytest.mark.parametrize("selects", [False, True])
def test_decoding_beside_any_number_of_others(device, selects, calls):
    q, k, v = qkv(device, 1, 700, 40, batch=300 if device == "cuda" else 3, heads=3, kv_heads=1)
    if selects and current_mode().family == "hopper":
        pytest.skip("hopper takes no kv_indices")
    indices = torch.randint(-1, 700, (len(q), 1, 600), dtype=torch.int32, device=device)

    def last(count):
        out, lse = attend(
            q[-count:], k[-count:], v[-count:], kv_indices=indices[-count:] if selects else None
        )
        return out[-1], lse[-1]

    assert_same_bits(last(1), last(2))
    assert_same_bits(last(1), last(len(q)))
    assert all(call.batch_invariant for call in calls)  # a few keys can give the same bits by chance


def test_gradients_keep_the_mode_of_their_forward_pass(portable_device):
    q, k, v = qkv(portable_device, 45, 90, 40, batch=2, heads=2, kv_heads=1)
    upstream = torch.randn_like(q)
    upstream[1, 33:] = 0

    def invariant(**given):
        with anyhead.batch_invariant():
            return attend(**given, causal=True, q_offset=20)

    leaves = {"q": q, "k": k, "v": v}
    own = {name: x[1:, : 33 if name == "q" else 50] for name, x in leaves.items()}
    expected, lengths = gradients(invariant, own, [upstream[1:, :33]]), ints(q.device, [90, 50])
    mask = torch.arange(90, device=q.device) < lengths.view(2, 1, 1, 1)
    for padding in ({"kv_lens": lengths}, {"mask": mask}):
        for name, found in gradients(partial(invariant, **padding), leaves, [upstream]).items():
            assert torch.equal(found[1:, : expected[name].shape[1]], expected[name]), name


def test_gradients_are_still_right(device):
    q, k, v = qkv(device, 35, 40, 40, batch=2, heads=1)
    check_gradients(q, k, v, mask=torch.randn(2, 1, 1, 40).to(q), sinks=torch.randn(1, device=device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_drop_in_for_sdpa(dtype, calls):
    q, k, v = (x.transpose(1, 2).contiguous() for x in qkv("cpu", 50, 600, batch=3, heads=5, dtype=dtype))
    mask = torch.rand(3, 1, 50, 600) < 0.8
    with anyhead.batch_invariant():
        together = anyhead.scaled_dot_product_attention(q, k, v, mask)
        assert torch.equal(anyhead.scaled_dot_product_attention(q[2:], k[2:], v[2:], mask[2:]), together[2:])
    assert all(call.batch_invariant for call in calls)
    assert [call.k.heads for call in calls] == [5, 5]  # with some counts of threads, it bears on the bits


def test_the_drop_in_takes_the_first_of_three_axes_as_a_batch(calls):
    q, k, v = (x[:, :, 0] for x in qkv("cpu", 50, 600, batch=3, heads=1, dtype=torch.float32))
    with anyhead.batch_invariant():
        together = anyhead.scaled_dot_product_attention(q, k, v)
        assert torch.equal(anyhead.scaled_dot_product_attention(q[2:], k[2:], v[2:]), together[2:])
    assert all(call.batch_invariant for call in calls)
    assert [call.k.heads for call in calls] == [1, 1]


def test_a_checkpoint_may_be_computed_again_outside_the_block():
    @anyhead.batch_invariant()
    def checkpointed(q, k, v):
        by_head = (x.transpose(1, 2) for x in (q, k, v))
        return [
            checkpoint(anyhead.scaled_dot_product_attention, *by_head, use_reentrant=False).transpose(1, 2)
        ]

    q, k, v, upstream = torch.randn(4, 2, 9, 3, 16)
    assert_gradients_right(checkpointed, reference, {"q": q, "k": k, "v": v}, [upstream])


def test_the_count_of_queries_does_not_switch_llama_cpps_lists_of_keys(calls):
    given = ggml_arguments("cpu", mask_fill="sparse", n_kv_max=40)
    anyhead.ggml.flash_attn_ext(**given)
    anyhead.batch_invariant()(anyhead.ggml.flash_attn_ext)(**given)
    assert [call.max_visible for call in calls] == [40, 0]


def test_dropout_keeps_its_mask_for_a_recomputation_outside_the_block():
    def dropped():
        torch.manual_seed(1)
        return anyhead.scaled_dot_product_attention(q, k, v, dropout_p=0.5)

    q, k, v = torch.randn(3, 2, 3, 9, 16)
    torch.testing.assert_close(anyhead.batch_invariant()(dropped)(), dropped())


@pytest.mark.parametrize("target", [name for name in TARGETS if name != "cpu"])
def test_no_length_bears_on_the_plan(target):
    def plans(dim):
        return {
            plan_of(*meta(dim, q_len, kv_len, batch, heads=8, kv_heads=2), target=target)
            for batch, q_len, kv_len in product((1, 300), (1, 9, 5000), (3, 70_000))
        }

    for dim in (40, 128, 576):
        assert len({plan.config for plan in plans(dim)}) > 1
        with anyhead.batch_invariant():
            kinds = {(x.config.block_k if x.family == "hopper" else x.config, x.multiply) for x in plans(dim)}
            assert len(kinds) == 1
            assert {plan.splits for plan in plans(dim)} == {1}


def test_a_compiled_function_follows_the_mode_that_it_runs_in(calls):
    compiled = torch.compile(anyhead.attention, backend="aot_eager", fullgraph=True)
    q, k, v = qkv("cpu", 5, 9)
    compiled(q, k, v)
    with anyhead.batch_invariant():
        compiled(q, k, v)
    assert [call.batch_invariant for call in calls] == [False, True]


@pytest.mark.parametrize("order", [(False, True, False), (True, False, True)], ids=str)
def test_a_compiled_backward_pass_keeps_the_mode_of_its_forward_pass(order, monkeypatch):
    def watched(call, *others, differentiate=attention.differentiate):
        seen.append(call.batch_invariant)
        return differentiate(call, *others)

    torch.compiler.reset()
    monkeypatch.setattr(attention, "differentiate", watched)
    compiled, seen = torch.compile(anyhead.attention, backend="aot_eager", fullgraph=True), []
    x = torch.randn(1, 5, 2, 8, requires_grad=True)
    for is_invariant in order:
        with anyhead.batch_invariant() if is_invariant else nullcontext():
            out = compiled(x, x, x)
        with ThreadPoolExecutor(1) as thread:  # as autograd's on a GPU
            thread.submit(out.sum().backward).result()
    assert seen == [*order]


def test_it_nests_ends_and_holds_for_one_thread():
    q, k, _ = meta(576)

    def family():
        return anyhead.explain(q, k, k[..., :512], target="sm_90").family

    with anyhead.batch_invariant(), ThreadPoolExecutor(1) as other:
        with pytest.raises(ValueError, match="batch_invariant"), anyhead.use_kernel("hopper"):
            family()
        with anyhead.batch_invariant():
            pass
        assert (family(), other.submit(family).result()) == ("mma", "hopper")
    assert family() == "hopper"
