"""The plugin in the real engine, against transformers. `scripts/test-vllm` sets it up and runs this."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from importlib.util import find_spec

import pytest

if not find_spec("vllm_cpu_entry"):
    pytest.skip("needs vLLM on a CPU; run scripts/test-vllm", allow_module_level=True)

from vllm_engine import ENVIRONMENT, SETTINGS, calls_in, engine

os.environ.update(ENVIRONMENT)

import numpy as np
import torch
import transformers
import vllm
import vllm_models as models
from vllm import SamplingParams
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backends

IS_0_26 = vllm.__version__.startswith("0.26.")
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 6
# With 48 tokens a step, these make steps of prefill, of chunks beside decoding, and of decoding alone.
PROMPTS = [models.tokens(length) for length in (5, 70, 33, 1)]


@pytest.fixture
def build(tmp_path):
    def build(config):
        config._attn_implementation = "eager"
        model = models.save(config, tmp_path)(config).eval()
        models.randomize(model)
        models.save_weights(model, tmp_path)
        return tmp_path, model

    return build


def generate(llm, prompts, count=NEW_TOKENS):
    prompts = [{"prompt_token_ids": x} if isinstance(x, list) else x for x in prompts]
    greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0, detokenize=False)
    return llm.generate(prompts, greedy, use_tqdm=False)


@torch.no_grad()
def assert_agrees(result, model, tolerance=1e-3, **inputs):
    """Each token is the one that transformers ranks first after those before it, at the same probability."""
    answer = result.outputs[0]
    new = list(answer.token_ids)
    logits = model(torch.tensor([result.prompt_token_ids + new[:-1]]), **inputs).logits[0, -len(new) :]
    expected = logits.log_softmax(-1).max(-1)
    assert new == expected.indices.tolist()
    found = torch.tensor([ranks[token].logprob for ranks, token in zip(answer.logprobs, new, strict=True)])
    torch.testing.assert_close(found, expected.values, atol=tolerance, rtol=0)


def check(llm, model, prompts=PROMPTS, count=NEW_TOKENS, tolerance=1e-3):
    """Returns the first worker's calls."""
    for result in generate(llm, prompts, count):
        assert_agrees(result, model, tolerance)
    calls = calls_in(llm)
    assert all(calls)
    return calls[0]


def kinds(calls):
    return {(call.is_packed, call.is_paged) for call in calls}


def test_a_pretrained_decoder():
    model = transformers.AutoModelForCausalLM.from_pretrained(
        PRETRAINED, dtype=torch.float32, attn_implementation="eager"
    )
    prompts = ["The capital of France is", "Count with me: " + ", ".join(map(str, range(1, 20))), "Hello"]
    with engine(PRETRAINED) as llm:
        assert kinds(check(llm, model, prompts, count=12)) == {(True, True), (False, True)}


@pytest.mark.parametrize("config", [models.llama, models.gemma2, models.bloom, models.gpt_oss])
def test_a_decoder(build, config):
    folder, model = build(config())
    with engine(folder, skip_tokenizer_init=True) as llm:
        assert kinds(check(llm, model)) == {(True, True), (False, True)}


@pytest.mark.skipif(not IS_0_26, reason="later releases have one model runner")
def test_the_older_model_runner_with_heads_first_in_a_page(build, monkeypatch):
    from vllm.v1.attention.backends.utils import get_kv_cache_layout

    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "HND")
    get_kv_cache_layout.cache_clear()
    folder, model = build(models.gemma2())
    with engine(folder, skip_tokenizer_init=True) as llm:
        get_kv_cache_layout.cache_clear()
        assert llm.apply_model(lambda m: m.model.layers[1].self_attn.attn.kv_cache.is_contiguous()) == [True]
        check(llm, model)


def test_a_cached_prefix_is_not_computed_again(build):
    folder, model = build(models.llama())
    prefix = models.tokens(64)
    with engine(folder, skip_tokenizer_init=True, enable_prefix_caching=True) as llm:
        check(llm, model, [prefix + models.tokens(3)])
        calls = check(llm, model, [prefix + models.tokens(9)])
    assert max(call.tokens for call in calls) == 9


