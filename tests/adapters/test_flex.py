"""`flex_attention`'s conventions, what a function may capture, and what it may not do."""

import inspect
import math
from functools import partial

import pytest
import torch
from inputs import ints, qkv
from machine import DEVICE
from random_mods import eager_flex
from reference import assert_right
from torch.nn.attention import flex_attention as pytorchs
from torch.nn.attention.flex_attention import AuxRequest, and_masks, create_block_mask, or_masks

import anyhead

close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4, check_dtype=False)


def heads_first(q_len=37, kv_len=50, **sizes):
    sizes = {"batch": 2, "heads": 4, "dtype": torch.float32, "peak": 1} | sizes
    return [x.transpose(1, 2).contiguous() for x in qkv(DEVICE, q_len, kv_len, 24, **sizes)]


def causal(b, h, i, j):
    return i >= j


def exact(q, k, v, score_mod=lambda s, *_: s, mask_mod=pytorchs.noop_mask):
    return eager_flex(q.double(), k.double(), v.double(), score_mod, mask_mod)


def test_it_has_pytorchs_parameters():
    ours, theirs = (inspect.signature(x.flex_attention).parameters.values() for x in (anyhead, pytorchs))
    assert [(x.name, x.kind, x.default) for x in ours] == [(x.name, x.kind, x.default) for x in theirs]


def test_groups_a_shared_cache_and_both_statistics():
    (q, k, v), score_mod = (
        heads_first(kv_heads=2),
        lambda s, b, h, i, j: s * (1 + b) - (i - j).abs() / (h + 2),
    )
    k, v, mask_mod = (
        k[:1],
        v[:1],
        and_masks(causal, or_masks(lambda b, h, i, j: i > 3, lambda b, h, i, j: h == 0)),
    )
    mask = create_block_mask(mask_mod, 2, 4, 37, 50, DEVICE, BLOCK_SIZE=16)
    out, aux = anyhead.flex_attention(
        q, k, v, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(True, True)
    )
    close((out, aux.lse), exact(q, k, v, score_mod, mask_mod))
    grid = torch.meshgrid(*(torch.arange(n, device=DEVICE) for n in (2, 4, 37, 50)), indexing="ij")
    scores = score_mod(q.double() @ k.double().repeat_interleave(2, 1).mT / 24**0.5, *grid)
    close(aux.max_scores, scores.where(mask_mod(*grid), -math.inf).amax(3))
    assert anyhead.flex_attention(q, q, q, return_aux=AuxRequest())[1] == (None, None)


def test_the_result_is_laid_out_like_the_query():
    q, k, v = heads_first()
    assert anyhead.flex_attention(q, k, v).is_contiguous()
    assert (
        anyhead.flex_attention(q.transpose(1, 2).contiguous().transpose(1, 2), k, v)
        .transpose(1, 2)
        .is_contiguous()
    )


def test_kernel_options_bring_a_warning():
    q, k, v = heads_first()
    with pytest.warns(UserWarning, match="BLOCK_M.*no effect"):
        close(anyhead.flex_attention(q, k, v, kernel_options={"BLOCK_M": 16}), exact(q, k, v)[0])


class Decay:
    rate, period, bias = 0.1, 3, None

    def __call__(self, s, b, h, i, j):
        s += self.bias[h][j]
        return torch.where(~(j % self.period == 1), s - self.rate * (i - j).abs(), torch.tensor(-math.inf))


@pytest.mark.parametrize("way", ["eager", "aot_eager", "dynamic", "inductor"])
def test_what_it_captures_takes_effect_and_gets_its_gradient(way):
    torch.compiler.reset()
    decay, attend = Decay(), anyhead.flex_attention
    if way != "eager":
        backend = "aot_eager" if way == "dynamic" else way
        attend = torch.compile(attend, backend=backend, fullgraph=True, dynamic=way == "dynamic")
    for length, decay.rate, decay.period in ((50, 0.1, 3), (50, 0.3, 4), (41, 0.3, 5)):
        q, k, v = heads_first(37, length)
        bias = decay.bias = torch.randn(4, length, device=DEVICE, requires_grad=True)
        out = attend(q, k, v, decay, create_block_mask(causal, None, None, 37, length, DEVICE))
        i, j = torch.arange(37, device=DEVICE)[:, None], torch.arange(length, device=DEVICE)
        scores = q.double() @ k.double().mT / 24**0.5 + bias[:, None] - decay.rate * (i - j).abs()
        wanted = scores.where((j % decay.period != 1) & (i >= j), -math.inf).softmax(3) @ v.double()
        close(out, wanted)
        close(*(torch.autograd.grad(x.square().sum(), bias) for x in (out, wanted)))


