"""The transformers backend, on small random-weight models."""

import copy
from contextlib import nullcontext

import pytest
import torch
import transformers as hf
from architectures import (
    DECODERS,
    LATENT_DECODERS,
    assert_matches_eager,
    decoder,
    distance,
    logits_in_steps,
    prompts,
)
from inputs import qkv
from machine import DEVICE, INTERPRETED
from reference import assert_right
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils.parametrize import register_parametrization

import anyhead
from anyhead.transformers import QuantizedCache, apply

PRECISIONS = [torch.float32] if INTERPRETED else [torch.float32, torch.bfloat16]
HEADS_OF_72 = {"hidden_size": 144, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 2}


@pytest.fixture(autouse=True)
def _registered():
    anyhead.transformers.register()
    with torch.no_grad():
        yield


def new_cache(model, kind):
    return hf.StaticCache(model.config, 20) if kind == "static" else hf.DynamicCache(config=model.config)


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["left", "right", "none"])
@pytest.mark.parametrize("name", DECODERS)
def test_decoders(name, padding, cache, dtype, calls):
    model, inputs = decoder(name), prompts(padding)
    if padding == "none":
        inputs = {name: x[:1] for name, x in inputs.items()}
    assert_matches_eager(model, lambda _: logits_in_steps(model, new_cache(model, cache), **inputs), dtype)
    assert len(calls) == 4 * model.config.num_hidden_layers
    assert (
        all(call.mask is None or call.mask.dtype == torch.bool for call in calls) or name == "deepseek-v3.2"
    )


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("cache", ["dynamic", "static", None])
@pytest.mark.parametrize("name", LATENT_DECODERS)
def test_latent_attention_reads_one_compressed_row(name, cache, dtype, calls):
    model, inputs, caches = decoder(name), prompts(), []

    def run(_):
        if cache is None:
            return model(**inputs, use_cache=False).logits[inputs["attention_mask"].bool()]
        caches.append(new_cache(model, cache))
        return logits_in_steps(model, caches[-1], **inputs)

    assert_matches_eager(model, run, dtype, latent=True)
    assert {(c.k.heads, c.k.dim, c.v.dim, c.v.is_prefix_of(c.k)) for c in calls} == {(1, 576, 512, True)}
    for layer in caches[0].layers if caches else ():
        assert (layer.keys.shape[1::2], layer.values.numel()) == ((1, 576), 0)


@pytest.mark.parametrize(("name", "latent"), [("gemma2", False), ("gpt-oss", False), ("deepseek-v3", True)])
def test_a_models_gradients_match_eager_attention(name, latent):
    model, inputs = decoder(name), prompts()

    def gradients():
        model.zero_grad()
        with torch.enable_grad():
            model(**inputs, use_cache=False).logits[
                inputs["attention_mask"].bool()
            ].square().mean().backward()
        return {name: x.grad for name, x in model.named_parameters() if "self_attn" in name}

    model.set_attn_implementation("eager")
    expected = gradients()
    anyhead.transformers.apply(model, latent=latent)
    for parameter, found in gradients().items():
        assert (found - expected[parameter]).norm() <= 1e-3 * expected[parameter].norm() + 1e-9, parameter


def adapt(layer, kind):
    """Each changes what kv_b_proj computes."""
    linear = layer.kv_b_proj
    if kind == "hook":
        return linear.register_forward_hook(lambda _, x, y: y + x[0][..., :1].tanh())
    if kind == "pre-hook":
        return linear.register_forward_pre_hook(lambda _, x: x[0].flip(-1))
    if kind == "global hook":
        return register_module_forward_hook(lambda module, _, y: -y if module is linear else None)
    if kind == "parametrisation":
        register_parametrization(linear, "weight", torch.nn.ReLU())
    elif kind == "wrapper":
        layer.kv_b_proj = torch.nn.Sequential(linear, torch.nn.Tanh())
    elif kind == "bias":
        linear.bias = torch.nn.Parameter(torch.randn_like(linear.weight[:, 0]))
    else:
        linear.forward = lambda x: 2 * x @ linear.weight.T
    return nullcontext()