@pytest.mark.parametrize("config", [models.llama, models.glm_flash])
def test_speculative_decoding(build, config):
    folder, model = build(config())
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    # Whatever token comes next, it is in the prompt, and so has a draft.
    prompts = [np.random.default_rng(seed).permutation(models.VOCABULARY).tolist() for seed in (0, 1)]
    with engine(
        folder, skip_tokenizer_init=True, speculative_config=drafts, max_num_batched_tokens=300
    ) as llm:
        results = generate(llm, prompts)
        (calls,) = calls_in(llm)
    for result in results:
        assert_agrees(result, model)
    assert any(call.tokens == 2 * 4 and not call.is_packed for call in calls)


def test_a_draft_model(build):
    """The model drafts for itself, so each draft is accepted if the drafter's attention is right too."""
    folder, model = build(models.llama())
    drafts = {"model": str(folder), "num_speculative_tokens": 3, "attention_backend": "CUSTOM"}
    with engine(
        folder, speculative_config=drafts | {"method": "draft_model"}, disable_log_stats=False
    ) as llm:
        calls = check(llm, model, PROMPTS[:2], count=9)
        counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    assert counts["vllm:spec_decode_num_accepted_tokens"] == counts["vllm:spec_decode_num_draft_tokens"] > 0
    assert any(call.tokens == 1 for call in calls)  # the target never has fewer than a token and its drafts


