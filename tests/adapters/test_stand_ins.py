"""What programs get under the names of flash-attn 2 and 3, SageAttention and xformers."""

import math
from functools import partial
from itertools import pairwise

import pytest
import torch
from inputs import ints, qkv
from machine import DEVICE
from reference import reference

from anyhead._adapters.flash_attn import interface as fa2
from anyhead._adapters.flash_attn import padding, rotary
from anyhead._adapters.flash_attn_3 import interface as fa3
from anyhead._adapters.sageattention import functions as sage
from anyhead._adapters.xformers import biases, ops

inputs = partial(qkv, DEVICE, dim=32, dtype=torch.float32, peak=2)
assert_near = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4, check_dtype=False)


def exact(*tensors, **options):
    return reference(*tensors, **options)[0]


def test_padding_and_back():
    x, mask = (
        torch.randn(3, 4, 2, requires_grad=True),
        torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]]),
    )
    tokens, places, starts, longest, used = padding.unpad_input(x, mask)
    assert torch.equal(tokens, x[mask.bool()]) and starts.dtype == used.dtype == torch.int32
    assert (starts.tolist(), longest, used.tolist()) == ([0, 2, 2, 5], 3, [2, 0, 3])
    padded = padding.pad_input(tokens, places, 3, 4)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0][..., 0], mask.float())
    _, _, starts, longest, used = padding.unpad_input(x, mask, torch.eye(3, 4).flip(1))
    assert (starts.tolist(), longest, used.tolist()) == ([0, 3, 4, 7], 3, [2, 0, 3])
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0], [0, 0, 0, 0]])
    _, places, starts, longest = padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (places.tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def as_complex_turns(x, positions, interleaved, gain=1):
    """The first 8 columns, by the angles of base 10,000."""
    turns = gain * torch.exp(
        1j * positions.double()[..., None, None] * 1e4 ** -(torch.arange(4) / 4).double()
    )
    parts = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(0, 4), slice(4, 8))
    result, z = x.double().clone(), torch.complex(*(x[..., part].double() for part in parts)) * turns
    result[..., parts[0]], result[..., parts[1]] = z.real, z.imag
    return result


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_functions(interleaved):
    angles = torch.arange(20)[:, None] * 1e4 ** -(torch.arange(4) / 4)
    tables, x, token = (angles.cos(), angles.sin()), torch.randn(2, 5, 3, 12), torch.arange(5)
    offsets, starts = torch.tensor([7, 2]), ints("cpu", [0, 3, 10])
    apply = partial(rotary.apply_rotary_emb, cos=tables[0], sin=tables[1], interleaved=interleaved)
    assert_near(apply(x, seqlen_offsets=4), as_complex_turns(x, token + 4, interleaved))
    assert_near(apply(x, seqlen_offsets=offsets), as_complex_turns(x, token + offsets[:, None], interleaved))
    packed, positions = x.flatten(0, 1), torch.cat([torch.arange(3) + 7, torch.arange(7) + 2])
    found = apply(packed, seqlen_offsets=offsets, cu_seqlens=starts, max_seqlen=7)
    assert_near(found, as_complex_turns(packed, positions, interleaved))
    found = rotary.apply_rotary_emb_torch(x, *(table[:5] for table in tables), interleaved)
    assert_near(found, as_complex_turns(x, token, interleaved))
    assert_near(
        rotary.rotate_half(x[..., :8], interleaved), as_complex_turns(x[..., :8], token * 0, interleaved, 1j)
    )
    assert rotary.apply_rotary(found, *tables, interleaved=interleaved, inplace=True, conjugate=True) is found
    assert_near(found, x)
    with pytest.raises(ValueError, match=r"cos has shape \(20, 4\)"):
        apply(x, seqlen_offsets=16)


