"""QuantizedCache, against the same model with no cache or a plain one."""

import copy

import pytest
import torch
import transformers as hf
from architectures import LATENT_DECODERS, decoder, distance, logits_in_steps, prompts
from machine import DEVICE
from reference import reference
from sweep import runnable

import anyhead
from anyhead.transformers import QuantizedCache, apply

# A little over the relative error of the logits when K and V are plain noise.
ERRORS = {"q8_0": 0.02, "f8_e4m3": 0.09, "q4_0": 0.3}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def error_of(model, format, tokens, chunks):
    cache = QuantizedCache(model.config, format)
    steps = [model(part, past_key_values=cache).logits for part in tokens.split(chunks, 1)]
    return distance(torch.cat(steps, 1), model(tokens, use_cache=False).logits)


def some_tokens(length=48, batch=1):
    return torch.randint(2, 96, (batch, length), device=DEVICE)


@pytest.mark.parametrize("format", ERRORS)
@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma4", "gpt-oss", "glm-4.7-flash"])
def test_it_is_read_in_place(name, format, calls):
    model, inputs = decoder(name), prompts()
    expected = logits_in_steps(model, hf.DynamicCache(config=model.config), **inputs)
    cache = QuantizedCache(apply(model, latent=name in LATENT_DECODERS).config, format)
    logits = logits_in_steps(model, cache, **inputs)
    assert {call.k.format.name for call in calls} == {call.v.format.name for call in calls} == {format}
    assert calls[-1].k.data.data_ptr() == [x.keys for x in cache.layers if x.keys is not None][-1].data_ptr()
    assert name not in LATENT_DECODERS or calls[-1].v.is_prefix_of(calls[-1].k)
    assert distance(logits, expected) < ERRORS[format]


@pytest.mark.parametrize(("format", "row_bytes"), [("q8_0", 102), ("q4_0", 54), ("f8_e4m3", 72)])
def test_heads_of_72(format, row_bytes):
    model, tokens = apply(decoder("llama", head_dim=72)), some_tokens()
    assert error_of(model, format, tokens, [40, 7, 1]) < ERRORS[format]
    cache = model(tokens, past_key_values=QuantizedCache(model.config, format)).past_key_values
    assert cache.layers[0].keys.shape == cache.layers[0].values.shape == (1, 2, 48, row_bytes)


@pytest.mark.parametrize("chunks", [[40, 4, 4], [1, 1, 1, 20, 25]], ids=["prefill", "one token first"])
@pytest.mark.parametrize("format", ERRORS)
@pytest.mark.parametrize("name", ["llama", "gemma2"], ids=["plain", "softcap"])
def test_biased_keys_cost_no_precision(name, format, chunks):
    model, tokens = apply(decoder(name, attention_bias=True, attn_logit_softcapping=50.0)), some_tokens()
    model.model.rotary_emb.inv_freq[-4:] = 0  # as good as still, like the channels that Qwen biases
    unbiased = error_of(model, format, tokens, chunks)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.view(2, 2, -1)[..., -4:] = 100 * torch.randn(2, 2, 4)
    assert error_of(model, format, tokens, chunks) < 1.5 * unbiased


@pytest.mark.parametrize("option", ["s_aux", "softcap", "attention_mask"])
def test_what_depends_on_the_means_gets_them_back(option):
    q, k, v = (torch.randn(2, heads, 9, 72, device=DEVICE) for heads in (4, 2, 2))
    k, v = QuantizedCache(apply(decoder("llama")).config, "q4_0").update(k + k[:, :, :1], v + 3, 0)
    sinks, mask = torch.randn(4, device=DEVICE), torch.ones(9, 9, dtype=torch.bool, device=DEVICE).tril(-1)
    name, value = {"s_aux": ("sinks", sinks), "softcap": ("softcap", 2.0), "attention_mask": ("mask", mask)}[
        option
    ]
    out, _ = hf.AttentionInterface()["anyhead"](
        torch.nn.Identity(), q, k, v, is_causal=False, **{option: value}
    )
    exact, _ = reference(*(x.transpose(1, 2) for x in (q, k.decoded(), v.decoded())), **{name: value})
    assert distance(out, exact) < 1e-5