@pytest.mark.parametrize("config", [models.bloom, models.glm_flash])
def test_tensor_parallelism(build, config):
    folder, model = build(config())
    with engine(folder, skip_tokenizer_init=True, tensor_parallel_size=2) as llm:
        for result in generate(llm, PROMPTS):
            assert_agrees(result, model)
        heads = [{call.heads for call in calls} for calls in calls_in(llm)]
    assert heads == [{model.config.num_attention_heads // 2}] * 2


def rounded_to(dtype, x, scale):
    largest = torch.finfo(dtype).max
    return (x / scale).clamp(-largest, largest).to(dtype).float() * scale


def attend_to_rounded(model, rounding):
    """`rounding(k, v)` gives what the cache holds. They are (batch, heads, length, dim)."""
    from transformers.masking_utils import eager_mask
    from transformers.models.llama.modeling_llama import eager_attention_forward

    def attend(module, q, k, v, *arguments, **options):
        return eager_attention_forward(module, q, *rounding(k, v), *arguments, **options)

    transformers.AttentionInterface.register("rounded", attend)
    transformers.AttentionMaskInterface.register("rounded", eager_mask)
    model.config._attn_implementation = "rounded"


def set_scales(llm, k_scale, v_scale):
    def set_in(model):
        for layer in model.modules():
            if hasattr(layer, "_k_scale"):
                layer._k_scale, layer._v_scale = k_scale, v_scale

    llm.apply_model(set_in)


# A value within fp32's error of a tie can round either way, which moves a probability by about this much.
FP8_TOLERANCE = 2e-2


@pytest.mark.parametrize(
    ("cache", "format", "dtype", "k_scale", "v_scale"),
    [
        ("fp8", "f8_e4m3", torch.float8_e4m3fn, 0.005, 0.3),  # the keys above 2.24 saturate
        ("fp8", "f8_e4m3", torch.float8_e4m3fn, [0.3, 0.005], [0.005, 0.07]),
        ("fp8", "f8_e4m3fnuz", torch.float8_e4m3fnuz, 0.01, 0.3),
        ("fp8_e5m2", "f8_e5m2", torch.float8_e5m2, 0.7, 0.3),
    ],
    ids=["e4m3", "by head", "e4m3fnuz", "e5m2"],
)
def test_an_fp8_cache(build, monkeypatch, cache, format, dtype, k_scale, v_scale):
    from vllm.platforms import current_platform

    monkeypatch.setattr(type(current_platform), "is_fp8_fnuz", lambda *_: format == "f8_e4m3fnuz")
    folder, model = build(models.llama())
    scales = torch.tensor(k_scale), torch.tensor(v_scale)
    attend_to_rounded(
        model, lambda *kv: [rounded_to(dtype, x, s.view(-1, 1, 1)) for x, s in zip(kv, scales, strict=True)]
    )
    with engine(folder, skip_tokenizer_init=True, kv_cache_dtype=cache) as llm:
        set_scales(llm, *scales)
        assert {call.format for call in check(llm, model, tolerance=FP8_TOLERANCE)} == {format}


def test_an_fp8_cache_with_a_scale_for_each_token(build):
    import anyhead

    folder, model = build(models.llama())
    attend_to_rounded(model, lambda *kv: [anyhead.quantize(x, "f8_e4m3", "token").dequantize() for x in kv])
    with engine(folder, skip_tokenizer_init=True, kv_cache_dtype="fp8_per_token_head") as llm:
        assert {call.format for call in check(llm, model, tolerance=FP8_TOLERANCE)} == {"f8_e4m3"}


# With 320 tokens a step: a short and two long prefills, then a long chunk on its context beside decoding.
LATENT_PROMPTS = [models.tokens(length) for length in (5, 150, 400, 140)]


@pytest.mark.parametrize("most_keys", [None, 160], ids=["whole", "in pieces"])
def test_latent_attention(build, monkeypatch, most_keys):
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder as Builder

    if most_keys:  # in place of 65,536
        monkeypatch.setattr(Builder, "determine_chunked_prefill_workspace_size", lambda config: most_keys)
    folder, model = build(models.glm_flash())
    with engine(folder, skip_tokenizer_init=True, max_num_batched_tokens=320) as llm:
        calls = check(llm, model, LATENT_PROMPTS)
        assert {(call.heads, call.head_size) for call in calls} == {(20, 576), (20, 256)}
        calls = check(llm, model, [LATENT_PROMPTS[2][:320] + models.tokens(30)])  # a cached prefix
        assert {(call.head_size, call.tokens) for call in calls} == {(576, 30), (576, 1)}


def test_latent_attention_on_an_fp8_cache(build):
    folder, model = build(models.dense_latent(num_hidden_layers=1))

    def rounded(x):
        return rounded_to(torch.float8_e4m3fn, x, 0.3)

    model.model.layers[0].self_attn.kv_a_layernorm.register_forward_hook(
        lambda _, __, latent: rounded(latent)
    )
    attend_to_rounded(model, lambda k, v: (torch.cat([k[..., :192], rounded(k[..., 192:])], -1), v))
    with engine(folder, skip_tokenizer_init=True, max_num_batched_tokens=320, kv_cache_dtype="fp8") as llm:
        set_scales(llm, torch.tensor(0.3), torch.tensor(1.0))
        calls = check(llm, model, LATENT_PROMPTS, tolerance=FP8_TOLERANCE)
    assert {(call.head_size, call.format) for call in calls} == {(576, "f8_e4m3"), (256, "f32")}


@pytest.mark.parametrize("config", [models.gemma3, models.qwen3_vl])
def test_a_model_that_reads_images(build, config):
    folder, model = build(config())
    processor, image = models.processor_for(model.config), models.image_marker(model.config.model_type)
    requests = [
        (f"{models.words(30)} {image} {models.words(4)} {image} {models.words(3)}", [(64, 96), (128, 64)]),
        (models.words(9), []),
        (f"{image} {models.words(2)}", [(96, 96)]),
    ]
    requests = [(text, [models.picture(*size) for size in sizes]) for text, sizes in requests]
    prompts = [
        {"prompt": text, "multi_modal_data": {"image": images} if images else {}} for text, images in requests
    ]
    limits = {"image": 2} if config is models.gemma3 else {"image": 2, "video": 0}
    # On a GPU, vLLM itself keeps Gemma 3's images whole.
    settings = {"disable_chunked_mm_input": config is models.gemma3, "skip_mm_profiling": True}
    with engine(folder, limit_mm_per_prompt=limits, max_num_batched_tokens=64, **settings) as llm:
        results = generate(llm, prompts)
        (calls,) = calls_in(llm)
    for result, (text, images) in zip(results, requests, strict=True):
        inputs = dict(processor(text=text, images=images or None, return_tensors="pt"))
        assert inputs.pop("input_ids")[0].tolist() == result.prompt_token_ids
        del inputs["attention_mask"]
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, NEW_TOKENS - 1))
        assert_agrees(result, model, **inputs)
    assert kinds(call for call in calls if call.head_size == 72) == {(config is models.qwen3_vl, False)}


def test_an_encoder_with_a_window(build):
    folder, model = build(models.bert())
    pooling = {"seq_pooling_type": "MEAN", "use_activation": False}
    settings = {"runner": "pooling", "pooler_config": pooling, "max_num_batched_tokens": 512}
    with engine(folder, **settings) as llm:
        results = llm.embed([{"prompt_token_ids": prompt} for prompt in PROMPTS], use_tqdm=False)
        assert kinds(*calls_in(llm)) == {(True, False)}
    for result, prompt in zip(results, PROMPTS, strict=True):
        expected = model(torch.tensor([prompt])).last_hidden_state[0].mean(0)
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), expected, atol=1e-4, rtol=0)


