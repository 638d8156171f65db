"""torch.compile, torch.export, the ops themselves, autocast and inference mode."""

import io
from functools import partial

import pytest
import torch
from inputs import ints, paged, qkv
from machine import DEVICE
from reference import assert_right
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import anyhead
from anyhead import flash_attn, ggml


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def with_options(q, k, v):
    lengths = torch.full((q.shape[0],), k.shape[1] - 2, dtype=torch.int32, device=q.device)
    return anyhead.attention(
        q, k, v, causal=True, window=(9, None), q_offset=k.shape[1] - 8, mask=k[0, :, 0, 0] > -1, softcap=7.0,
        sinks=q[0, 0, :, 0], alibi_slopes=q[0, 1, :, 0].abs(), kv_lens=lengths, return_lse=True,
    )  # fmt: skip


def packed(q, k, v):
    def starts(x):
        return torch.arange(x.shape[0] + 1, dtype=torch.int32, device=x.device) * x.shape[1]

    tensors = (x.flatten(0, 1) for x in (q, k, v))
    return anyhead.varlen_attention(*tensors, starts(q), starts(k), max_q_len=q.shape[1], return_lse=True)


def quantised_latent_pages(q, k, v):
    table = torch.arange(k.shape[0], dtype=torch.int32, device=q.device)[:, None]
    cache = anyhead.Paged(anyhead.quantize(k, "q8_0"), table)
    slots = torch.arange(q.shape[1], device=q.device)
    anyhead.write_cache(cache, v[0, : q.shape[1]], slots)
    return anyhead.attention(q, cache, cache[..., :32]), cache.pages.data


def merged(q, k, v):
    parts = [
        anyhead.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(4), slice(4, None))
    ]
    return anyhead.merge(*zip(*parts, strict=True))


def sdpa(q, k, v):
    tensors = (x.transpose(1, 2) for x in (q, k, v))
    return anyhead.scaled_dot_product_attention(*tensors, is_causal=True, enable_gqa=True)


def sdpa_broadcast(q, k, v):
    return anyhead.scaled_dot_product_attention(q[:, :, 0], k[0, :, 0], v[0, :, 0], k[0, :, 0, 0])


def kvcache(q, k, v):
    caches, new, angles = (k.clone(), v.clone()), q[:, :, :2], k[0, :, 0, :8]
    out = flash_attn.flash_attn_with_kvcache(q, *caches, new, new, angles.cos(), angles.sin(), 3, causal=True)
    return out, *caches


def flash(q, k, v):
    return flash_attn.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), window_size=(3, 0))


