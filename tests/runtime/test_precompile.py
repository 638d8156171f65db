"""`precompile` foresees every kernel that a layer's smaller calls need."""

from ast import literal_eval
from random import Random

import pytest
import torch
from fresh_process import in_a_fresh_process
from inputs import ints, paged, qkv
from reference import assert_right

import anyhead
from anyhead._api.dispatch.forward import planned_launches
from anyhead._api.explanation import call_of
from anyhead._api.precompiling import variants_for
from anyhead._spec.target import TARGETS

pytest.importorskip("triton")

BATCH, TOKENS, KEYS = 64, 2048, 16384
LAYERS = {
    "llama": {"heads": 32, "kv_heads": 8, "dim": 128},
    "fp8 with a window": {"heads": 28, "kv_heads": 4, "dim": 64, "format": "f8_e4m3", "window": (4095, 0)},
    "latent": {"heads": 20, "kv_heads": 1, "dim": 576, "v_dim": 512},
}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def engines_call(batch, tokens, longest, keys, heads, kv_heads, dim, v_dim=None, format=None, **options):
    shape, table = (4096, 16, kv_heads, dim), empty(batch, KEYS // 16, dtype=torch.int32)
    k, v = (
        anyhead.Paged(
            anyhead.Quantized.empty(shape, format, device="meta") if format else empty(*shape), table
        )
        for _ in "kv"
    )
    options |= {
        "cu_seqlens_q": empty(batch + 1, dtype=torch.int32),
        "kv_lens": empty(batch, dtype=torch.int32),
    }
    options |= {"max_q_len": longest, "max_kv_len": keys, "causal": True}
    return call_of(empty(tokens, heads, dim), k, k[..., :v_dim] if v_dim else v, False, **options)


def foreseen_and_missed(layer, target):
    gpu, random = TARGETS[target], Random(0)
    foreseen, missed = variants_for([engines_call(BATCH, TOKENS, TOKENS, KEYS, **LAYERS[layer])], gpu), []
    for _ in range(300):
        batch, longest, keys = (round(most ** random.random()) for most in (BATCH, TOKENS - BATCH, KEYS))
        sizes = (batch, min(random.randint(longest + batch - 1, longest * batch), TOKENS), longest, keys)
        needed = {launch.variant() for launch in planned_launches(engines_call(*sizes, **LAYERS[layer]), gpu)}
        missed += [(sizes, variant.kernel.__name__) for variant in needed - {*foreseen}]
    return len(foreseen), missed


def test_no_smaller_call_needs_another_kernel():
    cases = [*((layer, "sm_90") for layer in LAYERS), ("llama", "sm_86")]
    script = f"import test_precompile as t; print([t.foreseen_and_missed(*case) for case in {cases}])"
    for case, (count, missed) in zip(cases, literal_eval(in_a_fresh_process(script)), strict=True):
        assert not missed and count <= 48, (case, count, missed[:5])


def test_other_processes_leave_the_kernels_in_the_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    in_a_fresh_process("""
import test_precompile as t, triton
from anyhead._runtime import compiler, parallel
gpu, hits = t.TARGETS["sm_86"], []
call = t.engines_call(1, 1, 1, 64, 2, 1, 32, format="q8_0")
variants = [launch.variant() for launch in t.planned_launches(call, gpu)]
parallel.compile_all(variants, gpu)
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
[compiler.compile_variant(variant, gpu) for variant in variants]
assert hits and all(hits), hits
""")


def test_no_request_waits_for_the_compiler(cuda, monkeypatch):
    q, k, v = qkv(cuda, 90, 320, 48, batch=2, heads=4, kv_heads=2)
    (k, v), lengths = paged((k, v), 16), ints(cuda, [320, 77])
    assert anyhead.precompile({"q": q, "k": k, "v": v, "kv_lens": lengths, "causal": True}) > 0
    monkeypatch.setattr("anyhead._runtime.compat.compiled", None)
    anyhead.write_cache((k, v), (q[0, :1, :2], q[1, :1, :2]), k.table[0, :1] * 16)
    for own in (q, q[:, :1], q[:, :37]):
        results = anyhead.attention(own, k, v, kv_lens=lengths, causal=True)
        assert_right(results, None, own, k, v, kv_lens=lengths, causal=True)


def test_a_cpu_needs_none_but_its_layers_are_checked():
    q, k, v = qkv("cpu", 4, 9)
    assert anyhead.precompile({"q": q, "k": k, "v": v}) == 0
    with pytest.raises(TypeError, match=r"layers\[1\] is no dict with q, k and v"):
        anyhead.precompile({"q": q, "k": k, "v": v}, (q, k, v))
    with pytest.raises(TypeError, match="casual"):
        anyhead.precompile({"q": q, "k": k, "v": v, "casual": True})