@pytest.mark.parametrize("factor", [2.0**-14, 2.0**10, 2.0**24])
@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_f8_takes_values_of_any_size(projection, factor):
    model, tokens = apply(decoder("llama")), some_tokens()
    usual = error_of(model, "f8_e4m3", tokens, [40, 4, 4])
    for layer in model.model.layers:
        getattr(layer.self_attn, projection).weight *= factor
        getattr(layer.self_attn, "q_proj" if projection == "k_proj" else "o_proj").weight /= factor
    assert error_of(model, "f8_e4m3", tokens, [40, 4, 4]) < 1.1 * usual


@pytest.mark.parametrize("format", ["f8_e4m3", "q8_0"])
@pytest.mark.parametrize(("first", "later"), [(1, 1000), (0, 1000), (1e7, 1e7)])
def test_later_values_may_be_far_larger(format, first, later):
    cache = QuantizedCache(apply(decoder("llama")).config, format)
    parts = [
        size * torch.randn(2, 2, length, 128, device=DEVICE) for size, length in [(first, 40), (later, 3)]
    ]
    parts[1][1] = parts[0][1, :, :3]  # the second sequence stays as it was
    stored = [cache.update(x, x, 0)[1] for x in parts][-1].decoded().split([40, 3], 2)
    for found, expected in zip(stored, parts, strict=True):
        assert ((found - expected).norm(dim=3) <= 0.05 * expected.norm(dim=3)).all()


def test_one_wild_token_spoils_no_other():
    cache, x = (
        QuantizedCache(apply(decoder("llama")).config, "q8_0"),
        torch.randn(1, 2, 40, 128, device=DEVICE),
    )
    x[:, :, 0], x[:, :, 1, 5] = torch.nan, 1e5
    assert distance(cache.update(x, x, 0)[0].decoded()[:, :, 2:], x[:, :, 2:]) < 0.01


def test_uneven_channels_lose_less_than_in_plain_blocks():
    cache, x = (
        QuantizedCache(apply(decoder("llama")).config, "q4_0"),
        torch.randn(1, 2, 99, 128, device=DEVICE),
    )
    x[..., ::32] *= 30
    error = (cache.update(x, x, 0)[0].decoded() - x)[..., 1:32].std()
    assert error < 0.5 * (anyhead.quantize(x, "q4_0").dequantize() - x)[..., 1:32].std()


@pytest.mark.parametrize("length", [8, 40])
@pytest.mark.parametrize("format", ["q8_0", "f8_e4m3"])
def test_it_can_be_copied_cropped_and_rearranged(format, length):
    model, tokens = apply(decoder("llama")), some_tokens(length, batch=3)
    cache = QuantizedCache(model.config, format)
    model(tokens, past_key_values=cache)
    cache = copy.deepcopy(cache)
    cache.crop(-2)
    cache.batch_repeat_interleave(2)
    cache.reorder_cache(torch.tensor([5, 4, 0, 0, 2, 3], device=DEVICE))
    cache.batch_select_indices(torch.tensor([0, 4, 2], device=DEVICE))
    logits = model(tokens.flip(0)[:, -2:], past_key_values=cache).logits
    assert distance(logits, model(tokens.flip(0)).logits[:, -2:]) < ERRORS[format]


def test_packed_sequences_with_sinks():
    model, tokens = decoder("gpt-oss", sliding_window=99), some_tokens(13)
    expected = torch.cat([model(part).logits for part in tokens.split([4, 9], 1)], 1)
    starts = torch.tensor([0, 4, 13], device=DEVICE)
    cache = QuantizedCache(model.config, "q8_0")
    logits = apply(model)(tokens, past_key_values=cache, cu_seq_lens_q=starts, cu_seq_lens_k=starts).logits
    assert distance(logits, expected) < ERRORS["q8_0"]