@pytest.mark.parametrize("scale_base", [None, 4])
def test_the_rotary_module(scale_base):
    module, token = rotary.RotaryEmbedding(8, scale_base=scale_base), torch.arange(5) + 3
    leaf = torch.randn(2, 5, 3, 2, 12, requires_grad=True)
    gain = ((torch.arange(0, 8, 2) + 3.2) / 11.2) ** ((token - 4)[:, None, None] / 4) if scale_base else 1
    q, k = (as_complex_turns(leaf[:, :, i], token, False, x) for i, x in enumerate((gain, 1 / gain)))
    wanted = torch.stack([q, k, leaf[:, :, 2]], 2)
    assert_near(found := module(leaf.clone(), seqlen_offset=3), wanted)
    assert_near(*(torch.autograd.grad(x.sin().sum(), leaf) for x in (found, wanted)))
    assert_near(module(leaf.flatten(2, 3).clone(), seqlen_offset=3, num_heads_q=2), wanted.flatten(2, 3))
    assert_near(module(leaf[:, :, 0].clone(), leaf[:, :, 1:].clone(), 3), (q, wanted[:, :, 1:]))


def test_a_negative_softcap_is_none_and_new_keys_may_require_gradients():
    q, k, v = (x.requires_grad_() for x in inputs(3, 3))
    assert_near(fa2.flash_attn_func(q, k, v, softcap=-1.0), exact(q, k, v))
    caches = torch.zeros(2, 1, 8, 2, 32, device=DEVICE)
    assert_near(fa2.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0), exact(q, k, v))


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_passes_by_themselves_make_a_ring(is_packed):
    q, k, v = inputs(9, 14)
    upstream, own = torch.randn_like(q), (lambda x: x[0]) if is_packed else (lambda x: x)
    forward = fa2._flash_attn_varlen_forward if is_packed else fa2._flash_attn_forward
    backward = fa2._flash_attn_varlen_backward if is_packed else fa2._flash_attn_backward

    def options(keys):
        return (
            *(ints(DEVICE, [0, 9]), ints(DEVICE, [0, keys]), 9, keys) * is_packed,
            0.0,
            0.2,
            False,
            -1,
            -1,
            0.0,
            None,
        )

    out, lse, *_ = forward(own(q), own(k), own(v), *options(14), False)
    parts = []
    for keys in (slice(0, 7), slice(7, 14)):
        operands = own(q), own(k[:, keys]), own(v[:, keys])
        parts.append([torch.empty_like(x) for x in operands])
        backward(own(upstream), *operands, out, lse, *parts[-1], *options(7), False)
    dq, dk, dv = zip(*parts, strict=True)
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    wanted = torch.autograd.grad(exact(*leaves, scale=0.2), leaves, upstream)
    assert_near([sum(dq), torch.cat(dk, -3), torch.cat(dv, -3)], [*map(own, wanted)])


def test_the_backward_pass_by_itself_repeats_dropout():
    q, k, v = inputs(9, 14)
    options = 0.5, 0.2, True, -1, -1, 0.0, None, False
    out, lse, _, state = fa2._flash_attn_forward(q, k, v, *options)
    gradients = [torch.empty_like(x) for x in (q, k, v)]
    fa2._flash_attn_backward(out, q, k, v, out, lse, *gradients, *options, state)
    assert_near((gradients[2] * v).sum(), out.square().sum())  # the result is linear in V
    with pytest.raises(ValueError, match="rng_state is None"):
        fa2._flash_attn_backward(out, q, k, v, out, lse, *gradients, *options)


def test_version_3_has_its_own_order():
    q, k, v = inputs(9, 14, batch=2, heads=4, kv_heads=2)
    assert_near(fa3.flash_attn_func(q, k, v, 0.3, True, sm_margin=8), exact(q, k, v, scale=0.3, causal=True))
    found = fa3.flash_attn_func(q, k, v, window_size=(3, 1), softcap=2.0, return_attn_probs=True)
    assert_near(found, reference(q, k, v, window=(3, 1), softcap=2.0))
    k, v = k[:, :9], v[:, :9]
    assert_near(
        fa3.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), 0.3, num_heads_q=4), exact(q, k, v, scale=0.3)
    )