@pytest.mark.parametrize("cache", ["dynamic", "q8_0"])
@pytest.mark.parametrize(
    "kind", ["hook", "pre-hook", "global hook", "parametrisation", "wrapper", "bias", "forward"]
)
def test_what_is_added_to_the_latent_projection_is_honoured(kind, cache, calls):
    model, inputs = apply(decoder("deepseek-v3"), latent=True), prompts()
    before = logits_in_steps(model, new_cache(model, "dynamic"), **inputs)
    with adapt(model.model.layers[1].self_attn, kind):
        stored = QuantizedCache(model.config, cache) if cache == "q8_0" else new_cache(model, cache)
        logits = logits_in_steps(model, stored, **inputs)
        model.set_attn_implementation("eager")
        expected = logits_in_steps(model, new_cache(model, "dynamic"), **inputs)
    assert [call.k.dim for call in calls[-2:]] == [192 if kind == "global hook" else 576, 192]
    assert distance(logits, expected) < (0.03 if cache == "q8_0" else 1e-5) < 0.1 < distance(before, expected)


@pytest.mark.parametrize("shape", [(), (1,), (2, 1, 1)])
def test_a_learnt_scale_gets_its_gradient(shape):
    q, k, v = (x.transpose(1, 2) for x in qkv(DEVICE, 9, 12, heads=2, kv_heads=2, dtype=torch.float32))
    with torch.enable_grad():
        scale = (0.1 + torch.rand(shape, device=DEVICE) / 8).requires_grad_()
        out, _ = hf.AttentionInterface()["anyhead"](
            torch.nn.Identity(), q, k, v, None, scaling=scale, is_causal=False
        )
        exact = ((q.double() @ k.double().mT * scale).softmax(-1) @ v.double()).transpose(1, 2)
        found, expected = (torch.autograd.grad(x.square().sum(), scale)[0] for x in (out, exact))
    assert distance(out, exact) < 1e-5 and distance(found, expected) < 1e-4


def test_arguments_for_other_parts_of_a_model_pass():
    model, inputs = apply(decoder("llama")), prompts()
    others = {"token_type_ids": inputs["input_ids"] * 0, "num_items_in_batch": 5, "image_sizes": [(4, 4)]}
    assert torch.equal(model(**inputs, **others, head_mask=None).logits, model(**inputs).logits)


def test_latent_attention_survives_copying_and_beams_and_can_be_undone(calls):
    model, inputs = decoder("deepseek-v3"), prompts()

    def generate(model):
        return model.generate(**inputs, max_new_tokens=4, num_beams=2, do_sample=False).tolist()

    expected, twin = generate(model), copy.deepcopy(apply(apply(model, latent=True), latent=True))
    assert (generate(apply(model)), calls[-1].k.dim) == (expected, 192)
    assert (generate(twin), calls[-1].k.dim) == (expected, 576)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt-oss"])
def test_continuous_batching(name, calls):
    model = decoder(name)
    requests = [torch.randint(2, 96, (length,)).tolist() for length in (3, 25, 9)]
    settings = hf.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1, pad_token_id=0)
    expected = [
        model.generate(torch.tensor([tokens], device=DEVICE), settings)[0, len(tokens) :].tolist()
        for tokens in requests
    ]
    limits = hf.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16, use_cuda_graph=False)
    results = apply(model).generate_batch(requests, settings, limits, progress_bar=False)
    assert [result.generated_tokens for result in results.values()] == expected
    assert calls[-1].packing and calls[-1].mask is None
    assert model.config._attn_implementation == "anyhead"


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_position_bias_and_cross_attention(side, dtype, calls):
    config = hf.T5Config(vocab_size=96, d_model=32, d_kv=64, d_ff=16, num_layers=2, num_heads=2)
    model, inputs, answer = hf.T5Model(config).eval(), prompts(side), prompts()["input_ids"][:, :7]
    assert_matches_eager(model, lambda _: model(**inputs, decoder_input_ids=answer).last_hidden_state, dtype)
    assert len(calls) == 6


