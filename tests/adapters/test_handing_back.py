"""The override gives PyTorch what anyhead cannot serve, with one warning. Our own functions raise."""

import warnings
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from machine import DEVICE
from pytorch_sdpa import pytorchs
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import anyhead
from anyhead._api import handing_back
from anyhead._api.dispatch import forward, listening
from anyhead._runtime.releases import CompilerError


def sdpa(*tensors, **options):
    return functional.scaled_dot_product_attention(*tensors, **options)


@pytest.fixture(autouse=True)
def _nothing_said_yet(monkeypatch):
    monkeypatch.setattr(handing_back, "_warned_of", set())
    monkeypatch.setattr(handing_back, "_unusable", {})


@contextmanager
def one_warning(reason):
    with warnings.catch_warnings(record=True) as said, anyhead.override_sdpa():
        warnings.simplefilter("always")
        yield
    (ours,) = (str(x.message) for x in said if "PyTorch computes" in str(x.message))
    assert reason in ours


def normal(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def exactly(function, *tensors):
    with sdpa_kernel(SDPBackend.MATH):
        return function(*(x.detach().double().requires_grad_(x.requires_grad) for x in tensors))


def assert_near(found, exact):
    torch.testing.assert_close(found, exact, atol=2e-4, rtol=2e-4, check_dtype=False)


@pytest.mark.parametrize("function", [sdpa, pytorchs])
def test_a_wide_head(function, monkeypatch):
    monkeypatch.setattr(listening, "listener", (rows := []).append)
    x = normal(1, 2, 5, 1100, requires_grad=True)
    with one_warning("head sizes end at 1024"):
        outs = [function(x, x, x, is_causal=True) for _ in range(2)]
    assert_near(outs[1], exactly(lambda x: pytorchs(x, x, x, is_causal=True), x))
    assert torch.autograd.grad(outs[0].sum(), x)[0].any()
    assert rows == [("2/2 × 1100, float32", "PyTorch: anyhead's head sizes end at 1024", 1, 5, 5)] * 2
    with anyhead.override_sdpa(), pytest.raises(ValueError, match="head size 1100"):
        anyhead.scaled_dot_product_attention(x, x, x)


def test_a_wide_head_with_a_causal_bias_under_autocast():
    q, k = normal(1, 2, 3, 1100), normal(1, 2, 5, 1100)
    with one_warning("1024"), torch.autocast(DEVICE, torch.bfloat16):
        out = sdpa(q, k, k, causal_lower_right(3, 5))
    assert torch.equal(
        out, pytorchs(*(x.bfloat16() for x in (q, k, k)), causal_lower_right(3, 5)._materialize(DEVICE))
    )


def test_math_alone_is_obeyed_and_any_other_choice_is_not(calls):
    x = normal(1, 2, 5, 40)
    with one_warning("MATH"):
        with sdpa_kernel(SDPBackend.MATH):
            out = sdpa(x, x, x)
        assert not calls
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]):
            sdpa(x, x, x)
    assert len(calls) == 1
    with sdpa_kernel(SDPBackend.MATH):
        assert torch.equal(out, pytorchs(x, x, x))


@pytest.mark.parametrize("case", ["wide", "math", "served"])
def test_within_one_compiled_graph(case, calls):
    x = normal(1, 2, 5, 1100 if case == "wide" else 40)

    def function(x):
        with sdpa_kernel(
            SDPBackend.MATH if case == "math" else [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
        ):
            return sdpa(x, x, x) + 1

    torch.compiler.reset()
    with anyhead.override_sdpa() if case == "served" else one_warning("MATH" if case == "math" else "1024"):
        out = torch.compile(function, fullgraph=True, backend="aot_eager")(x)
    assert bool(calls) == (case == "served")
    assert_near(out, exactly(function, x))


def test_forward_mode():
    x, tangent, mask = normal(1, 2, 5, 40), normal(1, 2, 5, 40), normal(5, 5) > -1

    def by_duals(x, tangent):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(sdpa(*[forward_ad.make_dual(x, tangent)] * 3, mask)).tangent

    with one_warning("forward mode"):
        found = by_duals(x, tangent), torch.func.jvp(lambda x: sdpa(x, x, x, mask), (x,), (tangent,))[1]
    assert_near(found, [exactly(by_duals, x, tangent)] * 2)


def penalty_gradients(*leaves, function=sdpa, **options):
    first = torch.autograd.grad(function(*leaves, **options).sin().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in first), leaves)


@pytest.mark.parametrize("case", ["plain", "causal", "grouped", "learnt mask", "empty row"])
def test_a_second_derivative(case, calls):
    shapes = [
        (2, 4, 5, 8),
        *[(2, 2 if case == "grouped" else 4, 7, 8)] * 2,
        *[(5, 7)] * (case == "learnt mask"),
    ]
    leaves = [normal(*shape, requires_grad=True) for shape in shapes]
    options = {"is_causal": case == "causal", "enable_gqa": True, "scale": 0.3}
    if case == "empty row":
        options["attn_mask"] = (normal(5, 7) > 0) & (torch.arange(5, device=DEVICE) > 0)[:, None]
    with one_warning("second derivative"):
        found = penalty_gradients(*leaves, **options)
    assert len(calls) == 1
    assert_near(found, exactly(partial(penalty_gradients, **options), *leaves))