@pytest.mark.parametrize("q_len", [9, 20])
@pytest.mark.parametrize("causal", [False, True])
def test_chunks(q_len, causal):
    q, k, v = inputs(q_len, 14)
    mask = (torch.arange(14 - q_len, 14)[:, None] // 4 == torch.arange(14) // 4).to(DEVICE)
    assert_near(
        fa3.flash_attn_func(q, k, v, causal=causal, attention_chunk=4),
        exact(q, k, v, mask=mask, causal=causal),
    )


def test_fp8_with_descales():
    tensors = [x.to(torch.float8_e4m3fn) for x in inputs(9, 14, batch=2, heads=4, kv_heads=2)]
    scales = torch.rand(3, 2, 2, device=DEVICE) + 0.2
    out = fa3.flash_attn_func(*tensors, None, False, None, *scales)
    wide = (
        x.double() * s.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, s in zip(tensors, scales, strict=True)
    )
    wanted = exact(*wide)
    assert out.dtype == torch.bfloat16
    assert (out - wanted).norm() < 2**-7 * wanted.norm()  # Q, P and twice the result are rounded to 8 bits


@pytest.mark.parametrize("with_queries", [False, True])
def test_tokens_in_use(with_queries):
    q, k, v = inputs(12, 20)
    used_q, used_k, scales = [3, 7] if with_queries else [5, 7], [4, 9], torch.rand(2, 2, device=DEVICE)
    k[:, 4:10] = v[:, 4:10] = math.nan
    out = fa3.flash_attn_varlen_func(
        q[0], k[0], v[0], ints(DEVICE, [0, 5, 12]), ints(DEVICE, [0, 10, 20]), 7, 10,
        ints(DEVICE, used_q) if with_queries else None, ints(DEVICE, used_k), None, True, v_descale=scales,
    )  # fmt: skip
    for i, (first, key) in enumerate([(0, 0), (5, 10)]):
        tokens, keys = slice(first, first + used_q[i]), slice(key, key + used_k[i])
        assert_near(
            out[tokens], exact(q[:, tokens], k[:, keys], v[:, keys], causal=True)[0] * scales[i, :, None]
        )
    assert not out[used_q[0] : 5].any()


@pytest.mark.parametrize("is_one_cache", [False, True])
def test_packed_latent_queries_over_pages(is_one_cache, calls):
    q, latent, _ = inputs(5, 32, heads=4, kv_heads=1)
    pages, table = latent.view(4, 8, 1, 32).flip(0), ints(DEVICE, [[3, 2], [1, 0]])
    v, k = (x if is_one_cache else x.clone() for x in pages.split([24, 8], 3))
    out = fa3.flash_attn_with_kvcache(
        q[0, ..., 24:], k, v, qv=q[0, ..., :24], cache_seqlens=ints(DEVICE, [11, 16]), page_table=table,
        cu_seqlens_q=ints(DEVICE, [0, 1, 5]), max_seqlen_q=4, causal=True,
    )  # fmt: skip
    for tokens, keys in ((slice(0, 1), latent[:, :11]), (slice(1, 5), latent[:, 16:])):
        assert_near(out[None, tokens], exact(q[:, tokens], keys, keys[..., :24], causal=True))
    assert (calls[0].k.data.data_ptr() == pages.data_ptr()) == is_one_cache


def test_version_3_appends_or_says_why_not():
    q, k, v = inputs(3, 3)
    caches, lengths = torch.zeros(2, 1, 8, 2, 32, device=DEVICE), ints(DEVICE, [0])
    with pytest.raises(NotImplementedError, match="k is given beside attention_chunk"):
        fa3.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, attention_chunk=2)
    assert not caches.any()
    plan = fa3.get_scheduler_metadata(1, 3, 8, 2, 2, 32, lengths, causal=True)
    out = fa3.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=lengths, scheduler_metadata=plan)
    assert_near((out, caches[0, :, :3]), (exact(q, k, v), k))