def test_models_that_count_on_eager_masks(calls):
    """The encoder does not say that it is not causal, and the decoder does not say that it is."""
    tokens = prompts()["input_ids"][:1]
    encoder = hf.SplinterModel(hf.SplinterConfig(vocab_size=96, initializer_range=0.2, **HEADS_OF_72))
    sizes = {"d_model": 144, "decoder_attention_heads": 2, "decoder_layers": 2, "decoder_ffn_dim": 8}
    causal = hf.models.pegasus_x.modeling_pegasus_x.PegasusXDecoder(
        hf.PegasusXConfig(vocab_size=96, init_std=0.2, **sizes)
    )
    for model in (encoder.eval(), causal.eval()):
        assert_matches_eager(model, lambda _, model=model: model(tokens)[0])
    assert len(calls) == 4


def test_gemma4s_shared_layers_keep_their_place_when_few_logits_are_kept():
    model, tokens = decoder("gemma4"), prompts()["input_ids"][:1]
    assert_matches_eager(model, lambda _: model(tokens, logits_to_keep=3).logits)


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_encoders_padding_is_one_row(side, calls):
    model, inputs = (
        hf.BertModel(hf.BertConfig(vocab_size=96, initializer_range=0.2, **HEADS_OF_72)),
        prompts(side),
    )
    assert_matches_eager(model.eval(), lambda _: model(**inputs).last_hidden_state)
    assert [call.mask.shape for call in calls] == [(2, 1, 1, 11)] * 2


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize(
    ("config", "dim"),
    [
        (lambda **sizes: hf.Qwen3VLConfig(vision_config=sizes | {"deepstack_visual_indexes": []}), 72),
        (lambda **sizes: hf.Qwen2_5_VLConfig(vision_config=sizes | {"fullatt_block_indexes": [1]}), 80),
    ],
    ids=["qwen3-vl", "qwen2.5-vl"],
)
def test_a_towers_packed_windows_take_one_call_a_layer(config, dim, dtype, calls):
    config = config(hidden_size=2 * dim, num_heads=2, depth=2, intermediate_size=32, out_hidden_size=64)
    config.text_config = type(config.text_config)(
        vocab_size=96,
        hidden_size=128,
        num_hidden_layers=1,
        intermediate_size=8,
        num_attention_heads=1,
        num_key_value_heads=1,
        bos_token_id=1,
        eos_token_id=2,
    )
    model, vision = hf.AutoModel.from_config(config).eval(), config.vision_config
    grids = torch.tensor([[1, 20, 12], [1, 6, 10]], device=DEVICE)
    patches = torch.randn(300, 3 * vision.temporal_patch_size * vision.patch_size**2, device=DEVICE).to(dtype)
    assert_matches_eager(model, lambda dtype: model.visual(patches.to(dtype), grids).last_hidden_state, dtype)
    assert [(call.k.dim, call.q.shape[1]) for call in calls] == [(dim, 300)] * 2


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_gemma3_attends_both_ways_within_an_image(dtype, calls):
    vision = hf.SiglipVisionConfig(**HEADS_OF_72, image_size=112, patch_size=14, vision_use_head=False)
    config = hf.Gemma3Config(
        text_config=DECODERS["gemma3"](), vision_config=vision, mm_tokens_per_image=4, image_token_index=95
    )
    model, tokens = hf.Gemma3Model(config).eval(), torch.randint(2, 95, (1, 12), device=DEVICE)
    tokens[0, 3:7] = 95
    model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.1)
    pixels = torch.randn(1, 3, 112, 112, device=DEVICE).to(dtype)

    def run(dtype):
        return model(tokens, pixels.to(dtype), token_type_ids=(tokens == 95).long()).last_hidden_state

    assert_matches_eager(model, run, dtype)
    assert [call.k.dim for call in calls] == [72, 72, 256, 256]


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_gemma4s_padded_tower(dtype, calls):
    model = hf.Gemma4VisionModel(
        hf.Gemma4VisionConfig(**HEADS_OF_72, num_key_value_heads=2, head_dim=72)
    ).eval()
    places = torch.cartesian_prod(*[torch.arange(9, device=DEVICE)] * 2).repeat(2, 1, 1)
    places[1, 54:] = -1
    patches = torch.rand(2, 81, 3 * 16 * 16, device=DEVICE).to(dtype)
    assert_matches_eager(model, lambda dtype: model(patches.to(dtype), places).last_hidden_state, dtype)
    assert [(call.k.dim, call.mask.shape) for call in calls] == [(72, (2, 1, 1, 81))] * 2


