"""The drop-in for PyTorch's scaled_dot_product_attention, and the override."""

import math
import threading
from itertools import permutations

import pytest
import torch
from inputs import DTYPES
from machine import DEVICE
from pytorch_sdpa import assert_as_pytorch, pytorchs
from reference import assert_gradients_right
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

import anyhead
from anyhead._adapters.sdpa import lenient, override

ours = anyhead.scaled_dot_product_attention


def normal(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(DEVICE, dtype) for shape in shapes]


def check(*tensors, **options):
    assert_as_pytorch(ours(*tensors, **options), *tensors, **options)


def pytorchs_samples(dtype, with_dropout):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    samples = info.sample_inputs(DEVICE, dtype)
    return [
        ((s.input, *s.args), s.kwargs) for s in samples if bool(s.kwargs.get("dropout_p")) == with_dropout
    ]


def check_gradients(q, k, v, **options):
    def plainly(q, k, v, dtype):
        mask = options.get("attn_mask")
        mask = mask.to(dtype) if mask is not None and mask.is_floating_point() else mask
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # or it would compute in fp32
        try:
            with sdpa_kernel(SDPBackend.MATH):
                return (pytorchs(q, k, v, **options | {"attn_mask": mask}),)
        finally:
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)

    upstream = [torch.randn_like(ours(q, k, v, **options))]
    assert_gradients_right(
        lambda q, k, v: (ours(q, k, v, **options),), plainly, {"q": q, "k": k, "v": v}, upstream
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_pytorchs_own_samples(dtype):
    samples = pytorchs_samples(dtype, with_dropout=False)
    assert len(samples) >= 13
    for tensors, options in samples:
        check(*tensors, **options)
        check_gradients(*tensors, **options)


def test_pytorchs_own_samples_with_dropout_are_right_on_average():
    samples = pytorchs_samples(torch.float32, with_dropout=True)
    assert samples
    for tensors, options in samples:
        leaves = [x.requires_grad_() for x in tensors]

        def result_and_gradient(function, leaves=leaves, options=options, **changes):
            out = function(*leaves, **options | changes)
            return torch.cat([out.detach().flatten(), torch.autograd.grad(out.sum(), leaves[2])[0].flatten()])

        draws = torch.stack([result_and_gradient(ours) for _ in range(25)])
        error = draws.mean(0) - result_and_gradient(pytorchs, dropout_p=0.0)
        assert draws.std(0).any()
        assert error.norm() < 2 * draws.std(0).norm() / 5


@pytest.mark.parametrize(
    ("q", "k", "v", "mask"),
    [
        ((), (), (), ()),
        ((3,), (3,), (3,), (3,)),
        ((3,), (), (1,), ()),
        ((2, 3), (2, 3), (2, 3), (2, 1)),
        ((2, 3), (1, 1), (2, 3), (3,)),
        ((1, 1), (2, 3), (2, 1), (2, 3)),
        ((3,), (2, 3), (2, 3), (1,)),
        ((2, 2, 3), (2, 2, 3), (2, 2, 3), (2, 1, 1)),
        ((2, 1, 3), (4, 1), (1, 4, 3), (4, 1)),
        ((0, 3), (0, 3), (0, 3), ()),
        ((2, 0), (2, 0), (2, 0), ()),
    ],
)
def test_leading_axes_broadcast(q, k, v, mask):
    *tensors, bias = normal((*q, 5, 40), (*k, 9, 40), (*v, 9, 24), (*mask, 5, 9))
    check(*tensors)
    check(*tensors, is_causal=True)
    check(*tensors, bias)
    check(*tensors, bias[..., :1, :] > -1)
    check_gradients(*tensors, attn_mask=bias)


@pytest.mark.parametrize(("k_heads", "v_heads"), [(2, 2), (1, 1), (12, 12), (2, 3), (1, 4)])
def test_grouped_heads(k_heads, v_heads):
    check(*normal((2, 12, 5, 40), (2, k_heads, 9, 40), (2, v_heads, 9, 40)), enable_gqa=True, is_causal=True)


@pytest.mark.parametrize(("q_len", "kv_len"), [(2, 5), (5, 2), (1, 5), (3, 0), (0, 3)])
def test_is_causal_puts_the_first_query_on_the_first_key(q_len, kv_len):
    check(*normal((1, 2, q_len, 40), (1, 2, kv_len, 40), (1, 2, kv_len, 40)), is_causal=True)


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_any_scale(scale):
    check(*normal(*[(1, 2, 7, 40)] * 3), scale=scale)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_row_of_finfo_min_gives_the_mean_and_one_of_infinity_zero(dtype):
    q, k, v = normal(*[(1, 2, 7, 40)] * 3, dtype=dtype)
    mask = torch.zeros(7, 7, dtype=dtype, device=DEVICE)
    mask[0], mask[1] = torch.finfo(dtype).min, -math.inf
    out = ours(q, k, v, mask)
    torch.testing.assert_close(out[:, :, 0], v.mean(2))
    assert not out[:, :, 1].any()


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("order", [*permutations(range(3))], ids=str)
def test_the_result_is_laid_out_like_the_query(order, masked):
    (fused,) = normal((2, 3, 7, 80))
    x = fused.permute(*order, 3)[..., :40]
    mask = torch.randn(x.shape[2], device=DEVICE) if masked else None
    for _ in range(3):
        out = ours(x, x, x, mask)
        assert out.stride() == torch.empty_like(x).stride()
        assert_as_pytorch(out, x, x, x, mask)
    assert ours(x[0], x[0], x[0], mask).is_contiguous()


def test_a_head_size_of_zero_gives_the_mean():
    q, k, v = normal((1, 2, 3, 0), (1, 2, 7, 0), (1, 2, 7, 8))
    assert_as_pytorch(ours(q, k, v), q, k, v)


def test_numbers_may_be_tensors():
    (x,) = normal((1, 2, 7, 40))
    for scale in (0.5, 0.25):
        assert_as_pytorch(ours(x, x, x, dropout_p=False, scale=torch.tensor(scale)), x, x, x, scale=scale)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_follows_the_override(calls):
    def use(x):
        return functional.scaled_dot_product_attention(x, x, x)

    with anyhead.override_sdpa():
        torch.jit.script(use)(*normal((1, 2, 7, 40)))
    assert len(calls) == 1


@pytest.mark.parametrize("make_bias", [causal_upper_left, causal_lower_right])
def test_causal_bias(make_bias, calls):
    tensors, bias = normal((1, 2, 3, 40), (1, 2, 8, 40), (1, 2, 8, 40)), make_bias(3, 8)
    with anyhead.override_sdpa():
        outs = [
            function(*tensors, bias) for function in (ours, pytorchs, functional.scaled_dot_product_attention)
        ]
    assert len(calls) == 3
    for out in outs:
        assert_as_pytorch(out, *tensors, bias._materialize())
    torch.testing.assert_close(pytorchs(*tensors, bias), outs[0], atol=1e-4, rtol=0)
    assert len(calls) == 3


@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged_tensors(is_causal):
    parts = [normal(*[(length, 2, 40) for length in lengths]) for lengths in ((3, 6), (5, 2), (5, 2))]
    q, k, v = (torch.nested.nested_tensor(part, layout=torch.jagged).transpose(1, 2) for part in parts)
    out = ours(q, k, v, is_causal=is_causal)
    assert out.shape == q.shape
    assert out.transpose(1, 2).to_padded_tensor(0).shape == (2, 6, 2, 40)
    for result, *sequence in zip(out.unbind(), *parts, strict=True):
        assert_as_pytorch(result, *(x.transpose(0, 1) for x in sequence), is_causal=is_causal)


def test_autocast():
    q, k, v, mask = normal(*[(1, 2, 7, 40)] * 3, (7, 7))
    with torch.autocast(DEVICE, torch.bfloat16):
        out = ours(q, k.half(), v, mask)
    assert_as_pytorch(out, *(x.bfloat16() for x in (q, k.half(), v, mask)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": None}, "query is a NoneType"),
        ({"key": torch.zeros(8)}, r"key has shape \(8,\)"),
        ({"key": torch.zeros(2, 4, 5, 8).half()}, "key has dtype torch.float16"),
        ({"key": torch.zeros(2, 4, 5, 9)}, "key has head size 9"),
        ({"value": torch.zeros(2, 4, 6, 8)}, "key has length 5 and value 6"),
        ({"key": torch.zeros(2, 2, 5, 8)}, "key 2.*enable_gqa=True"),
        ({"key": torch.zeros(2, 3, 5, 8), "enable_gqa": True}, "key 3.*multiple"),
        ({"key": torch.zeros(3, 4, 5, 8)}, r"key \(3, 4, 5, 8\)"),
        ({"attn_mask": torch.zeros(3, 5, 5)}, r"attn_mask has shape \(3, 5, 5\)"),
        ({"attn_mask": causal_upper_left(5, 5), "is_causal": True}, "is_causal=True"),
        ({"attn_mask": causal_lower_right(2, 5)}, "CausalBias for 2 queries"),
    ],
)
def test_refusals(change, message):
    x = torch.zeros(2, 4, 5, 8)
    with pytest.raises((TypeError, ValueError), match=message):
        ours(**{"query": x, "key": x, "value": x} | change)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_override_reaches_every_caller_until_its_block_ends(mode, calls):
    (x,) = normal((1, 2, 7, 40))

    def call_each_way():
        with mode():
            functional.scaled_dot_product_attention(query=x, key=x, value=x)
            pytorchs(x, x, x, is_causal=True, scale=0.5)
            torch.ops.aten.scaled_dot_product_attention(x, x, x)

    with anyhead.override_sdpa():
        with anyhead.override_sdpa():
            call_each_way()
        thread = threading.Thread(target=call_each_way)
        thread.start()
        thread.join()
    assert [call.scale for call in calls] == [40**-0.5, 0.5, 40**-0.5] * 2
    call_each_way()
    assert len(calls) == 6
    assert functional.scaled_dot_product_attention is pytorchs
    assert torch.backends.mha.get_fastpath_enabled()


def test_threads_that_override_at_once_install_it_once(monkeypatch):
    def install(usual=override._install):
        installers.append(threading.current_thread())
        if len(installers) == 1:  # the other thread gets its chance while this one is midway
            other.start()
            other.join(0.2)
        usual()

    installers, blocks = [], []
    other = threading.Thread(target=lambda: blocks.append(anyhead.override_sdpa()))
    monkeypatch.setattr(override, "_install", install)
    with anyhead.override_sdpa():
        other.join()
    assert functional.scaled_dot_product_attention is lenient.scaled_dot_product_attention
    blocks.pop().__exit__()
    assert installers == [threading.current_thread()]
    assert functional.scaled_dot_product_attention is pytorchs


def test_a_bare_override_outlasts_a_block(calls):
    (x,) = normal((1, 2, 7, 40))
    lasting = anyhead.override_sdpa()
    try:
        with pytest.raises(ZeroDivisionError), anyhead.override_sdpa():
            raise ZeroDivisionError
        functional.scaled_dot_product_attention(x, x, x)
    finally:
        lasting.__exit__()
    assert len(calls) == 1


@torch.no_grad()
def test_the_override_reaches_pytorchs_layers(calls):
    layer = nn.TransformerEncoderLayer(80, 2, 16, batch_first=True).to(DEVICE).eval()
    (x,) = normal((2, 7, 80))
    padding = torch.arange(7, device=DEVICE) >= torch.tensor([[7], [3]], device=DEVICE)

    def run():
        return layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x, need_weights=False)[0]

    with anyhead.override_sdpa():
        outs = run()
    assert len(calls) == 2
    torch.testing.assert_close(outs, run(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_override_holds_while_a_checkpoint_is_recomputed(reentrant, calls):
    x, weight = normal((1, 2, 7, 40), (40,))

    def block(weight):
        return (functional.scaled_dot_product_attention(x, x, x) * weight).square().sum()

    with anyhead.override_sdpa():
        checkpoint(block, weight.requires_grad_(), use_reentrant=reentrant).backward()
    assert len(calls) == 2
    torch.testing.assert_close(weight.grad, *torch.autograd.grad(block(weight), weight), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("function", [ours, pytorchs])
def test_gradients_and_dropout_are_not_handed_back(function, calls):
    x, mask = normal((1, 2, 7, 40), (7, 7))
    with anyhead.override_sdpa():
        function(x, x, x, mask.requires_grad_(), dropout_p=0.1).sum().backward()
    assert [call.dropout is not None for call in calls] == [True]
    assert mask.grad.any()


def test_gradients_of_nested_tensors():
    (values,) = normal((12, 2, 40))
    offsets = torch.tensor([0, 5, 12], device=DEVICE)
    x = torch.nested.nested_tensor_from_jagged(values.requires_grad_(), offsets).transpose(1, 2)
    (found,) = torch.autograd.grad(ours(x, x, x).values().square().sum(), values)
    apart = [part.transpose(0, 1).double() for part in values.split([5, 7])]
    (exact,) = torch.autograd.grad(sum(pytorchs(x, x, x).square().sum() for x in apart), values)
    torch.testing.assert_close(found, exact, atol=1e-4, rtol=1e-4)