def test_a_second_derivative_has_the_dropout_of_the_first():
    q, k, v = (normal(1, 2, 6, 6, requires_grad=True) for _ in "qkv")
    with one_warning("second derivative"):
        torch.manual_seed(1)
        kept = sdpa(q, k, torch.eye(6, device=DEVICE).expand_as(v), dropout_p=0.4) != 0
        torch.manual_seed(1)
        found = penalty_gradients(q, k, v, dropout_p=0.4)

    def plainly(q, k, v):
        return (q @ k.mT / 6**0.5).softmax(-1) * kept / 0.6 @ v

    assert_near(found, exactly(partial(penalty_gradients, function=plainly), q, k, v))


def test_a_second_derivative_by_transforms_and_a_third():
    def derivatives(x):
        function, found = lambda scale: sdpa(x * scale, x, x).sin().sum(), []
        for _ in range(3):
            function = torch.func.grad(function)
            found.append(function(x.new_tensor(0.7)))
        return found

    x = normal(1, 2, 5, 8)
    with one_warning("second derivative"):
        found = derivatives(x)
    assert_near(found, exactly(derivatives, x))


def test_our_own_function_has_no_second_derivative_within_the_override():
    leaves = [normal(1, 2, 5, 8, requires_grad=True) for _ in "qkv"]
    with anyhead.override_sdpa(), pytest.raises(NotImplementedError, match="second derivative"):
        penalty_gradients(*leaves, function=anyhead.scaled_dot_product_attention)


def test_a_strided_nested_tensor():
    parts = [normal(2, length, 8) for length in (3, 5)]
    x = torch.nested.nested_tensor(parts)
    with one_warning("nested tensor"):
        out = sdpa(x, x, x)
    assert_near(out.unbind(), [exactly(lambda x: pytorchs(x, x, x), part) for part in parts])


def test_another_device():
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(1, 2, 5, 8, device="mps")
        assert handing_back.why_not(x, x, x) == "anyhead has no kernel for mps"


def test_a_compiler_that_fails_is_asked_once(monkeypatch):
    def failing(*arguments):
        tries.append(1)
        raise CompilerError("Triton failed")

    x, tries = normal(1, 2, 5, 40), []
    monkeypatch.setattr(forward, "with_fallback", failing)
    with one_warning("Triton failed"):
        outs = [sdpa(x, x, x) for _ in range(2)]
    assert len(tries) == 1
    assert torch.equal(outs[1], pytorchs(x, x, x))


def test_a_bad_call_gets_pytorchs_error_and_no_warning():
    x = normal(1, 2, 5, 8)
    with (
        anyhead.override_sdpa(),
        warnings.catch_warnings(action="error"),
        pytest.raises(RuntimeError, match="dtype"),
    ):
        sdpa(x, x.half(), x)


def test_a_second_derivative_under_hooks_for_saved_tensors():
    leaves = [normal(1, 2, 5, 8, requires_grad=True) for _ in "qkv"]
    with one_warning("second derivative"), torch.autograd.graph.save_on_cpu():
        found = penalty_gradients(*leaves)
    assert_near(found, exactly(penalty_gradients, *leaves))


def test_where_pytorch_has_no_fused_kernel_the_result_can_be_changed_and_viewed():
    def residual(x):
        return torch.autograd.grad(sdpa(x, x, x).add_(x).sin().sum(), x)

    x, q = normal(2, 5, 8, requires_grad=True), normal(2, 5, 4, 8).transpose(1, 2)
    with anyhead.override_sdpa():
        found = residual(x)
        assert sdpa(q, q[:1], q[:1]).is_contiguous()
        assert sdpa(q, q, q).transpose(1, 2).is_contiguous()
    assert_near(found, exactly(residual, x))


def test_a_programs_own_mode_sees_the_call(calls):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return 2 * result if function is functional.scaled_dot_product_attention else result

    x = normal(1, 2, 5, 8)
    with anyhead.override_sdpa(), Doubling():
        out = sdpa(x, x, x, scale=0.1)
    assert len(calls) == 1
    assert_near(out, 2 * exactly(lambda x: sdpa(x, x, x, scale=0.1), x))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_an_export_to_onnx_records_pytorchs_operator(monkeypatch):
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    with one_warning("ONNX"):
        graph = torch.jit.trace(lambda x: sdpa(x, x, x), normal(1, 2, 5, 8)).graph
    assert [x.kind() for x in graph.nodes()][-1] == "aten::scaled_dot_product_attention"


def test_a_repeated_call_follows_what_has_changed():
    x, scale = normal(1, 2, 5, 40), torch.tensor(0.5)
    with one_warning("MATH alone"):
        for value in (0.5, 0.5, 2.0):
            out = sdpa(x, x, x, scale=scale.fill_(value))
            assert_near(out, (x.double() @ x.double().mT * value).softmax(-1) @ x.double())
        outs = [sdpa(x, x, x) for _ in range(3)]
        with sdpa_kernel(SDPBackend.MATH):
            assert_near(sdpa(x, x, x), outs[2])