@pytest.mark.parametrize("format", ["q8_0", "f8_e4m3", "f16"])
@pytest.mark.parametrize("kind", ["Whisper", "Bart", "Moonshine", "T5Gemma2"])
def test_cross_attention(kind, format):
    model, inputs = runnable(getattr(hf, f"{kind}Model"), DEVICE)
    tokens = inputs.pop("decoder_input_ids")
    expected = model(**inputs, decoder_input_ids=tokens).last_hidden_state
    apply(model)
    unwindowed = copy.deepcopy(model.config)
    unwindowed.get_text_config(decoder=True).sliding_window = 99 if kind == "T5Gemma2" else None
    cache, steps = (
        hf.EncoderDecoderCache(*(QuantizedCache(x, format) for x in (model.config, unwindowed))),
        [],
    )
    for step in tokens.split([3, 1, 3], 1):
        steps.append(model(**inputs, decoder_input_ids=step, past_key_values=cache).last_hidden_state)
        cache = copy.deepcopy(cache)
        for _ in range(2):
            cache.reorder_cache(torch.tensor([1, 0], device=DEVICE))
    assert cache.cross_attention_cache.layers[0].keys.dtype == torch.uint8
    assert distance(torch.cat(steps, 1), expected) < ERRORS.get(format, 1e-3)


def test_a_layer_that_computes_with_the_cache_gets_it_decoded():
    assert error_of(apply(decoder("deepseek-v3")), "q8_0", some_tokens(), [40, 7, 1]) < ERRORS["q8_0"]


@pytest.mark.parametrize(("name", "format"), [("gpt-oss", "q4_0"), ("deepseek-v3", "f8_e4m3")])
def test_decoding_compiles_whole(name, format):
    torch.compiler.reset()
    model, tokens = apply(decoder(name), latent=name in LATENT_DECODERS), some_tokens(41)
    model.set_experts_implementation("batched_mm")

    def logits(run):
        cache = QuantizedCache(model.config, format)
        model(tokens[:, :40], past_key_values=cache)
        return run(tokens[:, 40:], past_key_values=cache).logits

    assert distance(logits(torch.compile(model, backend="aot_eager", fullgraph=True)), logits(model)) < 1e-3


@pytest.mark.parametrize("format", ["q4_0", "f8_e4m3"])
def test_a_decoding_step_never_waits_for_the_gpu(cuda, format):
    model = apply(decoder("gpt-oss")).half()
    cache, x = QuantizedCache(model.config, format), torch.randn(1, 2, 40, 64, device=cuda).half()
    layer, q = model.model.layers[1].self_attn, torch.randn(1, 4, 1, 64, device=cuda).half()

    def step(new):
        hf.AttentionInterface()["anyhead"](layer, q, *cache.update(new, new, 1), None, s_aux=layer.sinks)

    step(x[:, :, :2])
    torch.cuda.set_sync_debug_mode("error")
    try:
        for new in x.split([1, 38, 1], 2):
            step(new)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cache.get_seq_length(1) == 42


def test_it_refuses_gradients_before_it_grows():
    model = apply(decoder("llama"))
    cache = QuantizedCache(model.config, "q8_0")
    with torch.enable_grad(), pytest.raises(NotImplementedError, match=r"key_states.*no_grad"):
        model(**prompts(), past_key_values=cache)
    assert cache.get_seq_length() == 0


@pytest.mark.parametrize("name", ["gemma4", "glm-4.7-flash"])
def test_beam_search(name):
    model, inputs = apply(decoder(name), latent=name in LATENT_DECODERS), prompts()
    settings = {"max_new_tokens": 3, "num_beams": 2, "do_sample": False}
    tokens = model.generate(**inputs, past_key_values=QuantizedCache(model.config, "q8_0"), **settings)
    assert torch.equal(tokens, model.generate(**inputs, **settings))