def test_every_operator_means_the_same_when_it_is_compiled():
    three = torch.tensor(3, device=DEVICE)

    def score_mod(s, b, h, i, j):
        n = j % 5 + 1
        for x, y in ((n, three), (three, n), (2, n), (n, 2)):
            s = (
                s
                + (x - y + x / y + x // y + x % y + x**y % 7 + (x & y) + (x | y) + (x ^ y) + (x << y) % 5) / 9
            )
            s = s + (x >> y) + (x < y) - (x >= y).float() / 2 + (x == y) + -n / 4 + ~n / 8
        return s

    torch.compiler.reset()
    q, k, v = heads_first()
    compiled = torch.compile(anyhead.flex_attention, backend="aot_eager", fullgraph=True)
    close(compiled(q, k, v, score_mod), exact(q, k, v, score_mod)[0])
    # torch.compile may hide this one from the tracer. The graph is then broken, and the result still right.
    compiled, with_abs = (
        torch.compile(anyhead.flex_attention, backend="aot_eager"),
        lambda s, *at: s - abs(at[2] - at[3]),
    )
    close(compiled(q, k, v, with_abs), exact(q, k, v, with_abs)[0])


def without_a_gradient(s, b, h, i, j):
    with torch.no_grad():
        gate = torch.sigmoid(s)
    return s * gate


def through_an_alias(s, b, h, i, j):
    same = s.to(s.dtype)
    same += j * 0.1
    return s


def with_questions(s, b, h, i, j):
    row, low = BIAS[h].float(), torch.full((), -3.0, device=s.device)
    s = s * 2 if s.ndim == 0 else s
    return (s + row[j.clamp(max=row.shape[0] - 1)] + BIAS.to(s)[0, h]).maximum(low) + s.new_tensor(1.0)


BIAS = torch.randn(4, 20, device=DEVICE)


@pytest.mark.parametrize("score_mod", [without_a_gradient, through_an_alias, with_questions])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_function_is_run_as_python_would(score_mod, is_compiled):
    torch.compiler.reset()
    q, k, v = (x.requires_grad_() for x in heads_first(7, 30))
    compiled = torch.compile(anyhead.flex_attention, backend="aot_eager", fullgraph=True)
    out, wanted = (
        (compiled if is_compiled else anyhead.flex_attention)(q, k, v, score_mod),
        exact(q, k, v, score_mod)[0],
    )
    close(out, wanted)
    close(*(torch.autograd.grad(x.square().sum(), q) for x in (out, wanted)))


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, *at: Rounded.apply(s),
        lambda s, *at: Reversed.apply(s),
        lambda s, *at: s + s.data.mul_(2),
        lambda s, *at: s + s.detach().mul_(2),
        lambda s, b, h, i, j: s + (abs(i - j) < 3).all(),
    ],
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_what_would_be_lost_is_refused(score_mod, is_compiled):
    torch.compiler.reset()
    attend = torch.compile(anyhead.flex_attention, backend="aot_eager", disable=not is_compiled)
    with pytest.raises(NotImplementedError, match=r"^score_mod "):
        attend(*(x.requires_grad_() for x in heads_first()), score_mod)


def test_export_vmap_and_checkpointing():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.slopes = torch.nn.Parameter(torch.rand(4, device=DEVICE))

        def score_mod(self, s, b, h, i, j):
            return s - self.slopes[h] * (i - j).abs()

        def forward(self, q, k, v):
            return anyhead.flex_attention(q, k, v, self.score_mod)

    layer, tensors = Layer(), heads_first()
    wanted = exact(*tensors, layer.score_mod)[0]
    close(torch.export.export(layer, tuple(tensors)).module()(*tensors), wanted)
    close(torch.vmap(layer)(*(x[:, None] for x in tensors))[:, 0], wanted)
    out = torch.utils.checkpoint.checkpoint(layer, *tensors, use_reentrant=False)
    close(*(torch.autograd.grad(x.square().sum(), layer.slopes) for x in (out, wanted)))


def test_a_position_follows_the_offset():
    q, k, v = qkv(DEVICE, 5, 50, 24, batch=2)
    options = {"score_mod": lambda s, b, h, i, j: s + (i * j % 7)}
    for rows, offset in ((50, None), (50, 11), (50, 0), (16, 11), (5, 0), (50, ints(DEVICE, [3, 40]))):
        options |= {
            "mask": create_block_mask(causal, None, None, rows, 50, DEVICE, BLOCK_SIZE=8),
            "q_offset": offset,
        }
        assert_right(*anyhead.attention(q, k, v, return_lse=True, **options), q, k, v, **options)


def branches(s, b, h, i, j):
    return s if i >= j else -s