def test_combining():
    q, k, v = inputs(3, 8)
    outs, lses = zip(
        *(reference(q, *kv) for kv in zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)), strict=True
    )
    out, lse = fa3.flash_attn_combine(torch.stack(outs), torch.stack(lses).mT)
    assert_near((out, lse.mT), reference(q, k, v))


def test_sageattention():
    q, k, v = inputs(9, 14, batch=2, heads=4, kv_heads=2)
    heads_first, mask = [x.transpose(1, 2) for x in (q, k, v)], torch.randn(9, 14, device=DEVICE)
    out, lse = sage.sageattn(*heads_first, is_causal=True, sm_scale=0.3, return_lse=True)
    assert out.is_contiguous()
    assert_near((out.transpose(1, 2), lse), reference(q, k, v, causal=True, q_offset=0, scale=0.3))
    out = sage.sageattn(q, k, v, "NHD", attn_mask=mask, dropout_p=0.0, scale=0.1)
    assert_near(out, exact(q, k, v, mask=mask, scale=0.1))
    assert_near(sage.sageattn_qk_int8_pv_fp8_cuda(q, k, v, "NHD", pv_accum_dtype="fp32+fp32"), exact(q, k, v))
    out = sage.sageattn_varlen(q[0], k[0], v[0], ints(DEVICE, [0, 9]).long(), ints(DEVICE, [0, 14]), 9, 14)
    assert_near(out, exact(q, k, v)[0])
    for change, message in [({"tensor_layout": "BHSD"}, "tensor_layout='BHSD'"), ({"window": 3}, "window=3")]:
        with pytest.raises((TypeError, ValueError), match=message):
            sage.sageattn(q, k, v, **change)


@pytest.mark.parametrize(
    ("name", "tokens", "dim", "learns", "is_in_8_bits"),
    [
        ("sageattn", 4096, 128, False, True),
        ("sageattn", 4096, 64, False, False),
        ("sageattn", 512, 128, False, False),
        ("sageattn_qk_int8_pv_fp16_cuda", 4096, 128, False, False),
        ("sageattn", 4096, 128, True, False),
    ],
)
def test_sageattention_takes_8_bits_only_where_they_gain(name, tokens, dim, learns, is_in_8_bits, calls):
    x = torch.empty(1, 1, tokens, dim, device="meta", dtype=torch.float16, requires_grad=learns)
    getattr(sage, name)(x, x, x)
    assert [call.eight_bits for call in calls] == [is_in_8_bits]


@pytest.mark.parametrize("axes", [3, 4, 5])
@pytest.mark.parametrize("learns", [False, True])
def test_the_axes_of_xformers(axes, learns, calls):
    q, k, v = inputs(5, 7, batch=2, heads=6 if axes > 3 else 1, kv_heads=axes - 3 or 1)
    bias, given = torch.randn(2, q.shape[2], 5, 7, device=DEVICE), [x[:, :, 0] for x in (q, k, v)]
    if axes > 3:
        groups = (6,) if axes == 4 else (2, 3)
        given = [
            q.unflatten(2, groups),
            *(x.unflatten(2, (*groups[:-1], 1)).expand(-1, -1, *groups, -1) for x in (k, v)),
        ]
    given[1].requires_grad_(learns)
    out = ops.memory_efficient_attention(*given, bias.view(2, *given[0].shape[2:-1], 5, 7), 0.0, 0.3)
    assert_near(out, exact(q, k, v, mask=bias, scale=0.3).view(given[0].shape))
    assert calls[0].k.heads == (q if learns else k).shape[2]
    _, lse = ops.memory_efficient_attention_forward_requires_grad(*given)
    assert_near(lse.flatten(1, -2), reference(q, k, v)[1])


def blocks(**options):
    return [(slice(0, 2), slice(0, 5), options), (slice(2, 6), slice(5, 10), options)]


def whole(**options):
    return [(slice(None), slice(None), options)]