def test_cross_attention_and_an_audio_tower():
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, attn_implementation="eager")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    sounds = [np.sin(np.arange(16000) ** power / 9).astype(np.float32) for power in (1, 1.2)]
    prompts = [{"prompt": "<|startoftranscript|>", "multi_modal_data": {"audio": (x, 16000)}} for x in sounds]
    with engine(name, max_model_len=448, max_num_batched_tokens=3000, kv_cache_memory_bytes=2**28) as llm:
        results = generate(llm, prompts)
        (calls,) = calls_in(llm)
    for result, sound in zip(results, sounds, strict=True):
        features = extractor(sound, sampling_rate=16000, return_tensors="pt").input_features
        assert_agrees(result, lambda tokens, features=features: model(features, decoder_input_ids=tokens))
    assert any(call.tokens >= 1500 and not call.is_paged for call in calls)


@pytest.mark.parametrize("config", [models.llama, models.dense_latent])
def test_vllms_switch_for_batch_invariance(build, monkeypatch, config):
    # vLLM's own invariant matrix products would take minutes in the interpreter.
    package = "layers" if IS_0_26 else "determinism"
    monkeypatch.setattr(
        f"vllm.model_executor.{package}.batch_invariant.init_batch_invariance", lambda *_: None
    )
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    folder, model = build(config())
    with engine(folder, skip_tokenizer_init=True, max_num_batched_tokens=160) as llm:
        calls = check(llm, model, LATENT_PROMPTS[:2], count=2)
    assert {(call.is_invariant, call.is_paged) for call in calls} == {(True, True)}


@pytest.mark.parametrize(
    ("config", "settings", "reason"),
    [
        (
            models.llama,
            {"kv_cache_dtype": "int8_per_token_head"},
            "kv_cache_dtype is int8_per_token_head; use",
        ),
        (models.llama, {"block_size": 8}, "block_size is 8; use a multiple of 16"),
        (models.llama, {"hf_overrides": {"rswa_window": 8}}, "rswa_window is 8|R-SWA not supported"),
        (models.glm_flash, {"kv_cache_dtype": "fp8_per_token_head"}, "kv_cache_dtype is fp8_per_token_head"),
        (models.glm_flash, {"attention_config": {"mla_prefill_backend": "FLASH_ATTN"}}, "its own prefill"),
    ],
)
def test_what_cannot_be_served_is_refused_as_the_model_loads(build, config, settings, reason):
    folder, _ = build(config())
    with pytest.raises(ValueError, match=reason), engine(folder, skip_tokenizer_init=True, **settings):
        pass


@contextmanager
def configured(folder, backend):
    """As while vLLM builds this model."""
    from vllm.config import set_current_vllm_config

    config = vllm.EngineArgs(str(folder), attention_backend=backend, **SETTINGS).create_engine_config()
    with set_current_vllm_config(config):
        yield config


def test_a_layer_that_anyhead_cannot_run_is_refused_as_it_is_built(build):
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    with configured(build(models.llama())[0], "CUSTOM") as config:
        with pytest.raises(ValueError, match="gives Attention other attention kernels"):
            torch.nn.Sequential(Attention(4, 64, 1.0, prefix="a", attn_backend=TritonAttentionBackend))
        with pytest.raises(ValueError, match="head_size=64 and head_size_v=32"):
            torch.nn.Sequential(Attention(4, 64, 1.0, prefix="b", head_size_v=32))
        with pytest.raises(ValueError, match="has a_new_option=3"):
            Attention(4, 64, 1.0, prefix="c", a_new_option=3)
        config.parallel_config.decode_context_parallel_size = 2
        with pytest.raises(ValueError, match=r"decode_context_parallel_size is 2|DCP not supported"):
            Attention(4, 64, 1.0, prefix="d")