TABLE = torch.zeros(4, 50, device=DEVICE)
REFUSED = {
    "branches on a value": branches,
    "branches on a value.*min": lambda s, b, h, i, j: s + min(i, j),
    "uses cumsum": lambda s, b, h, i, j: s.cumsum(0),
    "uses lgamma": lambda s, b, h, i, j: torch.lgamma(s),
    "uses stack": lambda s, b, h, i, j: torch.stack([s, s]),
    "uses max in a form": lambda s, b, h, i, j: s.max(),
    "takes a value out with __float__": lambda s, b, h, i, j: math.tanh(s),
    "takes a value out with __index__": lambda s, b, h, i, j: [1, 2, 3, 4][h] * s,
    r"computes with a part of a tensor of shape \(4, 50\)": lambda s, b, h, i, j: s + TABLE[h].sum(),
    r"computes with a tensor of shape \(4, 50\)": lambda s, b, h, i, j: s + TABLE,
    "indexes a tensor with a slice": lambda s, b, h, i, j: TABLE[:, j],
    "indexes a tensor with a slice, a bool or a float": lambda s, b, h, i, j: TABLE[h, j / 2],
    "gives 3 indices": lambda s, b, h, i, j: TABLE[h, i, j],
    "changes a captured tensor": lambda s, b, h, i, j: TABLE.add_(s),
    "reads more than 12 tensors": lambda s, b, h, i, j: s + sum([TABLE.clone()[h, j] for _ in range(13)]),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_function_that_cannot_be_inlined_is_refused_with_its_line(reason, calls):
    function = REFUSED[reason]
    with pytest.raises(NotImplementedError, match=f"^score_mod {reason}") as refusal:
        anyhead.flex_attention(*heads_first(), function)
    line = function.__code__.co_firstlineno + (function is branches)
    assert f"line {line} of {__file__}" in str(refusal.value) and not calls


def mask_for(*sizes, mod=causal):
    return create_block_mask(mod, *sizes, DEVICE)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            lambda: {"block_mask": mask_for(1, 1, 37, 49)},
            ValueError,
            "block_mask was made for 37 queries and 49 keys",
        ),
        (lambda: {"block_mask": mask_for(1, 1, 50, 50)}, ValueError, "made for 50 queries, but there are 37"),
        (lambda: {"block_mask": mask_for(1, 1, 30, 50)}, ValueError, "made for 30 queries"),
        (lambda: {"block_mask": mask_for(3, 1, 37, 50)}, ValueError, r"\(batch, heads\) = \(3, 1\)"),
        (lambda: {"block_mask": torch.ones(37, 50)}, TypeError, "block_mask is a Tensor"),
        (lambda: {"score_mod": 3}, TypeError, "score_mod is a int"),
        (lambda: {"score_mod": lambda s, *at: None}, NotImplementedError, "returns a NoneType"),
        (lambda: {"score_mod": lambda s, b, h, i, j: TABLE[0][:49][j]}, IndexError, r"\(49,\) by the key"),
        (
            lambda: {"score_mod": lambda s, b, h, i, j: TABLE[:3][h, 0]},
            IndexError,
            "by the head, which runs from 0 to 3",
        ),
        (lambda: {"score_mod": lambda s, b, h, i, j: i // 0}, ZeroDivisionError, "by the number 0"),
        (
            lambda: {"score_mod": lambda s, b, h, i, j: TABLE.to("meta")[h, j]},
            NotImplementedError,
            "uses a meta tensor",
        ),
        (
            lambda: {"return_lse": True, "return_aux": AuxRequest(lse=True)},
            ValueError,
            "return_aux is given too",
        ),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        anyhead.flex_attention(*heads_first(), **options())


def test_other_refusals():
    with pytest.raises(ValueError, match="key has 2 heads and query 4; pass enable_gqa=True"):
        anyhead.flex_attention(*heads_first(kv_heads=2))
    q, k, v = qkv(DEVICE, 5, 50, 24)
    with pytest.raises(ValueError, match="positions 45 to 49; make it for 50 queries, or pass q_offset=0"):
        anyhead.attention(q, k, v, mask=mask_for(1, 1, 5, 50))
    gain, out = torch.ones((), device=DEVICE, requires_grad=True), torch.empty_like(q)
    with pytest.raises(NotImplementedError, match="score_mod captures a tensor that requires a gradient"):
        anyhead.attention(q, k, v, kv_indices=ints(DEVICE, [[[1]]]), score_mod=lambda s, *at: s * gain)
    with pytest.raises(ValueError, match="out shares memory with a tensor of score_mod"):
        anyhead.attention(q, k, v, out=out, score_mod=lambda s, b, h, i, j: s + out[b, 0, h, 0])