def diagonal():
    return biases.BlockDiagonalMask.from_seqlens([2, 4], [5, 5])


BIAS = torch.linspace(-3, 3, 60).view(6, 10).sin().to(DEVICE)
BIASES = {
    "top": (biases.LowerTriangularMask, whole(causal=True, q_offset=0)),
    "top, biased": (
        lambda: biases.LowerTriangularMask().add_bias(BIAS),
        whole(causal=True, q_offset=0, mask=BIAS),
    ),
    "bottom": (biases.LowerTriangularFromBottomRightMask, whole(causal=True)),
    "bottom, local": (
        lambda: biases.LowerTriangularFromBottomRightMask().make_local_attention(3),
        whole(window=(2, 0)),
    ),
    "local": (lambda: biases.LocalAttentionFromBottomRightMask(2, 1), whole(window=(2, 1))),
    "blocks": (diagonal, blocks()),
    "blocks, top": (lambda: diagonal().make_causal(), blocks(causal=True, q_offset=0)),
    "blocks, bottom": (lambda: diagonal().make_causal_from_bottomright(), blocks(causal=True)),
    "blocks, top, local": (lambda: diagonal().make_local_attention(2), blocks(window=(1, 0), q_offset=0)),
    "blocks, bottom, local": (
        lambda: diagonal().make_local_attention_from_bottomright(2),
        blocks(window=(1, 0)),
    ),
    "padded": (
        lambda: biases.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([2, 4], 5, [3, 5]),
        [(slice(0, 2), slice(0, 3), {"causal": True}), blocks(causal=True)[1]],
    ),
}


@pytest.mark.parametrize("name", BIASES)
def test_the_biases_of_xformers(name):
    (q, k, v), (make, parts) = inputs(6, 10), BIASES[name]
    wanted = torch.cat(
        [exact(q[:, rows], k[:, keys], v[:, keys], **options) for rows, keys, options in parts], 1
    )
    unknown = type("Unknown", (), {"materialize": make().materialize})()
    inheriting = make()
    inheriting.__class__ = type("Own", (type(inheriting),), {})
    for bias in (make().to(DEVICE), unknown, inheriting):
        assert_near(ops.memory_efficient_attention(q, k, v, attn_bias=bias), wanted)


def test_a_list_of_batches_and_back():
    tensors = [torch.randn(*shape, 2, 32, device=DEVICE) for shape in ((2, 3), (1, 5))]
    bias, x = biases.BlockDiagonalMask.from_tensor_list(tensors)
    assert bias.q_seqinfo.intervals() == [*pairwise([0, 3, 6, 11])]
    assert_near(bias.split(ops.memory_efficient_attention(x, x, x, bias)), [exact(x, x, x) for x in tensors])
    with pytest.raises(ValueError, match=r"attn_bias is for queries and keys of \[\(1, 11\)"):
        ops.memory_efficient_attention(x[:, 1:], x, x, bias)


def test_selecting_rows_and_adding_them_back():
    x, index, scaling = torch.randn(3, 2, 4), torch.tensor([2, 0]), torch.randn(4)
    assert torch.equal(ops.index_select_cat([x[0], x[1]], [index[1:], index[1:]]), x[:2, 0].flatten())
    found = ops.scaled_index_add(x.clone(), index, x[index], scaling, alpha=0.5)
    assert_near(found, x * (1 + torch.tensor([0.5, 0, 0.5])[:, None, None] * scaling))


def test_rotating_the_results_of_split_in_place():
    leaf = torch.randn(1, 5, 2, 24, requires_grad=True)
    q, k, _ = (leaf * 1).split(8, 3)
    module, token = rotary.RotaryEmbedding(8), torch.arange(5)
    found = module(q, k.unflatten(2, (2, 1)))[0]
    wanted = as_complex_turns(leaf[..., :8], token, False)
    assert_near((found, q), (wanted, wanted))
    assert_near(*(torch.autograd.grad(x.sin().sum(), leaf) for x in (found, wanted)))