@pytest.mark.parametrize("name", ["gemma2", "gpt-oss", "glm-4.7-flash"])
def test_a_model_compiles_whole(name):
    torch.compiler.reset()
    model, inputs = apply(decoder(name), latent=name in LATENT_DECODERS), prompts()
    model.set_experts_implementation("batched_mm" if name != "gemma2" else "eager")
    logits = torch.compile(model, backend="aot_eager", fullgraph=True)(**inputs).logits
    torch.testing.assert_close(logits, model(**inputs).logits)


@pytest.mark.parametrize(
    ("q_len", "extras", "meaning"),
    [
        (9, {"sliding_window": 3}, {"causal": True, "window": (2, 0), "q_offset": 0}),
        (1, {"sliding_window": 3}, {"window": (2, 0)}),
        (12, {"sliding_window": 3, "is_causal": False}, {"window": (2, 2)}),
        (12, {"sliding_window": (-1, 4), "is_causal": False}, {"window": (None, 4)}),
    ],
)
def test_a_window_without_a_mask(q_len, extras, meaning):
    q, k, v = qkv(DEVICE, q_len, 12)
    backend = hf.AttentionInterface()["anyhead"]
    out, _ = backend(torch.nn.Identity(), *(x.transpose(1, 2) for x in (q, k, v)), None, **extras)
    assert_right(out, None, q, k, v, **meaning)


def call_backend(name="anyhead", **extras):
    x = torch.zeros(1, 1, 2, 8)
    hf.AttentionInterface()[name](torch.nn.Identity(), x, x, x, None, **extras)


def with_cache(model, format="q8_0"):
    model(**prompts(), past_key_values=QuantizedCache(model.config, format))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: call_backend(block_indices=torch.zeros(1)), "passed block_indices"),
        (lambda: call_backend(novel_gain=2.0), "Identity passed novel_gain=2.0"),
        (lambda: apply(decoder("llama"))(**prompts(), head_mask=torch.ones(2)), "passed head_mask"),
        (lambda: call_backend(scaling=torch.ones(2)), r"scaling has shape \(2,\)"),
        (lambda: call_backend(cu_seq_lens_k=torch.tensor([0, 2])), "without cu_seq_lens_q"),
        (lambda: apply(torch.nn.Identity()), "model is a Identity"),
        (lambda: apply(decoder("llama"), latent=True), "latent=True, but LlamaForCausalLM"),
        (lambda: apply(hf.BloomModel(hf.BloomConfig(vocab_size=9))), "BloomModel.*takes no backend"),
        (
            lambda: hf.AutoModel.from_config(hf.BloomConfig(vocab_size=9), attn_implementation="anyhead"),
            "Bloom",
        ),
        (lambda: hf.SamVisionModel(hf.SamVisionConfig(attn_implementation="anyhead")), "SamVisionModel"),
        (lambda: QuantizedCache("q8_0"), "config='q8_0'"),
        (lambda: QuantizedCache(DECODERS["llama"](), "q3"), "format='q3'"),
        (lambda: with_cache(decoder("llama")), "attn_implementation='eager'"),
    ],
)
def test_refusals(use, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        use()
