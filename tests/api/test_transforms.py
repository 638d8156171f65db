"""torch.func's transforms, and derivatives of programs that were traced without any."""

from functools import partial

import pytest
import torch
from inputs import ints, qkv
from machine import DEVICE
from reference import assert_right, reference
from torch.autograd import forward_ad
from torch.func import grad, jacrev, jvp, vjp, vmap
from torch.nn.functional import scaled_dot_product_attention as imported_early

import anyhead
from anyhead import ggml

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


def inputs(dtype=torch.float16, device=DEVICE):
    return qkv(device, 3, 8, 32, batch=2, heads=2, kv_heads=1, dtype=dtype)


def exported(function, *examples):
    class Module(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    return torch.export.export(Module(), examples).module()


def mapped(function, *examples):
    return lambda *tensors: vmap(function)(*(x[None] for x in tensors))[0]


def loss_of(attend, **options):
    def loss(q, k, v, mask, sinks):
        out, lse = attend(q, k, v, mask=mask, sinks=sinks, causal=True, **options)
        return out.sin().sum() + lse.cos().sum()

    return loss


LEAVES = (0, 1, 2, 3, 4)
TRANSFORMS = {
    "grad": lambda f, *x: grad(f, LEAVES)(*x),
    "vjp": lambda f, *x: vjp(f, *x)[1](x[0].new_tensor(3.0)),
    "jacrev": lambda f, *x: jacrev(f, LEAVES)(*x),
    "per sample": lambda f, *x: vmap(grad(f, LEAVES), (0, 0, 0, None, None))(
        *(tensor[:, None] for tensor in x[:3]), *x[3:]
    ),
    "through vmap": lambda f, *x: grad(mapped(f), LEAVES)(*x),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_give_the_references_gradients(name, compiled):
    tensors = [*inputs(torch.float64, "cpu"), torch.randn(3, 8).double(), torch.randn(2).double()]

    def ours(*tensors):
        return TRANSFORMS[name](loss_of(anyhead.attention, return_lse=True), *tensors)

    torch.compiler.reset()
    found = (torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours)(*tensors)
    expected = TRANSFORMS[name](loss_of(reference), *tensors)
    torch.testing.assert_close(found, expected, atol=1e-12, rtol=0)


def test_func_grad_runs_the_kernels_that_autograd_runs(device):
    def total(q, k, v):
        return anyhead.attention(q, k, v, causal=True).square().sum()

    tensors = inputs(device=device)
    leaves = [x.clone().requires_grad_() for x in tensors]
    expected = torch.autograd.grad(total(*leaves), leaves)
    torch.testing.assert_close(grad(total, (0, 1, 2))(*tensors), expected, atol=0, rtol=0)


def test_vmap_sees_the_op():
    q, k, v = inputs()
    assert_right(vmap(anyhead.attention)(q[:, None], k[:, None], v[:, None])[:, 0], None, q, k, v)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_jit_trace_sees_the_op():
    q, k, v = inputs()
    traced = torch.jit.trace(lambda *tensors: anyhead.attention(*tensors), qkv(DEVICE, 5, 4, 32))
    assert torch.equal(traced(q, k, v), anyhead.attention(q, k, v))


@pytest.mark.parametrize("transform", [mapped, grad])
def test_the_override_reaches_an_early_import_under_a_transform(transform, calls):
    function, x = transform(lambda x: imported_early(x, x, x).sum()), inputs()[1].transpose(1, 2)
    with anyhead.override_sdpa():
        function(x)
    function(x)
    assert len(calls) == 1


def test_a_program_exported_without_gradients_has_them():
    attend, (q, k, v) = partial(anyhead.attention, causal=True), inputs()
    programs = exported(attend, q, k, v), attend
    found = [torch.autograd.grad(program(q.requires_grad_(), k, v).sum(), q) for program in programs]
    torch.testing.assert_close(*found, atol=0, rtol=0)


# Each is differentiated with respect to its first argument.
NOT_DIFFERENTIABLE = {
    "beside kv_indices": lambda x, k, v: anyhead.attention(
        k, k, v, mask=x[0, 0, 0, :1], kv_indices=ints(DEVICE, [[[1]], [[2]]])
    ),
    "k is Quantized": lambda q, k, v: anyhead.attention(q, anyhead.quantize(k, "q8_0"), v),
    "k is torch.float8": lambda q, k, v: anyhead.attention(q, k.to(torch.float8_e4m3fn), v),
    "v is Paged": lambda q, k, v: anyhead.attention(q, k, anyhead.Paged(v, ints(DEVICE, [[1], [0]]))),
    "x has requires_grad": lambda x, k, v: anyhead.quantize(x, "q8_0").data,
    "q has requires_grad": lambda *qkv: ggml.flash_attn_ext(*(x.transpose(1, 2) for x in qkv), scale=0.1),
}


@pytest.mark.parametrize("trace", [exported, mapped])
@pytest.mark.parametrize("words", NOT_DIFFERENTIABLE)
def test_tracing_hides_no_refusal_of_a_gradient(words, trace):
    function, (first, k, v) = NOT_DIFFERENTIABLE[words], inputs()
    program = trace(function, first, k, v)
    assert torch.equal(program(first, k, v), function(first, k, v))
    with pytest.raises(NotImplementedError, match=words):
        program(first.requires_grad_(), k, v).sum().backward()


@pytest.mark.parametrize("trace", [None, exported, mapped])
def test_forward_mode_is_refused(trace):
    q, k, v = inputs()
    program = trace(anyhead.attention, q, k, v) if trace else anyhead.attention
    program(q, k, v)
    with pytest.raises(NotImplementedError, match="q has a tangent"):
        jvp(lambda q: program(q, k, v), (q,), (q,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="v has a tangent"):
        program(q, k, forward_ad.make_dual(v, v))


def test_nested_transforms_give_no_second_derivative():
    q, k, v = inputs()
    first = grad(lambda q: anyhead.attention(q, k, v).sum())
    with pytest.raises(NotImplementedError, match="no second derivative"):
        grad(lambda q: first(q).sum())(q)
    with pytest.raises(NotImplementedError, match="has a tangent"):
        jvp(first, (q,), (q,))