def llama_cpp(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return ggml.flash_attn_ext(q, anyhead.quantize(k, "q4_0"), v, scale=0.1)


USES = [with_options, packed, quantised_latent_pages, merged, sdpa, sdpa_broadcast, kvcache, flash, llama_cpp]


def inputs(batch=3, q_len=5, kv_len=17):
    return qkv(DEVICE, q_len, kv_len, 64, batch=batch, heads=4, kv_heads=2)


@pytest.mark.parametrize("use", USES)
def test_one_graph_serves_every_size(use):
    compiled = torch.compile(use, backend="aot_eager", fullgraph=True, dynamic=True)
    for sizes, stance in [((3, 5, 17), "default"), ((6, 7, 30), "fail_on_recompile")]:
        tensors = inputs(*sizes)
        with torch.compiler.set_stance(stance):
            out = compiled(*tensors)
        torch.testing.assert_close(out, use(*tensors), atol=0, rtol=0)


def test_inductor_keeps_the_order_of_writes_and_the_sharing_of_k_and_v(calls):
    tensors = inputs()
    out = torch.compile(quantised_latent_pages, fullgraph=True)(*tensors)
    assert calls[-1].v.is_prefix_of(calls[-1].k)
    torch.testing.assert_close(out, quantised_latent_pages(*tensors), atol=0, rtol=0)


def test_inductor_writes_into_the_right_view_of_a_cache():
    def append(caches, new, slots):
        anyhead.write_cache(caches[1], new, slots)

    compiled = torch.compile(append, fullgraph=True, dynamic=True)
    for length, slots, written in [(5, [-1, 7, 99], [[1, 1, 2]]), (6, [-1, -1, 12], [])]:
        caches = torch.zeros(3, 2, length, 4, 8, device=DEVICE)
        compiled(caches, torch.ones(3, 4, 8, device=DEVICE), ints(DEVICE, slots))
        assert caches.flatten(3).any(3).nonzero().tolist() == written


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("use", [with_options, packed, quantised_latent_pages, sdpa, flash])
def test_an_exported_program_is_saved_and_takes_other_sizes(use, strict):
    class Module(torch.nn.Module):
        def forward(self, q, k, v):
            return use(q, k, v)

    sizes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * 3
    torch.export.save(
        torch.export.export(Module(), inputs(), dynamic_shapes=sizes, strict=strict), file := io.BytesIO()
    )
    program, tensors = torch.export.load(file), inputs(6, 7, 30)
    assert "anyhead.attention" in str(program.graph)
    torch.testing.assert_close(program.module()(*tensors), use(*tensors), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("use", "names"),
    [
        (with_options, {"attention"}),
        (packed, {"attention"}),
        (quantised_latent_pages, {"quantize", "attention"}),
        (llama_cpp, {"quantize", "ggml_flash_attn_ext"}),
    ],
)
def test_opcheck(use, names):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "anyhead":
                ops.append((op, args))
            return op(*args, **kwargs or {})

    ops = []
    with Watch():
        use(*inputs())
    assert {op._opname for op, _ in ops} == names
    for op, args in ops:
        torch.library.opcheck(op, args)


def test_the_options_of_an_exported_drop_in_may_depend_on_a_dynamic_size():
    class Module(torch.nn.Module):
        def forward(self, q, k, v):
            length = k.shape[1]
            return flash_attn.flash_attn_with_kvcache(
                q, k, v, cache_seqlens=length - 3, window_size=(length // 2, 0), causal=length > 1
            )

    keys = {1: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Module(), inputs(), dynamic_shapes=[None, keys, keys]).module()
    tensors = inputs(kv_len=30)
    assert torch.equal(program(*tensors), Module()(*tensors))


def test_compiled_code_follows_the_override(calls):
    def use(x):
        return functional.scaled_dot_product_attention(x, x, x)

    compiled, x = torch.compile(use, backend="aot_eager", fullgraph=True), inputs()[1]
    before = compiled(x)
    with anyhead.override_sdpa():
        torch.testing.assert_close(compiled(x), before, atol=4e-3, rtol=0)
    compiled(x)
    assert len(calls) == 1


def test_a_compiled_call_is_checked_when_it_runs():
    q, k, v = inputs()
    with pytest.raises(ValueError, match="k has head size 8"):
        torch.compile(anyhead.attention, backend="aot_eager", fullgraph=True)(q, k[..., :8], v)


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        *((anyhead.attention, name, True) for name in ("scale", "softcap", "dropout", "q_offset")),
        *((anyhead.attention, "causal", value) for value in (2, 0.5, None)),
        (anyhead.attention, "return_lse", 2),
        (anyhead.attention, "window", (True, None)),
        (partial(ggml.flash_attn_ext, scale=0.1), "logit_softcap", True),
    ],
)
def test_a_compiled_call_converts_no_bad_option(function, name, value):
    x = inputs()[0]
    with pytest.raises(TypeError, match=f"{name}="):
        torch.compile(lambda x: function(x, x, x, **{name: value}), backend="aot_eager")(x)


def test_causal_may_depend_on_a_dynamic_size():
    def use(q, k, v):
        causal, by_head = q.shape[1] > 4, k.transpose(1, 2)
        return (
            anyhead.attention(q, k, v, causal=causal),
            anyhead.scaled_dot_product_attention(by_head, by_head, by_head, is_causal=causal),
            flash_attn.flash_attn_func(q, k, v, causal=causal),
        )

    compiled = torch.compile(use, backend="aot_eager", fullgraph=True, dynamic=True)
    for tensors in (inputs(q_len=5), inputs(q_len=4)):
        torch.testing.assert_close(compiled(*tensors), use(*tensors), atol=0, rtol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_casts_plain_tensors_and_leaves_pages(compiled, calls):
    q, k, v = qkv(DEVICE, 5, 16, dtype=torch.float32)
    (pages,) = paged((v,), 8)
    attention = (
        torch.compile(anyhead.attention, backend="aot_eager", fullgraph=True)
        if compiled
        else anyhead.attention
    )
    with torch.autocast(DEVICE, torch.bfloat16):
        out = attention(q, k, pages)
    assert_right(out, None, q.bfloat16(), k.bfloat16(), v)
    assert (calls[0].k.data.dtype, calls[0].v.data.dtype) == (torch.bfloat16, torch.float32)


def test_inference_mode():
    with torch.inference_mode():
        tensors = inputs()
        outs = [use(*tensors) for use in USES]
    torch.testing.assert_close(outs, [use(*tensors) for use in USES], atol=0, rtol=0)


@pytest.mark.parametrize("use", USES)
def test_a_cuda_graph_replays_on_new_values(cuda, use):
    tensors = inputs()
    use(*tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = use(*tensors)
    for tensor, new in zip(tensors, inputs(), strict=True):
        tensor.copy_(new)
    graph.replay()
    torch.testing.assert_close(out, use(*tensors), atol=0, rtol=0)


def test_the_compilers_own_cuda_graphs(cuda):
    compiled = torch.compile(anyhead.attention, mode="reduce-overhead", fullgraph=True)
    for length in range(5, 9):
        q, k, v = qkv(cuda, 1, 2000, batch=2)
        lengths = ints(cuda, [length, 2000])
        assert_right(compiled(q, k, v, kv_lens=lengths), None, q, k, v, kv_lens=lengths)