@pytest.mark.parametrize("backend", ["CUSTOM", "TRITON_ATTN", "CUSTOM but for towers"])
def test_a_tower_is_anyheads_only_on_request(build, monkeypatch, backend):
    from vllm.model_executor.layers.attention import MMEncoderAttention

    from anyhead._kernels.cpu import attend as kernel

    calls = []
    monkeypatch.setattr(kernel, "result_of", lambda call, out, lse: calls.append(call) or out)
    with configured(build(models.gemma3())[0], backend.split()[0]) as config:
        if "but" in backend:
            config.model_config.multimodal_config.mm_encoder_attn_backend = Backends.TORCH_SDPA
        (layer,) = torch.nn.Sequential(MMEncoderAttention(2, 72))
    layer(*torch.randn(3, 1, 10, 144))
    assert len(calls) == (backend == "CUSTOM")


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32])
def test_causal_flags_are_read_from_vllms_buffer_at_each_call(dtype):
    """Diffusion models pass these. The CPU engine cannot run one, nor replay a graph."""
    from vllm.v1.attention.backend import CommonAttentionMetadata

    import anyhead
    from anyhead._adapters.vllm.batches import Batch, CacheAttention, without_table

    starts, lengths, table = (torch.tensor(x).int() for x in ([0, 4, 8], [16, 16], [[0], [1]]))
    flags = torch.zeros(2, dtype=dtype)
    batch = Batch.of(CommonAttentionMetadata(starts, starts, lengths, 2, 8, 4, 16, table, None, flags))
    (q, out), (k, v) = torch.randn(2, 8, 2, 8), torch.randn(2, 2, 16, 2, 8)
    flags[1] = 1
    CacheAttention()(batch, q, without_table(k), without_table(v), out)
    for i, causal in enumerate([False, True]):
        expected = anyhead.attention(q[None, 4 * i : 4 * i + 4], k[i, None], v[i, None], causal=causal)
        torch.testing.assert_close(out[4 * i : 4 * i + 4], expected[0])


def test_a_cache_is_freed_when_vllm_drops_it():
    from torch.multiprocessing.reductions import StorageWeakRef

    from anyhead._adapters.vllm.caches import KeptViews

    cache, views = torch.zeros(4, 2), KeptViews(lambda x: x[:, :1])
    memory = StorageWeakRef(cache.untyped_storage())
    assert views.of(cache) is views.of(cache)
    del cache
    assert memory.expired()


def test_another_plugins_backend_is_left_in_place(monkeypatch):
    from vllm.v1.attention.backends import registry

    from anyhead._adapters.vllm import plugin

    warnings = []
    monkeypatch.setattr(plugin.logger, "warning", lambda text, *values: warnings.append(text % values))
    monkeypatch.setitem(registry._ATTN_OVERRIDES, Backends.CUSTOM, "another.Backend")
    plugin.register()
    assert Backends.CUSTOM.get_path() == "another.Backend"
    assert "VLLM_PLUGINS=anyhead" in warnings[0]


def test_another_release_is_refused_only_once_anyhead_is_chosen(monkeypatch):
    from vllm.v1.attention.backends import registry

    from anyhead._adapters.vllm import plugin

    monkeypatch.setattr(vllm, "__version__", "0.30.1")
    monkeypatch.setattr(registry, "_ATTN_OVERRIDES", {})
    plugin.register()
    with pytest.raises(RuntimeError, match=r"vLLM is 0\.30, but anyhead supports 0\.26 and 0\.36"):
        Backends.CUSTOM.get_class()


def test_vllm_serve(build):
    folder, model = build(models.llama())
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, "--skip-tokenizer-init"]
    command += ["--attention-backend", "CUSTOM", "--host", "127.0.0.1", "--port", str(port)]
    for name, value in SETTINGS.items():
        text = value if isinstance(value, str) else json.dumps(value)
        command += ["--" + name.replace("_", "-")] + [text] * (value is not True)
    body = {"prompt": PROMPTS[1], "max_tokens": 6, "temperature": 0, "return_token_ids": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(body | {"ignore_eos": True}).encode(),
        {"Content-Type": "application/json"},
    )
    with open(folder / "log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while "startup complete" not in (folder / "log").read_text():
                assert server.poll() is None, (folder / "log").read_text()
                time.sleep(0.5)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                new = json.load(response)["choices"][0]["token_ids"]
        finally:
            server.terminate()
    assert "anyhead serves" in (folder / "log").read_text()
    assert model(torch.tensor([PROMPTS[1] + new[:-1]])).logits[0, -6:].argmax(-1).tolist() == new
