"""torch.fx.symbolic_trace, torch.jit.trace and FlopCounterMode."""

import io
import pickle

import pytest
import torch
from fresh_process import in_a_fresh_process
from inputs import ints, paged, qkv
from machine import DEVICE
from reference import assert_right, reference
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import anyhead
from anyhead import flash_attn, ggml

needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")


def dense(q, k, v):
    return anyhead.attention(q, k, v, scale=q.shape[3] ** -0.5, causal=True, q_offset=k.shape[1] - 1)


def packed(q, k, v):
    starts = (torch.arange(x.shape[0] + 1, device=DEVICE).int() * x.shape[1] for x in (q, k))
    return anyhead.varlen_attention(*(x.flatten(0, 1) for x in (q, k, v)), *starts).view_as(q)


def merged(q, k, v):
    halves = (slice(4), slice(4, None))
    parts = [anyhead.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in halves]
    return anyhead.merge([part[0] for part in parts], [part[1] for part in parts])[0]


def sdpa(q, k, v):
    tensors = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    mask = torch.zeros_like(k[:, None, None, :, 0, 0])
    return functional.scaled_dot_product_attention(*tensors, mask, scale=q.size(3) ** -0.5).transpose(1, 2)


def flash(q, k, v):
    return flash_attn.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), return_attn_probs=True)[0]


def appended(q, k, v):
    caches, new = [torch.cat([x[:, :-1], x * 0], 1) for x in (k, v)], [x[:, -1:] for x in (k, v)]
    return flash_attn.flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=k.shape[1] - 1)


def in_pages(q, k, v):
    table = torch.arange(k.shape[0], device=DEVICE).int()[:, None]
    keys = anyhead.Paged(anyhead.quantize(torch.zeros_like(k), "f32"), table)
    anyhead.write_cache(keys, k.flatten(0, 1), torch.arange(k.shape[0] * k.shape[1], device=DEVICE))
    return anyhead.attention(q, keys, anyhead.Paged(anyhead.Quantized(v.view(torch.uint8), "f32"), table))


def llama_cpp(q, k, v):
    return ggml.flash_attn_ext(*(x.transpose(1, 2) for x in (q, k, v)), scale=0.25)


WITH_GRADIENTS = [dense, packed, merged, sdpa, flash, appended]


def inputs(batch=3, q_len=5, kv_len=9):
    return qkv(DEVICE, q_len, kv_len, 16, batch=batch, dtype=torch.float32, peak=1)


@pytest.mark.parametrize("use", [*WITH_GRADIENTS, in_pages, llama_cpp])
def test_symbolic_trace(use, calls):
    with anyhead.override_sdpa():
        program = torch.fx.symbolic_trace(use)
    program.graph.eliminate_dead_code()
    program.recompile()
    tensors = inputs()
    assert_right(program(*tensors), None, *tensors)
    assert calls


def test_a_symbolic_trace_is_saved():
    tensors = inputs()
    assert_right(pickle.loads(pickle.dumps(torch.fx.symbolic_trace(merged)))(*tensors), None, *tensors)


class Layer(torch.nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use, self.gain = use, torch.nn.Parameter(torch.ones(16, device=DEVICE))

    def forward(self, q, k, v):
        return self.use(q * self.gain, k, v)


@needs_jit
@pytest.mark.parametrize("use", WITH_GRADIENTS)
def test_jit_trace_with_parameters_takes_other_sizes(use, calls):
    with anyhead.override_sdpa():
        torch.jit.save(torch.jit.trace(Layer(use), inputs(1, 1, 6)), file := io.BytesIO())
    file.seek(0)
    calls.clear()
    program, (q, k, v) = torch.jit.load(file), inputs()
    outs = program(q, k, v), reference(q * program.gain, k, v)[0]
    assert_right(outs[0], None, q, k, v)
    found, exact = (torch.autograd.grad(out.square().sum(), program.gain) for out in outs)
    torch.testing.assert_close(found, exact, atol=1e-4, rtol=1e-4)
    assert calls


def flops_of(function, *arguments, **options):
    with FlopCounterMode(display=False) as counter:
        function(*arguments, **options)
    return counter.get_total_flops()


@pytest.mark.parametrize("use", [*WITH_GRADIENTS, in_pages, llama_cpp])
def test_flops_are_those_of_the_products(use):
    (q, k, v), product = inputs(), 2 * 3 * 2 * 5 * 9 * 16
    with anyhead.override_sdpa():
        assert flops_of(torch.inference_mode()(use), q, k, v) == 2 * product
        if use in WITH_GRADIENTS:
            assert flops_of(use(q.requires_grad_(), k, v).sum().backward) == 5 * product


def test_flops_follow_the_lengths_and_head_sizes():
    q, k, v = qkv(DEVICE, 4, 16, 32, 8, batch=2, heads=4, kv_heads=2)
    per_score, lengths, starts = 2 * 4 * (32 + 8), ints(DEVICE, [16, 3]), ints(DEVICE, [0, 1, 8])
    tokens, cache = q.flatten(0, 1), paged((k, v), 4)
    counts = {
        2 * 4 * 16: flops_of(anyhead.attention, *(x.to("meta") for x in (q, k, v)), causal=True),
        4 * 19: flops_of(anyhead.attention, q, *cache, kv_lens=lengths),
        2 * 4 * 3: flops_of(anyhead.attention, q, k, v, kv_indices=ints(DEVICE, [[[0, 1, 2]]] * 2)),
        16 + 7 * 3: flops_of(anyhead.varlen_attention, tokens, *cache, starts, kv_lens=lengths),
        2 + 7 * 14: flops_of(anyhead.varlen_attention, tokens, k[0], v[0], starts, starts * 2),
    }
    assert [*counts.values()] == [scores * per_score for scores in counts]


@pytest.mark.parametrize("order", ["anyhead, torch.utils.flop_counter", "torch.utils.flop_counter, anyhead"])
def test_flops_are_counted_whichever_is_imported_first(order):
    script = f"""import {order}
x = torch.ones(1, 3, 1, 8)
with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
    anyhead.attention(x, x, x)
print(counter.get_total_flops())"""
    assert int(in_a_fresh_process(script)) == 4 * 3 * 3 * 8
